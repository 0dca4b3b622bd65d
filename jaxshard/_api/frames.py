"""`Frame`: what other functions have already fixed about a function's plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxshard._machine.topology import LogicalMesh
from jaxshard._program.graph import Spec
from jaxshard._program.program import Leaf, Program, reconciled
from jaxshard._search.target import Target

Layouts = tuple[tuple[int, Spec], ...]
"""Pairs of an array's position among a function's flat arguments or results, and its sharding."""


class Frame(NamedTuple):
    """A mesh, and the shardings on it of the arrays that a function shares with others."""

    mesh: LogicalMesh
    arguments: Layouts
    results: Layouts


def framed(frame: Frame, program: Program, target: Target) -> tuple[Program, Target]:
    """Returns `program` with the frame's arrays pinned, and `target` with the frame's mesh. The
    user's own pins win."""

    def pinned(leaves: Sequence[Leaf], layouts: Layouts) -> tuple[Leaf, ...]:
        pins = dict(layouts)
        return tuple(
            replace(leaf, pin=pins[position]) if position in pins and leaf.pin is None else leaf
            for position, leaf in enumerate(leaves)
        )

    arguments = pinned(program.arguments, frame.arguments)
    program = replace(program, arguments=arguments, results=pinned(program.results, frame.results))
    target = replace(target, named_mesh=target.mesh(frame.mesh), absent_order=frame.mesh.order)
    return reconciled(program), target
