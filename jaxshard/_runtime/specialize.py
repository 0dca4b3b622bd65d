"""From a call to a `Specialization`: trace it, find its devices, and plan it or apply a plan."""

import contextlib
import functools
import gc
import math
from collections.abc import Iterator
from dataclasses import replace

import jax

from .._errors import MemoryBudgetError, PlanError, warn
from .._graph.records import Graph
from .._lowering.jaxprs import has_ordered_effects
from .._lowering.passes import lower_unplanned, read_graph
from .._lowering.program import Program
from .._lowering.shardings import AnyMesh
from .._plan import storage
from .._plan.plan import Plan
from .._planner.listing import list_strategies
from .._planner.planner import default_budget, does_not_fit, plan_graph
from . import reuse
from .calls import Call, Convention
from .compiled import peak_bytes
from .debug import Debugger
from .hosts import agree_on_plan
from .options import Options
from .progress import progress
from .specialization import Specialization
from .target import Target, find_target
from .tracing import trace

_OVERFLOW_IF_REFUSED = 1.25
"""By how much a plan is taken to overflow if the compiler refuses it and gives no figure."""
_LEAST_TIGHTENING = 0.97


def specialize(
    convention: Convention, call: Call, options: Options, mesh: AnyMesh | None, rehearse: bool
) -> Specialization:
    if mesh is None and options.like is not None and options.like._binding is not None:
        mesh = options.like.mesh
    program = trace(convention, call, options, mesh)
    target = find_target(options, program.mesh, rehearse)
    if len(target.topology) > 1 and has_ordered_effects(program.jaxpr):
        warn(
            f"{program.name} runs unsharded, on one device, because JAX cannot order effects "
            "across devices. Drop ordered=True from its prints and callbacks to have it sharded."
        )
        with jax.set_mesh(None):
            program, target = trace(convention, call, options, None), target.first_device()
    elif options.like is not None:
        program, target = reuse.adopt(options.like, program, target)

    if options.check_memory and target.devices is None:
        raise PlanError(
            f"check_memory=True compiles, and {target.topology.hardware.name} is not present. "
            "Leave it out, or pass compile-only devices as devices=."
        )

    debugger = Debugger(program.name)
    if options.plan is not None:
        reuse.check_applies(options.plan, program, target, options.memory_budget)
        budget = options.memory_budget or options.plan.memory_budget
        result = Specialization(program, call, target, replace(options.plan, memory_budget=budget))
        result.lowered  # noqa: B018  Lowering is what compares the ops.
        if options.check_memory and (peak := _compiled_peak(result)) > budget:
            raise PlanError(
                f"The plan compiles to {peak:,} bytes per device, over the budget of {budget:,}. "
                "Leave plan= out to plan afresh, or raise memory_budget."
            )
    else:
        planner = _Planner(program, call, target, options, debugger)
        result = (
            planner.checked() if options.check_memory else planner.within(options.memory_budget)
        )
    debugger.show("plan.txt", result.plan.explain)
    debugger.dump("plan.json", lambda: storage.dumps(result.plan))
    debugger.dump("after.mlir", lambda: result.lowered.as_text(debug_info=True))
    return result


class _Planner:
    def __init__(
        self, program: Program, call: Call, target: Target, options: Options, debugger: Debugger
    ) -> None:
        self._program, self._call, self._target = program, call, target
        self._options, self._debugger, self._timed_out = options, debugger, False

    def within(self, budget: int | None, stated: int | None = None) -> Specialization:
        """Plans for `budget`. The plan records `stated` instead, if that is given."""
        plan = agree_on_plan(lambda: self._solve(budget), self._target.devices)
        self._timed_out |= plan.timed_out
        plan = replace(plan, memory_budget=stated or plan.memory_budget, timed_out=self._timed_out)
        return Specialization(self._program, self._call, self._target, plan)

    def checked(self) -> Specialization:
        """Tightens the budget by what the compiler's figure overshoots, until that fits."""
        budget = self._options.memory_budget or default_budget(self._target.topology.hardware)
        tighter = budget
        while True:
            try:
                candidate, is_leanest = self.within(tighter, budget), False
            except MemoryBudgetError as error:
                candidate, is_leanest = self.within(error.minimum_bytes, budget), True
            peak = max(_compiled_peak(candidate), candidate.plan.peak_bytes)
            if peak <= budget:
                return candidate
            if is_leanest:
                raise does_not_fit(candidate.plan, peak)
            tighter = int(candidate.plan.peak_bytes * min(budget / peak, _LEAST_TIGHTENING)) or 1

    @functools.cached_property
    def _graph(self) -> Graph:
        lowered = lower_unplanned(self._program, self._target.any_mesh(), self._target.platform)
        self._debugger.dump("before.mlir", lambda: lowered.as_text(debug_info=True))
        return read_graph(lowered, self._program)

    def _solve(self, budget: int | None) -> Plan:
        program, target, seconds = self._program, self._target, self._options.time_limit
        with progress(program.name) as report, _without_cycle_collection():
            report("lowering")
            plan, decisions = plan_graph(
                self._graph,
                program,
                target.topology,
                target.fixed_layout(),
                budget,
                seconds,
                report,
            )
        self._debugger.show("strategies.txt", lambda: list_strategies(decisions))
        return plan


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Planning makes millions of tuples and few cycles. Scanning them takes a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compiled_peak(specialization: Specialization) -> int:
    try:
        return peak_bytes(specialization.compiled)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.ceil(specialization.plan.memory_budget * _OVERFLOW_IF_REFUSED)
