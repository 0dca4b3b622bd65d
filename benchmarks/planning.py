"""How long planning takes, and how much host memory. Each figure comes from a fresh process.

python -m benchmarks.planning workloads    every workload, for its slice and for "h100:2x8"
python -m benchmarks.planning scaling      against plain lowering, depth and device count
python -m benchmarks.planning cached       a second process's plan, from `JAXSHARD_CACHE_DIR`
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import jax

import jaxshard

from .workloads import NAMES, gpt2_train

ROUNDS = 3


def measure(name: str, hardware: str, layers: int = 0) -> dict[str, float]:
    """With `hardware` "none", only traces and lowers, as `jax.jit` does."""
    work = importlib.import_module(f"benchmarks.workloads.{name}").build("full")
    if layers:
        work = gpt2_train.workload(replace(gpt2_train.CONFIGS["full"], layers=layers), "full")
    args = jax.eval_shape(work.make_args)
    start = time.perf_counter()
    if hardware == "none":
        jax.jit(work.step).lower(*args)
    else:
        hardware = f"tpu-{work.topology}" if hardware == "slice" else hardware
        step = jaxshard.autoshard(work.step, hardware=hardware, donate_argnums=work.donate_argnums)
        assert not step.plan(*args).timed_out
    seconds = time.perf_counter() - start
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {
        "seconds": seconds,
        "gib": gib,
        "has_solver": "cvxpy" in sys.modules or "highspy" in sys.modules,
    }


def fresh(*case: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.planning", "one", json.dumps(case)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(
        f"{case!s:45} {result['seconds']:5.1f} s  {result['gib']:.2f} GiB"
        + "  solver imported" * result["has_solver"],
        flush=True,
    )
    return result


def compare(label: str, first: tuple, second: tuple) -> None:
    ratios = [fresh(*first)["seconds"] / fresh(*second)["seconds"] for _ in range(ROUNDS)]
    print(f"{label}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})\n")


def main() -> None:
    match sys.argv[1:]:
        case ["one", case]:
            print(json.dumps(measure(*json.loads(case))))
        case ["workloads"]:
            for name in (*NAMES, "gpt2_short"):
                for hardware in ("slice", "h100:2x8"):
                    fresh(name, hardware)
        case ["scaling"]:
            for name in "gpt2_train", "unet_diffusion":
                compare(f"{name}, plan over lower", (name, "slice"), (name, "none"))
            compare("40 layers over 4", ("gpt2_train", "slice", 40), ("gpt2_train", "slice", 4))
            compare("256 TPUs over 32", ("llama_train", "tpu-v5e:16x16"), ("llama_train", "slice"))
            compare("256 GPUs over 32", ("llama_train", "h100:32x8"), ("llama_train", "h100:4x8"))
        case ["cached"]:
            with tempfile.TemporaryDirectory() as os.environ["JAXSHARD_CACHE_DIR"]:
                fresh("gpt2_train", "slice")
                compare("cached plan over lower", ("gpt2_train", "slice"), ("gpt2_train", "none"))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
