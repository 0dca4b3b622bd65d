"""Supports arguments and results that are not plain pytrees of arrays.

They are *packed* into plain pytrees before the call, and unpacked inside the traced function:

    pack(arguments) -> jit(unpacking(function)) -> PackedResult -> finish -> the function's result

Leaves that are not arrays become static, as under `eqx.filter_jit`. Flax NNX objects are split into
their state, and what the function changes in them is written back, as under `nnx.jit`. Neither
library is imported here: each is looked up only if the user has imported it.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import AbstractToken, Token

from jaxshard._pipeline.run.arrays import StagedArray, place_all
from jaxshard._program.padded_arrays import PaddedArray

_TAG = "autoshard"
ARRAY_TYPES = (
    jax.Array,
    np.ndarray,
    np.generic,
    jax.ShapeDtypeStruct,
    jax.core.Tracer,
    StagedArray,
    PaddedArray,
)
TRACEABLE_TYPES = (*ARRAY_TYPES, bool, int, float, complex, jax.Ref)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A leaf that is not an array, held as a static value."""

    value: Any
    kind: type
    """The value's type. It tells apart 1, 1.0 and True, which are equal but trace differently."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _FreshToken:
    """A static stand-in for a JAX token in the arguments or results. `thaw` makes a new token.

    A token orders effects within a program. Programs already run in the order of their calls, so no
    token has to pass between them.
    """


@dataclass(frozen=True)
class _Split:
    """The state of one NNX object. All the objects of a call are split together, so that variables
    which they share stay shared."""

    state: Any
    position: int
    graph: Any
    """The graph definition of all the objects. Only the first `_Split` holds it."""


jax.tree_util.register_pytree_with_keys(
    _Split,
    lambda split: ([("", split.state)], (split.position, split.graph)),
    lambda static, children: _Split(next(iter(children)), *static),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedResult:
    """What the traced function returns when its result is not a plain pytree of arrays."""

    result: Any
    changes: Any = None
    """The state of the NNX variables that the function wrote to."""
    sources: tuple[int | None, ...] = field(default=(), metadata={"static": True})
    """For each leaf of `changes`, the index of the argument leaf that it replaces."""
    graph: Any = field(default=None, metadata={"static": True})
    """The NNX graph definition, if NNX objects were returned or restructured. `changes` then holds
    all the state of the NNX arguments."""


def object_types() -> tuple[type, ...]:
    """The types of the framework objects that must be packed: NNX objects and Equinox modules."""
    return _nnx_types() + _equinox_types()


def _nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Pytree, nnx.Variable) if nnx else ()


def _equinox_types() -> tuple[type, ...]:
    equinox = sys.modules.get("equinox")
    return (equinox.Module,) if equinox else ()


def _leaves(tree: Any, *types: type) -> tuple[list[Any], Any]:
    nnx = sys.modules.get("flax.nnx")
    # The variables in an `nnx.State` are plain data, as they are for `jax.jit`.
    opaque = (*types, nnx.State) if nnx and nnx.Variable in types else types
    return jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, opaque))


def pack(tree: Any) -> tuple[Any, list[Any]]:
    """Returns two things: `tree` in a form that `jax.jit` can take, and a list of the NNX objects
    in `tree`. In that form, NNX objects are replaced by their state, and leaves that JAX cannot
    trace are static."""
    objects: list[Any] = []
    if types := _nnx_types():
        leaves, structure = _leaves(tree, *types)
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, types)]
        if objects := [leaves[position] for position in positions]:
            graph, state = sys.modules["flax.nnx"].split(objects)
            for number, position in enumerate(positions):
                leaves[position] = _Split(state.get(number), number, None if number else graph)
            tree = structure.unflatten(leaves)
    return _freeze(tree, TRACEABLE_TYPES), objects


def _freeze(tree: Any, traceable: tuple[type, ...]) -> Any:
    """Makes each leaf of `tree` static, unless it is an array or has one of the `traceable`
    types."""
    modules = _equinox_types() if traceable is TRACEABLE_TYPES else ()

    def freeze(leaf: Any) -> Any:
        if isinstance(leaf, modules):  # Python numbers in a module are its configuration.
            return _freeze(leaf, ARRAY_TYPES)
        if isinstance(leaf, Token):
            return _FreshToken()
        if isinstance(leaf, traceable) or hasattr(leaf, "aval"):
            return leaf
        if hasattr(type(leaf), "__jax_array__"):  # a Keras variable, for one
            return leaf.__jax_array__()
        # Another library's array would go stale as a static value. JAX will say what is wrong.
        return leaf if hasattr(type(leaf), "__array__") else _Static(leaf, type(leaf))

    leaves, structure = _leaves(tree, *modules)
    return structure.unflatten(map(freeze, leaves))


def without_tokens(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that each JAX token in its result is replaced by a `_FreshToken`.
    `function` must come from `unpacking`."""

    def is_token(leaf: Any) -> bool:
        return isinstance(getattr(leaf, "aval", None), AbstractToken)

    @functools.wraps(function)
    def packed(*args: Any, **kwargs: Any) -> Any:
        outcome = function(*args, **kwargs)
        if not any(map(is_token, jax.tree.leaves(outcome))):
            return outcome
        outcome = jax.tree.map(lambda leaf: _FreshToken() if is_token(leaf) else leaf, outcome)
        return outcome if isinstance(outcome, PackedResult) else PackedResult(outcome)

    return packed


