"""Unrolled layers and wide products, which make a loop over microbatches cheaper on GPUs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxshard
from jaxshard._jaxpr.traversal import nested
from jaxshard._program.annotations import Rewrites
from jaxshard._search.programs import rewritten
from tests.support.common import program_of, shaped


def loss(stack, x, wrap=lambda layer: layer):
    return lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0].astype("f4").mean()


def body_of_the_loop(step, **rewrites):
    args = shaped(4, 8, 8, dtype=jnp.bfloat16), shaped(16, 8, dtype=jnp.bfloat16)
    program = rewritten(program_of(step, *args), Rewrites(microbatches=2, **rewrites))
    (loop,) = [each for each in program.jaxpr.eqns if each.primitive.name == "scan"]
    return list(nested(*loop.params["jaxpr"].eqns))


def test_an_unrolled_microbatch_touches_no_stack_and_its_gradients_come_in_float32():
    body = body_of_the_loop(jax.grad(loss), unrolls_layers=True, widens_products=True)
    assert not {"scan", "slice", "concatenate"} & {each.primitive.name for each in body}
    made = [each.outvars[0].aval.dtype for each in body if each.primitive.name == "dot_general"]
    assert made.count(jnp.float32) == 4


def test_unrolling_gives_checkpoints_the_barrier_that_the_loop_stood_in_for():
    def step(stack, x):
        return jax.grad(loss)(stack, x, lambda layer: jax.checkpoint(layer, prevent_cse=False))

    body = body_of_the_loop(step, unrolls_layers=True)
    assert [e.params["prevent_cse"] for e in body if e.params.get("differentiated")] == [True] * 4


@pytest.mark.parametrize(("rows", "is_unrolled"), [(2**12, True), (2**18, False)])
def test_layers_are_unrolled_only_if_the_weights_outweigh_a_microbatch(rows, is_unrolled):
    args = shaped(2, 2**15, 2**15, dtype=jnp.bfloat16), shaped(rows, 2**15, dtype=jnp.bfloat16)
    step = jaxshard.autoshard(
        jax.grad(loss), hardware="h100:1x1", microbatches=16, memory_budget="1TiB"
    )
    assert step.plan(*args)._rewrites.unrolls_layers == is_unrolled


def test_a_gpu_pipeline_adds_its_gradients_inside_their_matmuls():
    args = shaped(4, 8192, 8192, dtype=jnp.bfloat16), shaped(2**14, 8192, dtype=jnp.bfloat16)
    step = jaxshard.autoshard(jax.grad(loss), hardware="h100:1x2", stages=2, microbatches=16)
    texts = [lowered.as_text() for lowered in step.lower_stages(*args)[1].values()]
    dots = [line for text in texts for line in text.splitlines() if "dot_general" in line]
    assert any(line.endswith("-> tensor<8192x8192xf32>") for line in dots), dots
