"""Measuring and tuning, by wall time on 8 simulated CPU devices.

python -m benchmarks.tuning measure    predicted over measured time, after `Hardware.measure()`
python -m benchmarks.tuning tune       what `tune` picks under wrong hardware, over the best recipe
"""

import sys
import time

import jax
import numpy as np

import jaxshard
from jaxshard import Hardware

from . import mid_sized
from .wall_time import medians, training_loop
from .workloads import llama_train, mlp_train

_SOUND = {"flops": 2e10, "memory_bytes": 2**32, "memory_bandwidth": 5e9, "link_latency": 1e-5}
WRONG = {
    "links 10,000 times too slow": Hardware(**_SOUND, link_bandwidth=2e5),
    "free links and free memory": Hardware(
        **_SOUND | {"memory_bandwidth": 1e16, "link_latency": 0}, link_bandwidth=1e16
    ),
}


def measure() -> None:
    start = time.perf_counter()
    hardware = Hardware.measure()
    print(f"Measured in {time.perf_counter() - start:.0f} s")
    for module in mid_sized.SIZES:
        work = mid_sized.build(module)
        step = jaxshard.autoshard(work.step, hardware=hardware, donate_argnums=work.donate_argnums)
        predicted = step.plan(*jax.eval_shape(work.make_args)).step_seconds
        seconds = medians({"step": training_loop(step, work)}, turns=15)["step"]
        print(f"{_name(module)}: predicted {predicted / seconds:.2f} of {seconds * 1e3:.0f} ms")


def tune() -> None:
    devices = np.array(jax.devices()).reshape(2, 4)
    for module in mlp_train, llama_train:
        work = mid_sized.build(module)
        steps = {name: recipe(devices) for name, recipe in work.recipes.items()}
        first = medians({name: training_loop(step, work) for name, step in steps.items()}, turns=3)
        steps = {name: steps[name] for name in sorted(first, key=first.__getitem__)[:3]}
        for fault, hardware in WRONG.items():
            step = jaxshard.autoshard(
                work.step, hardware=hardware, donate_argnums=work.donate_argnums
            )
            print(tuning := step.tune(*work.make_args()), flush=True)
            steps[f"tuned with {fault}"] = step.with_options(plan=tuning.best)
        times = medians({name: training_loop(step, work) for name, step in steps.items()}, turns=30)
        best = min(times.keys() & work.recipes.keys(), key=times.__getitem__)
        print(f"{_name(module)}, over {best}'s {times[best] * 1e3:.0f} ms:")
        for name in sorted(times.keys() - work.recipes.keys()):
            print(f"  {times[name] / times[best]:.2f}  {name}", flush=True)


def _name(module: object) -> str:
    return module.__name__.rpartition(".")[2]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    commands = {"measure": measure, "tune": tune}
    commands.get(" ".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
