"""Turns a `Request` into an `Executable` whose compiled program fits the memory budget.

The planner only estimates peak memory. So before a plan first runs, the compiler's own figure is
read from the compiled program. If that is over the budget, the function is planned again with a
smaller *allowance*: the limit on the planner's estimate.
"""

import functools
import itertools
from dataclasses import replace

import jax

from jaxshard._errors import MemoryBudgetError, OtherOpsError, PlanError, warn
from jaxshard._plan import storage
from jaxshard._plan.budget import budget_on, check_host_budget, compiled_size, default_budget
from jaxshard._plan.plan import Plan
from jaxshard._program.program import hash_of_program
from jaxshard._units import format_bytes

from .absent import obstacle
from .agreement import agree_on_largest, agree_on_plan
from .cache import PlanCache
from .debug import Debugger
from .executables.executable import Executable
from .idle import on_fastest_devices
from .jobs import Request
from .like import frame_like
from .planner import Planner

_LEAST_TIGHTENINGS = 0.97, 0.94, 0.88, 0.76, 0
"""When a compiled plan is over its budget, the function is planned again for less memory. The nth
retry may use at most the nth of these shares of the previous plan's modelled peak. The final 0 asks
for the plan with the lowest peak."""
_SHARE_IF_REFUSED = 0.8
"""If the compiler refuses a plan for lack of memory, it reports no peak. The next plan may then use
at most this share of the refused plan's modelled peak."""
_MOST_MISS_WITH_OVERLAP = 1.15
"""A plan that compiles to more than this many times its budget, or not at all, is first made again
without `Backend.overlap_options`. Those lift XLA's own limit on memory, which may make it fit."""


def specialize(request: Request) -> Executable:
    """Returns the executable for `request`. It uses the saved plan in the request's options, or
    makes a plan if there is none. Nothing is compiled unless `check_memory=True`."""
    if request.options.plans:
        return _first_that_applies(request)
    return on_fastest_devices(request, _on_these_devices)


def _on_these_devices(request: Request) -> Executable:
    options = request.options
    if options.plan is not None and options.plan._keeps_pins:
        request = request.with_options(ignore_pins=False)
    if options.plan is not None:
        request = request.with_options(ignore_remat=options.plan._ignores_remat)
    if options.pins and request.mesh is None and options.plan is None and options.like is None:
        # Pins name mesh axes, so first plan without them to get a mesh.
        free = _on_these_devices(request.with_options(pins={}, check_memory=False))
        request = replace(request, options=options.with_mesh_and_stages_of(free.plan))
    planning = _Planning(request)
    if options.plan is None:
        return planning.shown(planning.planned())
    try:
        return planning.shown(planning.saved(options.plan))
    except OtherOpsError:
        if options.plan._may_have_other_ops():
            warn(
                f"The plan for {options.plan.function} was made by another release of "
                "jaxshard, or for callbacks on an absent machine, and its operations are not "
                "those here. Its mesh and its arguments' shardings are kept, and the rest is "
                "planned again. Save the new plan to skip this."
            )
        elif not planning.has_placeholders_of(options.plan):
            raise
    saved = planning.on_these_devices(options.plan)
    kept = request.options.with_argument_shardings_of(saved).with_recomputation_of(saved)
    renewed = replace(request, options=kept)
    try:
        return specialize(renewed)
    except MemoryBudgetError:
        if options.memory_budget is not None:
            raise
    # The stored budget was met by another release's model of memory, and the plan must still run.
    return specialize(renewed.with_options(memory_budget=None))


def lowerable(executable: Executable, request: Request) -> Executable:
    """Returns `executable`, or plans again if its plan came from the disk cache and does not match
    the program's ops.

    Only lowering shows such a mismatch, and `.plan()` does not lower, so the check waits till here.
    """
    if executable.may_be_stale:
        try:
            executable.check_program()
        except Exception:  # An error that is not the cache's fault is raised again.
            planning = _Planning(replace(request, options=executable.options), reads_cache=False)
            return planning.shown(planning.planned())
    return executable


