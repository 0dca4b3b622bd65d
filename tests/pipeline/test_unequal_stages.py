"""Pipelines whose stages have different numbers of devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshard
from jaxshard import Placement
from tests.support.common import EAGER, assert_close, mlp_loss, normal, shaped
from tests.support.layered import assert_trains_as_jit, mlp_case, resumed, stacked_case

ONE, FOUR = tuple(jax.devices()[:1]), tuple(jax.devices()[2:6])


def test_a_placement_trains_as_jit_and_is_saved_shown_and_followed(tmp_path):
    step, args = stacked_case()
    placement = Placement.from_stages([(jax.devices()[:2], 1), (FOUR, 3)])
    plan, (params, *_) = assert_trains_as_jit(step, args, placement=placement, hardware=EAGER)
    assert [len(piece.devices()) for piece in params["w"].pieces] == [2, 4, 4, 4]
    assert "stages of x=2 | " in str(plan) and plan._repr_html_()
    plan.save(tmp_path / "plan")
    devices = [device for group in placement.devices for device in group]
    for source in {"plan": tmp_path / "plan"}, {"like": plan}:
        again = jaxshard.autoshard(step, donate_argnums=(0, 1), devices=devices, **source)
        assert again.plan(*args).in_shardings == plan.in_shardings


def test_a_stage_with_twice_the_devices_gets_twice_the_layers():
    step = jaxshard.autoshard(jax.grad(mlp_loss), stages=3, microbatches=32, hardware=EAGER)
    plan = step.plan([shaped(64, 64)] * 12, shaped(2**14, 64))
    assert [stage.mesh.size for stage in plan.stages] == [4, 2, 2]
    assert np.bincount([layer.stage for layer in plan.layers[1:-1]]).tolist() == [6, 3, 3]


@pytest.mark.long
@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble_v"])
def test_layers_that_alternate_between_sizes_train_as_jit(schedule):
    options = {"devices": jax.devices()[:3], "hardware": EAGER, "schedule": schedule}
    assert_trains_as_jit(*mlp_case(6), stages=2, **options)


def test_attention_runs_on_stages_of_both_sizes():
    def loss(layers, x):
        for w in layers:
            heads = (x @ w).reshape(*x.shape[:2], 2, 4)
            x += jaxshard.dot_product_attention(heads, heads, heads, is_causal=True).reshape(
                x.shape
            )
        return jnp.mean(x**2)

    args, placement = ([normal(8, 8) / 3] * 2, normal(8, 4, 8)), Placement.even([ONE, FOUR], 2)
    step = jaxshard.autoshard(jax.grad(loss), placement=placement, microbatches=2, hardware=EAGER)
    assert_close(jaxshard.join_stages(step(*args)), jax.jit(jax.grad(loss))(*args))


@pytest.mark.long
def test_a_checkpoint_moves_between_equal_and_unequal_stages(tmp_path):
    unequal = {"placement": Placement.even([ONE, FOUR], 4)}
    got, want = resumed(tmp_path, [unequal, {"stages": 2}, unequal])
    assert got == pytest.approx(want, rel=1e-4)