def thaw(tree: Any, keeps_values: bool = True) -> Any:
    """Restores the leaves that `pack` made static. If `keeps_values` is false, they become
    `None`."""

    def thawed(leaf: _Static | _FreshToken) -> Any:
        if not keeps_values:
            return None
        return leaf.value if isinstance(leaf, _Static) else jax.lax.create_token()

    leaves, structure = _leaves(tree, _Static, _FreshToken)
    if not any(isinstance(leaf, _Static | _FreshToken) for leaf in leaves):
        return tree
    return structure.unflatten(
        thawed(x) if isinstance(x, _Static | _FreshToken) else x for x in leaves
    )


def unpacking(
    function: Callable[..., Any], dynamic: Callable[..., Any], kept: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps `function` so that it takes arguments in the form that `pack` gives, and packs its
    result.

    `dynamic(args, kwargs)` returns the arguments that are not static, and `kept(args, kwargs)`
    those of them that are not donated.
    """

    @functools.wraps(function)
    def unpacked(*args: Any, **kwargs: Any) -> Any:
        positions = {id(x): i for i, x in enumerate(jax.tree.leaves(dynamic(args, kwargs)))}
        leaves, structure = _leaves(thaw((args, kwargs)), _Split)
        splits = [leaf for leaf in leaves if isinstance(leaf, _Split)]
        if not splits:
            result = function(*thaw(args), **thaw(kwargs))
            packed, returned = _pack_result(result)
            if not returned:
                is_plain = len(jax.tree.leaves(packed)) == len(jax.tree.leaves(result))
                return result if is_plain else PackedResult(packed)
            graph, state = sys.modules["flax.nnx"].split(returned)
            return PackedResult(_with_state(packed, state, 0), graph=graph)

        def run(objects: list[Any]) -> Any:
            args, kwargs = structure.unflatten(
                objects[x.position] if isinstance(x, _Split) else x for x in leaves
            )
            return function(*args, **kwargs)

        donated = positions.keys() - map(id, jax.tree.leaves(kept(args, kwargs)))
        return _run_on_objects(run, splits, positions, donated)

    return unpacked


def _run_on_objects(
    run: Callable[[list[Any]], Any],
    splits: list[_Split],
    positions: dict[int, int],
    donated: set[int],
) -> PackedResult:
    """Rebuilds the NNX objects from `splits`, and calls `run` on them. Packs the result together
    with the changes that `run` made to the objects. `donated` has the ids of the donated leaves."""
    nnx = sys.modules["flax.nnx"]
    state = nnx.State({split.position: split.state for split in splits if split.state is not None})
    before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}
    with nnx.update_context(_TAG):
        objects = _merge(*_split(nnx.merge(splits[0].graph, state, copy=True)), inner=True)
        packed, returned = _pack_result(run(objects))
        is_reshaped = bool(returned) or nnx.graphdef(objects) != splits[0].graph
        graph, state = _split(objects + returned)
        _merge(graph, state, inner=False)

    # Return only the state that is needed, since returning an unchanged array would copy it.
    changes, sources = [], list[int | None]()
    for path, value in nnx.to_flat_state(state):
        old, new = before.get(path, []), jax.tree.leaves(value)
        ids = list(map(id, old))
        is_needed = is_reshaped or donated.intersection(ids) or ids != list(map(id, new))
        if path[0] < len(objects) and is_needed:
            changes.append((path, value))
            is_same_form = len(old) == len(new)
            sources += [positions.get(id(x)) for x in old] if is_same_form else [None] * len(new)
    result = _with_state(packed, state, len(objects))
    return PackedResult(
        result, nnx.from_flat_state(changes), tuple(sources), graph if is_reshaped else None
    )


def _split(objects: list[Any]) -> tuple[Any, Any]:
    with sys.modules["flax.nnx"].split_context(_TAG) as context:
        return context.split(objects)


def _merge(graph: Any, state: Any, inner: bool) -> list[Any]:
    with sys.modules["flax.nnx"].merge_context(_TAG, inner) as context:
        return context.merge(graph, state)


def _pack_result(result: Any) -> tuple[Any, list[Any]]:
    """Returns two things: `result` with each NNX object replaced by an empty `_Split`, and a list
    of those objects.

    Strings, and an Equinox module's leaves that are not arrays, are made static. No other leaf is,
    since it could hide a tracer.
    """
    types, modules = _nnx_types(), _equinox_types()
    leaves, structure = _leaves(result, *types, *modules)
    objects: list[Any] = []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, types):
            leaves[position] = _Split(None, len(objects), None)
            objects.append(leaf)
        elif isinstance(leaf, (str, *modules)):
            leaves[position] = _freeze(leaf, TRACEABLE_TYPES)
    return structure.unflatten(leaves), objects


def _with_state(packed: Any, state: Any, offset: int) -> Any:
    def filled(split: _Split) -> _Split:
        return _Split(state.get(offset + split.position), offset + split.position, None)

    leaves, structure = _leaves(packed, _Split)
    return structure.unflatten(filled(x) if isinstance(x, _Split) else x for x in leaves)


def finish(outcome: Any, objects: list[Any]) -> Any:
    """Returns the function's own result from its packed `outcome`. It also updates the NNX
    `objects` with the changes that the function made to them."""
    if not isinstance(outcome, PackedResult):
        return outcome
    states = dict(outcome.changes or {})
    if outcome.graph is None:
        for position, state in states.items():
            sys.modules["flax.nnx"].update(objects[position], state)
        return thaw(outcome.result)
    nnx = sys.modules["flax.nnx"]
    leaves, structure = _leaves(thaw(outcome.result), _Split)
    states |= {x.position: x.state for x in leaves if isinstance(x, _Split) and x.state is not None}
    with nnx.update_context(_TAG):
        _merge(*_split(objects), inner=True)
        merged = _merge(outcome.graph, nnx.State(states), inner=False)
    return structure.unflatten(merged[x.position] if isinstance(x, _Split) else x for x in leaves)


def result_of(outcome: Any) -> Any:
    """Unpacks a `PackedResult` of `ShapeDtypeStruct`s, for `eval_shape`. Unlike `finish`, it leaves
    the caller's NNX objects unchanged, and returns copies of them."""
    if not isinstance(outcome, PackedResult):
        return outcome
    leaves, structure = _leaves(thaw(outcome.result), _Split)
    if not any(isinstance(leaf, _Split) for leaf in leaves):
        return structure.unflatten(leaves)
    nnx, states = sys.modules["flax.nnx"], dict(outcome.changes or {})
    states |= {x.position: x.state for x in leaves if isinstance(x, _Split) and x.state is not None}
    merged = nnx.merge(outcome.graph, nnx.State(states))
    return structure.unflatten(merged[x.position] if isinstance(x, _Split) else x for x in leaves)


def as_given(packed: Any) -> Any:
    """Undoes the packing in a tree of shardings, so that it matches the user's own pytree."""
    leaves, structure = _leaves(
        packed.result if isinstance(packed, PackedResult) else packed, _Split
    )
    tree = structure.unflatten(x.state if isinstance(x, _Split) else x for x in leaves)
    return thaw(tree, keeps_values=False)


def place(args: tuple[Any, ...], shardings: tuple[Any, ...]) -> tuple[Any, ...]:
    """Moves each of `args` to the matching pytree in `shardings`. The entry for a static argument
    is `None`. NNX objects are updated in place."""
    packed, objects = pack([None if s is None else arg for arg, s in zip(args, shardings)])
    arrays, structure = _leaves(packed)
    targets = jax.tree.leaves(shardings)
    if len(arrays) != len(targets):
        raise ValueError(f"These arguments hold {len(arrays)} arrays; the plan's, {len(targets)}.")
    leaves, structure = _leaves(structure.unflatten(place_all(arrays, targets)), _Split)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, _Split):
            leaves[position] = objects[leaf.position]
            sys.modules["flax.nnx"].update(leaves[position], leaf.state or {})
    placed = thaw(structure.unflatten(leaves))
    return tuple(arg if s is None else new for arg, new, s in zip(args, placed, shardings))