def fitted(executable: Executable, request: Request) -> Executable:
    """Compiles `executable`, and returns it if it fits its memory budget. If not, plans again.

    The check is skipped under `check_memory=False`. It is also skipped if the devices stand in for
    another kind of chip, since their compiler cannot say how much memory that chip would need.
    """
    options, plan = request.options, executable.plan
    if options.check_memory is not None or executable.is_known_to_fit or not executable.is_native:
        return executable
    budget = plan.memory_budget
    if (options.plan or options.plans) and options.memory_budget is None:
        # A saved plan runs for as long as the devices can hold it, whatever budget it stores.
        budget = max(budget, default_budget(executable.target.topology.hardware))
    budget = _smallest_of_any_process(budget, executable)
    if executable.compiled_peak <= budget:
        executable.is_known_to_fit = True
        return executable
    request = replace(request, options=executable.options)
    if executable.is_saved:
        warn(
            f"The saved plan for {plan.function} compiles to more than its budget of "
            f"{format_bytes(budget)} per device. Its mesh and its arguments' shardings are kept, "
            "and the rest is planned again. Save the new plan to skip this."
        )
        request = replace(request, options=request.options.with_argument_shardings_of(plan))
    planning = _Planning(request.with_options(memory_budget=budget))
    return planning.shown(planning.within_budget(executable, budget))


class _Planning:
    """The planner, the cache and the debugger for one request."""

    def __init__(self, request: Request, reads_cache: bool = True) -> None:
        self._request, self._options = request, request.options
        self._debugger = Debugger(request.convention.function_name)
        self._planner = planner = Planner(request)
        self._hardware = planner.target.topology.hardware
        self._cache = PlanCache(
            lambda: hash_of_program(planner.program()), request.options, planner.target
        )
        self._reads_cache = reads_cache and self._cache.is_on and not self._debugger.is_on
        is_absent = planner.target.devices is None
        if self._options.check_memory and is_absent and (why := obstacle(planner.target.topology)):
            raise PlanError(
                f"check_memory=True compiles, and {self._hardware.name} is not present. {why} "
                "Or leave check_memory out."
            )

    def planned(self) -> Executable:
        """Plans within the budget. Under `check_memory=True` the compiled peak must fit too."""
        self._warn_if_nothing_is_shared()
        budget = self._options.memory_budget or default_budget(self._hardware)
        is_checked = bool(self._options.check_memory)
        plan = self._plan_within(budget)
        if not is_checked and plan.peak_bytes > plan.memory_budget:
            raise self._planner.refusal(plan, plan.peak_bytes)
        # The cache cannot see inside a call with a sharding rule, so such a plan is checked now.
        executable = self._applied(plan, budget, is_checked or bool(self._planner.placeholder_hash))
        if not is_checked:
            return executable
        return self.within_budget(executable, _smallest_of_any_process(budget, executable))

    def within_budget(self, executable: Executable, budget: int) -> Executable:
        """Plans again and again, each time for less memory, until the compiled program fits
        `budget`.

        The processes must all stop in the same round, so they agree on every figure that is
        compared.
        """
        planning, allowance, tightenings = self, budget, iter(_LEAST_TIGHTENINGS)
        while True:
            plan = executable.plan
            peak = max(executable.compiled_peak, plan.peak_bytes)
            self._debugger.show_compilation(plan, executable.compiled_peak, budget)
            if peak <= budget:
                executable.is_known_to_fit = True
                return executable
            if allowance == 1:
                raise self._planner.refusal(plan, peak)
            if plan._overlap is not None and peak > _MOST_MISS_WITH_OVERLAP * budget:
                plain = self._request.with_options(has_default_overlap=True)
                planning = _Planning(plain, self._reads_cache)
            else:
                allowance = _tightened(allowance, plan, next(tightenings), budget / peak)
            smaller = planning._plan_within(allowance)
            smaller = replace(
                smaller, memory_budget=budget, timed_out=smaller.timed_out or plan.timed_out
            )
            if smaller != plan:
                executable = planning._applied(smaller, allowance, is_checked=True)

    def saved(self, plan: Plan) -> Executable:
        """Applies a saved plan, and checks it against the program."""
        executable = self._planner.apply(self.on_these_devices(plan))
        executable.check_program()
        budget = executable.plan.memory_budget
        if self._options.check_memory and executable.compiled_peak > budget:
            raise PlanError(
                f"The plan compiles to {compiled_size(executable.compiled_peak)}, over the budget "
                f"of {format_bytes(budget)}. Leave plan= out to plan afresh, or raise "
                "memory_budget."
            )
        return executable

    def on_these_devices(self, saved: Plan) -> Plan:
        budget = budget_on(self._hardware, saved, self._options.memory_budget)
        return replace(saved, memory_budget=budget)

    def has_placeholders_of(self, saved: Plan) -> bool:
        """Whether the function is the one that `saved` was made for, apart from the bodies of its
        calls with a sharding rule. For example, a plan for an absent GPU is made with a stand-in
        for cuDNN's attention, and is later run with the real kernel."""
        own = self._planner.placeholder_hash
        return bool(own) and own == saved._placeholder_hash

    def shown(self, executable: Executable) -> Executable:
        """Checks the final plan against the host's memory budget, and prints and dumps it if
        debugging is on."""
        plan, options = executable.plan, self._options
        check_host_budget(plan, options.host_memory_budget, executable.target.is_on_gpus)
        executable.options = options
        self._debugger.show("plan.txt", plan.explain)
        self._debugger.dump("plan.json", lambda: storage.dumps(plan))
        if not options.is_propagated:
            self._debugger.dump("after.mlir", lambda: _as_text(executable))
        return executable

    def _warn_if_nothing_is_shared(self) -> None:
        like = self._options.like
        if like is None or like.pipeline or self._options.given.get("like") is None:
            return
        frame = frame_like(like, program := self._planner.program(), self._request.call.leaves)
        if not (frame.arguments or frame.results):
            warn(
                f"{program.name} shares no array with the plan of {like.function} given as "
                "like=, so it takes only the mesh. Arrays match by their shapes and the ends of "
                "their paths. jaxshard.plan_together matches them by identity instead."
            )

    def _plan_within(self, allowance: int) -> Plan:
        """Returns a plan for `allowance` bytes per device. The first process makes the plan or
        reads it from the cache, and sends it to the other processes."""
        seconds = self._options.time_limit
        solve = functools.partial(self._planner.solve, allowance, seconds, self._debugger)
        cached = functools.partial(self._cache.plan, allowance, solve, self._reads_cache)
        return agree_on_plan(cached, self._planner.target.devices)

    def _applied(self, plan: Plan, allowance: int, is_checked: bool) -> Executable:
        """Returns the executable for `plan`, which was made to fit `allowance` bytes. With
        `is_checked`, a plan that may be from the disk cache is also checked against the program's
        ops. If such a plan does not apply, the function is planned again."""
        if not self._reads_cache:
            return self._planner.apply(plan)
        try:
            executable = self._planner.apply(plan)
            if is_checked:
                executable.check_program()
        except Exception:  # An error that is not the cache's fault is raised again.
            self._reads_cache = False
            fresh = replace(self._plan_within(allowance), memory_budget=plan.memory_budget)
            if fresh.peak_bytes > fresh.memory_budget:
                raise self._planner.refusal(fresh, fresh.peak_bytes) from None
            return self._planner.apply(fresh)
        executable.may_be_stale = not is_checked
        return executable


