"""The memory budgets of the device and the host, and the error for a budget that cannot be met."""

import math
import os
from collections.abc import Iterator, Sequence

from jaxshard._errors import MemoryBudgetError, warn
from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._machine.record import HardwareRecord
from jaxshard._program.attention.inputs import WITHOUT_KERNEL
from jaxshard._program.program import Program
from jaxshard._rewrites.offloaded_state import offloadable_state
from jaxshard._search.job import Job
from jaxshard._search.program_proposers import remat_allowance
from jaxshard._search.programs import ProgramVariants
from jaxshard._units import format_bytes

from .document import table_lines
from .from_search import choices_of
from .plan import Plan
from .reports.arrays import array_table
from .stage import indivisible

_HEADROOM = 0.05
"""The default budget leaves this share of a device's memory free, in case the estimate is low."""
_WORTH_PADDING = 0.05
"""A `MemoryBudgetError` points out an argument that is replicated because the mesh does not divide
its shape. It does so only if the array takes at least this share of the budget."""
_WORTH_NAMING = 0.05
"""A `MemoryBudgetError` names an `Obstacle` only if the arrays that it affects, summed over all
devices, exceed this share of one device's peak."""
_WORTH_OFFLOADING = 0.02
"""A `MemoryBudgetError` suggests offloading state only if the state exceeds this share of the
peak."""
_MOST_OBSTACLES = 4
POOL_VARIABLE, _POOL_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64


def default_budget(hardware: HardwareRecord) -> int:
    return int(hardware.memory_bytes * (1 - _HEADROOM))


def compiled_size(peak: float) -> str:
    """Formats a compiled program's `peak` bytes. An infinite `peak` means that the compiler refused
    the program for lack of memory."""
    return format_bytes(peak) if peak < math.inf else "more than a device holds"


def refusal(job: Job, plan: Plan, peak: float) -> MemoryBudgetError:
    """Returns the error to raise when no plan fits the budget. `plan` has the lowest peak found.

    `peak` is that plan's peak memory: the modelled figure, or the compiler's if that is larger.
    """
    budget, stage = plan.memory_budget, max(plan.stages, key=lambda stage: stage.peak_bytes)
    is_default = budget == default_budget(plan.hardware)
    origin = f" ({1 - _HEADROOM:.0%} of what the device holds)" if is_default else ""
    devices = sum(each._mesh.device_count for each in plan.stages)
    needs, advice, obstacles = compiled_size(peak), ["Raise memory_budget", "add devices"], []
    modelled = format_bytes(plan.peak_bytes)
    if peak == math.inf:
        minimum, way_out = math.ceil(plan.hardware.memory_bytes) + 1, ""
        needs = f"{modelled} by the model, yet the compiler refuses it for lack of memory"
        advice = ["Add devices", "use devices with more memory"]
    else:
        # A call will hold the plan to the compiler's figure, so the model's needs headroom.
        is_compiled = peak > plan.peak_bytes
        minimum = math.ceil(peak if is_compiled else peak / (1 - _HEADROOM))
        way_out = f": memory_budget={minimum} can be met"
        if is_compiled:
            needs += f" when compiled ({modelled} by the model)"
        else:
            way_out += " unless the compiler needs much more than the model"
    if plan.waiting_bytes:
        needs += f", of which {format_bytes(plan.waiting_bytes)} is other functions' state"
    if plan.pipeline is not None:
        needs += f" on stage {plan.stages.index(stage)} of {len(plan.stages)}"
    elif job.programs is not None:
        advice += _remedies(job, job.programs, plan)
        obstacles = job.programs.obstacles(choices_of(plan).layers, job.offload == "all")
    if stage._argument_bytes < budget:
        advice += ["shrink the batch", "split it into more microbatches"]
    lines = [
        f"{plan.function} does not fit in {format_bytes(budget)} per device{origin} on "
        f"{devices} devices. The smallest plan found needs {needs}{way_out}. "
        "Its largest buffers:",
        *table_lines(array_table(stage.largest_buffers, stage.mesh.shape)),
        *indivisible(stage._mesh, stage.arguments, budget * _WORTH_PADDING)[:1],
        *_hindrances(obstacles, stage.notes, plan.peak_bytes),
        f"{', '.join(advice[:-1])}, or {advice[-1]}.",
    ]
    return MemoryBudgetError("\n".join(lines), minimum)


