"""Writes the search's best attempt down as a `Plan`, whether it is one program or a pipeline."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import Var

from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._jaxpr.equations import dtype, shape, size, source_of, variables
from jaxshard._machine.hardware import as_public
from jaxshard._machine.record import HardwareRecord
from jaxshard._pipeline.layers.recompute import option_of
from jaxshard._pipeline.routines.remat import roofline_prices
from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._pipeline.routines.unstack import LeafVariables
from jaxshard._pipeline.run.instructions import Instruction
from jaxshard._pipeline.shard_routines import DISPATCH_SECONDS, ShardedRoutines, phase_seconds
from jaxshard._pipeline.tasks import bubble_of
from jaxshard._program.annotations import Remat
from jaxshard._program.program import Leaf, Program
from jaxshard._search.attempts import Attempt, Attempts, Choices
from jaxshard._search.job import Job
from jaxshard._search.pipelines import CutPipeline
from jaxshard._search.programs import ProgramVariants
from jaxshard._sharding.constraints import splits_of
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.notes import notes_of, rewrite_notes
from jaxshard._sharding.spans import merged, summed

from .from_sharding import LISTED_BUFFERS, memory_curve, plan_of_program
from .plan import Plan
from .record import NO_BOUND, Alternative, Chunk, Layer, Pipeline
from .residuals import (
    Entry,
    Residual,
    largest_first,
    merged_residuals,
    offloaded_state_records,
    recomputed_entries,
    residuals_of,
)
from .stage import PlannedArray, Stage

GATHERS_A_STACK = "cannot be applied layer by layer, so it gathers a whole stack on one stage"
_LARGE_ELEMENTS = 2**18
"""jaxshard warns when an array of stacked layers is gathered onto one pipeline stage, but only if
the array has at least this many elements. A smaller one is gathered quickly."""


def plan_of(
    job: Job, tried: Attempts[Any], layer_names: Sequence[str], lists_alternatives: bool
) -> Plan:
    """Returns the `Plan` of the best attempt in `tried`.

    `layer_names` gives the names for `Plan.layers` if that attempt has no pipeline. It is empty if
    the step was not split into layers.
    """
    best, pipelines = tried.best, tried.pipelines
    # A pipeline may also lack cuts because time ran out, but only if one program fits.
    is_cut_short = best.fits and job.is_out_of_time
    if pipelines and not is_cut_short and all(attempt.solved is None for attempt in pipelines):
        assert job.pipelines is not None
        raise job.pipelines.impossible()
    if best.choices.staging is not None:
        assert job.pipelines is not None and best.solved is not None
        hardware = job.pipelines.target.topology.hardware
        plan = _plan_of_pipeline(best.solved, job.pipelines.program, hardware, job.budget)
    else:
        assert job.programs is not None
        layers = (
            Layer(name=name, stage=0, chunk=0, recompute=option)
            for name, option in zip(layer_names, ("none", *best.choices.layers, "none"))
        )
        plan = replace(_plan_of_program(job.programs, best, job.budget), layers=tuple(layers))
    alternatives = _alternatives(tried) if lists_alternatives else ()
    return replace(plan, alternatives=alternatives, timed_out=job.is_out_of_time)


def choices_of(plan: Plan) -> Choices:
    """Returns the `Choices` by which `plan` rewrites its program. `plan` must have no pipeline."""
    layers = tuple(layer.recompute for layer in plan.layers[1:-1])
    return Choices(plan._rewrites, plan._remat, layers)


def _plan_of_program(programs: ProgramVariants, attempt: Attempt[Decisions], budget: int) -> Plan:
    choices, decisions = attempt.choices, attempt.solved
    program = programs.program(choices.base)
    assert decisions is not None and program is not None
    plan = plan_of_program(decisions, program, budget)
    if choices.remat != Remat():
        recomputed, offloaded = residuals_of(programs.residuals(choices), choices.remat, decisions)
        plan = replace(plan, recomputed=recomputed, offloaded=offloaded)
    (stage,) = plan.stages
    notes = [*stage.notes, *rewrite_notes(choices.rewrites)]
    if isinstance(unsorted := programs.sorted_parts(choices.layers), Obstacle):
        notes.append(unsorted.reason)
    state = (stage.arguments[position] for position in choices.rewrites.offloaded_state)
    return replace(
        plan,
        stages=(replace(stage, notes=tuple(notes)),),
        offloaded=largest_first([*plan.offloaded, *offloaded_state_records(state, plan.hardware)]),
        _remat=choices.remat,
        _rewrites=choices.rewrites,
        _overlap=decisions.overlap,
    )


def _alternatives(tried: Attempts[Any]) -> tuple[Alternative, ...]:
    """Returns the best attempt for each combination of stage count and schedule, from best to
    worst."""
    rows: dict[tuple[int, str | None, int], Alternative] = {}
    for attempt in tried.ranked():
        staging, solved = attempt.choices.staging, attempt.solved
        if staging is None:
            key: tuple[int, str | None, int] = 1, None, 1
            mesh = str(solved.solved.mesh) if solved and attempt.fits else ""
        elif solved is not None:
            key = staging.stages, staging.schedule, solved.problem.schedule.chunk_stages.count(0)
            mesh = " | ".join(dict.fromkeys(str(own.mesh) for own in solved.by_stage))
        else:
            continue
        if key not in rows:
            rows[key] = Alternative(
                stages=key[0],
                mesh=mesh,
                schedule=key[1],
                chunks_per_stage=key[2],
                step_seconds=attempt.seconds if attempt.fits else None,
                peak_bytes=round(attempt.peak),
            )
    return tuple(rows.values())


def _plan_of_pipeline(
    candidate: CutPipeline,
    program: Program,
    hardware: HardwareRecord,
    budget: int,
) -> Plan:
    solution = candidate.sharded.decisions.solved.solution
    split = candidate.sharded.catalogue.split
    chunk_stages = candidate.problem.schedule.chunk_stages
    gap = float(1 - (1 - solution.gap) * candidate.bound / (candidate.seconds or 1))
    return Plan(
        function=program.name,
        stages=tuple(
            _stage(candidate, program, stage) for stage in range(len(candidate.submeshes))
        ),
        hardware=as_public(hardware),
        memory_budget=budget,
        gap=NO_BOUND if candidate.sharded.decisions.model.graph.has_guesses else gap,
        timed_out=solution.timed_out,
        layers=tuple(
            Layer(
                name=name,
                stage=chunk_stages[chunk],
                chunk=chunk,
                recompute=option_of(own),
                _values=() if isinstance(own, str) else own,
            )
            for name, chunk, own in zip(
                split.layer_names, candidate.partition.chunks, candidate.recompute
            )
        ),
        pipeline=_pipeline(candidate),
        recomputed=_recomputed(candidate, hardware),
        _splits=splits_of(candidate.sharded.decisions),
        _rewrites=split.rewrites,
        _overlap=min(
            filter(None, (own.decisions.overlap for own in candidate.by_stage)), default=None
        ),
    )


def _recomputed(candidate: CutPipeline, hardware: HardwareRecord) -> tuple[Residual, ...]:
    """The values that the planner has chosen to recompute, counted for one microbatch."""
    split, entries = candidate.sharded.catalogue.split, list[Entry]()
    stages = np.take(candidate.problem.schedule.chunk_stages, candidate.partition.chunks)
    for (residuals, own, devices), layers in Counter(
        (split.residuals(layer), own, len(candidate.submeshes[stages[layer]]))
        for layer, own in enumerate(candidate.recompute)
        if not isinstance(own, str)
    ).items():
        prices = roofline_prices(residuals, hardware, devices)
        entries += recomputed_entries(residuals, own, prices) * layers
    return merged_residuals(entries)


def _notes_of_joins(split: SplitStep) -> Iterator[str]:
    """Yields a note for each op that gathers a large array of stacked layers onto one stage."""
    large = (e for e in split.joined if max(map(size, variables(e.invars))) >= _LARGE_ELEMENTS)
    for name in dict.fromkeys(equation.primitive.name for equation in large):
        yield f"{name} {GATHERS_A_STACK}"


def _pipeline(candidate: CutPipeline) -> Pipeline:
    problem, partition = candidate.problem, candidate.partition
    split = candidate.sharded.catalogue.split
    timing = problem.timing(partition)
    useful = np.zeros_like(timing.work)
    for chunk, (plain, *_) in zip(partition.chunks, candidate.sharded.catalogue.variants):
        sharded = candidate.by_stage[problem.schedule.chunk_stages[chunk]]
        useful[chunk] += phase_seconds(sharded, plain.passes)
    routines = candidate.listing.routines(list(map(len, candidate.submeshes)))
    return Pipeline(
        schedule=problem.schedule.name,
        microbatches=split.microbatches,
        is_training=split.is_training,
        chunks=tuple(
            Chunk(
                stage=stage,
                forward_seconds=f,
                backward_seconds=b,
                weight_seconds=w,
                transfer_seconds=t,
            )
            for stage, (f, b, w), t in zip(
                problem.schedule.chunk_stages,
                timing.work.tolist(),
                [*timing.transfers.tolist(), 0.0],
            )
        ),
        bubble=bubble_of(problem.schedule, timing, useful),
        update_seconds=float(problem.update_seconds(partition).max()),
        step_seconds=candidate.seconds,
        _routines=tuple(candidate.by_stage[stage].routine_plan(own) for own, stage in routines),
    )


def _stage(candidate: CutPipeline, program: Program, stage: int) -> Stage:
    sharded, listing = candidate.by_stage[stage], candidate.listing
    split = sharded.catalogue.split
    runs = candidate.runs.items()
    costs = [(sharded.costs[routine], count) for (routine, host), count in runs if host == stage]

    def arrays(
        leaves: Iterable[Leaf], sides: Iterable[LeafVariables], slots: Iterable[int]
    ) -> tuple[PlannedArray, ...]:
        paths = (path for leaf, pieces in zip(leaves, sides) for path in pieces.paths(leaf.path))
        placed = ((path, listing.slots[slot]) for path, slot in zip(paths, slots))
        return tuple(_array(sharded, path, var) for path, (var, host) in placed if host == stage)

    devices = candidate.submeshes[stage]
    return Stage(
        arguments=arrays(program.arguments, split.arguments, listing.arguments),
        results=arrays(program.results, split.results, listing.results),
        collectives=merged(
            replace(collective, count=collective.count * count)
            for cost, count in costs
            for collective in cost.collectives
        ),
        step_seconds=sum(max(cost.seconds, DISPATCH_SECONDS) * count for cost, count in costs),
        compute_seconds=sum(cost.compute_seconds * count for cost, count in costs),
        computations=summed(
            (each.source, each.phase, each.seconds * count)
            for cost, count in costs
            for each in cost.computations
        ),
        matmul_flops=sum(cost.matmul_flops * count for cost, count in costs),
        peak_bytes=math.ceil(candidate.memory_timeline.totals[stage].max()),
        memory_curve=memory_curve(candidate.memory_timeline.totals[stage]),
        largest_buffers=_largest_buffers(candidate, stage),
        notes=(
            *notes_of(sharded.decisions),
            *_notes_of_joins(split),
            *rewrite_notes(split.rewrites),
        ),
        parallelism=sharded.parallelism,
        network_axes=sharded.decisions.network_axes,
        _mesh=replace(sharded.mesh, order=tuple(devices[i] for i in sharded.mesh.order)),
    )


def _largest_buffers(candidate: CutPipeline, stage: int) -> tuple[PlannedArray, ...]:
    """The largest arrays that are live at the stage's peak.

    Arrays that one op made for several layers or microbatches are summed.
    """
    listing, memory_timeline = candidate.listing, candidate.memory_timeline
    catalogue = candidate.sharded.catalogue
    groups: dict[tuple[str, int | None], list[Var]] = {}
    for slot in memory_timeline.live(int(memory_timeline.totals[stage].argmax())):
        var, host = listing.slots[slot]
        if host == stage:
            maker = listing.instructions[memory_timeline.lifetimes[slot, 0]]
            kind = "argument" if var in catalogue.split.paths else _origin(maker, slot)
            groups.setdefault((kind, catalogue.array(var)), []).append(var)
    buffers = []
    for (kind, _), (first, *others) in groups.items():
        name = catalogue.split.paths.get(first, kind)
        if others:
            name += f" and {len(others)} alike"
        one = _array(candidate.by_stage[stage], name, first)
        buffers.append(replace(one, bytes_per_device=one.bytes_per_device * (1 + len(others))))
    return tuple(sorted(buffers, key=lambda array: -array.bytes_per_device)[:LISTED_BUFFERS])


def _origin(maker: Instruction, slot: int) -> str:
    """Describes the origin of the array numbered `slot`, such as "dot_general at model.py:12"."""
    if slot not in maker.outputs or (routine := maker.routine) is None:
        return "received" if slot in maker.outputs else "constant"
    result = routine.outputs[maker.outputs.index(slot)]
    equation = next((e for e in routine.equations if result in e.outvars), None)
    if equation is not None and (source := source_of(equation)):
        return f"{equation.primitive.name} at {source}"
    return f"from {routine.name}"


def _array(sharded: ShardedRoutines, path: str, var: Var) -> PlannedArray:
    return PlannedArray(
        path=path,
        shape=shape(var),
        dtype=str(dtype(var)),
        layout=sharded.spec(var),
        bytes_per_device=sharded.bytes(var),
    )
