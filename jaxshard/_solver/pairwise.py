"""Minimises node and edge costs, with no regard to memory."""

import math

import numpy as np

from .eliminate import eliminate
from .ilp import IntegerProgram
from .limits import Limits
from .messages import rank
from .problem import Candidates, Choices, Costs

_FIRST_WIDTH = 4


def minimize(costs: Costs, limits: Limits, cutoff: float = math.inf) -> tuple[Choices, float]:
    """Returns choices and a lower bound. Makes no effort once the bound reaches `cutoff`."""
    reduction = eliminate(costs)
    core, constant = reduction.core, reduction.constant
    ranking = rank(core, limits, cutoff - constant)
    best, bound = ranking.guess, ranking.bound
    cost, floor = core.total(best), costs.floor() - constant

    # The ILP sees each node's best few choices, then twice as many, while that still helps.
    width, previous = _FIRST_WIDTH, math.inf
    while bound < cutoff - constant and not limits.is_closed(cost, bound, floor):
        candidates, is_complete = ranking.shortlist(width, cost, best[:, None])
        size = core.variables(candidates)
        has_stalled = limits.is_closed(previous, cost, floor) and size > limits.variables / 10
        if width > _FIRST_WIDTH and (size > limits.variables or has_stalled):
            break
        choices, shortlist_bound = _solve(core, candidates, cost, floor, limits)
        previous = cost if width > _FIRST_WIDTH else math.inf
        if choices is not None and core.total(choices) < cost:
            best, cost = choices, core.total(choices)
        if is_complete:
            bound = max(bound, min(shortlist_bound, cost))
        if is_complete or limits.seconds_left() <= 0:
            break
        width *= 2
    return reduction.expand(best), bound + constant


def _solve(
    costs: Costs, candidates: Candidates, ceiling: float, floor: float, limits: Limits
) -> tuple[Choices | None, float]:
    """The relaxation is mostly integral, so branch first on the few nodes where it is not."""
    program = IntegerProgram(costs, candidates, ceiling=ceiling)
    relaxed = program.relax(limits)
    if relaxed is None:
        return None, -math.inf
    found, bound = [program.rounded(relaxed)], relaxed.bound
    for open_choices in (program.undecided(relaxed), candidates):
        cost = min(ceiling, *map(costs.total, found))
        if limits.is_closed(cost, bound, floor):
            break
        program = IntegerProgram(costs, open_choices, ceiling=cost)
        if answer := program.solve(limits):
            found.append(program.rounded(answer))
            bound = max(bound, answer.bound) if open_choices is candidates else bound
    return found[int(np.argmin([costs.total(choices) for choices in found]))], bound
