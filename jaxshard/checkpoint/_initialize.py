"""Runs a model's init function so that each array is created directly in its sharding.

`initialize` makes all of the function's results. `load` uses `NewLeaves` to make only those that a
checkpoint lacks, such as adapters. In both, XLA drops the work for any result that is not returned.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from jaxshard._errors import warn
from jaxshard._jaxpr.scopes import located
from jaxshard._pipeline.run.arrays import (
    OwnArray,
    StagedArray,
    StagedSharding,
    absent,
    as_keys,
    is_key,
    on_host,
)
from jaxshard._pipeline.run.arrays import abstract as unsharded_type
from jaxshard._plan.hlo import HloModule, fullest_buffers
from jaxshard._program.padded_arrays import PaddedArray, PaddedSharding, resized
from jaxshard._units import format_bytes

from ._problems import Problems
from ._stages import AlikeStages, Stages
from ._trees import (
    abstract,
    committed_sharding,
    flatten,
    is_array,
    is_jax_array,
    shardings_of,
    stored_types,
)

_LARGE_BYTES = 2**20
"""`initialize` warns when every device computes an array whole, but not below this size."""


def initialize(function: Callable[..., Any], shardings: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `function(*args, **kwargs)`, with each array made directly in its sharding.

    Warns if every device has to hold the largest array whole, because XLA cannot shard some op.

    Args:
        function: A JAX function that returns a pytree, such as parameters and optimizer state.
        shardings: The shardings of the function's result, such as `plan.in_shardings[:2]`. They may
            come from a pipeline's plan, and a single sharding may stand for a whole subtree.
        *args: The function's arguments, such as a PRNG key, or the weights that an optimizer needs.
            As under `jax.jit`, any changes that the function makes to them are not kept.

    Example:
        >>> import jax
        >>> from jaxshard import checkpoint
        >>> def init(key):
        ...     return {"w": jax.random.normal(key, (8, 2))}
        >>> rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
        >>> params = checkpoint.initialize(init, rows, jax.random.key(0))
        >>> params["w"].addressable_shards[0].data.shape
        (2, 2)
    """
    in_structure: Any
    given, in_structure = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(given) if isinstance(x, jax.Array | OwnArray)}
    leaves: dict[str, Any] = {}
    structure: Any = None

    def traced(*inputs: Any) -> list[Any]:
        nonlocal leaves, structure
        tracers = dict(zip(arrays, inputs))
        args, kwargs = in_structure.unflatten(tracers.get(i, x) for i, x in enumerate(given))
        leaves, structure = flatten(function(*args, **kwargs))
        return list(filter(is_array, leaves.values()))

    jaxpr = jax.make_jaxpr(traced)(*map(unsharded_type, arrays.values()))
    keys = [key for key, leaf in leaves.items() if is_array(leaf)]
    targets = shardings_of(dict(zip(keys, jaxpr.out_avals)), shardings)
    for aval, target in zip(jaxpr.out_avals, targets):
        abstract(aval, target)  # Raises if the sharding does not fit the shape.
    made = dict(zip(keys, _Initializer(jaxpr, list(arrays.values()), targets).run()))
    return structure.unflatten((leaves | made).values())


