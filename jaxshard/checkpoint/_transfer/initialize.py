"""Runs an init function so that its arrays are born sharded."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from ..._compiled.memory import fullest_buffers
from ..._compiled.module import Module
from ..._errors import warn
from ..._executor.staged import StagedArray, StagedSharding
from ..._executor.transfers import absent, as_keys, is_key
from ..._units import format_bytes
from .stages import Stages
from .trees import abstract, flatten, is_array, shardings_of

_LARGE_BYTES = 2**20


def initialize(function: Callable[..., Any], shardings: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, with each array made in its sharding and never whole.

    Args:
        function: Makes a pytree, such as parameters and optimizer state, with JAX.
        shardings: Such as `plan.in_shardings[:2]`, of a pipeline too. One may stand for a subtree.
        *args: Small values, such as a PRNG key, that are equal in all processes.
    """
    seen: list[Any] = []

    def traced() -> list[Any]:
        seen.extend(flatten(function(*args, **kwargs)))
        return [leaf for leaf in seen[1] if is_array(leaf)]

    with jax.set_mesh(None):
        jaxpr, (keys, leaves, structure) = jax.make_jaxpr(traced)(), seen
        names = [key for key, leaf in zip(keys, leaves) if is_array(leaf)]
        targets = shardings_of(names, jaxpr.out_avals, shardings)
        for kind, target in zip(jaxpr.out_avals, targets):
            abstract(kind, target)  # This checks that they suit each other.
        made = _Maker(jaxpr, targets).arrays()
    return structure.unflatten(next(made) if is_array(leaf) else leaf for leaf in leaves)


class _Maker:
    """One program runs on each set of devices, and the compiler drops what it does not return."""

    def __init__(self, jaxpr: Any, targets: Sequence[Any]) -> None:
        self._make, self._kinds, self._targets = jaxpr_as_fun(jaxpr), jaxpr.out_avals, targets

    def arrays(self) -> Any:
        groups = defaultdict(list)
        for position, target in enumerate(self._targets):
            groups[
                None if isinstance(target, StagedSharding) else getattr(target, "mesh", target)
            ].append(position)
        made: dict[int, Any] = {}
        for place, positions in groups.items():
            made.update(zip(positions, (self._staged if place is None else self._plain)(positions)))
        return (made[position] for position in sorted(made))

    def _plain(self, positions: list[int]) -> list[Any]:
        targets = [self._targets[position] for position in positions]
        if not targets[0].addressable_devices:
            return [absent(self._kinds[i], self._targets[i]) for i in positions]
        split = [i for i in positions if not self._targets[i].is_fully_replicated]
        return self._run(lambda arrays: [arrays[i] for i in positions], targets, split)

    def _staged(self, positions: list[int]) -> list[Any]:
        stages, targets = Stages(self._targets), [self._targets[i] for i in positions]

        def bundled(arrays: list[Any]) -> list[Any]:
            stacks = (
                jax.random.key_data(x) if is_key(x) else x for x in (arrays[i] for i in positions)
            )
            return list(map(stages.bundled, stacks, targets))

        ranks = [self._kinds[i].ndim for i in positions]
        shardings = [
            [b.sharding for b in stages.bundles(t, rank)] for t, rank in zip(targets, ranks)
        ]
        staged = map(stages.unbundled, self._run(bundled, shardings, positions), targets)
        return [
            StagedArray(tuple(as_keys(p, kind.dtype) for p in x.pieces), x.axis)
            if is_key(kind)
            else x
            for x, kind in zip(staged, (self._kinds[i] for i in positions))
        ]

    def _run(self, select: Callable[[list[Any]], Any], shardings: Any, split: list[int]) -> Any:
        compiled = jax.jit(lambda: select(self._make()), out_shardings=shardings).lower().compile()
        sizes = [math.prod(kind.shape) * kind.dtype.itemsize for kind in self._kinds]
        whole = max((sizes[i] for i in split), default=0)
        results = max((sizes[i] for i, t in enumerate(self._targets) if i not in split), default=0)
        largest = max(
            fullest_buffers(Module(compiled)), key=lambda buffer: buffer.bytes, default=None
        )
        if largest and whole >= _LARGE_BYTES and largest.bytes >= whole and largest.bytes > results:
            warn(
                f"The compiler cannot shard {largest.name} at {largest.source}, so "
                f"initialising holds {format_bytes(largest.bytes)} of it on each device."
            )
        return compiled()
