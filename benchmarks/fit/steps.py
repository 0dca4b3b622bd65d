"""Fits figures to whole steps: the TPU compiler's estimates, and runs on real hardware."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq, least_squares, minimize_scalar

from jaxshard._machine.record import Calibration
from jaxshard._sharding.costs.compute import ComputeCosts
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.spans import span_cost

from .programs import Recorded

_OUTLIER = 0.2
"""A program that is further off than this has a cause of its own, and weighs less."""
_BEST_MATMUL = 0.95
_MEMORY_MARGIN = 1.05
"""Too low a figure for memory costs more than too high a one."""


def by_the_compiler(recipes: Sequence[Recorded], start: Calibration) -> Calibration:
    """The figures with which the recipes' compute is nearest to the compiler's own estimates."""
    solved = [(recipe.decisions(start), recipe.record["compute_ms"] / 1e3) for recipe in recipes]

    def with_figures(figures: np.ndarray) -> Calibration:
        matmul, memory, fft, nanoseconds = figures.tolist()
        return replace(
            start,
            matmul_efficiency=matmul,
            memory_efficiency=memory,
            fft_efficiency=fft,
            lookup_seconds=nanoseconds / 1e9,
        )

    def errors(figures: np.ndarray) -> list[float]:
        calibration = with_figures(figures)
        return [math.log(_compute_seconds(d, calibration) / seconds) for d, seconds in solved]

    fit = least_squares(
        errors,
        x0=[0.8, 0.7, 0.3, 5],
        bounds=([0.1, 0.1, 0.01, 0], [_BEST_MATMUL, 1, 1, 100]),
        x_scale="jac",
        loss="cauchy",
        f_scale=_OUTLIER,
    )
    return with_figures(fit.x.round(2))


def _compute_seconds(decisions: Decisions, calibration: Calibration) -> float:
    hardware = replace(decisions.mesh_costs.network.hardware, _calibration=calibration)
    costs = ComputeCosts(decisions.mesh_costs.strategies, hardware)
    tables = costs.seconds(decisions.model.totals.work)
    return sum(table[decisions.assignment[group]] for group, table in tables)


def time_ratio(run: Recorded, calibration: Calibration) -> float:
    """The predicted time over the recorded one."""
    seconds = span_cost(run.decisions(calibration), range(len(run.graph.ops)), {}).seconds
    return seconds * 1e3 / run.record["step_ms"]


class SustainedRate:
    """The share of the matrix rate that a chip holds for a whole step. Its clock falls under load,
    so this is less than a lone matmul reaches."""

    def __init__(self, runs: Sequence[Recorded], start: Calibration) -> None:
        self._shares = np.linspace(0.55, _BEST_MATMUL, 5)
        calibrations = [replace(start, matmul_efficiency=share) for share in self._shares]
        self._errors = {r.name: np.log([time_ratio(r, c) for c in calibrations]) for r in runs}

    def best(self, without: str | None = None) -> float | None:
        """`None` if no run is left to fit to."""
        if not (names := self._errors.keys() - {without}):
            return None
        fit = minimize_scalar(
            lambda share: sum(math.log(self.ratio(name, share)) ** 2 for name in names),
            bounds=self._shares[[0, -1]],
        )
        return round(float(fit.x), 2)

    def ratio(self, name: str, share: float) -> float:
        return math.exp(np.interp(share, self._shares, self._errors[name]))


def slack(programs: Sequence[tuple[Decisions, float]]) -> float:
    """The `Backend.slack` with which the peaks are a little over the compiler's, given in bytes."""

    def excess(slack: float) -> float:
        ratios = [_peak(decisions, slack) / peak for decisions, peak in programs]
        return float(np.mean(np.log(ratios))) - math.log(_MEMORY_MARGIN)

    return round(brentq(excess, 0.5, 3), 2)


def _peak(decisions: Decisions, slack: float) -> float:
    costs, solved = decisions.mesh_costs, decisions.solved
    own = max(1, costs.slack + slack - costs.compute.backend.slack)
    scales = [own / costs.slack if size.is_temporary else 1 for size in costs.totals.buffer_sizes]
    return solved.problem.profile(solved.problem.sizes(solved.solution.assignment) * scales).max()