class _Initializer:
    """Evaluates the jaxpr of an init function, so that each result has its sharding in `targets`.

    A jitted program can use only one set of devices, while a pipeline has a set for each stage. So
    one program is compiled for each mesh, and one more for the stacks of layers that span stages.
    """

    def __init__(self, closed: Any, inputs: Sequence[Any], targets: Sequence[Any]) -> None:
        self._avals, self._targets = closed.out_avals, targets
        self._by_mesh = defaultdict(list)  # The positions of results. `None` is for the stacks.
        for position, target in enumerate(targets):
            own = _unwrapped(target)
            mesh = None if isinstance(own, StagedSharding) else getattr(own, "mesh", own)
            self._by_mesh[mesh].append(position)
        self._has_stages = len(self._by_mesh) > 1 or None in self._by_mesh
        # Drop unread inputs: an optimizer's init takes the weights only for their shapes.
        jaxpr, is_read = dce_jaxpr(closed.jaxpr, [True] * len(targets))
        self._function = jaxpr_as_fun(closed.replace(jaxpr=jaxpr))
        self._input_shapes = [x.shape for x in itertools.compress(inputs, is_read)]
        self._inputs = [
            on_host(x) if self._has_stages or isinstance(x, StagedArray) else _unwrapped(x)
            for x in itertools.compress(inputs, is_read)
        ]

    def run(self) -> list[Any]:
        made: dict[int, Any] = {}
        with jax.set_mesh(None) if self._has_stages else contextlib.nullcontext():
            for mesh, positions in self._by_mesh.items():
                make = self._across_stages if mesh is None else self._on_one_mesh
                made.update(zip(positions, make(positions)))
        return [made[position] for position in sorted(made)]

    def _on_one_mesh(self, positions: list[int]) -> list[Any]:
        targets = [_unwrapped(self._targets[i]) for i in positions]
        if not targets[0].addressable_devices:
            return [absent(self._avals[i], self._targets[i]) for i in positions]
        sharded = [i for i, target in zip(positions, targets) if not target.is_fully_replicated]
        padded = {
            i: target.padded_shape(self._avals[i].shape)
            for i in positions
            if isinstance(target := self._targets[i], PaddedSharding)
        }

        def select(results: list[Any]) -> list[Any]:
            return [resized(results[i], padded.get(i, results[i].shape)) for i in positions]

        made = zip(positions, self._compute(select, targets, sharded))
        return [PaddedArray(x, self._avals[i].shape) if i in padded else x for i, x in made]

    def _across_stages(self, positions: list[int]) -> Iterator[StagedArray]:
        layers: dict[int, dict[int, Any]] = {i: {} for i in positions}
        for stages in Stages(self._targets).by_shape:
            own = [i for i in positions if stages.layers(self._targets[i])]
            for i, made in zip(own, self._on_alike_stages(stages, own) if own else ()):
                layers[i] |= made
        for i, made in layers.items():
            pieces, aval = [made[layer] for layer in sorted(made)], self._avals[i]
            typed = (as_keys(piece, aval.dtype) if is_key(aval) else piece for piece in pieces)
            yield StagedArray(tuple(typed), self._targets[i].axis)

    def _on_alike_stages(self, stages: AlikeStages, positions: list[int]) -> Iterator[Any]:
        """Yields, for each stack at `positions`, its layers that lie on `stages`."""
        targets = [self._targets[i] for i in positions]

        def bundled(results: list[Any]) -> list[Any]:
            stacks = (results[i] for i in positions)
            data = (jax.random.key_data(x) if is_key(x) else x for x in stacks)
            return list(map(stages.bundled, data, targets))

        shardings = [
            [bundle.sharding for bundle in stages.bundles(target, self._avals[i].ndim)]
            for target, i in zip(targets, positions)
        ]
        return map(stages.unbundled, self._compute(bundled, shardings, positions), targets)

    def _compute(self, select: Callable[[list], Any], shardings: Any, sharded: list[int]) -> Any:
        """Compiles and runs the init function, returning only what `select` picks from its results.

        `sharded` lists the positions of the picked results that are not replicated. Warns if a
        device holds a buffer as large as the largest such result, since XLA then failed to shard an
        op.
        """

        def selected(*inputs: Any) -> Any:
            return select(self._function(*map(resized, inputs, self._input_shapes)))

        compiled = jax.jit(selected, out_shardings=shardings).lower(*self._inputs).compile()
        sizes = [math.prod(aval.shape) * aval.dtype.itemsize for aval in self._avals]
        sharded_bytes = max((sizes[i] for i in sharded), default=0)
        other_bytes = max((size for i, size in enumerate(sizes) if i not in sharded), default=0)
        largest = max(fullest_buffers(HloModule(compiled)), key=lambda b: b.bytes, default=None)
        if (
            largest
            and largest.bytes >= sharded_bytes >= _LARGE_BYTES
            and largest.bytes > other_bytes
        ):
            warn(
                f"The compiler cannot shard {located(largest.name, largest.source)}, so "
                f"initialising holds {format_bytes(largest.bytes)} of it on each device."
            )
        return compiled(*self._inputs)


