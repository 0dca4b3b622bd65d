"""Llama-3-8B, trained on one sequence of 128k tokens by 64 chips.

python -m benchmarks.long_context tpu            # needs libtpu, in an environment of its own
python -m benchmarks.long_context gpu            # needs JAX's CUDA plugin and cuDNN
python -m benchmarks.long_context tpu --lower    # needs neither, and stops short of the compiler
"""

from .referee import tpu  # first: it sets the environment that jax reads on import

# isort: split

import argparse
import dataclasses
import math
import re
import time

import jaxshard

from .llama_step import llama_step
from .referee import gpu
from .referee.score import COMPILER_OPTIONS
from .workloads import llama_flash

CONFIG = dataclasses.replace(llama_flash.CONFIGS["full"], batch=1, seq=2**17)
CHIPS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=COMPILER_OPTIONS)
    parser.add_argument("--lower", action="store_true", help="stop before compiling")
    options = parser.parse_args()
    is_tpu = options.platform == "tpu"
    if options.lower:
        target = {"hardware": "tpu-v5p:4x4x4" if is_tpu else "h100:8x8"}
    else:
        devices = tpu.devices("v5p:4x4x4") if is_tpu else gpu.devices(CHIPS)
        target = {"devices": list(devices.flat)}
        target["compiler_options"] = COMPILER_OPTIONS[options.platform]

    train_step, args = llama_step(CONFIG, is_checkpointed=True)
    step, start = (
        jaxshard.autoshard(train_step, donate_argnums=(0, 1), **target),
        time.perf_counter(),
    )
    text = step.lower(*args).as_text()
    print(step.plan(*args).explain(), f"Lowered in {time.perf_counter() - start:.0f} s", sep="\n")

    # The kernel's `shard_map` takes [batch, queries, key heads, group, head size].
    whole = f"1x{CONFIG.seq}x{CONFIG.kv_heads}x{CONFIG.heads // CONFIG.kv_heads}x{CONFIG.head_dim}"
    shard = re.search(r"manual_axes=.*?\(%\w+: tensor<(1(?:x\d+){4})x\w+>", text)[1]
    shares = math.prod(map(int, whole.split("x"))) // math.prod(map(int, shard.split("x")))
    print(f"A device attends for {shard} of {whole}: one share in {shares}, on {CHIPS} chips")
    if not options.lower:
        print(step.verify(*args).explain())


if __name__ == "__main__":
    main()
