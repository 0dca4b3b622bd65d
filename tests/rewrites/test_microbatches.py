"""Splitting the batch of a differentiated step gives the whole batch's answer, or names the cause.

`python -m benchmarks.differential steps` runs many more of the random steps.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.extend.core import jaxpr_as_fun

import jaxshard
from jaxshard import MemoryBudgetError, PlanError
from jaxshard._jaxpr.equations import shape
from jaxshard._jaxpr.traversal import nested
from jaxshard._rewrites.microbatches.positions import wide_index
from jaxshard._rewrites.microbatches.rewrite import batch_of, split_batch
from tests.support.common import EAGER, assert_close, mlp_args, mlp_step, normal, program_of, shaped
from tests.support.random_steps import is_refused_or_matches_jit

BATCH = 20


def split(function, *args, count=2):
    """Checks the rewritten function, and returns the shapes of all that it computes."""
    closed = split_batch(program_of(function, *args), count)
    got = jax.jit(jaxpr_as_fun(closed))(*jax.tree.leaves(args))
    assert_close(got, jax.tree.leaves(jax.jit(function)(*args)))
    return {shape(var) for equation in nested(*closed.jaxpr.eqns) for var in equation.outvars}


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1])
def test_random_steps_match_jit(seed):
    assert not is_refused_or_matches_jit(seed, pipelined=False)


def with_dropout(w, x, key):
    return jnp.mean(jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.5, (BATCH, 7)))


def with_labels(w, x, key):
    labels = jax.random.randint(key, (BATCH,), 0, 7)
    return -jax.nn.log_softmax(x @ w)[jnp.arange(BATCH), labels].mean()


def with_a_loop(w, x, key):
    hidden = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]
    return jnp.mean((hidden @ w) ** 2)


def with_a_kernel(w, x, key):
    def double(source, target):
        target[...] = 2 * source[...]

    kernel = jax.vmap(pl.pallas_call(double, shaped(7), interpret=True))
    return jnp.mean(kernel(lax.stop_gradient(x @ w)) * (x @ w))


def with_pairs(w, x, key):
    both = jnp.tanh(jnp.concatenate([x[:10], -x[10:]]) @ w)
    return jnp.mean(both[:10] * both[10:])


@pytest.mark.parametrize(
    "loss", [with_dropout, with_labels, with_a_loop, with_a_kernel, with_pairs]
)
def test_no_activation_of_the_whole_batch_is_made(loss):
    shapes = split(jax.value_and_grad(loss), normal(3, 7), normal(BATCH, 3), jax.random.key(0))
    assert (BATCH // 2, 7) in shapes and (BATCH, 7) not in shapes


def test_clipped_gradients_of_each_example_of_a_convolution():
    def step(w, x):
        def loss(w, image):
            return jnp.sin(
                lax.conv(jnp.tanh(lax.conv(image[None], w, (1,), "SAME")), w, (1,), "SAME")
            ).sum()

        each = jax.vmap(jax.grad(loss), (None, 0))(w, x)
        return (
            each / (1 + jnp.linalg.norm(each.reshape(BATCH, -1), axis=1))[:, None, None, None]
        ).sum(0)

    assert (BATCH, 3, 3, 2) not in split(step, normal(3, 3, 2), normal(BATCH, 3, 5))


def test_each_tower_is_split():
    def loss(w, images, texts):
        return jnp.mean(jnp.tanh(images @ w[0]) * jnp.tanh(texts @ w[1]))

    shapes = split(jax.grad(loss), [normal(3, 7), normal(5, 7)], normal(BATCH, 3), normal(BATCH, 5))
    assert (BATCH, 7) not in shapes


def test_the_batch_is_told_from_frozen_weights_and_found_in_time_major_data():
    def loss(w, frozen, xs):
        cell = lambda h, x: (jnp.tanh((h @ frozen + x) @ w), None)  # noqa: E731
        return lax.scan(cell, xs[0], xs)[0].sum()

    program = program_of(jax.grad(loss), normal(6, 6), normal(6, 6), normal(4, BATCH, 6))
    assert batch_of(program) == (2, 1, BATCH)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_random_bits_are_those_of_the_whole_batch(dtype, generator):
    def masked(w, x, key):
        return (x @ w > 0) * jax.random.bits(key, (3, BATCH, 7), dtype)

    with jax.enable_x64(True):
        args = normal(3, 7), normal(BATCH, 3), jax.random.key(1, impl=generator)
        (got,) = jaxpr_as_fun(split_batch(program_of(masked, *args), 5))(*args)
        np.testing.assert_array_equal(got, masked(*args))


def test_a_flat_index_may_exceed_32_bits():
    rows, columns = np.random.default_rng(0).integers(2**32, size=(2, 99), dtype=np.uint32)
    for width in 1, 2**16, 3 * 2**20 + 7, 2**32 - 1:
        high, low = wide_index(jnp.asarray(rows), width, jnp.asarray(columns % width))
        want = rows.astype(np.uint64) * np.uint64(width) + columns % width
        np.testing.assert_array_equal(np.uint64(high) << 32 | np.uint64(low), want)


def test_a_side_effect_happens_once_and_sees_the_whole_batch():
    seen = []

    def step(w, x):
        jax.debug.callback(seen.append, x @ w)
        return jax.grad(lambda w: jnp.sin(x @ w).sum())(w)

    w, x = normal(3, 7), normal(BATCH, 3)
    jax.block_until_ready(jaxshard.autoshard(step, microbatches=4, devices=jax.devices()[:1])(w, x))
    assert_close(seen, [x @ w])


def contrastive(w, x):
    features = x @ w
    return jax.nn.logsumexp(features @ features.T, 1).mean()


def root_of_the_mean(w, x):
    squares = (x @ w) ** 2
    return jnp.sqrt(squares.mean())


@pytest.mark.parametrize(
    ("loss", "op"), [(contrastive, "dot_general"), (root_of_the_mean, "reduce")]
)
def test_an_op_that_mixes_examples_is_refused_at_its_line(loss, op):
    line = loss.__code__.co_firstlineno + 2
    with pytest.raises(PlanError, match=rf"{op}\w* at test_microbatches.py:{line} needs all"):
        jaxshard.autoshard(jax.grad(loss), microbatches=2).plan(normal(3, 7), normal(BATCH, 3))


def test_a_pooled_weight_in_a_checkpoint_gets_its_gradient():
    @jax.checkpoint
    def loss(w, x):
        return jnp.sin(x @ lax.reduce_window(w, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID")).sum()

    split(jax.grad(loss), normal(6, 7), normal(BATCH, 3))


def test_bad_numbers_of_microbatches():
    with pytest.raises(ValueError, match="microbatches=0 is not a positive integer"):
        jaxshard.autoshard(mlp_step, microbatches=0)
    with pytest.raises(PlanError, match="into 3 microbatches, because x has 64 examples"):
        jaxshard.autoshard(mlp_step, microbatches=3).plan(*mlp_args(batch=64))


def test_a_step_that_does_not_fit_is_split_unless_that_is_forbidden(tmp_path):
    def step(w, x):
        return jax.grad(lambda w: jnp.mean(jnp.tanh(jnp.sin(x @ w) @ w.T) ** 2))(w)

    args = normal(4, 512), normal(2048, 4)
    options = {"devices": jax.devices()[:2], "hardware": EAGER, "memory_budget": "160KiB"}
    sharded = jaxshard.autoshard(step, **options)
    assert_close(sharded(*args), jax.jit(step)(*args))
    plan = sharded.plan(*args)
    assert any(f"{plan.microbatches} microbatches" in note for note in plan.stages[0].notes)
    sharded.plan(*args).save(tmp_path / "plan")
    assert_close(sharded.with_options(plan=tmp_path / "plan")(*args), jax.jit(step)(*args))
    with pytest.raises(MemoryBudgetError):
        sharded.with_options(microbatches=1).plan(*args)
