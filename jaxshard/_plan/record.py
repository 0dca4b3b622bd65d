"""A plan as plain data. The reports, the file format and the export are built on these records.

All durations in the records are modelled, not measured.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxshard._errors import PlanError
from jaxshard._machine.hardware import Hardware
from jaxshard._machine.record import chip_in
from jaxshard._pipeline.placement import Placement
from jaxshard._pipeline.schedules import make_schedule
from jaxshard._pipeline.shard_routines import RoutinePlan
from jaxshard._pipeline.tasks import Bubble, Schedule, Simulation, Timing
from jaxshard._program.annotations import Annotations, Remat, Rewrites, RuleSplit
from jaxshard._program.graph import Phase
from jaxshard._program.specs import AnyMesh
from jaxshard._records import stored_as
from jaxshard._search.frames import Frame
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.spans import Collective, Computation, merged, summed, total_seconds

from .residuals import Residual
from .stage import Stage


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The input layer, a hidden layer or the output layer.

    Attributes:
        name: "input", "output", or the path of its weights.
        stage: An index into `Plan.stages`.
        chunk: An index into `Pipeline.chunks`.
        recompute: How much of the layer the backward pass recomputes: "none", "selective" or
            "full". If the planner selected single values, they are in `Plan.recomputed`.
    """

    name: str
    stage: int
    chunk: int
    recompute: str
    _values: tuple[int, ...] = field(default=(), repr=False)
    """The values that the planner chose to recompute, as indices into the layer's `Candidates`."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Consecutive layers on one stage. Seconds are for one microbatch.

    Attributes:
        weight_seconds: The time to compute the weights' gradients, if the schedule does that apart
            from the backward pass, as zero bubble does.
        transfer_seconds: The time to send the chunk's activations to the next chunk.
    """

    stage: int
    forward_seconds: float
    backward_seconds: float
    weight_seconds: float
    transfer_seconds: float


@dataclass(frozen=True, kw_only=True)
class ScheduledTask:
    """One microbatch's forward or backward pass through one `Chunk` of layers.

    Attributes:
        phase: "forward", "backward", or "weight" for a separate pass for the weights' gradients.
    """

    stage: int
    chunk: int
    microbatch: int
    phase: str
    start_seconds: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """A way to run the step that `stages="auto"` considered.

    Attributes:
        stages: The number of pipeline stages, or 1 for no pipeline.
        mesh: The mesh of each stage, such as "x=2 y=4".
        schedule: The pipeline schedule's name, or `None` with no pipeline.
        step_seconds: The modelled time of one call, or `None` if this way does not fit the budget.
        peak_bytes: The fullest device's peak memory. If over the budget, it may be a lower bound.
    """

    stages: int
    mesh: str
    schedule: str | None
    chunks_per_stage: int
    step_seconds: float | None
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """How microbatches pass through the stages.

    Attributes:
        schedule: "gpipe", "1f1b", "interleaved" or "zero_bubble_v".
        chunks: The runs of consecutive layers that share a stage, from the input to the output.
        bubble: The time that the stages lose, by cause.
        update_seconds: The slowest stage's time for once-per-step work, such as the optimizer.
        step_seconds: The simulated time of the pipeline, plus the update.
    """

    schedule: str
    microbatches: int
    is_training: bool
    chunks: tuple[Chunk, ...]
    bubble: Bubble
    update_seconds: float
    step_seconds: float
    _routines: tuple[RoutinePlan, ...] = field(repr=False)
    """The shardings of each small program that the stages run, in the order of their first use.
    A program has an entry for each size of stage that runs it."""

    def timeline(self) -> tuple[ScheduledTask, ...]:
        """The simulated tasks, in the order in which they are dispatched."""
        schedule = self._schedule()
        work = [(c.forward_seconds, c.backward_seconds, c.weight_seconds) for c in self.chunks]
        transfers = [chunk.transfer_seconds for chunk in self.chunks[:-1]]
        simulation = Simulation(schedule, Timing(np.array(work), np.array(transfers)))
        return tuple(
            ScheduledTask(
                stage=schedule.chunk_stages[chunk],
                chunk=chunk,
                microbatch=microbatch,
                phase=phase.name.lower(),
                start_seconds=start,
                seconds=work[chunk][phase],
            )
            for (phase, chunk, microbatch), start in zip(schedule.tasks, simulation.starts)
        )

    def _schedule(self) -> Schedule:
        chunk_stages = tuple(chunk.stage for chunk in self.chunks)
        return make_schedule(self.schedule, chunk_stages, self.microbatches, self.is_training)


