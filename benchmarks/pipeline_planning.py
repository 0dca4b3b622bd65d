"""Llama-3-70B for "h100:16x8": how long `stages="auto"` takes, and how it does against even splits.

python -m benchmarks.pipeline_planning
"""

import json
import math
import subprocess
import sys
import time

import jax
import jax.numpy as jnp

import jaxshard

from .workloads import common, llama, llama_train

LLAMA_70B = llama.Config(80, 8192, 64, 8, 128, 28672, 128256, 512, seq=4096, dtype=jnp.bfloat16)
MACHINE, MICROBATCHES = "h100:16x8", 64


def llama_step(config: llama.Config, microbatches: int, remat: bool) -> tuple:
    """With `remat` every layer is recomputed, as is usual by hand. Else the planner chooses."""
    optimizer = common.clipped_adamw()
    layer = jax.checkpoint(llama_train.layer, prevent_cse=False) if remat else llama_train.layer

    def loss(params, batch):
        x = params["embedding"][batch["inputs"]].astype(config.dtype)
        x, _ = jax.lax.scan(layer, x, params["layers"])
        logits = common.rms_norm(x, params["final_norm"]) @ params["lm_head"].astype(x.dtype).T
        return common.cross_entropy(logits, batch["targets"])

    def step(params, opt_state, batch):
        value, grads = jaxshard.value_and_grad(loss, microbatches=microbatches)(params, batch)
        return *common.apply_gradients(optimizer, params, opt_state, grads), value

    def make_args():
        params = llama.init(config, jnp.float32)
        batch = common.token_batch(config.batch, config.seq, config.vocab)
        return params, optimizer.init(params), batch

    return step, jax.eval_shape(make_args)


def plan_70b(options: dict) -> dict:
    step, args = llama_step(LLAMA_70B, MICROBATCHES, remat=not options)
    if even := options.pop("even", None):
        laps = [*range(even)] * options.get("chunks_per_stage", 1)
        laps += laps[::-1] if options["schedule"] == "zero_bubble_v" else []
        chunks = jaxshard.Placement.even(range(len(laps)), LLAMA_70B.layers).hidden
        options["placement"] = jaxshard.Placement(0, [laps[c] for c in chunks], laps[-1])
    start = time.perf_counter()
    try:
        plan = jaxshard.autoshard(step, hardware=MACHINE, donate_argnums=(0, 1), **options).plan(
            *args
        )
    except jaxshard.MemoryBudgetError:
        return {"planning": time.perf_counter() - start, "step": None, "text": ""}
    seconds, text = time.perf_counter() - start, plan.explain().partition("\nArguments")[0]
    return {"planning": seconds, "step": plan.step_seconds, "text": text}


def fresh(**options: object) -> dict:
    command = [sys.executable, "-m", __spec__.name, json.dumps(options)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    step = f"{result['step']:.2f} s modelled" if result["step"] else "does not fit"
    print(f"{options!s:70} planned in {result['planning']:5.1f} s, step {step}", flush=True)
    return result


def main() -> None:
    plain, auto = fresh(), fresh(stages="auto")
    print(auto["text"])
    print(f"Planning time over the unpipelined: {auto['planning'] / plain['planning']:.2f}\n")
    ways = [{"schedule": name} for name in ("gpipe", "1f1b", "zero_bubble_v")]
    ways += [{"schedule": "interleaved", "chunks_per_stage": count} for count in (2, 4)]
    splits = [{"even": stages, **way} for stages in (2, 4, 8, 16, 32) for way in ways]
    steps = [fresh(**split)["step"] or math.inf for split in splits]
    print(f"The best even split over the plan: {min(steps) / auto['step']:.3f}")
    for option in ("none", "selective", "full"):
        step = fresh(**splits[steps.index(min(steps))], recompute=option)["step"] or math.inf
        print(f"The same, with recompute={option!r} throughout: {step / auto['step']:.3f}")


if __name__ == "__main__":
    print(json.dumps(plan_70b(json.loads(sys.argv[1])))) if sys.argv[1:] else main()
