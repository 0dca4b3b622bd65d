"""Evaluates `Choices` for a pipeline: shards the step's layers, and then assigns them to stages.

Sharding the layers is the slow part. It depends on the number of stages and hardly on the schedule,
so the attempts for several schedules share it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var

from jaxshard._errors import PlanError
from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._machine.topology import LogicalMesh, Submeshes
from jaxshard._pipeline.catalogue import Catalogue
from jaxshard._pipeline.cuts import CutProblem, Partition, fastest_partition, lowest_peak_partition
from jaxshard._pipeline.layers.recompute import Recompute, option_of
from jaxshard._pipeline.routines.remat import choices as remat_options
from jaxshard._pipeline.routines.remat import roofline_prices
from jaxshard._pipeline.routines.routine import Routine
from jaxshard._pipeline.routines.split import (
    LayeredStep,
    SplitStep,
    by_layer,
    split_step,
    with_output_in_chunks,
)
from jaxshard._pipeline.routines.step import Step
from jaxshard._pipeline.run.instructions import (
    InstructionList,
    MemoryTimeline,
    list_instructions,
    memory_timeline,
)
from jaxshard._pipeline.schedules import SCHEDULES, make_schedule
from jaxshard._pipeline.shard_routines import Load, RoutineSharder, ShardedRoutines, layer_costs
from jaxshard._pipeline.tasks import Schedule
from jaxshard._program.annotations import Rewrites
from jaxshard._program.graph import Graph, Pin, Trait
from jaxshard._program.program import Program
from jaxshard._program.stablehlo.lower import another_program, lower_unplanned, read_graph
from jaxshard._rewrites.remat.candidates import Candidates
from jaxshard._solver.limits import Limits, OutOfTime

from .attempts import Attempt, Choices, Staging
from .target import Target

_CUT_TRIES = 3
"""The most times to solve the ILP that assigns layers to stages. If its answer turns out not to
fit, it is solved again with less memory."""
_CUT_TOLERANCE = 0.002
"""The optimality gap at which the ILP that assigns layers to stages stops."""


@dataclass(frozen=True)
class AllowedPipelines:
    """The pipelines that the user's options allow."""

    submeshes: Mapping[int, Submeshes]
    """Maps each allowed number of stages, in rising order, to the devices of each stage."""
    schedules: tuple[str, ...]
    chunks_per_stage: int | None
    recompute: tuple[str | None, ...]
    """What each layer recomputes: "none", "selective", "full", or `None` if the search chooses."""
    layer_stages: tuple[int | None, ...]
    """Each layer's stage under the user's placement. All are `None` without a placement."""
    meshes: Mapping[int, LogicalMesh]
    """Maps a number of devices to the mesh of a stage that has so many, if that is fixed."""
    pins: Mapping[Var, Pin]


@dataclass(frozen=True)
class CutPipeline:
    """One complete pipeline: the stages' devices, the shardings, the schedule, and the stage of
    each layer."""

    submeshes: Submeshes
    by_stage: tuple[ShardedRoutines, ...]
    """The shardings of each stage's programs. Stages with equally many devices share them."""
    problem: CutProblem
    partition: Partition
    bound: float = 0.0
    """A lower bound on the step's seconds, over all assignments of layers to stages that fit."""

    @property
    def sharded(self) -> ShardedRoutines:
        """The shardings on the first stage."""
        return self.by_stage[0]

    @functools.cached_property
    def seconds(self) -> float:
        return self.problem.step_seconds(self.partition)

    @property
    def recompute(self) -> list[Recompute]:
        return [option.recompute for option in self.problem.chosen(self.partition)]

    @functools.cached_property
    def listing(self) -> InstructionList:
        """The instructions of the step, with fewer microbatches if it has very many."""
        split, sample = self.sharded.catalogue.split, self.problem.schedule.outline
        return list_instructions(split, sample, self.partition.chunks, self.recompute)

    @functools.cached_property
    def runs(self) -> dict[tuple[Routine, int], int]:
        """How often each program runs on each stage, in one step."""
        return self.listing.runs(self.problem.schedule)

    @functools.cached_property
    def memory_timeline(self) -> MemoryTimeline:
        own, problem = self.by_stage, self.problem
        timeline = memory_timeline(
            self.listing,
            lambda slot: own[slot.stage].bytes(slot.var),
            lambda routine, stage: own[stage].costs[routine].working_bytes,
        )
        # GPipe holds the activations of the microbatches that `listing` leaves out, too.
        listed = replace(problem, schedule=problem.schedule.outline)
        more = problem.peak_bytes(self.partition) - listed.peak_bytes(self.partition)
        return timeline._replace(totals=timeline.totals + more[: len(timeline.totals), None])

    @functools.cached_property
    def peak_bytes(self) -> int:
        return math.ceil(self.memory_timeline.totals.max())


