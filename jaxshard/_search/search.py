"""The loop of the search: evaluates what the proposers suggest, until they have nothing new."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxshard._solver.limits import OutOfTime

from . import pipeline_proposers as pipeline
from . import program_proposers as program
from .attempts import Attempt, Attempts, Choices
from .job import Job

Proposer = Callable[[Job, Attempts[Any]], Iterable[Choices]]
"""Reads the attempts so far, and suggests choices to try, the most promising first. A proposer
keeps no state, so it may suggest choices that were tried already."""


def _unless_a_pipeline_leads(propose: Proposer) -> Proposer:
    """Silences `propose` while some pipeline is faster than a single program that fits. The time
    limit is then better spent on pipelines."""

    def proposer(job: Job, tried: Attempts[Any]) -> Iterable[Choices]:
        is_behind = tried.programs.any_fits and tried.best.choices.staging is not None
        return () if is_behind else propose(job, tried)

    return proposer


PROPOSERS: tuple[Proposer, ...] = (
    # These complete the latest attempt, so that it is judged at its best.
    _unless_a_pipeline_leads(program.recompute_most),
    _unless_a_pipeline_leads(program.recompute_less),
    pipeline.other_schedules,
    pipeline.smaller_allowance,
    # These find a first plan of each kind.
    pipeline.first_pipeline,
    program.first_program,
    # These change one thing about the best attempt.
    pipeline.other_stage_counts,
    pipeline.other_microbatch_counts,
    pipeline.chunk_logits,
    pipeline.separate_weight_pass,
    pipeline.optimal_cuts,
    pipeline.recompute_by_value,
    pipeline.cheaper_accumulation,
    program.recompute_most,
    program.recompute_less,
    program.keep_all_residuals,
    program.pad_arguments,
    program.recompute_layers,
    program.drop_checkpoints,
    program.offload_state,
    program.chunk_largest_temporary,
    program.partial_sums,
    program.stack_chains,
    program.sort_all_tokens,
    program.limit_compiler_memory,
    program.drop_overlap_options,
    _unless_a_pipeline_leads(program.unroll_layers),
    # These are slow, and are needed only when nothing else fits.
    program.lowest_peak,
    program.split_batch,
    program.least_budget,
)
"""In order of priority: a proposer is asked only if those before it have nothing new."""


def evaluate(job: Job, choices: Choices, tried: Attempts[Any]) -> Attempt[Any]:
    """Rewrites or cuts the step as `choices` say, lowers it, and solves for its shardings."""
    limits = job.limits(has_fallback=tried.any_fits)
    if choices.staging is None:
        assert job.programs is not None
        return job.programs.evaluate(choices, job.budget, job.host_budget, limits, job.report)
    assert job.pipelines is not None
    cutoff = min((each.seconds for each in tried.pipelines if each.fits), default=float("inf"))
    return job.pipelines.evaluate(choices, job.budget, cutoff, limits, job.report)


def search(
    job: Job,
    proposers: Sequence[Proposer] = PROPOSERS,
    evaluate: Callable[[Job, Choices, Attempts[Any]], Attempt[Any]] = evaluate,
) -> Attempts[Any]:
    """Evaluates what the `proposers` suggest until they have nothing new, or until time is up and
    something fits. Returns every attempt. The best of them may still be over the budget."""
    tried = Attempts[Any]()
    with contextlib.suppress(OutOfTime):
        while not (tried.any_fits and job.is_out_of_time):
            proposed = (choices for propose in proposers for choices in propose(job, tried))
            choices = next((choices for choices in proposed if choices not in tried), None)
            if choices is None:
                break
            tried = Attempts((*tried, evaluate(job, choices, tried)))
    return tried
