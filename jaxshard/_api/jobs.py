"""Traces a call in the ways that its options ask for, and gives the search its `Job`."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import JaxprEqn

from jaxshard._collector import collector_paused
from jaxshard._errors import MemoryBudgetError, PlanError, warn
from jaxshard._jaxpr.compat import SHARDABLE_ORDERED_EFFECT, ordered_effects
from jaxshard._jaxpr.traversal import has_shard_map
from jaxshard._pipeline.layers.microbatches import PIPELINED, tracing_for
from jaxshard._pipeline.layers.recompute import options_by_layer
from jaxshard._pipeline.routines.step import has_loop
from jaxshard._plan.budget import host_budget, refusal
from jaxshard._plan.from_search import GATHERS_A_STACK, choices_of, plan_of
from jaxshard._plan.plan import Plan
from jaxshard._program.annotations import Rewrites
from jaxshard._program.program import Program
from jaxshard._program.sharding_rules.calls import TraceSetting, setting
from jaxshard._program.specs import AnyMesh
from jaxshard._program.stablehlo.lower import another_program
from jaxshard._rewrites.microbatches.rewrite import WITHOUT_MICROBATCHES
from jaxshard._search.attempts import Attempts, Choices
from jaxshard._search.frames import Frame
from jaxshard._search.job import Job
from jaxshard._search.pipelines import PipelineVariants
from jaxshard._search.program_proposers import first_program
from jaxshard._search.programs import ProgramVariants
from jaxshard._search.search import search
from jaxshard._search.target import Target

from . import like, reuse, stages
from .calls import Call, Convention
from .compiler_options import may_overlap
from .debug import Debugger, status_line
from .executables.executable import Executable
from .executables.pipeline import PipelineExecutable
from .executables.single import SingleExecutable
from .layered import LayeredProgram
from .options import Options
from .target import find_target
from .tracing import trace


@dataclass(frozen=True)
class Request:
    """One signature of one function, with the options to plan it under."""

    convention: Convention
    call: Call
    options: Options
    mesh: AnyMesh | None
    """The mesh that the user has named, if any."""
    use_local_devices: bool = False
    """Whether this machine's devices stand in for an absent machine of the same size."""

    def with_options(self, **changes: object) -> "Request":
        return replace(self, options=replace(self.options, **changes))  # type: ignore[arg-type]


