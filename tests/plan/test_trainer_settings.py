"""A plan as logical axis rules and as degrees, and the names that reports give to things."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import jaxshard
from jaxshard import Degree
from tests.support.common import EAGER, mesh, mlp_loss, on, shaped


def pinned_plan(**specs):
    weights = {name: shaped(8, 8) for name in specs}
    step = jaxshard.autoshard(lambda w, x: w, mesh=mesh(2, 4), in_shardings=(specs, None))
    return step.plan(weights, shaped(8))


@pytest.mark.linen
def test_flax_gives_the_plans_shardings_under_rules_whose_order_matters():
    from flax import linen

    specs = {"q": P("x"), "up": P("y", "x"), "head": P(None, ("x", "y"))}
    names = {"q": P("embed", "heads"), "up": P("embed", "mlp"), "head": ("embed", "vocab")}
    rules = pinned_plan(**specs).logical_rules(names)
    for name, spec in specs.items():
        got = on(mesh(2, 4), *linen.logical_to_mesh_axes(names[name], rules))
        assert got.is_equivalent_to(on(mesh(2, 4), *spec), 2), (name, rules)


def test_an_array_that_no_rule_can_express_is_named():
    plan, names = pinned_plan(a=P("x"), b=P("y")), dict.fromkeys("ab", P("embed"))
    with pytest.warns(jaxshard.ShardingWarning, match=r"w\.b gets \[x, -\], not \[y, -\]"):
        assert plan.logical_rules(names) == [("embed", "x")]
    with pytest.raises(jaxshard.PlanError, match="not a pytree like that argument"):
        plan.logical_rules({"a": P("embed")})
    with pytest.raises(jaxshard.PlanError, match=r"w\.a has 2 dimensions"):
        plan.logical_rules(dict.fromkeys("ab", P("a", "b", "c")))


def block(x, w):
    return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None


def fsdp_plan(tiles=1, **options):
    def loss(params, x):
        hidden = lax.scan(block, x, params["layers"])[0].reshape(tiles, -1, 32)
        hidden = lax.with_sharding_constraint(hidden, P(None, "f"))
        return lax.map(lambda tile: jax.nn.logsumexp(tile @ params["head"], -1), hidden).sum()

    def step(params, x):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))

    layers = {"up": shaped(4, 32, 128), "down": shaped(4, 128, 32)}
    pins = {"layers": P(None, "f"), "head": P("f")}, P("f")
    options = {"mesh": AbstractMesh((16,), ("f",)), "hardware": "h100:2x8", "donate_argnums": 0}
    sharded = jaxshard.autoshard(step, in_shardings=pins, **options)
    return sharded.plan({"layers": layers, "head": shaped(32, 256)}, shaped(16, 2**14, 32))


@pytest.mark.parametrize("tiles", [1, 4])
def test_fsdp_is_named_with_its_degrees_and_the_weights_that_it_moves(tiles):
    plan = fsdp_plan(tiles)
    assert (plan.strategy, plan.degrees) == ("FSDP over 16", {"fsdp": Degree(8, 2)})
    served = {(each.kind, each.weight) for each in plan.collectives}
    assert {("all-gather", "params.layers.up"), ("all-reduce", "params.layers.up")} <= served
    assert all(each.weight or each.source for each in plan.collectives)


def test_a_pipelines_degree_is_between_the_nodes():
    step = jaxshard.autoshard(jax.grad(mlp_loss), stages=2, microbatches=4, hardware="h100:2x8")
    degrees = step.plan([shaped(64, 64)] * 2, shaped(2**20, 64)).degrees
    assert degrees == {"pipeline": Degree(1, 2), "data": Degree(8, 1)}


def test_one_long_sequence_is_sequence_parallel():
    def attend(w, x):
        q = (x @ w).reshape(1, -1, 3, 128)
        return jaxshard.dot_product_attention(q, q, q).reshape(x.shape) @ w

    args = shaped(384, 384, dtype=jnp.bfloat16), shaped(1, 2**16, 384, dtype=jnp.bfloat16)
    plan = jaxshard.autoshard(attend, hardware="h100:1x8", carried={}).plan(*args)
    assert plan.strategy == "sequence parallel over 8"


def test_no_word_or_shape_is_broken_at_any_usual_width():
    plan = fsdp_plan()

    def words(text):
        return set(re.findall(r"\w*\[[^]\n]*\]?|[\w-]+", text))

    whole = words(plan.explain(width=400))
    for width in 60, 72, 80, 100, 120:
        text = plan.explain(width=width)
        assert max(map(len, text.splitlines())) <= width
        assert words(text) == whole, (width, words(text) ^ whole)


def test_a_trainers_mesh_does_not_bind_a_planner_that_is_given_devices():
    def product(w, x):
        return lax.with_sharding_constraint(x, P(None)) @ w

    args = jnp.ones((20, 6)), jnp.ones((1, 20))
    step = jaxshard.autoshard(product, hardware=EAGER, ignore_pins=True, devices=jax.devices())
    with jax.set_mesh(mesh(8)):
        assert sorted(step.plan(*args).mesh.axis_sizes) == [2, 4]
        assert step(*args).tolist() == [[20] * 6]
