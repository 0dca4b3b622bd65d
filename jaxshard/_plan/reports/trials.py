"""Plans a function again under other options."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxshard._errors import MemoryBudgetError

from ..plan import Plan
from ..render.report import Record

_FIGURES = "step_seconds", "compute_seconds", "communication_seconds", "peak_bytes", "strategy"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The outcome of planning again with some options changed.

    Attributes:
        options: What was changed.
        plan: `None` if nothing fits.
        minimum_bytes: If nothing fits, a budget that can be met.
    """

    options: Mapping[str, Any]
    plan: Plan | None
    minimum_bytes: int | None = None

    @property
    def examples_per_device_second(self) -> float | None:
        """The modelled throughput of one device, if the batch was among the changes."""
        if self.plan is None or "batch" not in self.options:
            return None
        devices = sum(stage._mesh.device_count for stage in self.plan.stages)
        return self.options["batch"] / devices / (self.plan.step_seconds or math.inf)


def attempt(make_plan: Callable[..., Plan], **options: Any) -> Trial:
    try:
        return Trial(options=options, plan=make_plan(**options))
    except MemoryBudgetError as error:
        return Trial(options=options, plan=None, minimum_bytes=error.minimum_bytes)


def trial_record(trial: Trial) -> Record:
    figures = {name: getattr(trial.plan, name, None) for name in _FIGURES}
    return {"fits": trial.plan is not None, **figures, "minimum_bytes": trial.minimum_bytes}
