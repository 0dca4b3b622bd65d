"""The loop and its proposers, with a table of made-up costs in place of the solver."""

import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxshard._program.annotations import Remat, Rewrites
from jaxshard._search import pipeline_proposers, program_proposers
from jaxshard._search.attempts import Attempt, Attempts, Choices, Staging
from jaxshard._search.job import Job
from jaxshard._search.search import _unless_a_pipeline_leads, search
from jaxshard._solver.limits import OutOfTime

BUDGET = 100
PLAIN_PROGRAM = SimpleNamespace(can_be_rewritten=True, is_explicit=False)
ON_CPUS = SimpleNamespace(topology=SimpleNamespace(hardware=SimpleNamespace(platform="cpu")))
PROGRAMS = SimpleNamespace(
    trace=lambda layers: PLAIN_PROGRAM,
    target=ON_CPUS,
    sorted_parts=lambda layers: 1,
    offloadable_state=lambda layers: {(position,): 8 for position in range(16)},
)


def attempt(choices, seconds, peak, is_short=None, has_placeholder=False):
    is_short = peak > BUDGET if is_short is None else is_short
    graph = SimpleNamespace(has_placeholders=has_placeholder)
    solved = SimpleNamespace(model=SimpleNamespace(graph=graph))
    return Attempt(choices, solved, seconds, peak, peak <= BUDGET, is_short_of_memory=is_short)


def chunks(count):
    return Choices(Rewrites(chunks=count))


def search_with(costs, proposers, **job):
    """`costs` gives the seconds and the peak of any choices."""
    return search(Job(BUDGET, math.inf, **job), proposers, lambda _, c, __: attempt(c, *costs(c)))


def proposing(*choices):
    return lambda job, tried: choices


def test_choices_are_tried_once_and_earlier_proposers_go_first():
    def after_four(job, tried):
        return [chunks(8)] if chunks(4) in tried else []

    proposers = after_four, proposing(chunks(1), chunks(4), chunks(1), chunks(16))
    tried = search_with(lambda _: (1, 1), proposers)
    assert [each.choices.rewrites.chunks for each in tried] == [1, 4, 8, 16]


@pytest.mark.parametrize(
    ("plain", "changed", "winner", "loser_outcome"),
    [
        ((10, 50), (9, 90), "changed", "11.1% slower"),
        ((10, 50), (9.99, 40), "plain", "gains too little"),
        ((10, 101), (20, 100), "changed", "over the budget"),
        ((10, 200), (20, 150), "changed", "over the budget"),
        ((10, 200), (5, 199.9), "plain", "over the budget"),
    ],
)
def test_the_best_fits_and_is_fastest_or_else_has_the_lowest_peak(
    plain, changed, winner, loser_outcome
):
    named = {"plain": attempt(Choices(), *plain), "changed": attempt(chunks(4), *changed)}
    tried = Attempts(tuple(named.values()))
    assert tried.best is named.pop(winner)
    assert tried.outcome(*named.values()) == loser_outcome


@pytest.mark.parametrize(("first_fit", "count"), [(1, 1), (4, 2), (None, 3)])
def test_past_the_deadline_the_search_goes_on_only_until_something_fits(first_fit, count):
    def costs(choices):
        return 1, 1 if choices.rewrites.chunks == first_fit else 200

    proposers = [proposing(chunks(1), chunks(4), chunks(16))]
    assert len(search_with(costs, proposers, deadline=time.monotonic())) == count


@pytest.mark.parametrize(
    ("program", "is_next"), [((9, 50), False), ((4, 50), True), ((9, 200), True)]
)
def test_a_program_that_trails_a_pipeline_is_refined_after_the_other_pipelines(program, is_next):
    def refine(job, tried):
        return [chunks(4)] if Choices() in tried else []

    first, second = (Choices(staging=Staging(n, "1f1b", 1, BUDGET)) for n in (2, 4))
    proposers = _unless_a_pipeline_leads(refine), proposing(first, Choices(), second), refine
    tried = search_with(lambda choices: (5, 50) if choices.staging else program, proposers)
    expected = [chunks(4), second] if is_next else [second, chunks(4)]
    assert [each.choices for each in tried] == [first, Choices(), *expected]


