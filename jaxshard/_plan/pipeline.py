"""The parts of a plan that describe its layers and its pipeline. Times are modelled."""

from dataclasses import dataclass, field

import numpy as np

from jaxshard._pipeline.schedules import make_schedule
from jaxshard._pipeline.shard_routines import RoutinePlan
from jaxshard._pipeline.simulate import Bubble, Simulation, Timing
from jaxshard._pipeline.tasks import Schedule


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The input layer, a hidden layer or the output layer.

    Attributes:
        name: "input", "output", or the path of its weights.
        stage: An index into `Plan.stages`.
        chunk: An index into `Pipeline.chunks`.
        recompute: "none", "selective" or "full". If the planner selected the values itself, they
            are in `Plan.recomputed`.
    """

    name: str
    stage: int
    chunk: int
    recompute: str
    _values: tuple[int, ...] = field(default=(), repr=False)
    """Those that the planner selected, by their places among the layer's candidates."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Consecutive layers on one stage. Seconds are for one microbatch.

    Attributes:
        weight_seconds: For the weights' gradients, if the schedule makes them a task of their own.
        transfer_seconds: To send its activations to the next chunk.
    """

    stage: int
    forward_seconds: float
    backward_seconds: float
    weight_seconds: float
    transfer_seconds: float


@dataclass(frozen=True, kw_only=True)
class ScheduledTask:
    """One pass of one microbatch over one chunk.

    Attributes:
        phase: "forward", "backward" or "weight".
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
        stages: 1 for no pipeline.
        mesh: The mesh of each stage, such as "x=2 y=4".
        schedule: `None` with no pipeline.
        step_seconds: `None` if it does not fit.
        peak_bytes: The peak of the fullest device. If it does not fit, the least it could be.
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
        chunks: In model order.
        bubble: The time lost, by cause.
        update_seconds: The longest that a stage works outside the pipeline, as on its optimizer.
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
    """The shardings of each routine, in the order of first use."""

    def timeline(self) -> tuple[ScheduledTask, ...]:
        """The simulated tasks, in the order in which they are dispatched."""
        schedule = self._schedule()
        work = [(c.forward_seconds, c.backward_seconds, c.weight_seconds) for c in self.chunks]
        transfers = [chunk.transfer_seconds for chunk in self.chunks[:-1]]
        simulation = Simulation(schedule, Timing(np.array(work), np.array(transfers)))
        return tuple(
            ScheduledTask(
                stage=schedule.itinerary[chunk],
                chunk=chunk,
                microbatch=microbatch,
                phase=phase.name.lower(),
                start_seconds=start,
                seconds=work[chunk][phase],
            )
            for (phase, chunk, microbatch), start in zip(schedule.tasks, simulation.starts)
        )

    def _schedule(self) -> Schedule:
        itinerary = tuple(chunk.stage for chunk in self.chunks)
        return make_schedule(self.schedule, itinerary, self.microbatches, self.is_training)