def _remedies(job: Job, programs: ProgramVariants, plan: Plan) -> Iterator[str]:
    """Yields advice on how to save memory by changing the code or options. `plan` has no
    pipeline."""
    choices = choices_of(plan)
    program, residuals = programs.program(choices.base), programs.residuals(choices)
    assert program is not None
    has_state = _state_bytes(program, plan) > _WORTH_OFFLOADING * plan.peak_bytes
    could_offload_more = remat_allowance(job, choices).host and residuals.kept(choices.remat)
    if not all(program.arguments[source].donated for source in program.carried.values()):
        yield "donate the state that the function returns"
    if not job.may_pad and indivisible(plan.stages[0]._mesh, plan.stages[0].arguments, 0):
        yield "leave pad_state= out"
    if not job.may_recompute and residuals.candidates:
        yield "leave recompute= out"
    if programs.can_offload and job.offload == "none" and residuals.candidates:
        yield "leave offload= out"
    elif could_offload_more or (job.offload == "all" and has_state):
        is_pooled = job.host_budget == pinned_pool_bytes(plan.hardware)
        yield f"set {POOL_VARIABLE} higher" if is_pooled else "raise host_memory_budget"
    if programs.can_offload and has_state and job.offload != "all":
        yield 'keep the optimizer\'s state on the host with offload="all"'


def _state_bytes(program: Program, plan: Plan) -> int:
    """The bytes on each device of the arguments that could be kept on the host."""
    groups = offloadable_state(program) if program.can_be_rewritten else {}
    arrays = plan.stages[0].arguments
    return sum(arrays[position].bytes_per_device for group in groups for position in group)


def _hindrances(obstacles: Sequence[Obstacle], notes: Sequence[str], peak: int) -> list[str]:
    """Returns two kinds of note for a `MemoryBudgetError`. One names code of the user's that kept
    jaxshard from saving much memory. The other names attention that runs without a fused kernel."""
    large = sorted(
        (each for each in obstacles if each.bytes > _WORTH_NAMING * peak), key=lambda x: -x.bytes
    )
    reasons = dict.fromkeys(each.reason for each in large)
    lost = (note for note in notes if note.startswith(WITHOUT_KERNEL))
    return [f"Note: {text}." for text in (*list(reasons)[:_MOST_OBSTACLES], *lost)]


def budget_on(hardware: HardwareRecord, plan: Plan, given: int | None) -> int:
    """The memory budget for running a saved `plan` on `hardware`.

    It is the `given` budget, or the plan's own if none is given. If `hardware` has less memory than
    the plan's machine, the budget is capped at the memory of `hardware`. CPU devices that stand in
    for the plan's machine impose that cap only if the plan does not fit them.
    """
    budget, most = given or plan.memory_budget, default_budget(hardware)
    is_stand_in = hardware.platform == "cpu" != plan.hardware.platform and plan.peak_bytes <= most
    if is_stand_in or hardware.memory_bytes >= plan.hardware.memory_bytes:
        return budget
    return min(budget, int(hardware.memory_bytes) if given else most)


def pinned_pool_bytes(hardware: HardwareRecord) -> float:
    """The most host memory that XLA will give one device. On a GPU that is a fixed pool."""
    if hardware.platform != "gpu":
        return math.inf
    given = os.environ.get(POOL_VARIABLE, "").strip()
    return (int(given) if given.isdecimal() else _POOL_GIB) * 2**30


def host_budget(hardware: HardwareRecord, given: int | None, is_on_gpus: bool) -> float:
    """The bytes of host memory that a plan may use for each device.

    The budget is capped at the size of XLA's pool of pinned memory. The exception is a `given`
    budget when the GPUs are absent, since their machine may be started with a larger pool.
    """
    if given is not None and not is_on_gpus:
        return given
    return min(given or hardware.memory_bytes, pinned_pool_bytes(hardware))


def check_host_budget(plan: Plan, budget: int | None, is_on_gpus: bool) -> None:
    """Raises an error if `plan` needs more host memory than `budget` or XLA's pinned pool
    allows."""
    keeps = f"{plan.function} keeps {format_bytes(plan.host_bytes)} on the host for each device"
    if budget is not None and plan.host_bytes > budget:
        raise MemoryBudgetError(
            f"{keeps}, over host_memory_budget={format_bytes(budget)}. Raise that, or "
            "offload less.",
            plan.peak_bytes,
        )
    if plan.host_bytes > (pool := pinned_pool_bytes(plan.hardware)):
        message = (
            f"{keeps}, and XLA's pool of pinned memory holds {format_bytes(pool)}. Set "
            f"{POOL_VARIABLE}={math.ceil(plan.host_bytes / 2**30)} or more before JAX starts, or "
            "offload less."
        )
        if is_on_gpus:
            raise MemoryBudgetError(message, plan.peak_bytes)
        warn(message)
