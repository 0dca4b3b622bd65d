"""Scores a pipeline for H100s: compiles each stage's programs, and replays the step's instructions.

python -m benchmarks.referee.pipeline h100_small_batch auto 8 16

Each number of stages is planned, and compared with the same step as one program. A stage runs its
programs in order, each once its arrays have arrived. Sends run beside compute, one at a time from
each stage to each other. The host's time to launch a program is not counted.
"""

from . import tpu  # noqa: F401  First: it sets the environment that jax reads on import.

# isort: split

import argparse
import functools
import importlib
import math
from collections import defaultdict
from typing import Any

import jax

import jaxshard
from jaxshard._api.executables.pipeline import PipelineExecutable

from . import gpu
from .network import Nodes
from .score import COMPILER_OPTIONS, score


def replay(executable: PipelineExecutable) -> float:
    """Returns the seconds of one step."""
    listing = executable._listed(executable._schedule)
    shardings, stages = executable._slot_shardings(listing), executable.plan.stages
    nodes = [[device.process_index for device in stage.mesh.devices.flat] for stage in stages]
    # A program is the same on all stages of a size, so it is compiled for one of them.
    hosts = {(routine, len(nodes[stage])): stage for routine, stage in executable._runs}

    @functools.cache
    def run_seconds(routine: Any, devices: int) -> float:
        lowered = executable._lower(routine, hosts[routine, devices]).lowered
        return score(lowered.compile(COMPILER_OPTIONS["gpu"]), "gpu").step_ms / 1e3

    def send_seconds(slots: tuple[int, ...], source: int, target: int) -> float:
        types = [(listing.slots[slot].var.aval, shardings[slot]) for slot in slots]
        size = sum(math.prod(s.shard_shape(kind.shape)) * kind.dtype.itemsize for kind, s in types)
        count = len(nodes[source])
        pairs = [(device % count, count + device) for device in range(len(nodes[target]))]
        return Nodes(nodes[source] + nodes[target]).permute(size, pairs)

    ready, free = defaultdict(float), defaultdict(float)
    for routine, stage, inputs, outputs, _ in listing.instructions:
        if routine is None:
            resource = listing.slots[inputs[0]].stage, stage
            seconds = send_seconds(inputs, *resource)
        else:
            resource, seconds = stage, run_seconds(routine, len(nodes[stage]))
        free[resource] = max([free[resource], *(ready[slot] for slot in inputs)]) + seconds
        ready |= dict.fromkeys(outputs, free[resource])
    return max(free.values())


def seconds_of(step: jaxshard.ShardedFunction, args: Any) -> float:
    if step.plan(*args).pipeline is None:
        return score(step.lower(*args).compile(COMPILER_OPTIONS["gpu"]), "gpu").step_ms / 1e3
    return replay(next(iter(step._executables.values())))


def main() -> None:
    parser = argparse.ArgumentParser(prog="referee.pipeline", description=__doc__)
    parser.add_argument("workload", help="a module of `workloads`")
    parser.add_argument("stages", nargs="+", help='numbers of stages, or "auto"')
    parser.add_argument("--schedule", default="auto")
    options = parser.parse_args()
    work = importlib.import_module(f"benchmarks.workloads.{options.workload}").build("full")
    args, devices = jax.eval_shape(work.make_args), gpu.devices(math.prod(work.mesh_shape))
    whole = jaxshard.autoshard(work.step, devices=devices, donate_argnums=work.donate_argnums)
    alone = seconds_of(whole, args)
    print(f"one program: {alone * 1e3:.0f} ms", flush=True)
    for stages in options.stages:
        count = stages if stages == "auto" else int(stages)
        step = whole.with_options(stages=count, schedule=options.schedule)
        plan, seconds = step.plan(*args), seconds_of(step, args)
        own = plan.pipeline
        how = f"{own.schedule}, {own.microbatches} microbatches" if own else "no pipeline"
        print(
            f"stages={stages} ({how}): {seconds * 1e3:.0f} ms, {seconds / alone:.3f} of one "
            f"program; predicted over replayed {plan.step_seconds / seconds:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
