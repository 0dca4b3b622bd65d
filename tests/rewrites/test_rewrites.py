"""A rewrite changes no answer, reaches the steps that people write, and says so where it cannot.

`python -m benchmarks.differential rewrites` runs many more of the random programs.
"""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

import jaxshard
from jaxshard._jaxpr.traversal import nested
from jaxshard._rewrites.chunking import in_chunks
from jaxshard._rewrites.partial_sums import with_partial_sums
from jaxshard._rewrites.remat.candidates import is_repeatable
from tests.support.common import EAGER, assert_close, mesh, normal, on, shaped
from tests.support.hazards import narrowed, with_backward
from tests.support.random_rewrites import REWRITES, fires_and_matches_jit

# XLA's CPU backend schedules with little regard to memory.
pytestmark = pytest.mark.filterwarnings("ignore:.*over its budget")

SEEDS = {
    "chunks": (0, 1, 2, 3, 4, 23),
    "partial_sums": (0, 1, 2, 4, 5, 17),
    "offloaded_state": (0, 1, 4, 10),
    "experts": range(8),
    "microbatches": range(6),
    "unrolled_layers": range(3),
    "wide_products": range(3),
    "recomputation": (0, 8, 40),
    "checkpoints": (0, 1, 2, 3),
    "stacked_chains": (0, 1, 2, 3),
    "top_k": (0, 1, 2, 3),
    "sharding_rule": (0, 4, 15, 18, 24, 48),
    "running_totals": (0, 1, 2, 19),
}
"""For each rewrite, programs that it changes and programs that it must leave alone."""


@pytest.mark.parametrize("rewrite", REWRITES)
def test_random_programs_match_jit_with_the_rewrite_forced_on(rewrite):
    assert sum(fires_and_matches_jit(rewrite, seed) for seed in SEEDS[rewrite]) >= 2


def clipped(x):
    return with_backward(lambda g: jnp.clip(g, -1, 1))(jnp.tanh(x))


def twelve_rows(function):
    """Twelve rows use only four of eight devices, so the other axis of the mesh is idle."""
    return jaxshard.autoshard(function, hardware=EAGER, mesh=mesh(4, 2)), normal(12, 16)


def test_a_ruled_function_clips_its_gradient_at_its_own_limit_and_sums_nothing():
    ruled = jaxshard.sharding_rule("rows _ -> rows _")(clipped)
    sharded, x = twelve_rows(jax.grad(lambda x: 100 * ruled(x).sum()))
    assert_close(sharded(x), 1 - np.tanh(x) ** 2)
    assert sharded.plan(x)._splits[0].axes == (("x",),)
    assert "all-reduce" not in sharded.lower(x).compile().as_text()


def test_a_ruled_function_clips_its_gradient_at_its_own_limit_on_explicit_axes():
    ruled, x = jaxshard.sharding_rule("rows _ -> rows _")(clipped), normal(12, 16)
    gradient = jax.grad(lambda x: 100 * ruled(jax.reshard(x, jax.P("x"))).sum())
    with jax.set_mesh(mesh(4, 2, axis_types=(jax.sharding.AxisType.Explicit,) * 2)):
        got = jaxshard.autoshard(gradient, hardware=EAGER)(jax.device_put(x, jax.P("x")))
    assert_close(got, 1 - np.tanh(x) ** 2)


