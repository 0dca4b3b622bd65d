"""The proposers for a step that is cut into pipeline stages.

Each number of stages needs its own sharding of the layers, which is slow. So the search starts with
one stage for each node, and tries more stages or fewer only for as long as the step gets faster.
The layers are split evenly at first. Only for the fastest few pipelines does an ILP choose the
*cuts*: where one stage's layers end and the next stage's begin.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from jaxshard._program.annotations import Rewrites

from .attempts import NEARLY_FULL, WORTH_A_CHANGE, Attempt, Attempts, Choices, Staging
from .job import Job
from .pipelines import CutPipeline
from .programs import CHUNK_COUNTS

Tried = Attempts[CutPipeline]

_MICROBATCHES_PER_STAGE = 4
"""The first pipeline has this many microbatches for each stage, so that 1F1B idles for about a
fifth of its time."""
_ALLOWANCE_TRIES = 3
"""How many values of `Staging.allowance` to try, before sharding the layers for the lowest peak."""
_LEAST_TIGHTENING = 0.95
"""Each new `Staging.allowance` is at most this share of the previous attempt's peak. Steps this
large keep the number of tries small."""
_LARGE_OUTPUT = 0.1
"""The logits are computed in chunks only if the output layer's temporaries take this share of the
budget."""
_FINALISTS = 3
"""How many of the fastest pipelines have their layers assigned to stages by the ILP."""
_FEW_CHUNKS, _CLOSE = 16, 1.01
"""With more than `_FEW_CHUNKS` chunks of layers, the ILP that assigns layers to stages is slow and
gains little over an even split. For such a pipeline, the ILP is solved only if the pipeline's step
time is at most `_CLOSE` times the best so far."""


def first_pipeline(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes the first pipeline to try, which has about one stage for each node of the machine. A
    machine with a single node gets two stages."""
    if job.pipelines is not None and (counts := job.pipelines.allowed.submeshes):
        nodes = max(job.pipelines.target.topology.hardware.nodes, 2)
        yield _with_stages(job, min(counts, key=lambda count: abs(math.log(count / nodes))))


