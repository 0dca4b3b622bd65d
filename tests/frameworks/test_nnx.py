"""Flax NNX, against `nnx.jit`."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxshard
from tests.support.common import assert_close, is_split, mesh, on

from .shared import X, Y, assert_checkpoints, autoshard

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = pytest.mark.nnx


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


def test_donating_a_cache_copies_no_weight_and_a_plan_that_returned_them_still_runs(tmp_path):
    def decode(model, cache):
        return model(cache)

    model, path = nnx.Linear(16, 16, rngs=nnx.Rngs(0)), tmp_path / "plan.json"
    want = model(cache := jnp.ones((8, 16)))
    assert len(autoshard(decode, donate_argnums=1).plan(model, cache).stages[0].results) == 1
    earlier = autoshard(decode, donate_argnums=(0, 1)).plan(model, cache)
    assert len(earlier.stages[0].results) == 3
    dataclasses.replace(earlier, _reading=2).save(path)
    with pytest.warns(jaxshard.ShardingWarning, match="another release"):
        step = autoshard(decode, donate_argnums=1, plan=path)
        assert step.plan(model, cache).in_shardings == earlier.in_shardings
    assert_close(step(model, cache), want)


def test_an_nnx_method_can_add_variables():
    class Probe(nnx.Linear):
        @autoshard
        def run(self, x):
            self.seen = nnx.Intermediate(x.sum())
            return self(x)

    probe = Probe(16, 8, rngs=nnx.Rngs(0))
    assert_close(probe.run(X), probe(X))
    assert_close(probe.seen[...], X.sum())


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


def test_batch_statistics_are_the_mean_of_the_microbatches():
    model, x = nnx.BatchNorm(16, rngs=nnx.Rngs(0)), X
    gradient = jaxshard.value_and_grad(lambda model, x: (model(x) * x).mean(), microbatches=4)
    _, grads = gradient(model, x)
    assert_close(model.mean[...], 0.01 * x.mean(0))
    assert_close(grads.bias[...], x.mean(0) / 16)


def test_other_changes_to_an_nnx_object_are_refused_and_not_lost():
    def loss(model, x):
        model.scale[...] *= 2
        return model(x).sum()

    for kind in nnx.BatchNorm, nnx.LayerNorm:
        with pytest.raises(ValueError, match=r"changes \S*scale\S* of an NNX object"):
            jaxshard.value_and_grad(loss)(kind(16, rngs=nnx.Rngs(0)), X)


ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)


def adapted(rate):
    rngs = nnx.Rngs(0)
    layers = [nnx.LoRALinear(16, 16, lora_rank=2, rngs=rngs) for _ in range(4)]
    for layer in layers:
        layer.lora.lora_b[...] += 0.1
    return nnx.Sequential(*layers, nnx.Dropout(rate, rngs=rngs))


def squares(model, x):
    return jnp.mean(model(x) ** 2)


@pytest.mark.parametrize(("rate", "count", "stages"), [(0.5, 1, None), (0, 4, None), (0, 2, 2)])
def test_adapters_have_the_gradient_that_nnx_gives(rate, count, stages):
    ours = jaxshard.value_and_grad(squares, argnums=ADAPTERS, microbatches=count)
    got = jaxshard.autoshard(ours, stages=stages)(adapted(rate), X)
    want = nnx.value_and_grad(squares, argnums=ADAPTERS)(adapted(rate), X)
    assert_close(jaxshard.join_stages(got), want)


@pytest.mark.parametrize("stages", [None, 2])
def test_each_microbatch_and_each_step_has_its_own_dropout_mask(stages):
    def loss(model, x):
        return (y := model(x)).mean(), y == 0

    gradient = jaxshard.value_and_grad(loss, argnums=ADAPTERS, microbatches=2, has_aux=True)
    step, model = jaxshard.autoshard(gradient, stages=stages), adapted(0.5)
    masks = [mask for _ in range(2) for mask in jaxshard.join_stages(step(model, X))[0][1]]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert model.layers[-1].rngs.count[...] == 2


def test_scoring_a_module_with_keywords_and_an_unused_argument():
    model, x = (
        nnx.Linear(16, 32, rngs=nnx.Rngs(0)),
        jax.device_put(X, on(mesh(8), "x")),
    )
    score = jaxshard.score(jax.jit(lambda model, unused, *, x: model(x).sum()), model, x, x=x)
    assert score.given.collective_bytes == 4


def test_checkpoints(tmp_path):
    assert_checkpoints(lambda seed: nnx.Linear(16, 8, rngs=nnx.Rngs(seed)), tmp_path)


def test_eval_shape_changes_no_object_and_gives_an_abstract_model():
    objects = nnx_objects()
    before = jax.tree.leaves(nnx.state(objects))
    assert autoshard(nnx_step).eval_shape(*objects, X, Y).shape == ()
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(objects))))
    model = autoshard(lambda: Net(nnx.Rngs(0))).eval_shape()
    assert model.again is model.first and model.last.kernel.get_value().shape == (16, 8)


def test_a_model_with_shared_layers_trains_through_value_and_grad():
    def step(model, optimizer, x, y):
        gradient = jaxshard.value_and_grad(lambda model, x, y: jnp.mean((model(x) - y) ** 2))
        loss, grads = gradient(model, x, y)
        optimizer.update(model, grads)
        return loss

    ours, theirs = nnx_objects(), nnx_objects()
    for _ in range(2):
        assert_close(autoshard(step)(*ours[:2], X, Y), nnx.jit(nnx_step)(*theirs, X, Y))
    assert_close(ours[0].norm.var[...], theirs[0].norm.var[...])


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_score_takes_nnx_jit_and_changes_no_object(donate):
    objects, grid = nnx_objects(), mesh(8)
    before = jax.tree.map(jax.device_get, nnx.state(objects[0], nnx.Param))
    batch = jax.device_put((X, Y), on(grid, "x"))
    score = jaxshard.score(nnx.jit(nnx_step, donate_argnums=donate), *objects, *batch)
    assert {each.kind for each in score.given.collectives} >= {"all-reduce"}
    assert score.given.plan.stages[0].arguments[-1].spec[0] == "x"
    assert_close(jax.tree.map(jax.device_get, nnx.state(objects[0], nnx.Param)), before)
