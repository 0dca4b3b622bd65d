"""Logits that do not fit are computed in chunks, with their loss and its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import jaxpr_as_fun

import jaxshard
from jaxshard._jaxpr.traversal import nested
from jaxshard._rewrites.chunking import in_chunks
from tests.support.common import EAGER, assert_close, normal

WORDS = 1000
LABELS = np.random.default_rng(0).integers(0, WORDS, (6, 64))
ARGS = {"w": normal(4, WORDS), "bias": normal(WORDS)}, normal(6, 64, 4)


def by_index(logits):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS)
    mask = LABELS % 3 > 0
    return (losses * mask).sum() / mask.sum(), (logits.argmax(-1) == LABELS, losses)


def by_one_hot(logits):
    rows = logits.reshape(-1, WORDS)
    one_hot = jax.nn.one_hot(LABELS.ravel(), WORDS)
    return optax.softmax_cross_entropy(rows, one_hot).mean() + 1e-3 * jnp.mean(rows**2), ()


def step_with(loss):
    def of_params(params, hidden):
        return loss(30 * jnp.tanh((hidden @ params["w"] + params["bias"]) / 30))

    return jax.value_and_grad(of_params, (0, 1), has_aux=True)


def flat(step):
    return lambda params, hidden: step(params, hidden.reshape(-1, 4))


@pytest.mark.parametrize("step", [step_with(by_index), flat(step_with(by_one_hot))])
def test_no_array_is_as_large_as_the_logits(step):
    cut = in_chunks(jax.make_jaxpr(step)(*ARGS), 4)
    assert (
        max(v.aval.size for e in nested(*cut.eqns) for v in e.outvars) == LABELS.size * WORDS // 4
    )
    got = jax.jit(jaxpr_as_fun(cut))(*jax.tree.leaves(ARGS))
    assert_close(got, jax.tree.leaves(jax.jit(step)(*ARGS)))


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda logits: (logits.sum(), logits), "whole anyway, in a result"),
        (lambda logits: (jax.nn.logsumexp(logits), ()), "needs all of its rows"),
    ],
)
def test_what_must_be_whole_is_left_whole(loss, reason):
    assert reason in in_chunks(jax.make_jaxpr(step_with(loss))(*ARGS), 4).reason


def test_a_step_that_the_logits_overflow_is_cut_to_fit(tmp_path):
    step, whole = step_with(by_index), LABELS.size * WORDS * 4 // 8
    free = jaxshard.autoshard(step, hardware=EAGER)
    assert "chunks, by a scan" not in free.plan(*ARGS).explain()
    lean = free.with_options(memory_budget=whole, check_memory=True)
    assert_close(lean(*ARGS), jax.jit(step)(*ARGS))
    assert lean.verify(*ARGS).compiled_peak_bytes <= whole < free.verify(*ARGS).compiled_peak_bytes
    lean.plan(*ARGS).save(tmp_path / "plan.json")
    again = jaxshard.autoshard(step, plan=tmp_path / "plan.json")
    assert f"{again.plan(*ARGS).logit_chunks} chunks, by a scan" in again.plan(*ARGS).explain()
    assert again.lower(*ARGS).as_text() == lean.lower(*ARGS).as_text()