def test_a_solve_that_runs_out_of_time_keeps_the_earlier_attempts():
    def costs(choices):
        if choices != Choices():
            raise OutOfTime
        return 1, 1

    assert search_with(costs, [proposing(Choices(), chunks(4))]).best.choices == Choices()


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({1: (10, 50, False)}, [1]),
        ({1: (10, 99, True), 4: (8, 60, False)}, [1, 4]),
        ({1: (10, 99, True), 4: (11, 60, True)}, [1, 4]),
        ({1: (10, 99, True), 4: (9, 99, True), 16: (8, 99, True)}, [1, 4, 16]),
        ({1: (10, 300, True), 4: (11, 300, True), 16: (12, 90, False)}, [1, 4, 16]),
        ({1: (10, 99, True, "placeholder")}, [1]),
        ({1: (10, 300, True, "placeholder"), 4: (11, 99, True, "placeholder")}, [1, 4]),
    ],
)
def test_more_chunks_are_tried_for_as_long_as_memory_costs_time(table, expected):
    tried = search_with(
        lambda choices: table[choices.rewrites.chunks],
        [program_proposers.first_program, program_proposers.chunk_largest_temporary],
        programs=PROGRAMS,
    )
    assert [each.choices.rewrites.chunks for each in tried] == expected


@pytest.mark.parametrize(("needed", "offloaded"), [(1, 4), (4, 4), (5, 8), (9, 12), (13, 16)])
def test_state_is_offloaded_to_within_a_quarter_of_the_least_that_fits(needed, offloaded):
    def costs(choices):
        count = len(choices.rewrites.offloaded_state)
        return 10 + count, BUDGET + needed - count

    proposers = program_proposers.first_program, program_proposers.offload_state
    best = search_with(costs, proposers, programs=PROGRAMS, offload="all").best
    assert best.fits and len(best.choices.rewrites.offloaded_state) == offloaded


def test_less_state_is_offloaded_if_the_host_overflows_only_with_offloaded_residuals():
    def evaluate(job, choices, tried):
        count = len(choices.rewrites.offloaded_state)
        if choices.remat == Remat() or count < 8:
            return attempt(choices, 10, 2 * BUDGET)
        return Attempt(choices, object(), 10 + count, BUDGET, count == 8, overflows_host=count > 8)

    def offload_residuals(job, tried):
        return [replace(tried.latest.choices, remat=Remat(offloaded=(0,)))] if tried else []

    proposers = offload_residuals, program_proposers.first_program, program_proposers.offload_state
    best = search(Job(BUDGET, 1, programs=PROGRAMS, offload="all"), proposers, evaluate).best
    assert best.fits and len(best.choices.rewrites.offloaded_state) == 8


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({2: 9, 4: 8, 8: 9}, [4, 8, 2]),
        ({4: 8, 8: 7, 16: 6, 32: 7}, [4, 8, 16, 32]),
        ({2: 7, 4: 8, 8: 9}, [4, 8, 2]),
        ({4: None, 8: None, 16: 6, 32: 7}, [4, 8, 16, 32]),
    ],
)
def test_the_number_of_stages_starts_at_the_nodes_and_climbs(seconds, expected):
    pipelines = SimpleNamespace(
        allowed=SimpleNamespace(submeshes=dict.fromkeys((2, 4, 8, 16, 32))),
        target=SimpleNamespace(topology=SimpleNamespace(hardware=SimpleNamespace(nodes=4))),
        schedules=lambda stages, splits_backward: [("1f1b", 1)],
        microbatches_near=lambda wanted: 1,
    )

    def costs(choices):
        own = seconds[choices.staging.stages]
        return (1, 200) if own is None else (own, 50)

    proposers = pipeline_proposers.first_pipeline, pipeline_proposers.other_stage_counts
    tried = search_with(costs, proposers, pipelines=pipelines)
    assert [each.choices.staging.stages for each in tried] == expected


def test_the_lowest_peak_is_sought_only_where_the_lower_bound_leaves_hope():
    bounds = {Choices(): 400, Choices(remat=Remat((0,))): 150, chunks(4): 170, chunks(16): 199}

    def evaluate(job, choices, tried):
        if not choices.seeks_lowest_peak:
            return Attempt(choices, peak=bounds[choices])
        return attempt(choices, 1, 200 if choices.remat.recomputed else 180)

    proposers = proposing(*bounds), program_proposers.lowest_peak, program_proposers.least_budget
    tried = search(Job(BUDGET, math.inf), proposers, evaluate)
    assert [each.peak for each in tried if each.solved] == [200, 180] and tried.best.peak == 180
