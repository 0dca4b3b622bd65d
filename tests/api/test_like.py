"""`like=`: which arrays one function shares with another's plan."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxshard
from tests.support.common import EAGER, mesh, on, shaped

MESH = mesh(2, 4)
SPECS = {"params": P("x"), "average": P(None, "y"), "momenta": P("x", "y")}


@pytest.fixture(scope="module")
def plan():
    state = {name: {"dense": {"kernel": shaped(8, 8)}} for name in SPECS}
    pins = {f"state.{name}": spec for name, spec in SPECS.items()}
    return jaxshard.autoshard(lambda state: state, mesh=MESH, pins=pins, hardware=EAGER).plan(state)


def spec_under(plan, function, kernel):
    sharded = jaxshard.autoshard(function, like=plan, hardware=EAGER)
    return sharded.plan({"dense": {"kernel": kernel}}).in_shardings[0]["dense"]["kernel"].spec


def test_weights_an_average_and_a_cast_copy_are_found_inside_a_train_state(plan):
    assert spec_under(plan, lambda params: params, shaped(8, 8)) == SPECS["params"]
    assert spec_under(plan, lambda average: average, shaped(8, 8)) == SPECS["average"]
    half = shaped(8, 8, dtype=jnp.bfloat16)
    assert spec_under(plan, lambda params: params, half) == SPECS["params"]
    assert spec_under(plan, lambda model: model, half) != SPECS["momenta"]


def test_an_array_that_is_in_one_of_the_plans_shardings_stays_there(plan):
    average = jax.device_put(jnp.ones((8, 8)), on(MESH, *SPECS["average"]))
    assert spec_under(plan, lambda params: params, average) == SPECS["average"]


def test_a_train_state_that_follows_bare_weights_leaves_its_other_arrays_free():
    weights = {"kernel": shaped(8, 8)}
    whole = jaxshard.autoshard(lambda params: params, mesh=MESH, pins={"params": P()}).plan(weights)
    step = jaxshard.autoshard(lambda s: jax.tree.map(jnp.sin, s), like=whole, hardware=EAGER)
    (taken,) = step.plan({"params": weights, "momenta": weights}).in_shardings
    assert taken["params"]["kernel"].is_fully_replicated
    assert not taken["momenta"]["kernel"].is_fully_replicated


def test_sharing_nothing_is_said(plan):
    with pytest.warns(jaxshard.ShardingWarning, match="shares no array"):
        spec_under(plan, lambda params: params, shaped(16, 8))
