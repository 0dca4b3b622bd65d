"""The referee's modelled times for MaxText on 32 H100s: with its defaults, under the flags that
examples/maxtext_flags.py prints, and under the plan that those flags came from.

python -m benchmarks.maxtext_flags [MODEL ...]

It needs MaxText and XLA's GPU compiler, but no GPU. It fails if the flags miss a target.
"""

from .referee import tpu  # noqa: F401  First: it sets the environment that JAX reads on import.

# isort: split

import logging
import shlex
import subprocess
import sys

import jax

import jaxshard
from examples import _maxtext

from .referee import gpu
from .referee.score import COMPILER_OPTIONS, Score, score

MACHINE, GPUS, GPU_GIB = "h100:4x8", 32, 59.3
MOST_OVER_PLAN = 1.05
# As in MaxText's configs/gpu/models, but with JAX's cuDNN attention and scanned layers.
COMMON = """
    hardware=gpu attention=cudnn_flash_jax remat_policy=minimal_with_context use_iota_embed=True
    per_device_batch_size=1
"""
MODELS = {
    "llama3-8b": "max_target_length=8192",
    "mixtral-8x7b": "max_target_length=4096 megablox=False sparse_matmul=False capacity_factor=1.0",
}


def advice(model: str, words: list[str]) -> tuple[list[str], dict]:
    """Runs the example, and returns the flags and the compiler options that it prints."""
    command = [sys.executable, "examples/maxtext_flags.py", model, MACHINE, *words]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    flags, _, rest = printed.partition("Add to MaxText's flags:\n")[2].partition("\n")
    options = _maxtext.parse(word[2:] for word in rest.split() if word.startswith("--"))
    return shlex.split(flags), {name: _typed(text) for name, text in options.items()}


def _typed(text: str) -> bool | int | str:
    """The compiler option's value that `text` stands for in XLA_FLAGS."""
    values = {"true": True, "false": False, "on": "COLLECTIVE_PIPELINING_MODE_ON"}
    return int(text) if text.isdigit() else values[text]


def under_jit(words: list[str], options: dict) -> Score:
    with _maxtext.training(_maxtext.parse(words), gpu.devices(GPUS)) as job, jax.set_mesh(job.mesh):
        lowered = job.step.lower(*job.shapes)
    return score(lowered.compile(COMPILER_OPTIONS["gpu"] | options), "gpu")


def under_autoshard(words: list[str]) -> Score:
    devices = gpu.devices(GPUS)
    with _maxtext.training(_maxtext.parse(words), devices) as job:
        step = jaxshard.autoshard(
            job.step, devices=list(devices.flat), ignore_pins=True, ignore_remat=True
        )
        lowered = step.lower(*job.shapes)
    return score(lowered.compile(COMPILER_OPTIONS["gpu"]), "gpu")


def meets_targets(model: str) -> bool:
    words = [f"model_name={model}", *COMMON.split(), *MODELS[model].split()]
    flags, options = advice(model, words)
    default, advised = under_jit(words, {}), under_jit(words + flags, options)
    planned = under_autoshard(words)
    for name, each in {"defaults": default, "flags": advised, "plan": planned}.items():
        print(f"{model:14}{name:10}{each.step_ms:8.1f} ms {each.peak_gib:6.1f} GiB")
    over_default, over_plan = (advised.step_ms / each.step_ms for each in (default, planned))
    print(
        f"The flags take {over_default:.3f} of the defaults' time, {over_plan:.3f} of the plan's."
    )
    return over_default <= 1 and over_plan <= MOST_OVER_PLAN and advised.peak_gib <= GPU_GIB


def main() -> None:
    logging.disable(logging.WARNING)
    if missed := [model for model in sys.argv[1:] or MODELS if not meets_targets(model)]:
        sys.exit(f"The flags miss a target for {', '.join(missed)}.")


if __name__ == "__main__":
    main()