def _unwrapped(item: Any) -> Any:
    """Returns the JAX array in a `PaddedArray`, or the JAX sharding in a `PaddedSharding`."""
    return item.padded if isinstance(item, PaddedArray | PaddedSharding) else item


class NewLeaves:
    """Uses a model's `init` function to make the leaves that a checkpoint lacks, such as adapters.

    The constructor only traces `init` and checks its results. `values` computes the leaves.

    Args:
        init: Takes no arguments, and returns the model's whole pytree.
        templates: The leaves to make, by key: arrays or `ShapeDtypeStruct`s from `load`'s `target`.
        problems: Collects an error for each leaf that `init` lacks, or makes with another type.
    """

    def __init__(
        self, init: Callable[[], Any], templates: Mapping[str, Any], problems: Problems
    ) -> None:
        # A model is callable too, and is told from a function by the arrays that it holds.
        is_tree = any(map(is_array, jax.tree.leaves(init)))
        if not callable(init) or (is_tree and not isinstance(init, functools.partial)):
            raise TypeError(
                f"init= is a {type(init).__name__}, and must be a function of no arguments that "
                "makes the tree, such as lambda: make(key)."
            )
        self._templates = templates
        self._host_values: dict[str, Any] = {}  # Tracing would cut their 64 bits to 32.
        self._traced_keys: list[str] = []

        def new_arrays() -> list[Any]:
            made, _ = flatten(init())
            for key, template in templates.items():
                if not _check_made(key, template, made, problems):
                    continue
                if isinstance(made[key], jax.Array) or is_jax_array(template):
                    self._traced_keys.append(key)
                else:
                    self._host_values[key] = made[key]
            return [made[key] for key in self._traced_keys]

        self._function = jaxpr_as_fun(jax.make_jaxpr(new_arrays)()) if templates else list

    def values(self) -> dict[str, Any]:
        """Computes the new leaves. Each gets the sharding or the Python type of its template."""
        shardings = {
            key: committed_sharding(key, self._templates[key]) for key in self._traced_keys
        }
        committed = {key: sharding for key, sharding in shardings.items() if sharding is not None}

        def make(is_committed: bool) -> dict[str, Any]:
            pairs = zip(self._traced_keys, self._function())
            return {key: array for key, array in pairs if (key in committed) == is_committed}

        values = dict(self._host_values)
        if committed:
            values |= initialize(lambda: make(is_committed=True), committed)
        if len(committed) < len(shardings):
            values |= jax.jit(lambda: make(is_committed=False))()
        return {key: _like(self._templates[key], value) for key, value in values.items()}


def _check_made(key: str, template: Any, made: Mapping[str, Any], problems: Problems) -> bool:
    """Returns whether `made[key]` has the shape and dtype of `template`. If not, records why."""
    leaf = made.get(key)
    if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
        suggestion = problems.suggestion(key, made)
        problems.add(f"{key} has no source, and init does not make it.{suggestion}")
        return False
    wanted, found = stored_types({key: template})[key], stored_types({key: leaf})[key]
    if is_jax_array(template):
        found = found._replace(dtype=jax.dtypes.canonicalize_dtype(found.dtype))
    is_number = not is_array(template) and found.dtype.kind == wanted.dtype.kind
    if found.shape != wanted.shape or (found.dtype != wanted.dtype and not is_number):
        problems.add(
            f"{key} must be {wanted}, but init makes it {found}. Take the target's shapes from "
            "jax.eval_shape(init)."
        )
        return False
    return True


def _like(template: Any, value: Any) -> Any:
    if is_jax_array(template):
        return value
    return np.array(value) if isinstance(template, np.ndarray) else type(template)(value)
