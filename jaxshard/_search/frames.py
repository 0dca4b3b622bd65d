"""`Frame`: what other functions have already fixed about a function's plan."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxshard._machine.topology import LogicalMesh
from jaxshard._program.graph import Spec
from jaxshard._program.program import Leaf, Program, reconciled

from .target import Target


class Fixed(NamedTuple):
    """An argument or a result whose sharding other functions rely on."""

    path: str
    layout: Spec
    name: str = ""
    """The array's name in the whole job, which is the same in every function that has it."""
    is_moved: bool = False
    """Whether the array is kept in another sharding, and moved to `layout` for many calls."""
    is_padded: bool = False
    """Whether `layout` holds even though it does not divide the array."""


class Frame(NamedTuple):
    """A mesh, the shardings on it of the arrays that a function shares with others, and the
    function's part in their job."""

    mesh: LogicalMesh
    arguments: tuple[Fixed, ...]
    results: tuple[Fixed, ...]
    runs: float = 1
    waiting_bytes: int = 0
    """The memory that the other functions' state takes on each device while this one runs."""
    move_seconds: float = 0
    """The time that the job spends on moving this function's arguments."""

    def applied(self, program: Program, target: Target) -> tuple[Program, Target]:
        """Returns `program` with the frame's arrays pinned, and `target` with the frame's mesh. The
        user's own pins win."""
        arguments = self._pinned(program.arguments, self.arguments)
        results = self._pinned(program.results, self.results)
        target = replace(target, named_mesh=target.mesh(self.mesh), absent_order=self.mesh.order)
        return reconciled(replace(program, arguments=arguments, results=results)), target

    def _pinned(self, leaves: Sequence[Leaf], fixed: Sequence[Fixed]) -> tuple[Leaf, ...]:
        by_path = {(each.path, len(each.layout)): each for each in fixed}

        def pinned(leaf: Leaf) -> Leaf:
            own = by_path.get((leaf.path, len(leaf.shape)))
            if own is None or leaf.pin is not None:
                return leaf
            even = tuple(map(self._dividing, own.layout, leaf.shape))
            return replace(leaf, pin=own.layout if own.is_padded else even)

        return tuple(map(pinned, leaves))

    def _dividing(self, axes: tuple[str, ...], size: int) -> tuple[str, ...]:
        """The leading `axes` that divide `size`. A cache for a smaller batch may need fewer, and
        every function that has that cache then drops the same ones."""
        sizes = dict(zip(self.mesh.names, self.mesh.sizes))
        ways = itertools.accumulate((sizes[name] for name in axes), operator.mul)
        return tuple(name for name, count in zip(axes, ways) if size % count == 0)