def test_a_ruled_gradient_in_float16_does_not_underflow():
    ruled = jaxshard.sharding_rule("rows _ -> rows _")(lambda x: 1024 * x)
    smallest = jnp.finfo(jnp.float16).smallest_subnormal

    def gradient(x):
        pull_back = jax.vjp(ruled, x.astype(jnp.float16))[1]
        return pull_back(jnp.where(x > -9, smallest, 0))[0] * 2**14

    sharded, x = twelve_rows(gradient)
    np.testing.assert_array_equal(sharded(x), 1)


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),)),
        lambda f: jax.grad(lambda x: (jax.grad(lambda x: f(x).sum())(x) ** 2).sum()),
        lambda f: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1].sum()),
        lambda f: jax.grad(lambda x: jax.checkpoint(lambda x: jnp.sin(f(x)))(x).sum()),
        lambda f: jax.grad(lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0].sum()),
        lambda f: lambda x: jax.vmap(jax.grad(lambda x: f(x).sum()))(jnp.stack([x, -x])),
    ],
    ids=["forward", "second", "reverse over forward", "checkpoint", "scan", "vmap"],
)
def test_a_ruled_function_with_an_idle_axis_has_every_derivative(derivative):
    ruled = jaxshard.sharding_rule("rows _ -> rows _")(jnp.sin)
    sharded, x = twelve_rows(derivative(ruled))
    assert_close(sharded(x), derivative(jnp.sin)(x))


def test_a_linear_ruled_function_with_an_idle_axis_is_transposed():
    ruled = jaxshard.sharding_rule("rows _ -> rows _")(lambda x: jnp.cumsum(x, 1))
    sharded, x = twelve_rows(lambda x: jax.linear_transpose(ruled, x)(x)[0])
    assert_close(sharded(x), lax.cumsum(x, 1, reverse=True))


def orthogonal(g):
    return 1.5 * g - g @ g.T @ g / 2


@pytest.mark.parametrize(
    "change",
    [
        clipped,
        lambda w: lax.reduce_precision(w, 4, 3),
        with_backward(orthogonal),
        with_backward(lambda g: lax.cond(g[0, 0] < 1e9, jnp.tanh, jnp.negative, g)),
    ],
    ids=["clipped", "rounded", "orthogonalised", "in a branch"],
)
def test_rows_stay_whole_if_the_rule_holds_a_nonlinear_gradient_of_the_weights(change):
    def layer(x, w):
        return x.astype(w.dtype) @ change(w)

    def gradient(layer):
        return jax.grad(lambda w, x: jnp.sin(layer(x, w)).sum())

    ruled, args = (
        jaxshard.sharding_rule("rows _, _ _ -> rows _")(layer),
        (normal(4, 2), np.int8(3 * normal(64, 4))),
    )
    sharded = jaxshard.autoshard(gradient(ruled), hardware=EAGER)
    want = gradient(layer)(*args)
    assert_close(sharded(*args), want)
    assert_close(jax.jit(gradient(ruled))(args[0], jax.device_put(args[1], on(mesh(8), "x"))), want)
    assert "layer is not split along rows" in sharded.plan(*args).explain()


@pytest.mark.parametrize(
    ("dtype", "is_cut"), [(jnp.float32, True), (jnp.bfloat16, False), (jnp.float8_e4m3fn, False)]
)
def test_a_gradient_is_rounded_whole_before_it_is_accumulated(dtype, is_cut):
    def total(w, batches):
        return lax.scan(lambda total, x: (total + narrowed(x.T @ x, dtype), None), w, batches)[0]

    cut = with_partial_sums(jax.make_jaxpr(total)(normal(4, 4), normal(2, 8, 4)), ways=2)
    assert (cut is not None) == is_cut


def test_a_product_is_rounded_to_float8_only_once():
    def product(x):
        return jnp.dot(x.T, x, preferred_element_type=jnp.float8_e4m3fn).astype(jnp.float32)

    x = np.full((64, 2), 2**-7, jnp.float8_e4m3fn)  # An eighth of each sum underflows.
    sharded = jaxshard.autoshard(product, hardware=EAGER, in_shardings=on(mesh(8), "x"))
    np.testing.assert_array_equal(sharded(x), 2**-8)


def test_a_float16_sum_over_pieces_does_not_underflow():
    def gradient(w, x):
        return x.T @ jnp.tanh(x @ w)

    w, x = np.full((2, 9), 0.5, np.float16), np.full((32, 2), 2**-14, np.float16)
    cut = in_chunks(jax.make_jaxpr(gradient)(w, x), 16)
    np.testing.assert_array_equal(jaxpr_as_fun(cut)(w, x)[0], np.float16(2**-23))


