"""The ILP that chooses which residuals to keep, which to offload, and which to recompute."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array

from jaxshard._program.annotations import Retention
from jaxshard._program.equations import variables
from jaxshard._program.residuals.candidates import Candidates, Residuals
from jaxshard._solver.highs import Branching, run_highs

from ..costs.communication import LEAST_EXPOSED
from .prices import Prices, unsharded_prices

_BRANCHING = Branching(relative_gap=1e-3, nodes=200)
_OVERFLOW_PRICE = 1e4
"""To overflow by all that could be kept costs this many times as much as all the other choices."""
_PASSES = 1, 2
"""The lengths of the forward and the backward pass, each of which hides its own transfers."""


class Room(NamedTuple):
    """Bytes on each device, and what may be done to stay within them."""

    device: float
    host: float
    may_recompute: bool

    @property
    def has_choice(self) -> bool:
        return self.may_recompute or self.host > 0


def leanest_choice(residuals: Residuals, room: Room) -> Retention:
    """The choice that keeps the least on the devices. `room` is that of all the devices."""
    if not residuals.candidates:
        return Retention()
    return RetentionProblem(residuals, unsharded_prices(residuals)).solve(room) or Retention()


class RetentionProblem:
    """A *job* is one run of an equation, to recompute some of its results."""

    def __init__(self, residuals: Candidates, prices: Prices) -> None:
        self._residuals, self._prices, candidates = residuals, prices, residuals.candidates
        numbers = {each.var: number for number, each in enumerate(candidates)}
        jobs: dict[tuple, int] = {}
        made = [
            (number, jobs.setdefault((each.maker, each.is_light), len(jobs)))
            for number, each in enumerate(candidates)
            if each.can_recompute
        ]
        read = [
            (job, numbers[var])
            for (maker, _), job in jobs.items()
            for var in variables(maker.invars)
            if var in numbers
        ]
        shape = len(candidates), len(jobs) + 1  # CVXPY has no empty variables.
        self._makes, self._reads = _matrix(made, shape), _matrix(read, shape[::-1])
        self._job_seconds = np.zeros(shape[1])
        for number, job in made:
            self._job_seconds[job] = prices.recompute_seconds[number]
        segments = [(each.segment, number) for number, each in enumerate(candidates)]
        self._sends = _matrix(segments, (len(prices.windows), shape[0])) * prices.transfer_seconds

    def solve(self, room: Room, seconds: float = math.inf) -> Retention | None:
        """The fastest choice that fits; or if none does, the fastest of those that overflow least.
        `None` if the time runs out before there is any."""
        import cvxpy as cp  # It takes a second to import, and a saved plan never needs it.

        candidates, prices = self._residuals.candidates, self._prices
        keep, offload = (cp.Variable(len(candidates), boolean=True) for _ in range(2))
        run = cp.Variable(len(self._job_seconds), boolean=True)
        overflow = cp.Variable(nonneg=True)
        is_had = keep + offload + self._makes @ run

        # HiGHS's tolerances are absolute, so the bytes add up to 1, and the seconds to 1000.
        held = prices.bytes * [each.copies for each in candidates]
        unit = held.sum() or 1
        total = prices.hold_seconds.sum() + prices.transfer_seconds.sum() + self._job_seconds.sum()
        idle, others = prices.memory_rows(candidates)
        constraints = [
            is_had >= [each.is_residual for each in candidates],
            run <= room.may_recompute,
            offload <= [each.can_offload and room.host > 0 for each in candidates],
            held / unit @ offload <= np.clip((room.host - prices.host_others) / unit, 0, 1),
            (idle * held / unit) @ keep <= (room.device - others) / unit + overflow,
        ]
        if self._reads.nnz:  # CVXPY has no empty expressions.
            constraints.append(is_had[self._reads.col] >= run[self._reads.row])
        cost = self._seconds(keep, offload, run, cp.maximum) / (total or 1)
        program = cp.Problem(cp.Minimize(1000 * (cost + _OVERFLOW_PRICE * overflow)), constraints)
        if not run_highs(program, seconds, _BRANCHING) or keep.value is None:
            return None
        dropped = set(np.flatnonzero(keep.value + offload.value < 0.5).tolist())
        wanted = self._residuals.wanted(dropped)
        offloaded = (number for number in wanted if offload.value[number] > 0.5)
        return Retention(tuple(number for number in wanted if number in dropped), tuple(offloaded))

    def seconds(self, retention: Retention) -> float:
        """The part of the step's time that `retention` decides."""
        numbers = np.arange(len(self._residuals.candidates))
        chosen = self._residuals.kept(retention), retention.offloaded, retention.recomputed
        keep, offload, recompute = (1.0 * np.isin(numbers, own) for own in chosen)
        return float(self._seconds(keep, offload, recompute @ self._makes > 0, np.maximum))

    def _seconds(self, keep: Any, offload: Any, run: Any, maximum: Any) -> Any:
        """Transfers cost the time by which they outlast the compute of their segment."""
        busy, windows = self._sends @ offload, self._prices.windows
        waits = sum(maximum(busy - n * windows, LEAST_EXPOSED * busy).sum() for n in _PASSES)
        return self._prices.hold_seconds @ (keep + offload) + self._job_seconds @ run + waits


def _matrix(ones: list[tuple[int, int]], shape: tuple[int, int]) -> Any:
    return coo_array((np.ones(len(ones)), np.array(ones, int).reshape(-1, 2).T), shape)