def other_schedules(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes the latest pipeline again under other schedules. It proposes only schedules that can
    reuse the shardings already chosen for the layers."""
    if not tried or (staging := tried.latest.choices.staging) is None or staging.has_optimal_cuts:
        return
    assert job.pipelines is not None
    splits_backward = job.pipelines.splits_backward(staging.schedule)
    for name, chunks in job.pipelines.schedules(staging.stages, splits_backward):
        yield tried.latest.choices.with_staging(schedule=name, chunks_per_stage=chunks)


def smaller_allowance(job: Job, tried: Tried) -> Iterator[Choices]:
    """If the latest pipeline is over the budget under every schedule, proposes to shard its layers
    again with a lower memory limit, `Staging.allowance`.

    The last try has a limit of 0, which gives the lowest possible peak. If even that does not fit,
    the error can suggest that peak as a budget.
    """
    if not tried or (staging := tried.latest.choices.staging) is None:
        return
    latest = _without_schedule(job, tried.latest.choices)
    related = tried.pipelines.where(lambda each: _without_schedule(job, each.choices) == latest)
    lowest = related.where(lambda each: _staging(each).allowance == staging.allowance).best
    if related.any_fits or lowest.solved is None:
        return
    average_peak = lowest.solved.sharded.decisions.solved.solution.peak
    if average_peak > staging.allowance:
        return  # The layers already have the shardings with the lowest peak.
    allowance = 0.0
    if len({_staging(each).allowance for each in related}) < _ALLOWANCE_TRIES:
        allowance = average_peak * min(job.budget / lowest.peak, _LEAST_TIGHTENING)
    yield related.made[0].choices.with_staging(allowance=allowance)


def other_stage_counts(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes the numbers of stages just above and below the best pipeline's. If no pipeline fits
    yet, it proposes every allowed number."""
    if job.pipelines is None or not tried.pipelines:
        return
    best, counts = tried.pipelines.best, list(job.pipelines.allowed.submeshes)
    place, reach = counts.index(_staging(best).stages), 1 if best.fits else len(counts)
    more, fewer = counts[place + 1 :], counts[:place][::-1]
    yield from (_with_stages(job, count) for count in more[:reach] + fewer[:reach])


def other_microbatch_counts(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes twice and half as many microbatches as the best pipeline has. More of them shrink
    the bubble and the activations, and fewer make larger matmuls and fewer collectives."""
    quick = tried.pipelines.where(lambda each: not _staging(each).has_optimal_cuts)
    if job.pipelines is None or not quick or quick.best.choices.mesh is not None:
        return
    best = quick.best.choices
    for factor in (2, 1 / 2) if quick.best.fits else (4,):
        count = job.pipelines.microbatches_near(factor * best.rewrites.microbatches)
        if count != best.rewrites.microbatches:
            yield best.with_rewrites(microbatches=count).with_staging(allowance=job.budget)


def chunk_logits(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to compute the output layer's largest temporary in more chunks, if that layer takes
    much memory, and the best pipeline is over the budget or recomputes."""
    quick = tried.pipelines.where(lambda each: not _staging(each).has_optimal_cuts)
    if not quick or (pipeline := quick.best.solved) is None:
        return
    best, output = quick.best, pipeline.problem.chosen(pipeline.partition)[-1]
    is_pressed = set(pipeline.recompute) != {"none"} or best.peak > NEARLY_FULL * job.budget
    if is_pressed and output.held_bytes + output.working_bytes > _LARGE_OUTPUT * job.budget:
        more = [count for count in CHUNK_COUNTS if count > best.choices.rewrites.chunks]
        for count in more[:1] if best.fits else more:
            yield best.choices.with_rewrites(chunks=count).with_staging(allowance=job.budget)


def separate_weight_pass(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes a schedule, such as zero bubble, that computes the weights' gradients in a separate
    pass. Such a schedule needs the layers to be sharded again, which is slow. So it is tried only
    with the stage count and mesh of the best pipeline."""
    quick = tried.pipelines.where(lambda each: each.fits and not _staging(each).has_optimal_cuts)
    if job.pipelines is None or not quick:
        return
    stages, pipeline = _staging(quick.best).stages, quick.best.solved
    assert pipeline is not None
    if not job.pipelines.splits_backward(_staging(quick.best).schedule):
        for name, chunks in job.pipelines.schedules(stages, splits_backward=True)[:1]:
            staging = Staging(stages, name, chunks, job.budget)
            yield replace(quick.best.choices, mesh=pipeline.sharded.mesh, staging=staging)


def optimal_cuts(job: Job, tried: Tried) -> Iterator[Choices]:
    """Takes the few fastest pipelines whose layers were split evenly, and proposes to let an ILP
    assign their layers to stages."""
    quick = tried.pipelines.where(lambda each: each.fits and not _staging(each).has_optimal_cuts)
    for attempt in quick.ranked()[:_FINALISTS]:
        assert attempt.solved is not None
        has_few_chunks = len(attempt.solved.problem.schedule.chunk_stages) <= _FEW_CHUNKS
        if has_few_chunks or attempt.seconds <= _CLOSE * tried.pipelines.best.seconds:
            yield attempt.choices.with_staging(has_optimal_cuts=True)


def recompute_by_value(job: Job, tried: Tried) -> Iterator[Choices]:
    """If the best pipeline recomputes whole layers to fit, proposes to recompute single values."""
    if job.pipelines is None or not tried.pipelines.any_fits:
        return
    best = tried.pipelines.best
    assert best.solved is not None
    options = zip(best.solved.recompute, job.pipelines.allowed.recompute)
    is_forced = any(chosen != "none" and given is None for chosen, given in options)
    if is_forced and not _staging(best).recomputes_by_value:
        changed = best.choices.with_staging(
            recomputes_by_value=True, allowance=job.budget, has_optimal_cuts=True
        )
        yield replace(changed, mesh=best.solved.sharded.mesh)


def cheaper_accumulation(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to add each microbatch's gradients to their totals more cheaply. If the best
    pipeline sums them across devices every time, each device keeps partial sums instead. On a GPU,
    the matmuls that make the gradients also do the adding."""
    if job.pipelines is None or not tried.pipelines.any_fits:
        return
    best = tried.pipelines.best
    assert best.solved is not None
    schedule, sharded = best.solved.problem.schedule, best.solved.sharded
    is_changed = best.choices.rewrites.partial_sums > 1 or best.choices.rewrites.widens_products
    is_planned_again = (
        sharded.decisions.model.graph.has_placeholders and job.pipelines.allowed.meshes
    )
    if is_changed or is_planned_again or schedule.microbatches == 1:
        return
    sums = sharded.repeated_sums()
    is_slow = sums and sums.seconds / schedule.stage_count > 2 * WORTH_A_CHANGE * best.seconds
    widens = sharded.catalogue.split.has_narrow_gradients
    changed = best.choices.with_rewrites(
        partial_sums=sums.ways if sums and is_slow else 1,
        widens_products=widens and sharded.decisions.mesh_costs.compute.backend.sums_in_matmuls,
    )
    if changed != best.choices:
        yield replace(changed.with_staging(allowance=job.budget, has_optimal_cuts=True), mesh=None)


def _with_stages(job: Job, stages: int) -> Choices:
    assert job.pipelines is not None
    schedules = job.pipelines.schedules(stages, False) or job.pipelines.schedules(stages, True)
    count = job.pipelines.microbatches_near(_MICROBATCHES_PER_STAGE * stages)
    return Choices(
        Rewrites(microbatches=count),
        has_overlap_options=job.first.has_overlap_options,
        staging=Staging(stages, *schedules[0], job.budget),
    )


def _without_schedule(job: Job, choices: Choices) -> tuple[Choices, bool]:
    """A key that is equal for pipelines whose stages run the same programs. It ignores
    `Staging.allowance`. Of the schedule, it keeps only whether the weights' gradients have a
    separate pass."""
    assert job.pipelines is not None and choices.staging is not None
    blank = choices.with_staging(schedule="", chunks_per_stage=0, allowance=0)
    return blank, job.pipelines.splits_backward(choices.staging.schedule)


def _staging(attempt: Attempt[CutPipeline]) -> Staging:
    assert attempt.choices.staging is not None
    return attempt.choices.staging
