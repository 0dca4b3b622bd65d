"""Each assumption in `_jaxpr/compat.py` still holds of the installed JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, pallas
from jax.experimental.compute_on import compute_on
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshard._jaxpr import compat
from jaxshard._jaxpr.traversal import nested
from tests.support.common import mesh, pretend_cudnn

X = np.ones((8, 8), np.float32)


def primitives(*functions):
    return {e.primitive.name for f in functions for e in jax.make_jaxpr(f)(X).eqns}


def test_the_names_of_calls():
    with_jvp, with_vjp = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    with_jvp.defjvps(lambda tangent, *_: tangent)
    with_vjp.defvjp(lambda x: (x, ()), lambda _, cotangent: (cotangent,))
    assert primitives(jax.jit(lambda x: x + 1)) == {"jit"} <= compat.CALLS
    assert primitives(with_jvp, with_vjp, jax.checkpoint(jnp.sin)) == compat.DERIVATIVE_WRAPPERS


def test_the_names_of_ops_whose_bodies_work_on_shards():
    def copy(source, target):
        target[...] = source[...]

    kernel = pallas.pallas_call(copy, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    local = jax.shard_map(jnp.sin, mesh=mesh(8), in_specs=P("x"), out_specs=P("x"))
    partitioned = custom_partitioning(lambda x: x)
    partitioned.def_partition(lambda *_: None, sharding_rule="i j -> i j")
    assert primitives(kernel, local, partitioned) >= compat.OPAQUE


def test_the_names_of_matmuls_and_constraints():
    found = primitives(
        lambda x: lax.dot(x, x),
        lambda x: lax.conv(x[None], x[None], (1,), "SAME"),
        lambda x: lax.ragged_dot(x, x[None], np.array([8])),
    )
    assert found >= compat.MATMULS
    explicit = mesh(8).update(axis_types=(AxisType.Explicit,))
    found = primitives(
        lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh(8), P("x"))),
        lambda x: jax.sharding.reshard(x, NamedSharding(explicit, P("x"))),
    )
    assert found == set(compat.CONSTRAINTS)


def test_a_jitted_function_is_told_from_others():
    assert compat.is_jitted(jax.jit(lambda x: x))
    assert not compat.is_jitted(jax.grad(jnp.sum))


def test_the_tracing_context_follows_the_config():
    before = compat.tracing_context()
    with jax.default_matmul_precision("highest"):
        assert compat.tracing_context() != before
    assert compat.tracing_context() == before


@pytest.mark.parametrize("transformation", [jax.jit, jax.grad, jax.vmap])
def test_a_transformation_is_seen(transformation):
    seen = []
    compat._eager_state.cache_clear()  # As if this were the first call in the process.
    transformation(lambda x: seen.append(compat.is_under_transformation()) or x.sum())(X)
    assert seen == [True] and not compat.is_under_transformation()


def test_ordered_effects_are_found_by_name():
    def effects(function):
        return compat.ordered_effects(jax.make_jaxpr(function)(X))

    shardable = {compat.SHARDABLE_ORDERED_EFFECT}
    assert effects(lambda x: io_callback(print, None, x, ordered=True)) == shardable
    assert effects(lambda x: jax.debug.print("{}", x, ordered=True)) - shardable
    assert not effects(lambda x: jax.debug.print("{}", x))


def test_the_backward_pass_is_found_by_name():
    equations = jax.make_jaxpr(jax.grad(lax.sin))(1.0).eqns
    named = {e.primitive.name: str(e.source_info.name_stack) for e in equations}
    assert compat.is_of_backward_pass(named["mul"])
    assert not compat.is_of_backward_pass(named["cos"])


def test_a_transposed_equation_is_told_from_one_in_a_scope_of_that_name():
    equations = jax.make_jaxpr(jax.grad(jax.named_call(lax.sin, name="transpose")))(1.0).eqns
    found = {each.primitive.name: compat.is_transposed(each) for each in equations}
    assert found == {"sin": False, "cos": False, "mul": True}


def test_the_names_of_custom_vmap_and_of_threefry_keys():
    assert primitives(jax.custom_batching.sequential_vmap(jnp.sin)) == {compat.CUSTOM_VMAP}
    assert str(jax.random.key(0, impl="threefry2x32").dtype) == compat.THREEFRY


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="compute_on is then a primitive")
def test_an_equation_that_is_computed_on_the_host():
    on_host = compute_on("device_host")(jax.jit(jnp.sin))
    equations = jax.make_jaxpr(lambda x: jnp.cos(on_host(x)))(X).eqns
    assert list(map(compat.is_computed_elsewhere, equations)) == [True, False]


def test_recomputed_ops_are_found_by_name():
    text = jax.jit(jax.grad(jax.checkpoint(lambda x: jnp.exp(x).sum()))).lower(X)
    names = re.findall(r'"(jit\S*/exp)"', text.as_text(debug_info=True))
    assert any(map(compat.is_recomputed, names))
    plain = jax.jit(jax.grad(lambda x: jnp.exp(x).sum())).lower(X).as_text(debug_info=True)
    assert not compat.is_recomputed(plain)


def test_the_names_of_cudnns_attention(monkeypatch):
    def attend(x):
        q = jnp.ones((1, 128, 1, 64), jnp.bfloat16) * x.sum().astype(jnp.bfloat16)
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()

    pretend_cudnn(monkeypatch)
    equations = nested(*jax.make_jaxpr(jax.grad(attend))(X).eqns)
    assert {each.primitive.name for each in equations} >= set(compat.CUDNN_ATTENTION)


def test_the_error_for_a_nan_is_recognised():
    with jax.debug_nans(True), pytest.raises(Exception) as raised:
        jax.jit(lambda x: jnp.log(-x)).lower(X).compile()(X)
    assert compat.is_invalid_value(raised.value)


def test_running_out_of_memory_is_recognised():
    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        jnp.zeros((2**30, 2**20)).block_until_ready()
    assert compat.is_out_of_memory(raised.value)
    assert not compat.is_out_of_memory(jax.errors.JaxRuntimeError("INTERNAL: no"))


def test_callbacks_are_found_in_a_lowering():
    def has_callback(function):
        return compat.has_callback(jax.jit(function).lower(X))

    assert has_callback(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    assert has_callback(lambda x: jax.debug.print("{}", x))
    assert not has_callback(jnp.linalg.cholesky)


def test_the_parts_of_a_scan():
    def scan(constant, carry, stack):
        return lax.scan(lambda c, row: ((c[0] + row, c[1] * constant), row), (carry, carry), stack)

    (equation,) = jax.make_jaxpr(scan)(X[0], X[0], X).eqns
    assert compat.scan_parts(equation) == (slice(1, 3), slice(3, None))


def test_an_equation_keeps_the_mesh_that_it_was_traced_under():
    each = jax.shard_map(jnp.sin, mesh=mesh(8), in_specs=P("x"), out_specs=P("x"))
    (inner,) = jax.make_jaxpr(each)(X).eqns[-1].params["jaxpr"].eqns
    assert not jax.sharding.get_abstract_mesh().manual_axes
    with compat.context_of(inner):
        assert jax.sharding.get_abstract_mesh().manual_axes == ("x",)