@pytest.mark.parametrize("name", ["cumlogsumexp", "transpose(jvp(loss))"])
def test_a_scopes_name_means_nothing(name):
    def loss(params, x):
        with jax.named_scope(name):
            return jnp.log(lax.cumsum(jnp.exp(layers(params, x)), 0)).mean()

    args = stack(4, 8, 8, make=normal), normal(64, 8)
    sharded = leanest(jax.grad(loss), *args, in_shardings=(None, on(mesh(8), "x")))
    assert_close(sharded(*args), jax.jit(jax.grad(loss))(*args), atol=1e-3, rtol=1e-3)
    assert sharded.plan(*args).recomputed


def stack(depth, width, hidden, make=shaped):
    params = {"up": make(depth, width, hidden), "down": make(depth, hidden, width)}
    return params if make is shaped else jax.tree.map(lambda x: x / 8, params)


def layers(params, x, activation=jax.nn.gelu):
    return lax.scan(lambda x, w: (x + activation(x @ w["up"]) @ w["down"], None), x, params)[0]


def gradient_of(activation=jax.nn.gelu):
    return jax.grad(lambda params, x: jnp.mean(layers(params, x, activation) ** 2))


ON_A_LINE = {"hardware": EAGER, "mesh": mesh(8)}


def refusal(function, *args, **options):
    with pytest.raises(jaxshard.MemoryBudgetError) as error:
        jaxshard.autoshard(function, memory_budget=1, **ON_A_LINE | options).plan(*args)
    return error.value


def leanest(function, *args, **options):
    """Plans under the least budget that the model allows, which the CPU's compiler may exceed."""
    budget = refusal(function, *args, **options).minimum_bytes
    options = ON_A_LINE | options
    return jaxshard.autoshard(function, memory_budget=budget, check_memory=False, **options)


def dropout(impl):
    return lambda x: x * jax.random.bernoulli(jax.random.key(0, impl=impl), 0.8, x.shape)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_bits_are_drawn_again_only_if_they_follow_from_their_key(impl):
    (draw,) = (
        each
        for each in jax.make_jaxpr(dropout(impl))(normal(8)).eqns
        if any(inner.primitive.name == "random_bits" for inner in nested(each))
    )
    assert is_repeatable(draw) == (impl == "threefry2x32")


@pytest.mark.parametrize("stages", [1, 2])
def test_a_layer_that_is_recomputed_whole_draws_its_rbg_bits_once(stages):
    def draws(recompute):
        def loss(params, x):
            return jnp.mean(layers(params, x, lambda h: jnp.tanh(dropout("rbg")(h))) ** 2)

        step = jaxshard.autoshard(
            jaxshard.value_and_grad(loss, microbatches=2),
            hardware=EAGER,
            devices=jax.devices()[:2],
            stages=stages,
            recompute=recompute,
        )
        first, *_ = step.lower_stages(stack(2, 8, 8), shaped(8, 8))
        return sum(each.as_text().count("rng_bit_generator") for each in first.values())

    assert draws("full") == 1


@pytest.mark.parametrize("stages", [None, 2])
def test_bfloat16_microbatches_add_up_under_strict_promotion(stages):
    def loss(params, x):
        return jnp.mean(layers(params, x, jnp.tanh).astype(jnp.float32) ** 2)

    step = jaxshard.value_and_grad(loss, microbatches=2, weight=lambda _, x: (x > 0).sum())
    args = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (stack(2, 8, 8, normal), normal(8, 8)))
    with jax.numpy_dtype_promotion("strict"):
        got = jaxshard.autoshard(step, stages=stages, devices=jax.devices()[:2])(*args)
    assert_close(jaxshard.join_stages(got), step(*args), atol=0.01, rtol=0.02)


