"""Tries two changes to a program's loops, each only where the plan so far shows that it may pay.

pieces          if the step does not fit, or fits only when squeezed (`_program/pieces.py`)
partial sums    if a loop sums gradients across devices on each trip (`_program/accumulation.py`)
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from jaxshard._program.accumulation import with_partial_sums
from jaxshard._program.annotations import Loops
from jaxshard._program.pieces import in_pieces
from jaxshard._program.program import Program
from jaxshard._sharding.repeated_sums import repeated_sums
from jaxshard._solver.limits import OutOfTime

from .planner import Planned

_PIECES = 4, 16
_WORTH_A_CHANGE = 0.01
"""The share of the time, or of the memory if neither plan fits, that a change must save."""


def with_loops(program: Program, loops: Loops) -> Program | None:
    """Returns `None` if the program has nothing that could be so changed."""
    jaxpr = program.jaxpr
    for change, count in zip((in_pieces, with_partial_sums), loops):
        if count > 1:
            with program.tracing():
                changed = change(jaxpr, count) if program.can_be_rewritten else None
            if changed is None:
                return None
            jaxpr = changed
    return replace(program, jaxpr=jaxpr)


def fastest_loops(planned: Callable[[Loops, bool], Planned | None]) -> Planned:
    """The fastest that fits, or else the leanest. `planned` is told if any has fitted already."""
    best = planned(Loops(), False)
    assert best is not None

    def better(loops: Loops, best: Planned) -> Planned:
        with contextlib.suppress(OutOfTime):
            if (rival := planned(loops, best.fits)) and _beats(rival, best):
                return rival
        return best

    for count in _PIECES:
        if best.fits and not best.decisions.mesh_costs.has_memory_limit:
            break
        if (rival := better(Loops(pieces=count), best)) is best:
            break
        best = rival
    if best.fits and (sums := repeated_sums(best.decisions)):
        plan = best.plan
        if sums.seconds > _WORTH_A_CHANGE * plan.step_seconds and sums.bytes < plan.memory_budget:
            best = better(plan._loops._replace(partial_sums=sums.ways), best)
    return best


def _beats(rival: Planned, best: Planned) -> bool:
    if rival.fits != best.fits:
        return rival.fits
    new, old = (p.plan.step_seconds if p.fits else p.plan.peak_bytes for p in (rival, best))
    return new < (1 - _WORTH_A_CHANGE) * old
