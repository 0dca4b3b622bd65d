"""The list of instructions, its memory and its execution, for a step that is split by hand."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshard import StagedSharding, join_stages
from jaxshard._pipeline.run.arrays import place_all, send
from jaxshard._pipeline.run.executor import Executor
from jaxshard._pipeline.run.instructions import list_instructions, memory_timeline
from jaxshard._pipeline.schedules import SCHEDULES
from jaxshard._pipeline.tasks import Phase
from tests.pipeline.test_schedules import schedule_of

LAYERS, MICROBATCHES = 4, 5
MESHES = [Mesh(jax.devices()[i : i + 2], ("x",)) for i in (0, 2)]


class Routine:
    def __init__(self, function):
        self.run, self.in_place = jax.jit(function), {}


FORWARD = Routine(lambda w, x: [jnp.tanh(x @ w)])
BACKWARD = Routine(lambda w, x, dy: [jax.vjp(lambda x: jnp.tanh(x @ w), x)[1](dy)[0]])
FIRST_FORWARD = Routine(lambda w, xs, i: FORWARD.run(w, xs[i]))
FIRST_BACKWARD = Routine(lambda w, xs, i, dy, dxs: [dxs.at[i].set(*BACKWARD.run(w, xs[i], dy))])


def new_vars(count):
    return [Var(jax.core.ShapedArray((4, 4), jnp.float32)) for _ in range(count)]


def split_by_hand():
    """The gradient of `sum(y**2) / 2` by each microbatch, where `y` has been through all layers."""
    weights, xs, dxs = new_vars(LAYERS), new_vars(LAYERS + 1), new_vars(LAYERS)
    (batches, gradients, index), dys = new_vars(3), [*dxs[1:], xs[-1]]

    def passes(i, recompute, splits_backward):
        call = functools.partial(SimpleNamespace, layer=i)
        if i == 0:
            taken = weights[0], batches, index
            return {
                Phase.FORWARD: call(routine=FIRST_FORWARD, inputs=taken, outputs=(xs[1],)),
                Phase.BACKWARD: call(
                    routine=FIRST_BACKWARD, inputs=(*taken, dys[0], gradients), outputs=(gradients,)
                ),
            }
        return {
            Phase.FORWARD: call(routine=FORWARD, inputs=(weights[i], xs[i]), outputs=(xs[i + 1],)),
            Phase.BACKWARD: call(
                routine=BACKWARD, inputs=(weights[i], xs[i], dys[i]), outputs=(dxs[i],)
            ),
        }

    return SimpleNamespace(
        arguments=[SimpleNamespace(vars=[*weights, batches, gradients])],
        results=[SimpleNamespace(vars=[gradients])],
        homes={w: i for i, w in enumerate(weights)} | {batches: 0, gradients: 0},
        index=index,
        constants={},
        carried={},
        before=(),
        after=(),
        passes=passes,
        activations=xs,
    )


def listing_of(split, name):
    schedule = schedule_of(name, 2, MICROBATCHES)
    chunks = [i * len(schedule.chunk_stages) // LAYERS for i in range(LAYERS)]
    return list_instructions(split, schedule, chunks, ["none"] * LAYERS)


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_computes_the_gradient(name):
    def loss(x, weights):
        return jnp.sum(functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x) ** 2) / 2

    listing = listing_of(split_by_hand(), name)
    shardings = [NamedSharding(MESHES[slot.stage], P()) for slot in listing.slots]
    arrays = list(np.random.default_rng(0).normal(size=(LAYERS + MICROBATCHES, 4, 4)).astype("f4"))
    placed = place_all(
        [*arrays[:LAYERS], *[np.stack(arrays[LAYERS:])] * 2],
        [shardings[slot] for slot in listing.arguments],
    )
    (got,) = Executor(listing, shardings, lambda routine, stage: routine.run).run(placed)
    want = [jax.grad(loss)(x, arrays[:LAYERS]) for x in arrays[LAYERS:]]
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_array_is_read_on_its_own_stage_and_before_it_is_freed(name):
    listing = listing_of(split_by_hand(), name)
    live = {*listing.arguments, *listing.constants}
    for routine, stage, inputs, outputs, freed in listing.instructions:
        assert live >= set(inputs) and live.isdisjoint(outputs)
        assert {listing.slots[s].stage for s in (*outputs, *(inputs if routine else ()))} == {stage}
        live = live.union(outputs).difference(freed)
    assert live == set(listing.results)


@pytest.mark.parametrize(("name", "held"), [("gpipe", [5, 5]), ("1f1b", [2, 1])])
def test_a_stage_holds_as_many_microbatches_as_its_schedule_says(name, held):
    split = split_by_hand()
    inside_stages = split.activations[1], split.activations[3]
    timeline = memory_timeline(
        listing_of(split, name), lambda slot: slot.var in inside_stages, lambda *_: 0
    )
    assert timeline.totals.max(axis=1).tolist() == held


def test_a_stack_spreads_over_stages_and_comes_back_whole():
    stack = np.arange(3 * 2 * 4, dtype="f4").reshape(3, 2, 4)
    target = StagedSharding(tuple(NamedSharding(mesh, P(None, None, "x")) for mesh in MESHES), 1)
    (staged,) = place_all([stack], [target])
    assert (staged.sharding, staged.shape) == (target, stack.shape)
    np.testing.assert_array_equal(join_stages(staged), stack)


def test_keys_are_sent_between_stages():
    keys, (source, target) = jax.random.split(jax.random.key(0)), MESHES
    (sent,) = send(
        [jax.device_put(keys, NamedSharding(source, P("x")))], [NamedSharding(target, P("x"))]
    )
    assert sent.sharding.device_set == set(target.devices.flat)
    np.testing.assert_array_equal(jax.random.key_data(sent), jax.random.key_data(keys))
