"""Each framework, as its tutorials write it, against its own jit."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxshard

from .support import EAGER, assert_close, is_split, normal, run_python

autoshard = functools.partial(jaxshard.autoshard, hardware=EAGER)
X, Y = normal(32, 16), normal(32, 8)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(16, 16, rngs=rngs, use_bias=False)
        self.again = self.first
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.last = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.again(self.first(x))))))


def nnx_step(model, optimizer, metrics, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return loss


def nnx_objects():
    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_nnx_objects_are_updated_in_place(donate):
    ours, theirs = nnx_objects(), nnx_objects()
    step, reference = autoshard(nnx_step, donate_argnums=donate), nnx.jit(nnx_step)
    for _ in range(3):
        assert_close(step(*ours, X, Y), reference(*theirs, X, Y))
    assert_close(jax.tree.leaves(nnx.state(ours)), jax.tree.leaves(nnx.state(theirs)))
    model, plan = ours[0], step.plan(*ours, X, Y)
    assert model.again is model.first
    assert is_split(nnx.state(model))
    assert model.last.kernel[...].sharding == plan.in_shardings[0]["last"]["kernel"].get_value()
    assert [x.sharding for x in jax.tree.leaves(nnx.state(ours[1]))] == jax.tree.leaves(
        plan.in_shardings[1]
    )
    assert "model.last.kernel" in plan.explain()


def test_an_nnx_model_that_is_only_read_is_not_copied():
    model = Net(nnx.Rngs(0))
    model.eval()
    predict = autoshard(lambda model, x: model(x))
    assert_close(predict(model, X), model(X))
    plan = predict.plan(model, X)
    assert len(plan.stages[0].results) == 1
    (placed,) = plan.place(model)
    assert [x.sharding for x in jax.tree.leaves(nnx.state(placed))] == jax.tree.leaves(
        plan.in_shardings[0]
    )


def test_an_nnx_method_can_add_variables():
    class Probe(nnx.Linear):
        @autoshard
        def run(self, x):
            self.seen = nnx.Intermediate(x.sum())
            return self(x)

    probe = Probe(16, 8, rngs=nnx.Rngs(0))
    assert_close(probe.run(X), probe(X))
    assert_close(probe.seen[...], X.sum())


def test_linen_train_state():
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(8)])

    def step(state, x, y):
        grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, x) - y) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    start = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optax.adamw(1e-2)
    )
    ours, theirs = (transform(step) for transform in (autoshard, jax.jit))
    got = ours(ours(start, X, Y), X, Y)
    assert_close(got, theirs(theirs(start, X, Y), X, Y))
    assert is_split(got)


def test_equinox_modules_with_leaves_that_are_not_arrays():
    optimizer = optax.adam(1e-2)

    def step(model, opt_state, x, y, key):
        def loss(model):
            return jnp.mean((jax.vmap(lambda x: model(x, key=key))(x) - y) ** 2)

        updates, opt_state = optimizer.update(eqx.filter_grad(loss)(model), opt_state)
        return eqx.apply_updates(model, updates), opt_state

    layers = [eqx.nn.MLP(16, 8, 32, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25)]
    model = eqx.nn.Sequential(layers)
    ours = theirs = model, optimizer.init(eqx.filter(model, eqx.is_array))
    sharded = autoshard(step)
    for _ in range(2):
        ours, theirs = (
            sharded(*ours, X, Y, jax.random.key(1)),
            eqx.filter_jit(step)(*theirs, X, Y, jax.random.key(1)),
        )
    assert_close(eqx.filter(ours, eqx.is_array), eqx.filter(theirs, eqx.is_array))
    assert eqx.tree_equal(*(eqx.filter(x, eqx.is_array, inverse=True) for x in (ours, theirs)))
    assert is_split(eqx.filter(ours, eqx.is_array))
    (placed,) = sharded.plan(*ours, X, Y, jax.random.key(1)).place(model)
    assert placed.layers[1].p == 0.25


def test_no_framework_is_imported():
    script = """
import sys, numpy, jaxshard
jaxshard.autoshard(lambda f, x: f(x))(abs, numpy.ones(8))
print(*{"flax", "equinox", "optax", "keras"} & set(sys.modules), "none")
"""
    assert run_python("-c", script).split() == ["none"]


def test_nnx_changes_of_structure_are_kept():
    @autoshard
    def rebuild(model):
        model.eval()
        model.extra = nnx.Linear(8, 8, rngs=nnx.Rngs(1))
        del model.norm
        return model

    model = Net(nnx.Rngs(0))
    last = model.last
    assert rebuild(model) is model
    assert (model.dropout.deterministic, hasattr(model, "norm"), model.last is last) == (
        True,
        False,
        True,
    )
    assert_close(model.extra.kernel[...], nnx.Linear(8, 8, rngs=nnx.Rngs(1)).kernel[...])


def test_an_nnx_model_is_born_sharded_and_keeps_what_it_shares():
    model = autoshard(lambda: Net(nnx.Rngs(0)))()
    assert model.again is model.first
    assert is_split(nnx.state(model))
    assert_close(jax.tree.leaves(nnx.state(model)), jax.tree.leaves(nnx.state(Net(nnx.Rngs(0)))))
