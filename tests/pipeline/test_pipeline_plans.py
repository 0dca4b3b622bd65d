"""What the planner chooses for a pipeline, what it refuses, and what a plan says and stores."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxshard
from benchmarks.executor import live_bytes
from jaxshard import MemoryBudgetError, Placement, Plan, PlanError
from tests.support.common import (
    EAGER,
    as_on_cpu,
    assert_close,
    mlp_args,
    mlp_loss,
    normal,
    shaped,
)
from tests.support.layered import mlp_case, scanned_loss, stacked_case, training, transformer_case

TWO = {"stages": 2, "devices": jax.devices()[:2]}
NODES = jaxshard.Hardware(
    flops=1e12,
    memory_bytes=2**34,
    memory_bandwidth=1e12,
    link_bandwidth=1e11,
    link_latency=1e-6,
    nodes=4,
    devices_per_node=2,
    network_bandwidth=1e8,
    network_latency=1e-5,
)


def deep_mlp(widths=(1024,) * 9, batch=8192, microbatches=16):
    step = training(mlp_loss, optax.sgd(0.1), microbatches=microbatches)
    params = [shaped(*pair) for pair in pairwise(widths)]
    return step, (params, optax.sgd(0.1).init(params), shaped(batch, widths[0]))


def planned(case, **options):
    step, args = case
    return jaxshard.autoshard(step, donate_argnums=0, **options).plan(*args)


def test_auto_cuts_on_the_slow_links_and_ranks_what_it_weighed():
    plan = planned(deep_mlp(), stages="auto", hardware=NODES)
    assert [sorted(stage._mesh.order) for stage in plan.stages] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    times = [row.step_seconds for row in plan.alternatives]
    assert times == sorted(times) and times[0] == plan.step_seconds
    assert {1, 2, 4, 8} == {row.stages for row in plan.alternatives}
    assert len({row.schedule for row in plan.alternatives}) == 5
    assert "no pipeline" in plan.explain().partition("Alternatives")[2]


def test_auto_answers_no_pipeline_where_links_are_fast():
    plan = planned(deep_mlp((64,) * 5, 64, 2), stages="auto", hardware=EAGER)
    assert plan.pipeline is None and plan.mesh.size == 8
    assert plan.alternatives[0].stages == 1 < len(plan.alternatives)
    assert "no pipeline" in plan.explain().splitlines()[1]


def test_the_cuts_follow_the_work_and_beat_an_even_split():
    case, options = deep_mlp((2048,) * 3 + (512,) * 6), {"hardware": EAGER, "recompute": []}
    plan = planned(case, stages=2, **options)
    even = planned(case, placement=Placement.even(range(2), 8), **options)
    assert [len(layers) for _, layers in plan.placement.stages] == [1, 7]
    assert plan.step_seconds < 0.85 * even.step_seconds  # The slowest stage: 6.25 over 7.92.


@pytest.mark.long
def test_the_error_names_a_stage_and_a_budget_that_works_by_recomputing():
    case = transformer_case(layers=4, length=64)
    options = {"schedule": "gpipe", **TWO}
    with pytest.raises(MemoryBudgetError, match=r"on stage \d of 2: memory_budget=") as caught:
        planned(case, memory_budget=1000, **options)
    lean = planned(case, memory_budget=caught.value.minimum_bytes, **options)
    roomy = planned(case, **options)
    assert lean.peak_bytes <= caught.value.minimum_bytes < roomy.peak_bytes / 2
    assert {layer.recompute for layer in roomy.layers} == {"none"}
    assert "full" in {layer.recompute for layer in lean.layers}


def test_layers_recompute_value_by_value_where_that_is_faster(tmp_path):
    def loss(params, x):
        for w in params:  # The first product is cheap to redo and large, and the second is not.
            x = x + jnp.tanh(jnp.sin(jnp.cumsum(x @ w["up"], 0)) @ w["down"]) @ w["mix"]
        return jnp.mean(x**2)

    shapes = {"up": (8, 64), "down": (64, 32), "mix": (32, 8)}
    params = [{k: normal(*v, seed=i) / 8 for k, v in shapes.items()} for i in range(4)]
    step, args = jaxshard.value_and_grad(loss, microbatches=4), (params, normal(512, 8) / 8)
    slow_matmuls = replace(EAGER, flops=1e4)
    free = jaxshard.autoshard(step, schedule="gpipe", hardware=slow_matmuls, **TWO)
    none, full = (free.with_options(recompute=option).plan(*args) for option in ("none", "full"))
    lean = free.with_options(memory_budget=int(0.6 * full.peak_bytes + 0.4 * none.peak_bytes))
    plan = lean.plan(*args)
    assert plan.recomputed and "selective" in {layer.recompute for layer in plan.layers}
    assert {each.source.partition(":")[0] for each in plan.recomputed} == {Path(__file__).name}
    assert plan.step_seconds < full.step_seconds
    plan.save(path := tmp_path / "plan.json")
    assert_close(jaxshard.autoshard(step, plan=path, **TWO)(*args), jax.jit(step)(*args))


def test_a_pipeline_sums_its_gradients_once_where_links_are_slow(tmp_path):
    step, args = jaxshard.value_and_grad(mlp_loss, microbatches=8), mlp_args(2048, 16, layers=4)
    options = {"stages": 2, "devices": jax.devices()[:4]}
    hardware = replace(EAGER, link_bandwidth=1e4)
    jaxshard.autoshard(step, hardware=hardware, **options).plan(*args).save(tmp_path / "plan.json")
    sharded = jaxshard.autoshard(step, plan=tmp_path / "plan.json", **options)
    assert_close(sharded(*args), jax.jit(step)(*args))
    weights = sum(w.nbytes for w in args[0])
    assert weights <= sum(sharded.verify(*args).compiled_collective_bytes.values()) < 1.5 * weights


@pytest.mark.parametrize("stacked", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.slow
def test_one_stage_recomputes_only_to_fit(stacked):
    step, args = transformer_case(layers=4, length=64, microbatches=1, stacked=stacked)
    one = {"devices": jax.devices()[:1], "stages": 1}
    plain = jaxshard.autoshard(step, **one)
    full = jaxshard.autoshard(step, recompute="full", **one)
    lean = jaxshard.autoshard(step, memory_budget=0.7 * plain.plan(*args).peak_bytes, **one)
    assert {layer.recompute for layer in plain.plan(*args).layers} == {"none"}
    assert lean.plan(*args).step_seconds <= full.plan(*args).step_seconds * (1 if stacked else 0.95)
    before, after = (f.verify(*args).compiled_peak_bytes for f in (plain, lean))
    assert after < 0.8 * before
    want = jax.jit(step)(*args)
    assert_close(lean.lower(*args).compile()(*args), want)


@pytest.mark.slow
def test_recompute_lowers_the_compiled_memory_of_a_pipeline():
    step, args = transformer_case(layers=4, length=64)
    peaks = [
        jaxshard.autoshard(step, recompute=option, **TWO).verify(*args).compiled_peak_bytes
        for option in ("none", "selective", "full")
    ]
    assert peaks[0] > 1.2 * peaks[1] > 1.2 * peaks[2]


@pytest.mark.slow
def test_live_activations_grow_with_microbatches_under_gpipe_but_not_under_1f1b():
    growth = {name: live_bytes(name, 32) / live_bytes(name, 8) for name in ("1f1b", "gpipe")}
    assert growth["1f1b"] < 1.02 and growth["gpipe"] > 3


@pytest.fixture(scope="module")
def small():
    step, args = stacked_case()
    sharded = jaxshard.autoshard(step, stages=2, schedule="zero_bubble_v", hardware=EAGER)
    return step, args, sharded, sharded.plan(*args)


def test_explain_shows_each_stage_and_the_bubble(small):
    text = small[3].explain()
    assert "zero_bubble_v, 2 microbatches" in text and "ideal" in text
    first, second = text.partition("recompute\n  0")[2].splitlines()[:2]
    assert first.split()[:5] == ["input,", "0,", "3,", "output", "0-3"]
    assert second.split()[:3] == ["1", "1-2", "4-7"]


def test_mesh_and_lower_name_their_forms_by_stage(small):
    _, args, sharded, plan = small
    with pytest.raises(PlanError, match=r"plan.stages\[i\].mesh"):
        _ = plan.mesh
    with pytest.raises(PlanError, match="lower_stages"):
        sharded.lower(*args)
    for stage, programs in zip(plan.stages, sharded.lower_stages(*args), strict=True):
        shardings = jax.tree.leaves(next(iter(programs.values())).compile().output_shardings)
        assert shardings[0].device_set == set(stage.mesh.devices.flat)


def test_the_predicted_collectives_are_the_compiled_ones(small):
    report = small[2].verify(*small[1])
    predicted = as_on_cpu(report.predicted_collective_bytes)
    assert predicted and report.compiled_collective_bytes == pytest.approx(predicted, rel=0.1)


def test_a_saved_pipeline_runs_with_no_solver(small, tmp_path, monkeypatch):
    step, args, _, plan = small
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan and loaded.explain() == plan.explain()
    assert loaded.pipeline.timeline() == plan.pipeline.timeline()
    monkeypatch.setattr("cvxpy.Problem.solve", None)
    got = jaxshard.autoshard(step, plan=tmp_path / "plan.json")(*args)
    assert_close(jaxshard.join_stages(got), jax.jit(step)(*args))
    for other, other_args in (stacked_case(microbatches=4), mlp_case()):
        with pytest.raises(PlanError, match="like="):
            jaxshard.autoshard(other, plan=loaded).plan(*other_args)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan["stages"].pop(), "1 stages, and a pipeline"),
        (lambda plan: plan["pipeline"].update(schedule="2f2b"), "the schedule '2f2b'"),
        (lambda plan: plan["pipeline"]["chunks"].pop(), "do not follow the zero_bubble_v"),
        (lambda plan: plan["layers"].reverse(), "its layers do not follow its chunks"),
        (lambda plan: plan["layers"][1].update(recompute="some"), "recompute option 'some'"),
    ],
)
def test_a_damaged_pipeline_is_refused(small, tmp_path, damage, message):
    small[3].save(path := tmp_path / "plan.json")
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(PlanError, match=message):
        Plan.load(path)


def test_a_pipeline_for_an_absent_machine_has_stage_numbers():
    plan = planned(deep_mlp(), stages=2, hardware=replace(NODES, nodes=8), recompute=[])
    assert plan.placement == Placement.even(range(2), 8)
    assert plan.stages[0].mesh.size == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 8}, r"Each of 8 stages needs a hidden layer, and step has 4"),
        ({"stages": 16}, "Each of 16 stages needs a device, and there are 8"),
        ({"stages": 0}, "stages=0 is not a positive integer"),
        ({"stages": 2, "schedule": "1F1B"}, "Did you mean '1f1b'"),
        ({"schedule": "gpipe"}, "Give stages= too"),
        ({"stages": 2, "recompute": [(3, 2, "full")]}, "reaches layer 4, but there are 4"),
        ({"stages": 2, "recompute": [(0, 2, "all")]}, "has the option 'all'"),
        ({"stages": 2, "recompute": (0, 2, "full")}, "holds 0, which is not a range"),
        ({"placement": Placement.even(range(2), 3)}, "has 3 hidden layers, and step has 4"),
        ({"placement": Placement.even(range(2), 4), "stages": 4}, "the placement has 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        planned(mlp_case(), **options)


def test_lone_projections_around_a_scan_are_not_hidden_layers():
    def loss(params, x):
        return scanned_loss(params["blocks"], x @ params["Dense_0"]) + (x @ params["Dense_1"]).sum()

    params = {"Dense_0": shaped(8, 8), "Dense_1": shaped(8, 8), "blocks": stacked_case()[1][0]}
    plan = jaxshard.autoshard(loss, **TWO).plan(params, shaped(8, 8))
    assert [layer.name for layer in plan.layers[1:-1]] == [f"params.blocks[{i}]" for i in range(4)]


def test_like_keeps_the_devices_of_a_placement():
    (step, args), devices = stacked_case(), jax.devices()
    plan = planned(
        (step, args),
        placement=Placement.from_stages([(devices[6], 1), (devices[2], 3)]),
        recompute=[],
    )
    evaluate = jaxshard.autoshard(scanned_loss, like=plan)
    assert evaluate.plan(args[0], args[2]).placement == plan.placement
    assert_close(evaluate(args[0], args[2]), scanned_loss(args[0], args[2]))


def test_a_pipeline_under_an_explicit_mesh():
    step, args = mlp_case()
    with jax.set_mesh(jax.make_mesh((2, 4), ("stage", "data"))):
        got = jaxshard.autoshard(step, stages=2, recompute=[])(*args)
    assert_close(got, jax.jit(step)(*args))


def test_steps_that_cannot_be_pipelined():
    gradient = jaxshard.value_and_grad(mlp_loss, microbatches=2)
    steps = {
        "test_pipeline_plans.py:.* needs all of the examples": lambda w, x: jax.grad(
            lambda w: mlp_loss(w, x @ w[0] @ w[0].T - (x @ w[0] @ w[0].T).mean(0))
        )(w),
        "2 times": lambda w, x: (gradient(w, x), gradient(w, 2 * x)),
        "inside vmap": lambda w, x: jax.vmap(gradient, (None, 0))(w, jnp.stack([x, x])),
        "inside a scan": lambda w, x: jax.lax.map(lambda x: gradient(w, x), jnp.stack([x, x])),
    }
    for message, step in steps.items():
        with pytest.raises(PlanError, match=message):
            jaxshard.autoshard(step, stages=2).plan(*mlp_args())
