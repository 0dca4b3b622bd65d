"""Finds the cheapest choices whose memory stays within a budget at every time.

Memory rows exist only for the times at which some answer has overflowed. They are handled by
column generation. Putting a price on each row leaves a pairwise problem, whose optimum gives a
lower bound and adds its choices to a pool; the LP over the pool then gives better prices. At the
end the ILP picks from the pool, widened by the choices that came close.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from .ilp import Answer, IntegerProgram, Rows
from .limits import Limits
from .messages import rank
from .pairwise import minimize
from .problem import Candidates, Choices, Costs, Problem, Term

_MOST_ROUNDS = 25
_MOST_NEW_ROWS = 8
_DONORS = 3
_SCARCITY = 1e3
"""While nothing fits, all of memory is priced at this many times the cost."""


@dataclass(frozen=True)
class Solution:
    """If `peak` is over the budget nothing was found that fits, and this is the nearest."""

    choices: Choices
    cost: float
    peak: float
    bound: float
    """Nothing that fits is cheaper."""
    timed_out: bool
    prices: Mapping[int, float] = field(default_factory=dict)
    """The cost of a byte at each time when memory is short."""


def solve(
    problem: Problem,
    budget: float = math.inf,
    limits: Limits = Limits(),  # noqa: B008
    *,
    cutoff: float = math.inf,
    prices: Mapping[int, float] | None = None,
    start: Choices | None = None,
) -> Solution:
    """Solves `problem`, or gives up once it is clear that nothing is cheaper than `cutoff`.

    `prices`, from a similar problem, and `start`, any known choices, save rounds.
    """
    search = _Search(problem, budget, limits, cutoff)
    if start is not None:
        search.consider(start)
    prices = search.generate(dict(prices or {}))
    search.combine(prices)
    assert search.best is not None
    (_, _, cost), peak, choices = search.best
    bound = min(search.bound, cost) if peak <= budget else search.bound
    return Solution(choices, cost, peak, bound, limits.seconds_left() <= 0, prices)


class _Search:
    def __init__(self, problem: Problem, budget: float, limits: Limits, cutoff: float) -> None:
        self.problem, self.budget, self.limits, self.cutoff = problem, budget, limits, cutoff
        self.costs = problem.costs_within(budget) if budget < math.inf else problem.costs
        self.floor = self.bound = problem.costs.floor()
        self.pool: list[set[int]] = [set() for _ in problem.costs.nodes]
        self.rows: dict[int, np.ndarray] = {}
        self.best: tuple[tuple[bool, float, float], float, Choices] | None = None

    @property
    def cost(self) -> float:
        """Of the best answer that fits."""
        return self.best[0][2] if self.best and self.best[1] <= self.budget else math.inf

    def is_over(self) -> bool:
        is_closed = self.limits.is_closed(self.cost, self.bound, self.floor)
        return is_closed or self.bound >= self.cutoff or self.limits.seconds_left() <= 0

    def consider(self, choices: Choices) -> bool:
        """Checks `choices` at every time, and returns whether they brought anything new."""
        profile = self.problem.profile(self.problem.sizes(choices))
        cost, peak = self.problem.costs.total(choices), float(profile.max())
        merit = cost == math.inf, max(peak - self.budget, 0), cost
        if self.best is None or merit < self.best[0]:
            self.best = merit, peak, choices
        is_new = any(choice not in seen for seen, choice in zip(self.pool, choices.tolist()))
        for seen, choice in zip(self.pool, choices.tolist()):
            seen.add(choice)
        return self._add_rows(profile, self.budget) or is_new

    def _add_rows(self, profile: np.ndarray, limit: float) -> bool:
        """Adds the highest point of each stretch of the program, if no row is yet as high."""
        covered = max([limit, *profile[list(self.rows)]])
        stretches = np.array_split(np.arange(len(profile)), min(_MOST_NEW_ROWS, len(profile)))
        peaks = [int(times[profile[times].argmax()]) for times in stretches]
        new = [time for time in peaks if profile[time] > covered * (1 + 1e-9)]
        self.rows |= {time: self.problem.live_counts(time) for time in new}
        return bool(new)

    def generate(self, prices: dict[int, float]) -> dict[int, float]:
        """Fills the pool, and returns the prices that gave the best bound."""
        self.rows |= {time: self.problem.live_counts(time) for time in prices}
        best_prices, has_lean_start = prices, False
        for _ in range(_MOST_ROUNDS):
            priced, refund = self._priced(prices)
            choices, bound = minimize(
                priced, self.limits.rough() if prices else self.limits, self.cutoff + refund
            )
            if bound - refund > self.bound:
                self.bound, best_prices = bound - refund, prices
            if not self.consider(choices) or self.is_over():
                break
            if self.cost == math.inf and not has_lean_start:
                has_lean_start = True
                self._consider_lean()
            mixed_cost, next_prices = self._mix()
            if next_prices is None:
                break
            if self.limits.is_closed(mixed_cost, priced.total(choices) - refund, self.floor):
                break
            prices = next_prices
        return best_prices

    def _consider_lean(self) -> None:
        """Makes every buffer dear. Pricing only the known rows would just move the peak about."""
        assert self.best is not None
        (_, _, cost), peak, _ = self.best
        counts = np.bincount(self.problem.lifetimes[:, 2], minlength=len(self.problem.usages))
        dear = self._charged(counts * (_SCARCITY * (cost if 0 < cost < math.inf else 1) / peak))
        self.consider(minimize(dear, self.limits.rough())[0])

    def _priced(self, prices: Mapping[int, float]) -> tuple[Costs, float]:
        """The costs with memory paid for, and the worth of the budget, which is free."""
        if not prices:
            return self.costs, 0.0
        return self._charged(self._weights(prices)), sum(prices.values()) * self.budget

    def _weights(self, prices: Mapping[int, float]) -> np.ndarray:
        """The price of a byte of each usage."""
        return np.sum([price * self.rows[time] for time, price in prices.items()], axis=0)

    def _charged(self, weights: np.ndarray) -> Costs:
        charges = (Term(u.nodes, u.table * w) for u, w in zip(self.problem.usages, weights) if w)
        return self.costs.plus(charges)

    def _mix(self) -> tuple[float, dict[int, float] | None]:
        """The cost and the prices of the best fractional mix of the pool."""
        if not self.rows:
            return math.inf, None
        program = IntegerProgram(self.costs, self._candidates(), self.problem.usages)
        if answer := self._with_lazy_rows(program, program.relax):
            cost, prices = answer.cost, answer.prices
        elif answer := self._with_lazy_rows(program, program.relax, elastic=True):
            assert self.best is not None
            worth = _SCARCITY * (answer.cost or 1) / self.best[1]
            cost, prices = math.inf, answer.prices * (worth / (answer.prices.sum() or 1))
        else:
            return math.inf, None
        return cost, {time: float(price) for time, price in zip(self.rows, prices) if price > 0}

    def _with_lazy_rows(
        self,
        program: IntegerProgram,
        method: Callable[[Limits, Rows | None], Answer | None],
        elastic: bool = False,
    ) -> Answer | None:
        """Solves again, with more rows, for as long as the peak moves."""
        while True:
            counts = np.array(list(self.rows.values()))
            rows = program.memory_rows(counts, self.budget, elastic) if self.rows else None
            answer = method(self.limits, rows)
            if answer is None:
                return None
            profile = self.problem.profile(program.usage_matrix @ answer.values)
            if not self._add_rows(profile, self.budget):
                return answer

    def _candidates(self) -> Candidates:
        return [np.array(sorted(seen)) for seen in self.pool]

    def combine(self, prices: Mapping[int, float]) -> None:
        """Picks whole choices from the pool, then from ever wider shortlists."""
        if self.is_over() or not self.rows:
            return
        self._pick(self._candidates())
        self._explore(prices)
        if self.is_over():
            return
        priced, refund = self._priced(prices)
        ranking, width = rank(priced, self.limits), 2
        while not self.is_over():
            candidates, is_complete = ranking.shortlist(
                width, self.cost + refund, self._candidates()
            )
            if self.problem.costs.variables(candidates) > self.limits.variables:
                return
            bound = self._pick(candidates)
            if is_complete:
                self.bound = max(self.bound, min(bound, self.cost))
                return
            width *= 2

    def _explore(self, prices: Mapping[int, float]) -> None:
        """Buffers are lumpy, so the best plan may be optimal at no price. Prices that differ from
        buffer to buffer give other plans, and the ILP splices the good parts into the best."""
        if not prices:
            return
        weights, random = self._weights(prices), np.random.default_rng(0)
        spare = max(self.budget - self.problem.least_peak(), 0)
        donors: deque[Choices] = deque(maxlen=_DONORS)
        for _ in range(self.limits.explorations):
            if self.is_over():
                return
            assert self.best is not None
            noise = random.lognormal(random.normal(0, 1), random.uniform(0, 1.5), len(weights))
            # No buffer may grow by much, or a few large ones would take all that is spare.
            allowance = self.problem.sizes(self.best[2]) + spare * random.uniform(0, 0.5) ** 2
            bans = (
                Term(u.nodes, np.where(u.table > most, np.inf, 0))
                for u, most in zip(self.problem.usages, allowance)
            )
            donors.append(
                minimize(self._charged(weights * noise).plus(bans), self.limits.rough())[0]
            )
            self._pick([np.unique(options) for options in zip(self.best[2], *donors)])

    def _pick(self, candidates: Candidates) -> float:
        """Considers the best answer among `candidates`, and returns a bound on their cost."""
        costs, usages = self.costs, self.problem.usages
        program = IntegerProgram(costs, candidates, usages, self.cost)
        relaxed = self._with_lazy_rows(program, program.relax)  # Rows are cheaper to find this way.
        if relaxed is None and self.cost < math.inf:
            return -math.inf
        bound = -math.inf if relaxed is None else relaxed.bound
        if bound >= self.cutoff or self.limits.is_closed(self.cost, bound, self.floor):
            return bound
        is_narrowed = program.size > self.limits.integer_variables
        guide = relaxed or self._with_lazy_rows(program, program.relax, elastic=True)
        if is_narrowed and guide is not None:
            assert self.best is not None
            program = IntegerProgram(costs, program.support(guide, self.best[2]), usages, self.cost)
        if relaxed and (answer := self._with_lazy_rows(program, program.solve)):
            self.consider(program.rounded(answer))
            return bound if is_narrowed else max(bound, answer.bound)
        if self.cost == math.inf and (
            nearest := self._with_lazy_rows(program, program.solve, True)
        ):
            self.consider(program.rounded(nearest))
        return bound
