"""jaxshard's errors and its warning."""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any


class MemoryBudgetError(ValueError):
    """No plan fits the memory budget.

    Attributes:
        minimum_bytes: A budget per device that the planner can meet. It is the lowest modelled
            peak plus 5% of headroom, or the compiler's figure if that exceeded the modelled peak.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum_bytes)


class PlanError(ValueError):
    """A plan cannot be read, or does not belong to the program that it was given to."""


class OtherOpsError(PlanError):
    """A saved plan matches the function's arguments, but not its ops."""


class ShardingWarning(UserWarning):
    """The call will run, but it may be slow, use extra memory, or not be sharded as you meant."""


def warn(message: str) -> None:
    """Issues a `ShardingWarning` at the line that called into jaxshard."""
    package = f"{Path(__file__).parent}{os.sep}"
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ShardingWarning, stacklevel=level)