def test_a_primitive_of_another_library_is_not_recomputed():
    foreign = Primitive("foreign")
    foreign.def_abstract_eval(lambda x: x)
    mlir.register_lowering(foreign, mlir.lower_fun(jnp.cos, multiple_results=False))
    step = gradient_of(lambda h: h * foreign.bind(lax.stop_gradient(h)))
    message = str(refusal(step, stack(8, 16, 64), shaped(1024, 16)))
    assert re.search(r"foreign at test_rewrites.py:\d+ cannot be recomputed", message)


@pytest.mark.parametrize(
    "how", ["as it is", "wrapped", "explicit", "under set_mesh", "to the host"]
)
def test_a_step_that_is_jitted_with_shardings_is_recomputed_to_fit(how):
    is_explicit = how in ("explicit", "under set_mesh")
    line = mesh(8, axis_types=(jax.sharding.AxisType.Explicit,)) if is_explicit else mesh(8)
    args, pins = (stack(8, 8, 32, normal), normal(512, 8)), (on(line), on(line, "x"))
    out = pins[0].with_memory_kind("pinned_host") if how == "to the host" else pins[0]
    jitted = jax.jit(gradient_of(), in_shardings=pins, out_shardings=None if is_explicit else out)
    step = (lambda *args: jitted(*args)) if how == "wrapped" else jitted
    with jax.set_mesh(line if how == "under set_mesh" else None):
        as_written = jaxshard.autoshard(step, hardware=EAGER, recompute="none")
        budget = as_written.plan(*args).peak_bytes // 4
        lean = jaxshard.autoshard(step, hardware=EAGER, memory_budget=budget)
        assert lean.plan(*args).recomputed
        got = lean(*args)
    assert (got["up"].sharding.memory_kind == "pinned_host") == (how == "to the host")
    assert_close(jax.tree.map(np.asarray, got), jax.jit(gradient_of())(*args))


def test_a_step_that_is_jitted_with_shardings_keeps_its_state_on_the_host():
    def step(params, state, x):
        state = jax.tree.map(lambda m, g: 0.9 * m + g, state, gradient_of()(params, x))
        return jax.tree.map(jnp.subtract, params, state), state

    weights, args = on(mesh(8), None, "x"), (*[stack(8, 256, 256)] * 2, shaped(8, 256))
    jitted = jax.jit(step, in_shardings=(weights, weights, None), out_shardings=weights)
    options = {"hardware": dataclasses.replace(EAGER, host_bandwidth=1e6), "offload": "all"}
    least = refusal(jitted, *args, **options).minimum_bytes
    assert jaxshard.autoshard(jitted, memory_budget=least, **options).plan(*args).host_bytes


def test_a_hint_about_loops_changes_no_plan_and_survives_recomputation():
    def hinted(*args):
        with set_xla_metadata(_xla_loop_unroll_strategy="double-buffer", fuse_me="yes"):
            return gradient_of()(*args)

    args = stack(8, 8, 32), shaped(512, 8)
    plain, own = (leanest(step, *args) for step in (gradient_of(), hinted))
    assert own.plan(*args).peak_bytes == plain.plan(*args).peak_bytes
    loops = [line for line in own.lower(*args).as_text().splitlines() if "stablehlo.while" in line]
    assert len(loops) == 2 and all("double-buffer" in line for line in loops)


def on_host(function):
    """`compute_on` was a context manager before JAX 0.11."""
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorator(
        function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
    )


def test_work_on_the_host_is_split_and_stays_there():
    update = on_host(lambda w, g: jnp.where(g > 0, w - 0.1 * g, w))
    rows, args = on(mesh(8), "x"), (normal(64, 8), normal(64, 8, seed=1))
    step = jaxshard.autoshard(
        lambda w, g: update(update(w, g), g), in_shardings=rows, out_shardings=rows
    )
    assert_close(step(*args), np.where(args[1] > 0, args[0] - 0.2 * args[1], args[0]))
    assert step.lower(*args).as_text().count('_xla_compute_type = "host"') >= 2
    assert not step.verify(*args).collectives and not step.plan(*args).stages[0].notes


