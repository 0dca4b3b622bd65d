"""Plans a function. If it makes any call that has a sharding rule, it is planned twice.

Such a call must be traced at the shapes of its shards, which are known only once there is a plan.
So the function is first traced and planned with a placeholder for each call. That plan fixes the
mesh and how each call is split. The function is then traced with the real calls, and planned again.
"""

import functools
import time
from dataclasses import replace

from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxshard._errors import MemoryBudgetError
from jaxshard._jaxpr.traversal import hash_of_structure
from jaxshard._machine.record import chip_in
from jaxshard._machine.topology import AXIS_NAMES, LogicalMesh
from jaxshard._plan.plan import Plan
from jaxshard._program.attention.cudnn import capability_of
from jaxshard._program.kernels.kernel import has_placeholder
from jaxshard._program.program import Program
from jaxshard._program.sharding_rules.calls import TraceSetting
from jaxshard._search.target import Target

from . import reuse
from .debug import Debugger
from .executables.executable import Executable
from .jobs import Request, TracedRequest
from .target import find_target

_FIRST_SEARCH_TIME = 2 / 3
"""The share of the time limit for the first search, in which calls with a sharding rule are
placeholders. That search tries every mesh, and the second search tries only one."""


class Planner:
    """Makes a `Plan` for one `Request`, and turns a `Plan` into an `Executable`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # Attention must know its platform as it is traced, yet the trace may name other devices.
        mesh = request.mesh if isinstance(request.mesh, Mesh) else None
        expected = _setting_of(find_target(request.options, mesh, request.use_local_devices))
        self._first = TracedRequest(request, expected)
        self.target = self._first.target
        self._setting = _setting_of(self.target)
        if self._setting != expected:
            self._first = TracedRequest(request, self._setting)
        self._real_traces: dict[tuple, TracedRequest] = {}

    @property
    def with_placeholders(self) -> TracedRequest:
        """The trace in which a placeholder stands for each call that has a sharding rule."""
        return self._first

    def program(self) -> Program:
        """The traced function, with a placeholder for each call that has a sharding rule."""
        return self._first.program()

    @functools.cached_property
    def placeholder_hash(self) -> str:
        """A hash of the traced function, which ignores the body of any call that has a sharding
        rule. The hash is empty if the function makes no such call."""
        equations = self._first.equations()
        return hash_of_structure(equations) if has_placeholder(equations) else ""

    def solve(self, budget: int, seconds: float, debugger: Debugger) -> Plan:
        """Searches for `seconds`, and returns the fastest plan that fits in `budget` bytes on each
        device. If none fits, returns the plan with the lowest peak memory."""
        if not self.placeholder_hash:
            return self._first.plan(budget, seconds, debugger)
        deadline, seconds = time.monotonic() + seconds, _FIRST_SEARCH_TIME * seconds
        estimate = self._first.plan(budget, seconds, debugger)
        if estimate.peak_bytes <= budget:
            plan = self._with_real_calls(estimate, budget, deadline, debugger)
            if plan.peak_bytes <= budget:
                return plan
        # A placeholder only estimates its call's memory, so the smallest estimate may yet fit.
        least = self._first.plan(1, seconds, debugger).peak_bytes
        estimate = self._first.plan(least or 1, seconds, debugger)
        return self._with_real_calls(estimate, budget, deadline, debugger)

    def apply(self, plan: Plan) -> Executable:
        """Binds `plan` to the traced function. Nothing is lowered or compiled yet."""
        return self._trace_for(plan).apply(plan)

    def refusal(self, plan: Plan, peak: float) -> MemoryBudgetError:
        """Returns the error to raise when `plan` is over its memory budget. `peak` is the plan's
        peak memory, as modelled or as compiled."""
        return self._trace_for(plan).refusal(plan, peak)

    def _with_real_calls(
        self, estimate: Plan, budget: int, deadline: float, debugger: Debugger
    ) -> Plan:
        plan = self._trace_for(estimate).plan(budget, deadline - time.monotonic(), debugger)
        # This search kept the first one's splits, so only the first one's bound covers all splits.
        bound = estimate.step_seconds * (1 - estimate.gap)
        return replace(
            plan,
            gap=max(plan.gap, 1 - bound / plan.step_seconds) if plan.step_seconds else plan.gap,
            timed_out=plan.timed_out or estimate.timed_out,
            alternatives=estimate.alternatives,
            _splits=estimate._splits,
            _placeholder_hash=self.placeholder_hash,
        )

    def _trace_for(self, plan: Plan) -> TracedRequest:
        """Traces the function on the mesh of `plan`. Each call that has a sharding rule is split as
        `plan` says. A function with no such call is not traced again."""
        if not (plan._splits or self.placeholder_hash):
            return self._first
        request, logical = self._request, plan.stages[0]._mesh
        if any(stage._mesh.sizes != logical.sizes for stage in plan.stages):
            # One trace serves all stages, so each call is traced whole, and its ops are sharded.
            logical = LogicalMesh(AXIS_NAMES[:1], (1,), (0,))
        reuse.check_mesh(plan, request.convention.function_name, self.target)
        mesh = AbstractMesh(
            logical.sizes,
            logical.names,
            (AxisType.Auto,) * len(logical.names),
            abstract_device=self.target.any_mesh().abstract_mesh.abstract_device,
        )
        setting = self._setting._replace(mesh=mesh, splits=plan._splits)
        key = setting, *(stage._mesh for stage in plan.stages), *(x.stage for x in plan.layers)
        if plan.pipeline is not None:
            key += plan.pipeline.schedule, len(plan.pipeline.chunks)
        if key not in self._real_traces:
            if request.options.plan is None:
                request = replace(request, options=request.options.with_mesh_and_stages_of(plan))
            if self.target.named_mesh is None:  # The trace will name a mesh, but not its devices.
                request = request.with_options(devices=self.target.devices)
            self._real_traces[key] = TracedRequest(request, setting)
        return self._real_traces[key]


def _setting_of(target: Target) -> TraceSetting:
    if target.devices is not None:
        capability = capability_of(target.devices[0])
    else:
        cuda = chip_in(target.topology.hardware).cuda
        capability = cuda and cuda.capability
    return TraceSetting(target.platform, target.devices is not None, cuda_capability=capability)