class TracedRequest:
    """A `Request` whose function has been traced. It can make a plan, or apply one.

    `trace_setting` says whether calls with a sharding rule are traced as placeholders or for real.
    Under `stages=`, `placement=` or `recompute=`, the step is also split into layers. It may then
    run as a pipeline, as one program, or as whichever is faster.
    """

    def __init__(self, request: Request, trace_setting: TraceSetting) -> None:
        self._request, self._setting, options = request, trace_setting, request.options
        self._options, pipelining = options, options.pipelining
        self._trace_whole = functools.cache(self._new_whole)
        self._trace_layers = functools.cache(self._new_layers)
        self._has_layers = pipelining.applies(options.plan, options.like)
        self._may_pipeline = self._has_layers and pipelining.may_pipeline(
            options.plan or options.like
        )
        with setting(trace_setting), collector_paused():
            if self._may_pipeline:
                self.target = find_target(options, request.mesh, request.use_local_devices)
            if (
                pipelining.stages == "auto"
                and self._may_pipeline
                and not (options.plan or options.like)
            ):
                with jax.set_mesh(None):
                    self._may_pipeline = self._trace_layers(True).can_be_read
            if not self._may_pipeline:
                if self._has_layers and options.plan is None:
                    self._has_layers = self._can_recompute_layers()
                self.target = self._trace_whole(None)[1]

    def program(self) -> Program:
        """The function as it was traced, before any rewrite."""
        with self.tracing():
            if self._has_layers:
                return self._trace_layers(self._may_pipeline).program
            return self._trace_whole(None)[0]

    def equations(self) -> Sequence[JaxprEqn]:
        """The equations of `program()`, with any loop over microbatches replaced by its body."""
        if not self._has_layers:
            return self.program().jaxpr.jaxpr.eqns
        with self.tracing():
            return self._trace_layers(self._may_pipeline).equations()

    def plan(self, budget: int, seconds: float, debugger: Debugger) -> Plan:
        """Searches for `seconds`, and returns the fastest plan that fits in `budget` bytes on each
        device. If none fits, returns the plan with the lowest peak memory."""
        name, frame = self._request.convention.function_name, self._options.frame
        with self.tracing(), collector_paused(), status_line(name) as report:
            own_budget = max(budget - frame.waiting_bytes, 1) if frame else budget
            job = replace(self.job(own_budget), report=report)
            if job.programs is not None and job.pipelines is None:
                # Analysing a very large program must not use up all of the solver's time.
                report("lowering")
                job.programs.model(next(first_program(job, Attempts())))
            job = replace(job, deadline=time.monotonic() + seconds)
            tried = search(job)
            debugger.show_search(job, tried)
            names = self._trace_layers(False).step.layers.names if self._has_whole_layers else ()
            plan = plan_of(job, tried, names, self._options.pipelining.stages == "auto")
        plan = replace(plan, _ignores_remat=self._options.ignore_remat)
        plan = _in_job(plan, frame, budget) if frame else plan
        plan = _with_idle_devices(plan, self._options.idle_devices)
        for note in plan.stages[0].notes:
            if note.endswith(GATHERS_A_STACK) and plan.peak_bytes <= budget:
                warn(f"In {name}, {note} at every step. Keep the layers as a list to avoid this.")
        return _left_to_the_compiler(plan) if self._options.is_propagated else plan

    def refusal(self, plan: Plan, peak: float) -> MemoryBudgetError:
        """Returns the error to raise when `plan` is over its memory budget. `peak` is the plan's
        peak memory, as modelled or as compiled."""
        with self.tracing():
            return refusal(self.job(plan.memory_budget), plan, peak)

    def apply(self, plan: Plan) -> Executable:
        """Binds `plan` to the traced function. Nothing is lowered or compiled yet."""
        call, is_saved = self._request.call, self._options.plan is not None
        with self.tracing():
            if plan.pipeline is not None:
                program, target = self._pipelines.program, self._pipelines.target
                split = self._pipelines.split(plan._rewrites)
                if is_saved:
                    reuse.check_pipeline_applies(plan, program, split, target)
                return PipelineExecutable(program, call, target, plan, split, is_saved)
            choices, target = choices_of(plan), self._programs.target
            as_written = self._programs.trace(choices.layers)
            if is_saved:
                reuse.check_applies(plan, as_written, target)
            if (rewritten := self._programs.program(choices)) is None:
                raise another_program(as_written.name)
            return SingleExecutable(rewritten, call, target, plan, is_saved)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The context in which the function is traced, rewritten and lowered."""
        # A stage has a mesh of its own, so layers are never traced under the user's.
        without_mesh = jax.set_mesh(None) if self._has_layers else contextlib.nullcontext()
        with setting(self._setting), without_mesh:
            yield

    @property
    def _may_be_whole(self) -> bool:
        """Whether the step may run as one program, with no pipeline."""
        pipelining = self._options.pipelining
        if not (self._has_layers and pipelining.may_be_whole(self._options.like)):
            return not self._has_layers
        return not (pipelining.recomputes_layers and self._trace_layers(False).takes_plain_gradient)

    @property
    def _has_whole_layers(self) -> bool:
        """Whether the step may run as one program, in which whole layers can be recomputed."""
        is_possible = self._has_layers and self._may_be_whole
        return is_possible and not self._trace_layers(False).takes_plain_gradient

    def job(self, budget: int) -> Job:
        """The input to the search. Call this, and search, under `tracing()`."""
        options, pipelining, target = self._options, self._options.pipelining, self.target
        layers: tuple[str, ...] = ()
        one_stage = None
        if self._has_whole_layers:
            step = self._trace_layers(False).step
            layers = options_by_layer(pipelining.recompute or (), step.layers.hidden_count)
            is_left_open = pipelining.recompute is None and pipelining.stages != "auto"
            if is_left_open and step.is_training and layers:
                one_stage = self._one_stage()
        is_whole = self._may_be_whole
        rewrites = Rewrites(microbatches=self._first_microbatches() if is_whole else 1)
        return Job(
            budget,
            host_budget(target.topology.hardware, options.host_memory_budget, target.is_on_gpus),
            programs=self._programs if is_whole else None,
            pipelines=self._pipelines if self._may_pipeline else None,
            first=Choices(
                rewrites, layers=layers, has_overlap_options=may_overlap(options, target)
            ),
            one_stage=one_stage,
            may_rewrite=not options.is_propagated,
            may_recompute=pipelining.recompute is None,
            may_pad=options.pad_state,
            may_split_batch=options.microbatches is None and not options.splits_only_if_asked,
            offload=options.offload,
        )

    def _first_microbatches(self) -> int:
        """The number of microbatches with which the search for one program starts."""
        options = self._options
        count = options.microbatches or options.planned_microbatches or 1
        if self._has_layers and has_loop(self._trace_layers(False).program):
            return 1  # `LayeredProgram` has checked that the loop has as many as were asked for.
        if count == 1 or (obstacle := self._programs.obstacle_to_microbatches(count)) is None:
            return count
        if options.microbatches is None:
            return 1
        name = self._request.convention.function_name
        raise PlanError(f"In {name}, {obstacle.reason}. {WITHOUT_MICROBATCHES}")

    @functools.cached_property
    def _programs(self) -> ProgramVariants:
        def trace_with(layers: tuple[str, ...]) -> Program:
            return self._trace_whole(layers if set(layers) - {"none"} else None)[0]

        target, options = self._trace_whole(None)[1], self._options
        return ProgramVariants(trace_with, target, options.is_propagated, options.batch_axes)

    @functools.cached_property
    def _pipelines(self) -> PipelineVariants:
        layered = self._trace_layers(True)
        program, mesh = layered.program, stages.stage_mesh_of(self._request.mesh)
        stages.check_can_be_cut(program, layered.step, mesh or self._setting.mesh)
        allowed = functools.partial(stages.allowed_pipelines, self._options, self.target, program)
        return PipelineVariants(program, layered.steps, layered.counts, self.target, allowed)

    def _one_stage(self) -> PipelineVariants:
        layered, target = self._trace_layers(False), self._programs.target
        allowed = functools.partial(stages.as_one_stage, target, layered.program)
        return PipelineVariants(layered.program, layered.steps, layered.counts, target, allowed)

    def _can_recompute_layers(self) -> bool:
        """Whether the step can recompute whole layers with no pipeline. Call this before any other
        tracing, so that a step with too many ops is refused before JAX spends time on it."""
        with jax.set_mesh(None):
            layered = self._trace_layers(False)
        if layered.takes_plain_gradient and self._options.pipelining.recomputes_layers:
            raise PlanError(
                f"{layered.program.name} takes a gradient with JAX's own grad. To recompute its "
                "layers with no pipeline, take the gradient with jaxshard.value_and_grad. Or leave "
                "recompute= out, and jaxshard recomputes what it must to fit."
            )
        return not layered.takes_plain_gradient

    def _new_whole(self, layers: tuple[str, ...] | None) -> tuple[Program, Target]:
        """Traces the step as one program with no pipeline. `layers`, if given, says what each
        hidden layer recomputes: "none", "selective" or "full"."""
        request, options, mesh = self._request, self._options, self._request.mesh
        if mesh is None and options.like is not None and options.like._binding is not None:
            mesh = options.like.mesh
        with tracing_for(layers) if self._has_layers else contextlib.nullcontext():
            program = trace(request.convention, request.call, options, mesh)
            target = find_target(options, program.mesh, request.use_local_devices)
            if len(target.topology) > 1 and _needs_one_device(program, options.plan):
                warn(
                    f"{program.name} runs unsharded, on one device, because JAX cannot order "
                    "effects across devices. Drop ordered=True from its prints and callbacks to "
                    "shard it."
                )
                with jax.set_mesh(None):
                    program = trace(request.convention, request.call, options, None)
                return program, target.first_device()
        if options.frame is not None:
            program, target = options.frame.applied(program, target)
        if options.like is not None:
            return like.adopt(options.like, program, target, request.call.leaves)
        return program, target

    def _new_layers(self, is_pipeline: bool) -> LayeredProgram:
        """Traces the step with any loop over microbatches of its own as one equation."""
        request = self._request
        # With no mesh named, a pipeline and one program have the same trace.
        if request.mesh is None and not is_pipeline:
            return self._trace_layers(True)
        mesh = stages.stage_mesh_of(request.mesh) if is_pipeline else request.mesh
        with tracing_for(PIPELINED), jax.set_mesh(None):
            program = trace(request.convention, request.call, self._options, mesh)
        return LayeredProgram(program, self._options)


def _needs_one_device(program: Program, saved: Plan | None) -> bool:
    """Whether the program has ordered effects that confine it to one device.

    JAX can shard only the ordered effect of `io_callback`. A `shard_map` names its own devices, so
    a program that has a `shard_map` is never moved to a single device.
    """
    effects = ordered_effects(program.jaxpr)
    if saved is None or saved.stages[0]._mesh.device_count > 1:
        effects -= {SHARDABLE_ORDERED_EFFECT}
    return bool(effects) and not has_shard_map(program.jaxpr.jaxpr)


def _in_job(plan: Plan, frame: Frame, budget: int) -> Plan:
    """Returns `plan` with the state of the job's other functions counted in its memory."""
    (stage,), waiting = plan.stages, frame.waiting_bytes
    stage = replace(
        stage,
        peak_bytes=stage.peak_bytes + waiting,
        memory_curve=tuple(used + waiting for used in stage.memory_curve),
    )
    return replace(plan, stages=(stage,), memory_budget=budget, _frame=frame)


def _with_idle_devices(plan: Plan, count: int) -> Plan:
    if not count:
        return plan
    (stage,) = plan.stages
    used = stage._mesh.device_count
    note = (
        f"it leaves {count} of the {used + count} devices idle, since the step is faster on "
        f"{used}. Give mesh= to use them all"
    )
    return replace(plan, stages=(replace(stage, notes=(*stage.notes, note)),), idle_devices=count)


def _left_to_the_compiler(plan: Plan) -> Plan:
    """Drops the plan's constraints inside the program, so that XLA propagates shardings from the
    arguments and results, as under `jax.jit`."""
    (stage,) = plan.stages
    assert stage._annotations is not None
    bare = replace(stage._annotations, constraints=(), local_ops=(), memory_orders=())
    stages = (replace(stage, _annotations=bare),)
    return replace(plan, stages=stages, _keeps_pins=True, _overlap=None)
