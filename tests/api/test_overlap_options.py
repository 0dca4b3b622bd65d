"""The search chooses XLA's options for overlap, and they go wherever the plan goes."""

import contextlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxshard
from jaxshard._api.executables.single import SingleExecutable
from jaxshard._plan.hlo import CompiledMemory
from tests.support.common import mlp_step, shaped

BF16 = jnp.bfloat16
ARGS = shaped(16, 4096, 4096, dtype=BF16), shaped(2**16, 4096, dtype=BF16)
PINS = jax.P(None, "x"), jax.P("x")
UNROLLS = "xla_gpu_enable_while_loop_double_buffering"
QUEUE = "xla_gpu_experimental_parallel_collective_overlap_limit"


def loss(stack, x):
    def layer(x, w):
        return jnp.tanh(x @ lax.with_sharding_constraint(w, jax.P("x"))), None

    return jnp.mean(lax.scan(layer, x, stack)[0] ** 2)


def step(stack, x):
    return stack - 0.1 * jax.grad(loss)(stack, x)


def fsdp(function=step, **options):
    line = jax.sharding.AbstractMesh((8,), ("x",))
    return jaxshard.autoshard(
        function, hardware="h100:1x8", mesh=line, in_shardings=PINS, donate_argnums=0, **options
    )


@pytest.fixture(scope="module")
def plan():
    return fsdp().plan(*ARGS)


def test_pipelining_hides_the_gathers_of_a_scan_and_costs_memory():
    plan = fsdp(recompute="none").plan(*ARGS)
    # With more memory, the other plan would keep the gathered weights for its backward pass.
    options = {"compiler_options": {UNROLLS: False}, "memory_budget": plan.peak_bytes}
    without = fsdp(recompute="none", **options).plan(*ARGS)
    assert plan.compiler_options[UNROLLS] and without.compiler_options == {}
    assert plan.communication_seconds < 0.25 * without.communication_seconds
    assert plan.step_seconds < without.step_seconds
    assert plan.peak_bytes > 1.05 * without.peak_bytes


def test_a_flag_that_turns_an_option_off_wins(monkeypatch):
    jax.devices()  # XLA reads its flags when it starts, and this build knows only the CPU's.
    monkeypatch.setenv("XLA_FLAGS", f"--{UNROLLS}=false")
    assert fsdp().plan(*ARGS).compiler_options == {}


def test_the_options_reach_the_compiler_and_the_users_values_win(plan, compiler_options, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert jaxshard.Plan.load(tmp_path / "plan.json").compiler_options == plan.compiler_options
    fsdp(plan=tmp_path / "plan.json", compiler_options={QUEUE: 3}).lower(*ARGS)
    assert compiler_options == plan.compiler_options | {QUEUE: 3}


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_an_exported_plan_passes_the_options_to_gpus(platform, plan, compiler_options):
    exported = {}
    exec(plan.to_python(), exported)
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)]))
    exported["NamedSharding"] = lambda mesh, spec: None
    exported["jit"](lambda stack, x: stack, *ARGS, mesh=mesh, compiler_options={QUEUE: 3})
    assert compiler_options == (plan.compiler_options if platform == "gpu" else {}) | {QUEUE: 3}


def test_code_with_no_loop_only_queues_its_collectives():
    args = [shaped(4096, 4096, dtype=BF16)] * 4, ARGS[1]
    unrolled = fsdp(lambda *args: mlp_step(*args)[0])
    assert unrolled.plan(*args).compiler_options.keys() == {QUEUE}


def test_layers_that_loop_inside_another_loop_get_no_options(monkeypatch):
    def accumulated(stack, x):
        def trip(total, rows):
            return total + jax.grad(loss)(stack, rows), None

        return lax.scan(trip, jnp.zeros_like(stack), x.reshape(-1, 2, 4096).swapaxes(0, 1))[0]

    unrolled = fsdp(accumulated).plan(*ARGS)
    assert unrolled._rewrites.unrolls_layers and QUEUE in unrolled.compiler_options
    monkeypatch.setattr("jaxshard._search.program_proposers.WORTH_UNROLLING", np.inf)
    assert fsdp(accumulated).plan(*ARGS).compiler_options == {}


def test_a_ragged_dot_with_no_kernel_keeps_xlas_own_limit_on_memory():
    def with_experts(stack, x):
        return step(stack, x), jax.vmap(lax.ragged_dot)(
            x[None, :1024], stack[None, :2], jnp.int32([[1000, 24]])
        )

    assert fsdp(with_experts).plan(*ARGS).compiler_options == {}


def test_a_step_that_sends_nothing_gets_no_options():
    assert fsdp(lambda stack, x: (2 * stack, 2 * x)).plan(*ARGS).compiler_options == {}


SMALL = shaped(4, 64, 64), shaped(512, 64)


def on_slow_gpus(**options):
    def unpinned(stack, x):
        return jnp.mean(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)

    rates = {"flops": 1e9, "memory_bandwidth": 1e9, "link_bandwidth": 1e8, "link_latency": 0}
    slow = jaxshard.Hardware(memory_bytes=1e9, platform="gpu", **rates)
    return jaxshard.autoshard(jax.grad(unpinned), hardware=slow, **options)


def test_tune_also_tries_the_step_without_the_options():
    tuning = on_slow_gpus().tune(*SMALL, candidates=3)
    options = {each.name: each.plan.compiler_options for each in tuning.candidates}
    assert UNROLLS in options["planned"] and UNROLLS not in options["with XLA's default overlap"]


def test_a_plan_that_compiles_to_far_too_much_is_made_again_without_the_options(monkeypatch):
    def memory(self):
        return CompiledMemory(0, self.plan.memory_budget * (2 if self.plan._overlap else 1))

    monkeypatch.setattr(SingleExecutable, "compiled_memory", memory)
    assert UNROLLS in on_slow_gpus().plan(*SMALL).compiler_options
    checked = on_slow_gpus(check_memory=True).plan(*SMALL)
    plain = on_slow_gpus(compiler_options={UNROLLS: False}).plan(*SMALL)
    assert UNROLLS not in checked.compiler_options and checked.step_seconds == plain.step_seconds


@pytest.mark.parametrize("is_options_fault", [True, False])
def test_a_plan_that_xla_fails_on_is_made_again_without_the_options(is_options_fault, monkeypatch):
    def memory(self):
        if self.plan._overlap or not is_options_fault:
            raise RuntimeError("INTERNAL: RET_CHECK failure")
        return CompiledMemory(0, 1)

    monkeypatch.setattr(SingleExecutable, "compiled_memory", memory)
    outcome = contextlib.nullcontext() if is_options_fault else pytest.raises(RuntimeError)
    with pytest.warns(jaxshard.ShardingWarning, match="XLA says: INTERNAL"), outcome:
        assert UNROLLS not in on_slow_gpus(check_memory=True).plan(*SMALL).compiler_options
