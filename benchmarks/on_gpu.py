"""The model against one real GPU: its preset, and the time and memory of two training steps.

python -m benchmarks.on_gpu
"""

import dataclasses
import statistics
import time

import jax
import jax.numpy as jnp

import jaxshard

from .pipeline_planning import llama_step
from .workloads import llama_train, mlp_train


def seconds(function, *args) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def main() -> None:
    square, vector = (
        jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16),
        jnp.ones(2**30),
    )
    chip = jaxshard.autoshard(jnp.dot).plan(square, square).hardware
    flops = 2 * 8192**3 / seconds(jax.jit(jnp.dot), square, square)
    bandwidth = 2 * vector.nbytes / seconds(jax.jit(jnp.negative), vector)
    preset = jaxshard.Hardware.preset(chip.name)
    print(
        f"{chip.name}, measured over the preset: matmul {flops / preset.flops:.2f}, "
        f"memory bandwidth {bandwidth / preset.memory_bandwidth:.2f}, "
        f"memory {chip.memory_bytes / preset.memory_bytes:.2f}"
    )

    mlp = mlp_train.build("full")
    config = dataclasses.replace(llama_train.CONFIGS["full"], layers=4, batch=4, vocab=32000)
    cases = {
        "mlp_train": (mlp.step, jax.eval_shape(mlp.make_args)),
        "llama": llama_step(config, 1, remat=True),
    }
    for name, (step, shapes) in cases.items():
        args = jax.tree.map(
            lambda s: jax.random.uniform(jax.random.key(0), s.shape, maxval=0.02).astype(s.dtype),
            shapes,
        )
        sharded = jaxshard.autoshard(step)
        measured, plain = seconds(sharded, *args), seconds(jax.jit(step), *args)
        report, modelled = sharded.verify(*args), sharded.plan(*args).step_seconds
        print(
            f"{name}: {measured * 1e3:.1f} ms, {measured / plain:.2f} of jax.jit. "
            f"Predicted over measured: time {modelled / measured:.2f}, "
            f"memory {report.predicted_peak_bytes / report.compiled_peak_bytes:.2f}"
        )


if __name__ == "__main__":
    main()
