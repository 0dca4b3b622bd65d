"""What ops and links cost, and what a plan says of itself, against closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import jaxshard
from jaxshard import Hardware
from jaxshard._machine.record import Calibration, Curve
from tests.support.common import EAGER, mesh, mlp_loss, mlp_step, shaped

LINE = AbstractMesh((8,), ("x",))


def ideal(name, **figures):
    return dataclasses.replace(Hardware.preset(name), _calibration=Calibration(**figures))


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "rate"),
    [
        ("h100:1x1", "float8_e4m3fn", None, 1.98e15),
        ("h100:1x1", "float16", "highest", 9.9e14),
        ("h100:1x1", "float32", None, 4.95e14),
        ("h100:1x1", "float32", "highest", 6.7e13),
        ("h100:1x1", "float32", "BF16_BF16_F32_X3", 9.9e14 / 3),
        ("h100:1x1", "complex64", None, 4.95e14 / 4),
        ("a100:1x1", "float8_e4m3fn", None, 3.1e14),
        ("tpu-v5e:1x1", "int8", None, 3.94e14),
        ("tpu-v5e:1x1", "float32", None, 1.97e14),
        ("tpu-v5e:1x1", "float32", "high", 1.97e14 / 3),
        ("tpu-v5e:1x1", "float32", "highest", 1.97e14 / 6),
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_dtype_and_precision(name, dtype, precision, rate):
    square = shaped(16384, 16384, dtype=dtype)
    dot = jaxshard.autoshard(lambda a, b: lax.dot(a, b, precision=precision), hardware=ideal(name))
    assert dot.plan(square, square).compute_seconds == pytest.approx(2 * 16384**3 / rate, rel=0.1)


def test_a_collective_follows_its_curve_between_the_measured_sizes():
    curve = Curve("all-gather", 8, False, (2**20, 2**24), (3.0, 1.0))
    options = {"mesh": LINE, "in_shardings": P("x"), "out_shardings": P()}
    gather = jaxshard.autoshard(jnp.sin, hardware=ideal("h100:1x8", curves=(curve,)), **options)
    for size, slowdown in (2**12, 3), (2**22, 2), (2**28, 1):
        (collective,) = gather.plan(shaped(size // 4)).collectives
        assert collective.seconds == pytest.approx(slowdown * (1e-5 + size * 7 / 8 / 4.5e11))


def test_gathers_pay_by_the_index_and_ffts_by_their_efficiency():
    def seconds(function, *args, **figures):
        hardware = ideal("tpu-v5e:1x1", **figures)
        return jaxshard.autoshard(function, hardware=hardware).plan(*args).compute_seconds

    def lookup(table, ids):
        return table.at[ids].add(table[ids])

    args = shaped(4096, 128), shaped(1000, dtype=jnp.int32)
    assert seconds(lookup, *args, lookup_seconds=1e-3) - seconds(lookup, *args) == pytest.approx(2)
    signal = shaped(128, 1024, dtype=jnp.complex64)
    extra = seconds(jnp.fft.fft, signal, fft_efficiency=0.5) - seconds(jnp.fft.fft, signal)
    assert extra == pytest.approx(128 * 5 * 1024 * 10 / 5e12)


@pytest.mark.parametrize("name", ["cpu:1x1", "tpu-v5e:1x1"])
def test_a_decomposition_grows_with_the_cube(name):
    factor = jaxshard.autoshard(jnp.linalg.cholesky, hardware=ideal(name))
    seconds = factor.plan(shaped(2, 8192, 8192)).compute_seconds
    assert seconds == pytest.approx(2 * 8192**3 / 3 / ideal(name).vector_flops, rel=0.1)


def test_a_pin_on_a_stored_array_costs_no_copy():
    def write(pin):
        step = jaxshard.autoshard(
            lambda cache, row: pin(pin(cache).at[3].set(row)),
            hardware="tpu-v5e:2x4",
            mesh=LINE,
            in_shardings=(P(None, "x"), None),
            donate_argnums=0,
        )
        plan = step.plan(shaped(4096, 8192), shaped(8192))
        return plan.step_seconds, plan.peak_bytes

    pinned = write(lambda x: lax.with_sharding_constraint(x, P(None, "x")))
    assert pinned == pytest.approx(write(lambda x: x), rel=0.01)


def test_a_plan_names_the_axis_that_crosses_the_slow_network():
    mesh = AbstractMesh((4, 8), ("slices", "chips"))
    plan = jaxshard.autoshard(jnp.sin, hardware="tpu-v6e:2x4*4", mesh=mesh).plan(shaped(64, 64))
    assert plan.stages[0].network_axes == ("slices",)
    assert "slow network slices" in " ".join(plan.explain().split())


def test_a_pipeline_of_whole_weights_is_data_parallel_and_its_bubble_has_no_negative_part():
    def step(params, x):
        _, grads = jaxshard.value_and_grad(mlp_loss, microbatches=4)(params, x)
        return jax.tree.map(jnp.subtract, params, grads)

    sharded = jaxshard.autoshard(step, hardware="h100:2x8", stages=2, recompute=[(0, 1, "full")])
    plan = sharded.plan([shaped(512, 512)] * 4, shaped(2**19, 512))
    assert not any(plan.stages[0].arguments[0].layout)
    assert plan.strategy == "pipeline over 2, data parallel over 8"
    assert min(vars(plan.pipeline.bubble).values()) >= 0


def test_the_batch_is_found_behind_a_stack_of_microbatches():
    def step(params, stack):
        return lax.scan(mlp_step, params, stack)

    sharded = jaxshard.autoshard(
        step, hardware=EAGER, mesh=jax.make_mesh((8,), ("x",)), in_shardings=(P(), P(None, "x"))
    )
    plan = sharded.plan([shaped(7, 7)] * 2, shaped(3, 64, 5, 7))
    assert plan.strategy == "data parallel over 8"


def test_a_budget_error_names_a_size_that_does_not_divide():
    step = jaxshard.autoshard(jnp.sin, mesh=mesh(5), memory_budget="1MiB", pad_state=False)
    with pytest.raises(jaxshard.MemoryBudgetError, match="512 does not divide by 5; 515 would"):
        step.plan(shaped(512, 512))


def generate(w, x):
    return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: jnp.tanh(x @ w), x)


def test_a_while_loop_is_priced_at_the_trips_that_the_user_gives():
    step, args = jaxshard.autoshard(generate, hardware="h100:1x1"), [shaped(4096, 4096)] * 2
    usual, line = step.plan(*args), f"test_costs.py:{generate.__code__.co_firstlineno + 1}"
    for given in 200, {line: 200}:
        plan = step.with_options(while_trips=given).plan(*args)
        assert plan.step_seconds == pytest.approx(20 * usual.step_seconds, rel=0.02)
        assert not plan.stages[0].notes
    with pytest.raises(ValueError, match=f"Its loops are at {line}"):
        step.with_options(while_trips={"model.py:1": 5}).plan(*args)
    with pytest.raises(ValueError, match="not a positive number"):
        step.with_options(while_trips=0)


@pytest.mark.parametrize("machine", ["h100:1x1", "tpu-v5e:1x1"])
def test_decoding_reads_quantized_weights_at_their_own_width(machine):
    def seconds(dtype):
        step = jaxshard.autoshard(lambda w, x: x @ w.astype(x.dtype), hardware=machine)
        plan = step.plan(shaped(2**14, 2**14, dtype=dtype), shaped(8, 2**14, dtype=jnp.bfloat16))
        return plan.step_seconds * plan.hardware.memory_bandwidth / 2**28

    assert 1 < seconds(jnp.int8) < 1.5 and 2 < seconds(jnp.bfloat16) < 3


def test_a_t4_multiplies_float16_eight_times_as_fast_as_bfloat16():
    step = jaxshard.autoshard(jnp.matmul, hardware="t4:1x1")
    half, brain = (step.plan(*[shaped(2**14, 2**14, dtype=t)] * 2) for t in ("f2", jnp.bfloat16))
    assert brain.step_seconds / half.step_seconds == pytest.approx(8, rel=0.05)