READING = 4
"""The version of jaxshard's translation of a function into ops. A saved plan refers to ops by
number, so raise this when a release may give the same function different ops."""

NO_BOUND = 1.0
"""The value of `Plan.gap` when nothing is known of how near the plan is to the best."""


@dataclass(frozen=True)
class Binding:
    """The part of a plan that a file cannot hold: its shardings, arranged as the user's pytrees."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any
    place: Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Any, ...]]


@dataclass(frozen=True, repr=False)
class PlanRecord:
    """The fields of a `Plan`, and the figures derived from them. `Plan` documents the fields."""

    function: str
    stages: tuple[Stage, ...]
    hardware: Hardware
    memory_budget: int
    gap: float
    timed_out: bool
    layers: tuple[Layer, ...] = ()
    pipeline: Pipeline | None = None
    alternatives: tuple[Alternative, ...] = ()
    recomputed: tuple[Residual, ...] = ()
    offloaded: tuple[Residual, ...] = ()
    idle_devices: int = 0
    _binding: Binding | None = field(default=None, compare=False)
    _reading: int = READING
    _splits: tuple[RuleSplit, ...] = ()
    _placeholder_hash: str = stored_as("outline_hash", "")
    _keeps_pins: bool = False
    """Whether the plan just records the function's own shardings. If so, `ignore_pins` has no
    effect when the plan is applied."""
    _ignores_remat: bool = False
    """Whether the plan was made under `ignore_remat=True`, which then holds wherever it is used."""
    _remat: Remat = stored_as("retention", Remat())
    _rewrites: Rewrites = Rewrites()  # noqa: RUF009  It is immutable.
    _frame: Frame | None = None
    """The function's part in a job, if `plan_together` made the plan."""
    _overlap: str | None = None
    """The key in `Backend.overlap_options` of the options that the costs assume. A file holds the
    key and not the options, because their names depend on the version of JAX."""

    @property
    def mesh(self) -> AnyMesh:
        """The plan's mesh. It is an `AbstractMesh` if the machine is not present, or if the plan
        has just been loaded from a file."""
        if self.pipeline is not None:
            raise PlanError(
                f"{self.function} is a pipeline of {len(self.stages)} stages, each on a mesh of "
                "its own. Use plan.stages[i].mesh."
            )
        return self.stages[0].mesh

    @property
    def placement(self) -> Placement | None:
        """A `Placement` that gives the devices of each layer. If the mesh is abstract, it gives
        stage numbers instead. This is `None` unless `stages=`, `placement=` or `recompute=` was
        given."""
        hosts = [
            tuple(stage.mesh.devices.flat) if isinstance(stage.mesh, Mesh) else number
            for number, stage in enumerate(self.stages)
        ]
        placed = [hosts[layer.stage] for layer in self.layers]
        return Placement(placed[0], tuple(placed[1:-1]), placed[-1]) if placed else None

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """A pytree of `NamedSharding` for each positional argument, or `None` for a static
        argument.

        In a pipeline, an array of stacked layers has a `StagedSharding` instead.
        """
        return self._bound().positional

    @property
    def keyword_shardings(self) -> dict[str, Any]:
        """Like `in_shardings`, for the arguments that were passed by keyword."""
        return dict(self._bound().keywords)

    @property
    def out_shardings(self) -> Any:
        """A pytree of `NamedSharding`, shaped like the result."""
        return self._bound().result

    @property
    def step_seconds(self) -> float:
        """The modelled time of one call."""
        return (self.pipeline or self.stages[0]).step_seconds

    @property
    def peak_bytes(self) -> int:
        """The modelled peak memory of one device, with `waiting_bytes`."""
        return max(stage.peak_bytes for stage in self.stages)

    @property
    def waiting_bytes(self) -> int:
        """Under `plan_together`, the memory that other functions' state takes on each device."""
        return self._frame.waiting_bytes if self._frame else 0

    @property
    def microbatches(self) -> int:
        """The number of parts into which the plan splits the batch."""
        return (self.pipeline or self._rewrites).microbatches

    @property
    def logit_chunks(self) -> int:
        """The number of chunks in which the largest temporary, usually the logits, is computed."""
        return self._rewrites.chunks

    @property
    def host_bytes(self) -> int:
        """The modelled peak of host memory, for each device."""
        return max(stage.host_bytes for stage in self.stages)

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """The collectives, the costliest first. On a pipeline, counts are over all stages."""
        return merged(collective for stage in self.stages for collective in stage.collectives)

    @property
    def compute_seconds(self) -> float:
        """The part of `step_seconds` that is compute. For a pipeline, it is the stages' mean."""
        return sum(stage.compute_seconds for stage in self.stages) / len(self.stages)

    @property
    def computations(self) -> tuple[Computation, ...]:
        """`compute_seconds` by source line and phase, the longest first."""
        own = (each for stage in self.stages for each in stage.computations)
        return summed((each.source, each.phase, each.seconds / len(self.stages)) for each in own)

    @property
    def phase_seconds(self) -> dict[str, float]:
        """`compute_seconds` by phase: "forward", "backward", "recomputation" and "update"."""
        own = self.computations
        return {str(name): sum(c.seconds for c in own if c.phase == name) for name in Phase}

    @property
    def hidden_communication_seconds(self) -> float:
        """The time of the collectives that runs beside compute, and so is not in `step_seconds`.
        For a pipeline, it is the mean over the stages."""
        in_all = total_seconds(self.collectives) / len(self.stages)
        return max(in_all - self.communication_seconds, 0.0)

    @property
    def communication_seconds(self) -> float:
        """The part of `step_seconds` that is spent on communication that does not overlap with
        compute. For a pipeline, it is the mean over the stages."""
        busy = sum(stage.step_seconds for stage in self.stages) / len(self.stages)
        return max(busy - self.compute_seconds, 0.0)

    @property
    def flop_utilization(self) -> float:
        """The modelled rate of matmul FLOPs, as a share of the devices' peak rate. Recomputed
        matmuls count too."""
        devices = sum(stage._mesh.device_count for stage in self.stages)
        possible = self.hardware.flops * devices * self.step_seconds
        return sum(stage.matmul_flops for stage in self.stages) / possible if possible else 0.0

    @property
    def strategy(self) -> str:
        """The kinds of parallelism in words, such as "FSDP over 16, tensor parallel over 2". If
        a pipeline's stages differ, a "|" separates their descriptions."""
        within = " | ".join(dict.fromkeys(stage._strategy for stage in self.stages))
        if self.pipeline is None:
            return within
        is_one_device = all(stage._mesh.device_count == 1 for stage in self.stages)
        return f"pipeline over {len(self.stages)}" + ("" if is_one_device else f", {within}")

    @property
    def compiler_options(self) -> dict[str, int | str]:
        """The XLA options that the modelled costs assume. An option that the user sets overrides
        the one here."""
        backend, stage = BACKENDS[self.hardware.platform], self.stages[0]
        options: dict[str, int | str] = dict(backend.assumed_options(chip_in(self.hardware)))
        if self._overlap is not None:
            options |= backend.overlap_options[self._overlap]
        if stage._annotations is not None and stage._annotations.has_memory_limit:
            budget = self.memory_budget - self.waiting_bytes
            options |= backend.memory_options(budget, stage._argument_bytes)
        return options

    @property
    def _mesh_text(self) -> str:
        """The mesh in the form "x=2 y=4". A pipeline's is "2 stages of x=4", or if they differ
        "stages of x=2 | x=4"."""
        meshes = [str(stage._mesh) for stage in self.stages]
        if len(set(meshes)) > 1:
            return f"stages of {' | '.join(meshes)}"
        return f"{len(meshes)} stages of {meshes[0]}" if self.pipeline else meshes[0]

    def _all_annotations(self) -> list[Annotations]:
        own = self.pipeline._routines if self.pipeline else ()
        every = [stage._annotations for stage in self.stages] + [r.annotations for r in own]
        return [annotations for annotations in every if annotations is not None]

    def _may_have_other_ops(self) -> bool:
        """Whether the same function may lower to different ops now than when the plan was made.
        That can happen if the plan is from another release of jaxshard. It can also happen if the
        plan is for an absent machine, and a callback was lowered for the local machine instead."""
        return self._reading != READING or any(a.is_stand_in for a in self._all_annotations())

    def _bound(self) -> Binding:
        if self._binding is None:
            raise PlanError(
                "A plan file holds neither pytrees nor devices. Bind it to them with "
                "autoshard(function, plan=plan).plan(*args), or read the specs in "
                "plan.stages[0].arguments."
            )
        return self._binding
