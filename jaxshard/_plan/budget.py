"""The default memory budget, and the error for one that cannot be met."""

from collections.abc import Sequence

from jaxshard._errors import MemoryBudgetError
from jaxshard._machine.record import HardwareRecord
from jaxshard._units import format_bytes

from .divisibility import indivisible
from .plan import Plan
from .render.text import table_lines
from .views.arrays import array_table, axis_sizes

_HEADROOM = 0.05
"""The share of a device that the default budget leaves for the memory model's error."""
_WORTH_PADDING = 0.05
"""The share of the budget that an array must take for its shape to be named as the obstacle."""


def default_budget(hardware: HardwareRecord) -> int:
    return int(hardware.memory_bytes * (1 - _HEADROOM))


def does_not_fit(leanest: Plan, minimum: int, remedies: Sequence[str] = ()) -> MemoryBudgetError:
    """The error for a budget that even `leanest` exceeds. `minimum` is one that can be met.
    `remedies` are what would help beside those that the plan itself shows."""
    budget = leanest.memory_budget
    stage = max(leanest.stages, key=lambda stage: stage.peak_bytes)
    is_default = budget == default_budget(leanest.hardware)
    origin = f" ({1 - _HEADROOM:.0%} of what the device holds)" if is_default else ""
    devices = sum(each._mesh.device_count for each in leanest.stages)
    where = ""
    advice = ["Raise memory_budget", "add devices", *remedies]
    if stage._argument_bytes < budget:
        advice += ["shrink the batch", "split it into more microbatches"]
    if leanest.pipeline is not None:
        where = f" on stage {leanest.stages.index(stage)} of {len(leanest.stages)}"
    lines = [
        f"{leanest.function} does not fit in {format_bytes(budget)} per device{origin} on "
        f"{devices} devices. The leanest plan found needs {format_bytes(minimum)}{where}: "
        f"memory_budget={minimum} can be met. Its largest buffers:",
        *table_lines(array_table(stage.largest_buffers, axis_sizes(leanest))),
        *indivisible(stage._mesh, stage.largest_buffers, budget * _WORTH_PADDING)[:1],
        f"{', '.join(advice[:-1])}, or {advice[-1]}.",
    ]
    return MemoryBudgetError("\n".join(lines), minimum)


def check_host_budget(plan: Plan, budget: int | None) -> None:
    if budget is not None and plan.host_bytes > budget:
        raise MemoryBudgetError(
            f"{plan.function} keeps {format_bytes(plan.host_bytes)} on the host for each device, "
            f"over host_memory_budget={format_bytes(budget)}. Raise that, or offload less.",
            plan.peak_bytes,
        )
