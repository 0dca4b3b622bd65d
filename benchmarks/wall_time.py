"""Measured times on 8 simulated CPU devices: whole steps, and the cost of a warm call.

Contenders take turns within one run, and each figure is the median of its turns.
"""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxshard

from . import mid_sized
from .workloads import llama_train, mlp_train
from .workloads.base import Workload
from .workloads.shortcut import largest_dimension


def medians(contenders: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 2):
        for name, run in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(turns[2:]) for name, turns in times.items()}


def training_loop(step: Callable, work: Workload) -> Callable[[], object]:
    args = work.make_args()
    placed = list(
        jax.device_put(args, step.lower(*jax.device_get(args)).compile().input_shardings[0])
    )

    def run() -> object:
        *state, outcome = step(*placed)
        for argnum, value in zip(work.donate_argnums, state):
            placed[argnum] = value
        return state, outcome

    return run


def whole_steps() -> None:
    devices = np.array(jax.devices()).reshape(2, 4)
    for module in mlp_train, llama_train:
        work = mid_sized.build(module)
        steps = {name: recipe(devices) for name, recipe in work.recipes.items()}
        steps["shortcut"] = largest_dimension(work, devices)
        steps["jaxshard"] = jaxshard.autoshard(work.step, donate_argnums=work.donate_argnums)
        times = medians({name: training_loop(step, work) for name, step in steps.items()}, turns=15)
        best = min(work.recipes, key=times.__getitem__)
        ratios = ", ".join(f"{name} {seconds / times[best]:.2f}" for name, seconds in times.items())
        print(
            f"{module.__name__.split('.')[-1]}: over {best}'s {times[best] * 1e3:.0f} ms: {ratios}"
        )


def warm_call() -> None:
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    arrays = [jax.device_put(np.ones((8, 8), np.float32), rows) for _ in range(300)]
    functions = {"300 results": lambda xs: [x + 1 for x in xs], "one result": sum}
    for name, function in functions.items():
        steps = {
            "jit": jax.jit(function),
            "autoshard": jaxshard.autoshard(function, in_shardings=rows),
        }
        times = medians(
            {key: lambda step=step: step(arrays) for key, step in steps.items()}, turns=500
        )
        ratio = times["autoshard"] / times["jit"]
        print(f"300 arguments, {name}: {ratio:.2f} x jit's {times['jit'] * 1e3:.2f} ms")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    warm_call()
    whole_steps()
