"""Solves for each mesh that might win, and keeps the best.

Meshes of one and two axes are all tried, but each only until its lower bound reaches the best
time so far. A third axis multiplies the strategies, so it is tried only as a refinement of the
winner, and only if there is enough left to gain.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from .._costs.pricing import Pricing
from .._machine.compilers import COMPILERS
from .._machine.meshes import MeshLayout, Topology
from .._model.build import Model
from .._solver.limits import Limits
from .._solver.problem import Problem
from .._solver.search import Solution, solve

_WORTH_A_MESH = 0.002
"""The share of the step that a later, and so more intricate, mesh must save."""
_WORTH_REFINING = 0.05
"""The share of the step that must be overhead for a third axis to be tried."""
_MOST_REFINEMENTS = 2


@dataclass(frozen=True)
class Outcome:
    mesh: MeshLayout
    pricing: Pricing
    problem: Problem
    solution: Solution


class _Standings(NamedTuple):
    leader: Outcome | None = None
    bound: float = math.inf
    """Over all the meshes tried."""


@dataclass(frozen=True)
class MeshSearch:
    model: Model
    topology: Topology
    fixed_mesh: MeshLayout | None
    report: Callable[[str], None]
    is_squeezed: bool = False
    """Whether the compiler is told the budget, and so takes less slack."""
    may_squeeze: bool = True

    def fastest(self, budget: float, limits: Limits) -> Outcome:
        """The fastest plan that fits; or if none does, the leanest."""
        standings = self._race(self._coarse_meshes(), _Standings(), budget, limits)
        if standings.leader is not None:
            standings = self._race(self._finer_meshes(standings.leader), standings, budget, limits)
        best = standings.leader
        if best is None:
            compiler = COMPILERS[self.topology.hardware.platform]
            if self.may_squeeze and not self.is_squeezed and compiler.squeezed_slack:
                return replace(self, is_squeezed=True).fastest(budget, limits)
            best = self._leanest(replace(limits, deadline=math.inf))
            if best.solution.peak > budget:
                return best
            solution = solve(best.problem, budget, limits, start=best.solution.choices)
            best = replace(best, solution=solution)
        bound, timed_out = min(standings.bound, best.solution.bound), limits.seconds_left() <= 0
        return replace(best, solution=replace(best.solution, bound=bound, timed_out=timed_out))

    def least_bytes(self) -> float:
        """A quick bound: the peak if every buffer could be at its smallest."""
        problems = (self._price(mesh, "bounding memory on")[1] for mesh in self._coarse_meshes())
        return min(problem.least_peak() for problem in problems)

    def _race(
        self, meshes: list[MeshLayout], standings: _Standings, budget: float, limits: Limits
    ) -> _Standings:
        leader, bound = standings
        for mesh in meshes:
            if leader is not None and limits.seconds_left() <= 0:
                # No mesh can do much better than the bare compute of another.
                return _Standings(leader, min(bound, leader.problem.costs.floor()))
            pricing, problem = self._price(mesh, "solving for")
            if problem.least_peak() > budget:
                continue
            cutoff = leader.solution.cost * (1 - _WORTH_A_MESH) if leader else math.inf
            prices = leader.solution.prices if leader else None
            solution = solve(problem, budget, limits, cutoff=cutoff, prices=prices)
            bound = min(bound, solution.bound)
            if solution.peak <= budget and solution.cost < cutoff:
                leader = Outcome(mesh, pricing, problem, solution)
        return _Standings(leader, bound)

    def _leanest(self, limits: Limits) -> Outcome:
        """This takes no budget and no deadline, so the peak that it finds can always be met."""
        outcomes: list[Outcome] = []
        for mesh in self._coarse_meshes():
            pricing, problem = self._price(mesh, "finding the least memory on")
            if all(problem.least_peak() < other.solution.peak for other in outcomes):
                outcomes.append(Outcome(mesh, pricing, problem, solve(problem, 0, limits)))
        return min(outcomes, key=lambda outcome: outcome.solution.peak)

    def _coarse_meshes(self) -> list[MeshLayout]:
        if self.fixed_mesh is not None:
            return [self.fixed_mesh]
        return self.topology.meshes(1) + self.topology.meshes(2)

    def _finer_meshes(self, leader: Outcome) -> list[MeshLayout]:
        if self.fixed_mesh is not None or _overhead(leader) < _WORTH_REFINING:
            return []
        swapped = [leader.mesh.reversed()] if len(leader.mesh.sizes) == 2 else []
        return swapped + self.topology.refinements(leader.mesh)[:_MOST_REFINEMENTS]

    def _price(self, mesh: MeshLayout, activity: str) -> tuple[Pricing, Problem]:
        self.report(f"{activity} the mesh {mesh}")
        axes = _axis_order(self.model, mesh)
        pricing = Pricing(
            self.model.demands, axes, self.topology.network(mesh, axes), self.is_squeezed
        )
        return pricing, pricing.problem()


def _overhead(outcome: Outcome) -> float:
    return 1 - outcome.problem.costs.floor() / outcome.solution.cost if outcome.solution.cost else 0


def _axis_order(model: Model, mesh: MeshLayout) -> tuple[str, ...]:
    """The axes that split anything, major first: as in the mesh, unless the user's pins differ."""
    names = [name for name, size in zip(mesh.names, mesh.sizes) if size > 1]
    pinned = {axes for space in model.demands.spaces for axes in space.pin or () if axes}
    stacks = sorted([name for name in axes if name in names] for axes in pinned)
    if all(stack == sorted(stack, key=names.index) for stack in stacks):
        return tuple(names)
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(names, ()))
    for stack in stacks:
        for major, minor in itertools.pairwise(stack):
            sorter.add(minor, major)
    try:
        return tuple(sorter.static_order())
    except CycleError:
        return tuple(names)  # XLA will permute to and from the pins that disagree.