def test_pins_are_ignored_in_a_jitted_step_that_has_constants():
    table, args = normal(8), (normal(8, 8), normal(64, 8))
    step = jax.jit(lambda w, x: (x * table) @ w, in_shardings=(on(mesh(8)), on(mesh(8), "x")))
    assert_close(jaxshard.autoshard(step, ignore_pins=True)(*args), step(*args))


def test_a_ragged_all_to_all_has_no_flops_to_guess():
    @jax.shard_map(mesh=mesh(8), in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    def exchange(x, starts, sizes):
        return lax.ragged_all_to_all(x, x, starts, sizes, starts, sizes, axis_name="x")

    numbers = shaped(64, dtype=jnp.int32)
    plan = jaxshard.autoshard(exchange, hardware="h100:1x8").plan(shaped(512, 8), numbers, numbers)
    assert plan.gap < 1 and not plan.stages[0].notes


LABELS = np.random.default_rng(0).integers(0, 504, (1, 64))


def entropy(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def printed(logits):
    jax.debug.print("loss {} {}", loss := entropy(logits), logits.max())
    return loss


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: entropy(logits[:, :-1], LABELS[:, 1:]),
        lambda logits: entropy(lax.with_sharding_constraint(logits, on(mesh(8), None, "x"))),
        lambda logits: entropy(logits[:, 31:-1].reshape(-1, 504), LABELS[:, 32:].ravel()),
        printed,
    ],
    ids=["shifted", "pinned", "half of them, flattened", "printed"],
)
def test_the_logits_of_one_long_sequence_are_computed_in_chunks(head, capfd):
    step = jax.value_and_grad(lambda w, x: head(x @ w), (0, 1))
    args = normal(2, 504), normal(1, 64, 2)
    lean = jaxshard.autoshard(step, hardware=EAGER, mesh=mesh(8))
    lean = lean.with_options(memory_budget=0.6 * lean.plan(*args).peak_bytes)
    assert "chunks, by a scan" in lean.plan(*args).explain()
    got = jax.block_until_ready(lean(*args))
    assert capfd.readouterr().out.count("loss") == (head is printed)
    assert_close(got, jax.jit(step)(*args))


def inside_cond(w, x):
    return lax.cond(x[0, 0, 0] > 0, jax.grad(lambda w: entropy(x @ w)), lambda w: w, w)


def print_all(w, x):
    jax.debug.print("{}", logits := x @ w)
    return entropy(logits)


def with_ref(w, x):
    return jax.grad(lambda w: entropy(x @ w))(w) * jax.new_ref(1.0)[...]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (
            lambda w, x: jnp.sort(jnp.sort(x @ w, 1)).sum(),
            r"f32\[1,64,504\] from dot_general at test_rewrites.py:\d+, cannot be computed in "
            r"chunks, because sort at test_rewrites.py:\d+ needs all of its rows",
        ),
        (lambda w, x: lax.map(lambda x: entropy(x @ w), x[None]), "because it is inside a loop"),
        (
            print_all,
            r"because debug_(print|callback) at test_rewrites.py:\d+ needs all of its rows",
        ),
        (inside_cond, r"nothing is recomputed for the gradient inside cond at test_rewrites.py"),
        (with_ref, r"because new_ref at test_rewrites.py:\d+ makes a Ref"),
    ],
)
def test_a_step_that_does_not_fit_says_which_rewrite_could_not_apply_and_where(step, reason):
    assert re.search(reason, str(refusal(step, shaped(2, 504), shaped(1, 64, 2))))


def test_it_says_what_keeps_the_state_on_the_device():
    def step(w, state, x):
        gradient = jax.grad(lambda w: jnp.sin(x @ w).sum())(w)
        return w - gradient, state @ gradient

    args = shaped(64, 64), shaped(64, 64), shaped(8, 64)
    error = refusal(step, *args, offload="all", donate_argnums=1)
    assert "state stays on the device, because dot_general at test_rewrites.py" in str(error)
