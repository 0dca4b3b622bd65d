"""When a search may stop."""

import math
import time
from dataclasses import dataclass, replace


class OutOfTime(Exception):
    """The deadline has passed, and the caller has another answer to fall back on."""


@dataclass(frozen=True)
class Limits:
    """Only the deadline depends on the clock, so a search that ends before it is repeatable."""

    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    has_fallback: bool = False
    """Whether an answer is known already. If not, the search for one goes on past the deadline."""
    tolerance: float = 0.01
    """The gap to accept above the lower bound, as a share of the cost above `Costs.floor`."""
    variables: int = 25_000
    """The most variables in a program whose LP relaxation is solved."""
    integer_variables: int = 1500
    """The most variables in a program that is solved in integers. A larger program is first
    narrowed to the strategies that its relaxation uses."""
    branches: int = 100
    """The most branch-and-bound nodes to spend on one ILP."""
    explorations: int = 2
    """The most assignments to try at randomly varied prices of memory. The seed is fixed."""
    sweeps: int = 30
    """The most rounds of message passing for one ranking."""

    def rough(self) -> "Limits":
        """Tighter limits on size, for a step whose answer only guides the next step."""
        variables = min(self.variables, Limits.variables)
        return replace(self, variables=variables, integer_variables=self.integer_variables // 10)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check_time(self) -> None:
        if self.has_fallback and self.seconds_left() <= 0:
            raise OutOfTime

    def rules_out(self, cutoff: float, bound: float, floor: float) -> bool:
        """Whether nothing can be cheaper than `cutoff` by more than the tolerance."""
        return bound >= cutoff or self.is_closed(cutoff, bound, floor)

    def is_closed(self, cost: float, bound: float, floor: float) -> bool:
        """Whether `cost` is within the tolerance of the lower bound."""
        return cost < math.inf and cost - bound <= self.tolerance * (cost - floor) + 1e-12 * cost