def _tightened(allowance: int, plan: Plan, most: float, share_that_fits: float) -> int:
    """Returns the allowance to try after `plan`, which was made for `allowance`. It is at most the
    share `most` of the plan's modelled peak. `share_that_fits` is the budget over the compiled
    peak, or 0 if the compiler refused the plan."""
    if plan.peak_bytes > allowance:  # The plan has the lowest peak that there is.
        return 1
    return int(min(most, share_that_fits or _SHARE_IF_REFUSED) * plan.peak_bytes) or 1


def _first_that_applies(request: Request) -> Executable:
    """Returns the executable of the first saved plan in `request` that applies to the call. Plans
    whose arguments have the call's shapes are tried first."""
    shapes = [jax.typeof(leaf).shape for leaf in request.call.leaves]

    def mismatches(plan: Plan) -> tuple[int, bool]:
        own = (array.shape for stage in plan.stages for array in stage.arguments)
        count = sum(old != new for old, new in itertools.zip_longest(own, shapes))
        return count, plan.function != request.convention.function_name

    errors = []
    for plan in sorted(request.options.plans, key=mismatches):
        try:
            return specialize(request.with_options(plan=plan, plans=()))
        except PlanError as error:
            errors.append(error)
    raise PlanError(f"None of the {len(errors)} plans applies. The nearest: {errors[0]}")


def _smallest_of_any_process(budget: int, executable: Executable) -> int:
    return -agree_on_largest(lambda: -budget, executable.target.devices)


def _as_text(executable: Executable) -> str:
    programs = (each for stage in executable.lowered_stages() for each in stage.values())
    return "// -----\n".join(lowered.as_text(debug_info=True) for lowered in programs)
