"""Pipelines of steps that were not written for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxshard
from tests.support.common import EAGER, assert_close, mlp_loss, normal, shaped
from tests.support.layered import (
    assert_trains_as_jit,
    clipped_adam,
    plain_training,
    tokens,
    transformer_loss,
    transformer_weights,
)
from tests.support.random_steps import is_refused_or_matches_jit

TWO = {"hardware": EAGER, "devices": jax.devices()[:2], "stages": 2}


@pytest.mark.long
@pytest.mark.parametrize("seed", [2, 3, 4, 9])
def test_random_steps_match_jit(seed):
    is_refused_or_matches_jit(seed, pipelined=True)


@pytest.mark.parametrize("stacked", [False, pytest.param(True, marks=pytest.mark.long)])
def test_alike_layers_share_their_programs_and_only_activations_travel(stacked):
    params, optimizer = transformer_weights(6, stacked=stacked), clipped_adam()
    step = jaxshard.autoshard(plain_training(transformer_loss, optimizer), microbatches=4, **TWO)
    args = params, optimizer.init(params), tokens(), jax.random.key(0)
    names = [name for stage in step.lower_stages(*args) for name in stage]
    assert sum(name.endswith("backward") for name in names) <= 6, names
    listing = next(iter(step._executables.values()))._listing
    sent = [listing.slots[i].var for x in listing.instructions if not x.routine for i in x.inputs]
    tables = [var for var in sent if var.aval.shape == params["embedding"].shape]
    activations = [var for var in sent if var.aval.shape[:2] == (4, 8)]
    assert (len(tables), len(activations)) == (2, 2 * 4)


@pytest.mark.long
def test_the_number_of_microbatches_is_chosen_and_saved(tmp_path):
    params, optimizer = [normal(8, 8, seed=i) / 3 for i in range(4)], optax.sgd(0.1)
    step, args = plain_training(mlp_loss, optimizer), (params, optimizer.init(params), normal(8, 8))
    plan, _ = assert_trains_as_jit(step, args, **TWO)
    forced = (
        jaxshard.autoshard(step, donate_argnums=(0, 1), microbatches=n, **TWO) for n in (2, 8)
    )
    assert plan.step_seconds <= min(each.plan(*args).step_seconds for each in forced)
    plan.save(tmp_path / "plan")
    saved, _ = assert_trains_as_jit(step, args, plan=tmp_path / "plan", devices=TWO["devices"])
    assert saved.pipeline.microbatches == plan.pipeline.microbatches


def test_a_step_that_cannot_be_split_needs_no_pipeline_under_auto():
    def loss(layers, x):
        return mlp_loss(layers, (y := x @ layers[0]) - y.mean(0))

    step = jaxshard.autoshard(jax.grad(loss), **TWO | {"stages": "auto"})
    assert step.plan([normal(8, 8)] * 4, normal(8, 8)).pipeline is None


def test_a_thousand_microbatches_are_timed_as_if_each_were_simulated():
    step = jaxshard.autoshard(jax.grad(mlp_loss), stages=4, microbatches=1000, hardware="h100:1x4")
    pipeline = step.plan([shaped(4096, 4096)] * 7, shaped(10**6, 4096)).pipeline
    end = max(task.start_seconds + task.seconds for task in pipeline.timeline())
    assert pipeline.step_seconds == pytest.approx(end + pipeline.update_seconds)


def by_scatter(cache, i, position, row):
    return cache.at[i, :, position].set(row)


def by_slice(cache, i, position, row):
    return lax.dynamic_update_slice(cache, row[None, :, None], (i, 0, position, 0))


def into_the_next_layer(cache, i, position, row):
    return by_scatter(cache, (i + 1) % len(cache), position, row)


@pytest.mark.parametrize("write", [by_scatter, by_slice, into_the_next_layer])
def test_a_carried_cache_stays_with_its_layers_if_each_uses_its_own_row(write):
    def decode(layers, cache, x, position):
        def layer(carry, w):
            x, cache, i = carry
            cache = write(cache, i, position, x @ w)
            return (jnp.tanh(x + cache[i].sum(1)), cache, i + 1), None

        return lax.scan(layer, (x, cache, 0), layers)[0][:2]

    step, layers = jaxshard.autoshard(decode, donate_argnums=1, **TWO), normal(4, 8, 8)
    got = want = normal(2, 8), normal(4, 2, 3, 8)
    for position in np.int32([0, 2]):
        old, got = got[1], step(layers, got[1], got[0], position)
        want = jax.jit(decode)(layers, want[1], want[0], position)
    assert_close(jaxshard.join_stages(got), want)
    assert isinstance(old, jaxshard.StagedArray) == (write is not into_the_next_layer)
    assert write is into_the_next_layer or all(row.is_deleted() for row in old.pieces)


def test_integer_weights_are_cut_into_stages():
    def model(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w.astype(x.dtype) / 64)
        return x

    args = [(20 * normal(8, 8, seed=i)).astype(np.int8) for i in range(4)], normal(4, 8)
    assert_close(jaxshard.autoshard(model, **TWO)(*args), model(*args))


def test_labels_that_come_before_their_tokens_do_not_hide_the_batch():
    assert not is_refused_or_matches_jit(74, pipelined=False)


def test_a_pinned_step_returns_its_stacks_layer_by_layer():
    def step(stack, x):
        def layer(x, w):
            return lax.with_sharding_constraint(jnp.tanh(x @ w), jax.P("x")), None

        return stack - jax.grad(lambda stack: lax.scan(layer, x, stack)[0].mean())(stack)

    mesh = jax.sharding.AbstractMesh((2, 2), ("stage", "x"))
    piped = jaxshard.autoshard(step, stages=2, microbatches=2, mesh=mesh, hardware="h100:1x4")
    plan = piped.plan(shaped(4, 8, 8), shaped(8, 8))
    assert isinstance(plan.out_shardings, jaxshard.StagedSharding)


@pytest.mark.parametrize("gradient", [jax.value_and_grad, jaxshard.value_and_grad])
def test_the_last_stage_computes_its_logits_in_chunks_to_fit(gradient, tmp_path):
    def loss(params, x):
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return jax.nn.logsumexp(x @ params["head"], -1).mean()

    args = {"layers": normal(2, 4, 4), "head": normal(4, 512)}, normal(1024, 4)
    logits, options = 4 * 1024 * 512, TWO | {"microbatches": 1}
    step = jaxshard.autoshard(gradient(loss), memory_budget=logits, **options)
    assert_close(jaxshard.join_stages(step(*args)), jax.jit(gradient(loss))(*args))
    assert step.verify(*args).compiled_peak_bytes < logits
    step.save_plans(tmp_path / "plan")
    saved = jaxshard.autoshard(gradient(loss), plan=tmp_path / "plan", devices=TWO["devices"])
    assert saved.plan(*args) == step.plan(*args)


def test_the_stages_of_a_gpu_pipeline_queue_their_collectives():
    step = jaxshard.autoshard(jax.grad(mlp_loss), stages=2, microbatches=4, hardware="h100:2x8")
    args, limit = (
        ([shaped(4096, 4096)] * 4, shaped(2**16, 4096)),
        "parallel_collective_overlap_limit",
    )
    plain = step.with_options(compiler_options={f"xla_gpu_experimental_{limit}": 0})
    assert any(limit in name for name in step.plan(*args).compiler_options)
    assert not plain.plan(*args).compiler_options


def test_a_scalar_that_every_layer_reads_is_made_before_the_first():
    def loss(layers, x):
        scale = jnp.sqrt(jnp.prod(np.array([2.0, 3.0], np.float32)))
        for w in layers:
            x = jnp.tanh(x @ w) / scale
        return jnp.mean(x**2)

    args = [normal(8, 8, seed=i) for i in range(4)], normal(8, 8)
    assert_close(jaxshard.autoshard(jax.grad(loss), **TWO)(*args), jax.grad(loss)(*args))
