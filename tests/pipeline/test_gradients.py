"""A pipeline computes what `jax.grad` computes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxshard
from jaxshard._pipeline.layers.microbatches import PIPELINED, tracing_for
from jaxshard._pipeline.routines.split import by_layer, split_step
from jaxshard._pipeline.routines.step import read_step
from jaxshard._pipeline.tasks import Phase
from jaxshard._program.annotations import Rewrites
from tests.support.common import EAGER, assert_close, mlp_loss, normal, program_of, shaped
from tests.support.layered import assert_trains_as_jit, stacked_case
from tests.support.random_losses import (
    assert_matches_jax_grad,
    assert_refined_pipeline_matches_jax_grad,
    clipped,
    shrunk,
)

pytestmark = pytest.mark.usefixtures("shared_programs")

TWO = {"hardware": EAGER, "devices": jax.devices()[:2], "stages": 2}
X, WEIGHTS = normal(8, 8), [normal(8, 8, seed=i) / 3 for i in range(3)]


def assert_same_gradient(loss, params, has_aux=False, **options):
    step = jaxshard.autoshard(jaxshard.value_and_grad(loss, has_aux=has_aux), **TWO | options)
    want = jax.value_and_grad(loss, has_aux=has_aux)(params, X)[1]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(want))
    assert_close(jaxshard.join_stages(step(params, X)[1]), want, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_random_losses_under_every_schedule_and_recompute_option(seed):
    assert_matches_jax_grad(seed, pipelined=True)


@pytest.mark.slow
def test_a_refined_pipeline_in_which_nothing_recomputed_reads_a_residual():
    assert_refined_pipeline_matches_jax_grad(1)


@pytest.mark.parametrize("seed", [13, 14])
def test_random_losses_that_are_only_recomputed(seed):
    assert_matches_jax_grad(seed, pipelined=False)


def test_a_logged_norm_in_a_carry_leaves_the_gradients_finite():
    def loss(params, x):
        def block(carry, w):
            update = jnp.tanh(carry[0] @ w["in"]) @ w["out"]
            return (carry[0] + update, carry[1] + jnp.linalg.norm(update)), None

        x, logged = lax.scan(block, (x, jnp.zeros(())), params)[0]
        return (x**2).mean(), logged

    params = {"in": normal(2, 8, 8), "out": np.zeros((2, 8, 8), np.float32)}
    assert_same_gradient(loss, params, has_aux=True)


def test_a_detached_loop_is_not_differentiated():
    def loss(params, x):
        target = shrunk(x := jnp.tanh(x @ params[0]))
        for w in params[1:]:
            x = jnp.tanh(x @ w)
        return ((x - lax.stop_gradient(target)) ** 2).mean()

    assert_same_gradient(loss, WEIGHTS)


@pytest.mark.parametrize("options", [{}, {"stages": 1, "recompute": "full"}])
def test_a_custom_gradient_of_a_tied_weight_sees_its_whole_cotangent(options):
    def loss(params, x):
        x = x @ (table := clipped(params["table"]))
        for w in params["layers"]:
            x = x + jnp.tanh(x @ w)
        return (x @ table.T).var()

    assert_same_gradient(loss, {"table": WEIGHTS[0], "layers": WEIGHTS[1:]}, **options)


def test_complex_weights_can_be_recomputed():
    def loss(params, x):
        for w in params:
            x = jnp.tanh(jnp.abs(x @ w) ** 2)
        return x.var()

    assert_same_gradient(loss, [w / 3 + 0.3j * w.T for w in WEIGHTS], recompute="selective")


def test_only_the_branch_that_is_taken_runs():
    calls = []

    def noted(name):
        return lambda x: jax.pure_callback(lambda x: (calls.append(name), x)[1], shaped(), x)

    def endless(x):
        return lax.while_loop(lambda y: y > 0, jnp.abs, x)

    def step(params, x, choice, flag):
        value, grads = jaxshard.value_and_grad(mlp_loss)(params, x)
        nested = lambda x: lax.cond(flag, noted("inner"), jnp.negative, x)  # noqa: E731
        return grads, lax.switch(choice, [noted("first"), nested, endless], value)

    piped, value = jaxshard.autoshard(step, **TWO), mlp_loss(WEIGHTS, X)
    for choice, flag, want, seen in [
        (0, True, value, ["first"]),
        (1, False, -value, []),
        (1, True, value, ["inner"]),
    ]:
        calls.clear()
        assert_close(piped(WEIGHTS, X, choice, flag)[1], want)
        assert calls == seen


def test_products_in_a_branch_stay_with_their_layers():
    def whiten(updates, _):
        return updates | {"w": updates["w"] @ updates["w"].swapaxes(1, 2) @ updates["w"]}

    optimizer = optax.apply_if_finite(optax.chain(optax.stateless(whiten), optax.sgd(1.0)), 3)
    step, args = stacked_case(optimizer=optimizer)
    _, (params, _, _) = assert_trains_as_jit(step, args, **TWO)
    assert len({piece.sharding for piece in params["w"].pieces}) > 1
    for stage in jaxshard.autoshard(step, **TWO).lower_stages(*args):
        updates = [lowered.as_text() for name, lowered in stage.items() if "update" in name]
        assert any("stablehlo.case" in text and "dot_general" in text for text in updates)


def run_routines_in_order(split, leaves):
    """Evaluates a split step on one device, one microbatch after another."""
    values = dict(split.constants)
    for (variables, axis), leaf in zip(split.arguments, leaves):
        values |= zip(variables, [leaf] if axis is None else np.split(leaf, len(variables), axis))
    passes = [split.passes(layer, "none", False) for layer in range(len(split.layer_names))]
    forward = [own[Phase.FORWARD] for own in passes if Phase.FORWARD in own]
    backward = [
        call for own in passes[::-1] for phase, call in own.items() if phase != Phase.FORWARD
    ]
    compiled = functools.cache(lambda routine: jax.jit(routine.function()))

    def run(calls):
        for call in calls:
            results = compiled(call.routine)(*map(values.__getitem__, call.inputs))
            values.update(zip(call.outputs, results))

    run(split.before)
    for number in range(split.microbatches):
        values[split.index] = np.int32(number)
        run([*forward, *backward])
    run(split.after)
    return [
        values[variables[0]]
        if axis is None
        else np.concatenate([*map(values.get, variables)], axis)
        for variables, axis in split.results
    ]


@pytest.mark.parametrize("partial_sums", [1, 2])
def test_the_routines_of_a_step_compute_the_step_with_no_plan(partial_sums):
    step, args = stacked_case()
    with tracing_for(PIPELINED):
        program = program_of(lambda *args: step(*args), *args)
    split = split_step(by_layer(read_step(program)), program, Rewrites(partial_sums=partial_sums))
    got = run_routines_in_order(split, jax.tree.leaves(args))
    assert_close(got, jax.tree.leaves(jax.jit(step)(*args)))