class PipelineVariants:
    """The pipelines that one step can be cut into, each made when it is first needed."""

    def __init__(
        self,
        program: Program,
        steps: Callable[[int], Step | Obstacle],
        counts: Sequence[int],
        target: Target,
        allowed_for: Callable[[SplitStep], AllowedPipelines],
    ) -> None:
        """`steps(count)` reads the step with its batch split into `count` microbatches. `counts`
        lists the numbers that the search may choose, in rising order, and the first must work.

        `allowed_for(split)` returns the pipelines that the user's options allow. It takes the
        `SplitStep` because its result keys the user's pins by that step's variables.
        """
        self.program, self.target = program, replace(target, named_mesh=None)
        self._steps, self._counts = steps, counts
        self._first = Rewrites(microbatches=counts[0])
        self._by_layer = functools.cache(self._new_by_layer)
        self.split = functools.cache(self._new_split)
        self._allowed = functools.cache(lambda rewrites: allowed_for(self.split(rewrites)))
        self._catalogue = functools.cache(self._new_catalogue)
        self._remat_options = functools.cache(self._solve_remat_options)
        self._sharder = functools.cache(self._new_sharder)
        self._sharded: dict[tuple, ShardedRoutines] = {}
        self._graphs: dict[tuple[Routine, int], Graph] = {}
        self.layers_to_recompute = functools.cache(self._layers_to_recompute)

    @property
    def allowed(self) -> AllowedPipelines:
        return self._allowed(self._first)

    def microbatches_near(self, wanted: float) -> int:
        """The allowed number of microbatches that is nearest to `wanted`, as a ratio."""
        counts = sorted(self._counts, key=lambda count: abs(math.log(count / wanted)))
        return next(count for count in counts if isinstance(self._steps(count), Step))

    def schedules(self, stages: int, splits_backward: bool) -> list[tuple[str, int]]:
        """Returns the allowed `(schedule, chunks per stage)` pairs. If `splits_backward` is true,
        these are the schedules that compute the weights' gradients in a separate pass. If it is
        false, they are all the others."""
        allowed, found = self.allowed, []
        for name in allowed.schedules:
            counts = SCHEDULES[name].chunk_counts
            if allowed.chunks_per_stage or not counts or len(allowed.schedules) == 1:
                counts = (allowed.chunks_per_stage or next(iter(counts), 1),)
            else:
                counts = tuple(
                    n for n in counts if n * stages <= self.split(self._first).hidden_count
                )
            if self.splits_backward(name) == splits_backward:
                found += [(name, count) for count in counts]
        return found

    def splits_backward(self, schedule: str) -> bool:
        return SCHEDULES[schedule].splits_backward and self.split(self._first).is_training

    def evaluate(
        self,
        choices: Choices,
        budget: int,
        cutoff: float,
        limits: Limits,
        report: Callable[[str], None],
    ) -> Attempt[CutPipeline]:
        """Shards the layers and assigns them to stages, as `choices` say. The ILP that assigns them
        gives up once it is clear that the step cannot beat `cutoff` seconds."""
        assert choices.staging is not None
        report(f"lowering ({choices})")
        if self._by_layer(choices.rewrites.microbatches, choices.rewrites.chunks) is None:
            return Attempt(choices)
        found = self._cut_for_lowest_peak(choices, limits, report)
        if found is None:
            return Attempt(choices)
        quick = _cut_to_fit(found, budget, limits, math.inf, is_rough=True) or found
        found = quick
        if choices.staging.has_optimal_cuts and quick.peak_bytes <= budget:
            report(f"solving for the cuts of {choices.staging.stages} stages")
            optional = replace(limits, has_fallback=True)
            optimal = _cut_to_fit(quick, budget, optional, cutoff, is_rough=False) or quick
            found = min(optimal, quick, key=lambda pipeline: pipeline.seconds)
        return Attempt(choices, found, found.seconds, found.peak_bytes, found.peak_bytes <= budget)

    def impossible(self) -> PlanError:
        """Returns the error to raise when no allowed schedule suits the user's placement or
        `stage_boundary` marks."""
        allowed, marks = self.allowed, len(self.split(self._first).forced_cuts)
        if allowed.layer_stages[0] is not None:
            flexible = (f'"{name}"' for name, own in SCHEDULES.items() if own.takes_any_stage_order)
            return PlanError(
                f"The placement, whose layers are on the stages {list(allowed.layer_stages)}, does "
                f"not follow the {allowed.schedules[0]} schedule, or its {marks} stage_boundary "
                f"marks. The schedules {' and '.join(sorted(flexible))} take stages in any order."
            )
        return PlanError(
            f"The {marks} stage_boundary marks make {marks + 1} parts, which cannot be laid on "
            f"{' or '.join(map(str, allowed.submeshes))} stages under the {allowed.schedules[0]} "
            "schedule. Use more stages or fewer marks."
        )

    def _layers_to_recompute(self, share: float, budget: int, limits: Limits) -> tuple[str, ...]:
        """Picks "none", "selective" or "full" for each hidden layer of a step on one stage. It
        returns the fastest mix that saves enough memory: `share` of the most that any mix saves."""
        staging = Staging(1, self.allowed.schedules[0], 1, budget)
        found = self._cut_for_lowest_peak(Choices(staging=staging), limits, lambda _: None)
        if found is None:
            raise OutOfTime  # One stage always has a partition, so the cause is time.
        problem, zeros = found.problem, (0,) * len(found.problem.layers)
        most = problem.peak_bytes(Partition(zeros, zeros)).max()
        least = problem.peak_bytes(found.partition).max()
        partition, _ = fastest_partition(problem, most - share * (most - least), limits)
        chosen = problem.chosen(partition or found.partition)
        return tuple(option_of(option.recompute) for option in chosen[1:-1])

    def _cut_for_lowest_peak(
        self, choices: Choices, limits: Limits, report: Callable[[str], None]
    ) -> CutPipeline | None:
        """Shards the layers, and assigns them to stages for the lowest peak memory. Returns `None`
        if no assignment suits the schedule and the user's `stage_boundary` marks or placement."""
        staging, allowed, topology = choices.staging, self.allowed, self.target.topology
        assert staging is not None
        submeshes = allowed.submeshes[staging.stages]
        sizes = list(map(len, submeshes))
        sharded = {size: self._shard(choices, size, limits, report) for size in sorted({*sizes})}
        schedule = self._schedule(
            choices.rewrites, staging.stages, staging.schedule, staging.chunks_per_stage
        )
        hops = itertools.pairwise(submeshes[stage] for stage in schedule.chunk_stages)
        slowest = topology.link(submeshes[0], submeshes[-1])
        costs = {n: layer_costs(own, slowest, allowed.layer_stages) for n, own in sharded.items()}
        problem = CutProblem(
            costs[min(sizes)],
            schedule,
            tuple(itertools.starmap(topology.link, hops)),
            self.split(choices.rewrites).forced_cuts if staging.stages > 1 else (),
            {stage: costs[size] for stage, size in enumerate(sizes) if size > min(sizes)},
        )
        if (partition := lowest_peak_partition(problem, limits)) is None:
            return None
        return CutPipeline(submeshes, tuple(sharded[size] for size in sizes), problem, partition)

    def _shard(
        self, choices: Choices, devices: int, limits: Limits, report: Callable[[str], None]
    ) -> ShardedRoutines:
        """Shards the layers for the stages that have this many `devices`."""
        staging = choices.staging
        assert staging is not None
        sharder = self._sharder(
            staging.stages,
            devices,
            choices.rewrites,
            self.splits_backward(staging.schedule),
            staging.recomputes_by_value,
        )
        key = sharder, staging.allowance, choices.mesh, choices.has_overlap_options
        if key not in self._sharded:
            mesh = self.allowed.meshes.get(devices)
            if choices.mesh is not None and choices.mesh.device_count == devices:
                mesh = choices.mesh
            overlaps = choices.has_overlap_options
            self._sharded[key] = sharder.within(staging.allowance, mesh, overlaps, limits, report)
        return self._sharded[key]

    def _new_sharder(
        self,
        stages: int,
        devices: int,
        rewrites: Rewrites,
        splits_backward: bool,
        is_by_value: bool,
    ) -> RoutineSharder:
        allowed, homes = self._allowed(rewrites), self.split(rewrites).homes
        submeshes = allowed.submeshes[stages]
        positions = next(own for own in submeshes if len(own) == devices)
        # A pin names the axes of one mesh, so it holds only on stages of its array's size.
        is_elsewhere = [
            s is not None and len(submeshes[s]) != devices for s in allowed.layer_stages
        ]
        pins = {var: pin for var, pin in allowed.pins.items() if not is_elsewhere[homes[var]]}
        schedules = (
            self._schedule(rewrites, stages, *own)
            for own in self.schedules(stages, splits_backward)
        )
        in_flight = min(
            max(sum(held.for_backward) for held in each.peaks[0]) / each.chunk_stages.count(0)
            for each in schedules
        )
        return RoutineSharder(
            self._catalogue(rewrites, splits_backward, is_by_value),
            functools.partial(self._graph, positions),
            self.target.topology.part(positions),
            Load(devices / len(self.target.topology), in_flight),
            pins,
        )

    def _new_split(self, rewrites: Rewrites) -> SplitStep:
        if (layered := self._by_layer(rewrites.microbatches, rewrites.chunks)) is None:
            raise another_program(self.program.name)  # Only a saved plan can ask for this.
        return split_step(layered, self.program, rewrites)

    def _new_by_layer(self, microbatches: int, chunks: int) -> LayeredStep | None:
        if chunks > 1:
            whole = self._by_layer(microbatches, 1)
            with self.program.tracing():
                return whole and with_output_in_chunks(whole, chunks)
        step = self._steps(microbatches)
        return by_layer(step) if isinstance(step, Step) else None

    def _new_catalogue(
        self, rewrites: Rewrites, splits_backward: bool, is_by_value: bool
    ) -> Catalogue:
        options = self._remat_options if is_by_value else None
        return Catalogue(self.split(rewrites), self.allowed.recompute, splits_backward, options)

    def _solve_remat_options(self, residuals: Candidates) -> list[tuple[int, ...]]:
        hardware = self.target.topology.hardware
        return remat_options(residuals, roofline_prices(residuals, hardware, devices=1))

    def _schedule(
        self, rewrites: Rewrites, stages: int, name: str, chunks_per_stage: int
    ) -> Schedule:
        split, policy = self.split(rewrites), SCHEDULES[name]
        runs = itertools.groupby(self.allowed.layer_stages)
        order = tuple(stage for stage, _ in runs if stage is not None)
        if not (order and policy.takes_any_stage_order):
            order = policy.chunk_stages(stages, chunks_per_stage)
        return make_schedule(name, order, split.microbatches, split.is_training)

    def _graph(self, positions: tuple[int, ...], routine: Routine) -> Graph:
        """Lowers `routine` for a stage on the devices at `positions`, and reads its graph.

        Graphs are cached by their number of devices. A graph with no FFT is the same for any number
        above one, so those numbers share one cache entry, under the key 0.
        """
        devices, target = len(positions), self.target
        for count in (0, devices) if devices > 1 else (devices,):
            if (routine, count) in self._graphs:
                return self._graphs[routine, count]
        program = routine.program(self.program)
        logical = self.allowed.meshes.get(devices) or target.topology.part(positions).meshes(1)[0]
        mesh = target.mesh(replace(logical, order=tuple(positions[i] for i in logical.order)))
        lowered = lower_unplanned(program, target.with_chip(mesh), target.platform)
        graph = read_graph(lowered, program, len(target.topology))
        is_general = devices > 1 and all(Trait.FFT not in op.traits for op in graph.ops)
        self._graphs[routine, 0 if is_general else devices] = graph
        return graph


def _cut_to_fit(
    start: CutPipeline, budget: int, limits: Limits, cutoff: float, is_rough: bool
) -> CutPipeline | None:
    """Reassigns the layers of `start` to stages, for the fastest step within `budget`. Returns
    `None` if no assignment fits.

    The ILP's model of memory is linear, and leaves out some arrays in transit. So each answer's
    memory is simulated, and if it is over the budget, the ILP is solved again with that much less.
    """
    problem, limits = start.problem, replace(limits, tolerance=_CUT_TOLERANCE)
    allowance = float(budget)
    for _ in range(_CUT_TRIES):
        partition, bound = fastest_partition(problem, allowance, limits, cutoff, is_rough)
        if partition is None:
            break
        pipeline = replace(start, partition=partition, bound=bound)
        if pipeline.peak_bytes <= budget:
            return pipeline
        allowance = problem.peak_bytes(partition).max() * budget / pipeline.peak_bytes
    return None
