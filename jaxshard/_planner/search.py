"""Solves for each mesh that might win, and keeps the best.

Meshes of one and two axes are all tried, but each only until its lower bound reaches the best
time so far. A third axis multiplies the strategies, so it is tried only as a refinement of the
winner, and only if there is enough left to gain.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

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


@dataclass(frozen=True)
class MeshSearch:
    model: Model
    topology: Topology
    fixed_mesh: MeshLayout | None
    report: Callable[[str], None]
    is_squeezed: bool = False
    """Whether the compiler is told the budget, and so takes less slack."""

    def fastest(self, budget: float, limits: Limits) -> Outcome:
        """The fastest plan that fits; or if none does, the leanest."""
        best = self._best_that_fits(budget, limits)
        if best is not None:
            return best
        if not self.is_squeezed and COMPILERS[self.topology.hardware.platform].squeezed_slack:
            return replace(self, is_squeezed=True).fastest(budget, limits)
        lean = self._leanest(replace(limits, deadline=math.inf))
        if lean.solution.peak > budget:
            return lean
        return replace(
            lean, solution=solve(lean.problem, budget, limits, start=lean.solution.choices)
        )

    def _best_that_fits(self, budget: float, limits: Limits) -> Outcome | None:
        best: Outcome | None = None
        bound, prices = math.inf, None
        for mesh in self._meshes(lambda: best):  # noqa: B023  It is meant to see the latest.
            if best is not None and limits.seconds_left() <= 0:
                bound = min(bound, best.problem.costs.floor())
                break
            pricing, problem = self._price(mesh, "solving for")
            if problem.least_peak() > budget:
                continue
            cutoff = best.solution.cost * (1 - _WORTH_A_MESH) if best else math.inf
            solution = solve(problem, budget, limits, cutoff=cutoff, prices=prices)
            bound = min(bound, solution.bound)
            if solution.peak <= budget and solution.cost < cutoff:
                best, prices = Outcome(mesh, pricing, problem, solution), solution.prices
        if best is None:
            return None
        timed_out = limits.seconds_left() <= 0
        return replace(best, solution=replace(best.solution, bound=bound, timed_out=timed_out))

    def _leanest(self, limits: Limits) -> Outcome:
        """This takes no budget and no deadline, so the peak that it finds can always be met."""
        best: Outcome | None = None
        for mesh in self._meshes(lambda: None):
            pricing, problem = self._price(mesh, "finding the least memory on")
            if best is None or problem.least_peak() < best.solution.peak:
                solution = solve(problem, 0, limits)
                if best is None or solution.peak < best.solution.peak:
                    best = Outcome(mesh, pricing, problem, solution)
        assert best is not None
        return best

    def _meshes(self, leader: Callable[[], Outcome | None]) -> Iterator[MeshLayout]:
        if self.fixed_mesh is not None:
            yield self.fixed_mesh
            return
        yield from self.topology.meshes(1)
        yield from self.topology.meshes(2)
        best = leader()
        if best is None or _overhead(best) < _WORTH_REFINING:
            return
        if len(best.mesh.sizes) == 2:
            yield best.mesh.reversed()
        yield from itertools.islice(self.topology.refinements(best.mesh), _MOST_REFINEMENTS)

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
