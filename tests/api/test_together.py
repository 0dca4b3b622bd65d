"""`plan_together`: several functions on one state."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxshard
from jaxshard import JobPlan, autoshard, plan_together
from tests.support.common import EAGER, assert_close, mlp_loss, normal, shaped


def train(state, x):
    grads = jax.grad(mlp_loss)(state["params"], x)
    momenta = [0.9 * m + g for m, g in zip(state["momenta"], grads)]
    return {"params": [w - 0.1 * m for w, m in zip(state["params"], momenta)], "momenta": momenta}


def evaluate(weights, x):
    return mlp_loss(weights, x)


def training_job(make, rows=64, **options):
    state = {name: [make(i) for i in range(2)] for name in ("params", "momenta")}
    width = state["params"][0].shape[0]
    return [
        (autoshard(train, donate_argnums=0, **options), (state, shaped(rows, width))),
        (autoshard(evaluate, **options), (state["params"], shaped(8, width))),
    ]


def small_job(**options):
    return training_job(lambda i: normal(32, 32, seed=i) / 6, **{"hardware": EAGER} | options)


def test_training_and_evaluation_match_jit_and_leave_the_weights_in_place():
    (step, (state, _)), (score, _) = calls = small_job()
    job, want = plan_together(calls, runs=[10, 1]), state
    assert job[0].out_shardings["params"] == job[1].in_shardings[0]
    for rows in 64, 64, 128, 3:
        state, want = step(state, x := normal(rows, 32)), jax.jit(train)(want, x)
        assert_close(score(state["params"], x[:8]), evaluate(want["params"], x[:8]))
        assert jax.tree.map(lambda w: w.sharding, state) == job[0].in_shardings[0]
        assert score.plan(state["params"], x).in_shardings[0] == job[1].in_shardings[0]


def serve(layers, x):
    return lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w[0]) @ w[1], None), x, layers)[0].sum(-1)


def test_a_job_is_no_slower_than_either_function_following_the_other():
    layers = shaped(4, 1024, 4096), shaped(4, 4096, 1024)
    args, runs = [(layers, shaped(2**16, 1024)), (layers, shaped(8, 1024))], [1, 100]
    fresh = autoshard(serve, hardware="tpu-v5e:2x2").with_options
    job = plan_together([(fresh(), own) for own in args], runs)
    totals = [
        sum(n * fresh(like=leader).plan(*own).step_seconds for n, own in zip(runs, args))
        for leader in (fresh().plan(*own) for own in args)
    ]
    assert job.seconds <= 1.001 * min(totals) < 0.95 * max(totals)


def test_waiting_state_is_counted_held_to_the_compiler_and_named_when_nothing_fits():
    one = shaped(256, 256)  # The same object stands for the weights and the momenta.
    _, (score, args) = calls = training_job(lambda _: one, hardware=EAGER)
    job = plan_together(calls)
    momenta = [a for a in job[0].stages[0].arguments if "momenta" in a.path]
    assert job[1].waiting_bytes == sum(array.bytes_per_device for array in momenta) > 0
    assert job[0].waiting_bytes == 0
    alone = autoshard(evaluate, like=job[1], hardware=EAGER)
    assert job[1].peak_bytes == alone.plan(*args).peak_bytes + job[1].waiting_bytes
    compiled = [each.verify(*args).compiled_peak_bytes for each in (alone, score)]
    assert compiled[1] == compiled[0] + job[1].waiting_bytes
    with pytest.raises(jaxshard.MemoryBudgetError, match="is other functions' state"):
        plan_together([calls[0], (score.with_options(memory_budget=2**17), args)])


def test_a_second_set_of_weights_waits_for_both_other_functions():
    calls = training_job(lambda _: shaped(256, 256), hardware="h100:1x4")
    frozen = autoshard(evaluate, hardware="h100:1x4"), ([shaped(256, 256)] * 2, shaped(8, 256))
    job = plan_together([*calls, frozen])
    reference = sum(array.bytes_per_device for array in job[2].stages[0].arguments[:2])
    names = {row["name"] for row in job.tables()["state"] if row["function"] == "evaluate"}
    assert {"calls[0]: state.params.0", "calls[2]: weights.0"} < names
    assert job[0].waiting_bytes == reference < job[1].waiting_bytes <= job[2].waiting_bytes


def test_a_cache_leaves_prefill_as_decoding_takes_it_at_every_batch_size():
    def prefill(w, x):
        return {"keys": jnp.tanh(x @ w)}

    def decode(w, cache, x):
        return {"keys": cache["keys"].at[:, 0].set(x @ w)}

    w, first, second = normal(16, 16), *(autoshard(f, hardware=EAGER) for f in (prefill, decode))

    def arguments(batch):
        return (w, shaped(batch, 8, 16)), (w, {"keys": shaped(batch, 8, 16)}, shaped(batch, 16))

    assert "cache.keys" in str(plan_together(zip((first, second), arguments(16))))
    for early, late in map(arguments, (16, 6)):
        made, taken = first.plan(*early).out_shardings, second.plan(*late).in_shardings[1]
        assert made == taken
    assert not first.plan(*arguments(16)[0]).out_shardings["keys"].is_fully_replicated


def test_weights_are_moved_once_for_many_runs_and_the_copy_is_dropped(monkeypatch):
    """Training has memory only for split weights, and the slow links favour whole ones."""
    slow = jaxshard.Hardware(
        flops=1e12, memory_bytes=2**30, memory_bandwidth=1e12, link_bandwidth=1e9, link_latency=1e-3
    )
    (step, (state, _)), (score, _) = calls = small_job(hardware=slow)
    pinned = step.with_options(
        mesh=jax.sharding.Mesh(jax.devices(), "x"), pins={"state": jax.P("x")}
    )
    job = plan_together([(pinned, calls[0][1]), calls[1]], runs=[1, 100])
    assert job.move_seconds > 0 and "moved to [-, -]" in job.explain()
    assert plan_together([(pinned, calls[0][1]), calls[1]]).move_seconds == 0
    plan_together([(pinned, calls[0][1]), calls[1]], plan=job)

    moved, place = [], jaxshard._api.executables.copies.place_all
    monkeypatch.setattr(
        "jaxshard._api.executables.copies.place_all", lambda *x: moved.append(1) or place(*x)
    )
    want, x = state, normal(64, 32)
    for count in 1, 2:
        state, want = pinned(state, x), train(want, x)
        assert not score._copies._held
        for _ in range(3):
            assert_close(score(state["params"], x[:8]), evaluate(want["params"], x[:8]))
        assert len(moved) == count


def test_a_job_is_saved_loaded_and_shown_as_one(tmp_path):
    job = plan_together(small_job(), runs=[10, 1])
    job.save(tmp_path / "job.json")
    assert JobPlan.load(tmp_path / "job.json") == job
    _, (score, args) = calls = small_job()
    assert plan_together(calls, plan=tmp_path / "job.json") == job
    assert score.plan(args[0], shaped(16, 32)).in_shardings[0] == job[1].in_shardings[0]
    assert autoshard(evaluate, plan=tmp_path / "job.json").plan(*args).function == "evaluate"
    assert "train, evaluate" in str(job) and "state.params.0" in job.to_html()
    assert "for the whole job" in str(score.why("weights.0", *args))
    assert [row["runs"] for row in job.tables()["summary"]] == [10, 1]
    autoshard(evaluate).plan(*args).save(tmp_path / "alone.json")
    with pytest.raises(jaxshard.PlanError, match="not made together"):
        JobPlan.load(tmp_path / "alone.json")


def test_one_function_is_a_job_of_one():
    (step, args), _ = small_job()
    alone = step.plan(*args)
    (plan,) = plan_together([(step, args)])
    assert plan.step_seconds == pytest.approx(alone.step_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f, args: (evaluate, args), "not under autoshard"),
        (lambda f, args: (f, *args), r"is not \(function, args\)"),
        (lambda f, args: (f.with_options(stages=2), args), "may be a pipeline"),
        (lambda f, args: (f.with_options(hardware="h100:1x4"), args), "the same hardware="),
        (lambda f, args: (f.with_options(pins={"x": jax.P("x")}), args), "give it a mesh="),
    ],
)
def test_bad_calls(change, message):
    first, second = small_job()
    with pytest.raises((TypeError, ValueError), match=message):
        plan_together([first, change(*second)])


@pytest.mark.parametrize("runs", [[1], [1, 0], [1, np.inf], 3, "12"])
def test_bad_runs(runs):
    with pytest.raises(ValueError, match="list of 2 positive numbers"):
        plan_together(small_job(), runs)


def test_a_longer_bucket_keeps_weights_that_are_only_read():
    step, weights = autoshard(evaluate, hardware="cpu:8"), [normal(512, 512)] * 2
    (placed,) = step.plan(weights, shaped(8, 512)).place(weights)
    free = step.with_options().plan(weights, shaped(2**15, 512))
    with warnings.catch_warnings(action="error"):
        followed = step.plan(placed, shaped(2**15, 512))
    assert followed.in_shardings[0] == [w.sharding for w in placed] != free.in_shardings[0]
