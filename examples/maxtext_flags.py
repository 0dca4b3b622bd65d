"""Plans MaxText's training step, and prints the plan as flags for a MaxText with no jaxshard in it.

python examples/maxtext_flags.py llama3-8b h100:4x8 max_target_length=8192 per_device_batch_size=1

It needs no accelerator. docs/maxtext.md says how to install MaxText, and how to read the output.
"""

import argparse
import logging
import math
import shlex
import sys

import _maxtext
import jax
import numpy as np

import jaxshard

AXES = {"data": "data", "tensor": "tensor", "expert": "expert", "sequence": "context"}
"""MaxText's mesh axis for each kind of parallelism. Its axis `fsdp` takes the other devices."""

EXPERT_RULES = (
    "[[activation_exp,[expert]],"
    "[activation_batch_moe,[data,fsdp,fsdp_transpose,expert]],"
    "[activation_batch_moe,[data,fsdp,fsdp_transpose]]]"
)
"""Rules that send tokens to their experts. MaxText's own give the axis `expert` to an activation's
batch dimension first, so with `sparse_matmul=False` every device gathers every expert."""

TENSORS = [
    ["context"],
    ["query_proj", "key_proj", "value_proj", "kv_proj", "qkv_proj"],
    ["out_proj"],
    ["mlpwi_0"],
    ["mlpwi_1", "mlpwi"],
    ["mlpwo"],
]
"""What a layer can keep for its backward pass, in the order in which spare memory is given out."""

LEAST_TILES = 4


def mesh_flags(plan, machine):
    """The flags for the plan's mesh. MaxText's "ici" is within a node, and "dcn" between nodes."""
    flags = {}
    for side, (prefix, size) in enumerate([("ici", machine.shape[1]), ("dcn", len(machine))]):
        sizes = {axis: plan.degrees.get(kind, (1, 1))[side] for kind, axis in AXES.items()}
        sizes["fsdp"], left_over = divmod(size, math.prod(sizes.values()))
        if left_over:
            sys.exit(f"The plan, {plan.strategy}, does not divide the nodes as MaxText must.")
        flags |= {f"{prefix}_{axis}_parallelism": each for axis, each in sizes.items()}
    if "expert" in plan.degrees:
        flags["logical_axis_rules"] = EXPERT_RULES
    return flags


def batch_flags(config, microbatches):
    """The flags that split MaxText's batch into `microbatches`, and keep its size."""
    if microbatches == 1:
        return {}
    return {
        "gradient_accumulation_steps": config.gradient_accumulation_steps * microbatches,
        "per_device_batch_size": config.per_device_batch_size / microbatches,
    }


def remat_choices():
    """Yields a name and the flags for each choice of what a layer keeps, from most to least."""
    for count in range(len(TENSORS), 0, -1):
        kept = {name: "device" for names in TENSORS[:count] for name in names}
        yield f"keeping up to {TENSORS[count - 1][0]}", {"remat_policy": "custom"} | kept
    yield "keeping nothing", {"remat_policy": "full"}


def as_written(flags, machine, target):
    """Models MaxText's step with its own shardings and checkpoints, or returns `None` if that step
    does not fit."""
    with _maxtext.training(flags, machine) as job, jax.set_mesh(job.mesh):
        step = jaxshard.autoshard(
            job.step, recompute="none", offload="none", microbatches=1, **target
        )
        try:
            plan = step.plan(*job.shapes)
        except jaxshard.MemoryBudgetError:
            return None
    return plan if plan.logit_chunks == 1 else None


def fitting(free, model):
    """Yields flags for what to recompute, each with the plan that `model` returns for them.

    The logits are tiled only if the step does not fit otherwise.
    """
    tiled = {"num_vocab_tiling": max(free.logit_chunks, LEAST_TILES)}
    for name, remat in remat_choices():
        flags = remat
        if not (plan := model(flags)):
            name, flags = f"{name}, tiled", remat | tiled
            plan = model(flags)
        print_row(f"MaxText, {name}", plan)
        if plan:
            yield flags, plan
            if flags == remat and plan.compiler_options == free.compiler_options:
                return  # It gave up nothing to fit, so keeping less would only recompute more.


def advise(given, hardware, memory_budget=None):
    """Returns jaxshard's own plan, the flags that come closest to it, and the plan under those."""
    target = {"hardware": hardware, "memory_budget": memory_budget}
    machine = np.reshape(jax.devices("cpu")[: hardware.device_count], (hardware.nodes, -1))
    with _maxtext.training(given, machine) as job:
        step = jaxshard.autoshard(job.step, ignore_pins=True, ignore_remat=True, **target)
        free = step.plan(*job.shapes)
    print(f"jaxshard's plan for {hardware.name}: {free.strategy}. All figures are modelled.")
    print_row("the plan", free)

    microbatches = free.microbatches
    while True:
        fixed = mesh_flags(free, machine) | batch_flags(job.config, microbatches)

        def model(flags, fixed=fixed):
            return as_written(given | fixed | flags, machine, target)

        if best := min(fitting(free, model), key=lambda each: each[1].step_seconds, default=None):
            return free, fixed | best[0], best[1]
        microbatches *= 2
        if job.config.per_device_batch_size % microbatches:
            sys.exit("The plan fits, but MaxText does not under any of these flags.")
        print(f"With {microbatches} microbatches:")


def losses(free, plan):
    """Yields what `free` does that MaxText, whose step `plan` models, has no flag for."""
    for kind in free.degrees.keys() - AXES.keys() - {"fsdp"}:
        yield f'MaxText has no axis of the kind "{kind}", so those devices go to fsdp.'
    if free.idle_devices:
        yield f"The plan leaves {free.idle_devices} devices idle. MaxText uses them all."
    if free.strategy != plan.strategy:
        yield f"The plan is {free.strategy}. MaxText is {plan.strategy}."
    if free.offloaded:
        yield f"The plan offloads {free.host_bytes / 2**30:.1f} GiB a device. The flags do not."
    ours, theirs = (each.phase_seconds.get("recomputation", 0) * 1e3 for each in (free, plan))
    yield f"The plan recomputes op by op, for {ours:.0f} ms. MaxText takes {theirs:.0f} ms."
    ours, theirs = (each.communication_seconds * 1e3 for each in (free, plan))
    yield f"The plan shards array by array, and waits {ours:.0f} ms. MaxText waits {theirs:.0f} ms."


def print_row(name, plan):
    figures = plan and f"{plan.step_seconds * 1e3:9.1f} ms {plan.peak_bytes / 2**30:6.1f} GiB"
    print(f"  {name:42}{figures or '   does not fit'}", flush=True)


def xla_words(options):
    """Compiler options as XLA reads them from the environment, where a mode is just "on"."""
    words = (f"--{name}={value}" for name, value in options.items())
    return " ".join(words).replace("COLLECTIVE_PIPELINING_MODE_", "").lower()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="MaxText's model_name, such as llama3-8b")
    parser.add_argument("machine", type=jaxshard.Hardware.preset, help="such as h100:4x8")
    parser.add_argument("flags", nargs="*", metavar="name=value", help="MaxText's other flags")
    parser.add_argument("--memory-budget", help="for each device, such as 70GiB")
    args = parser.parse_intermixed_args()
    if not all("=" in word for word in args.flags):
        parser.error("Give each of MaxText's flags as name=value.")
    if not args.machine.device_count:
        parser.error("Give the machine's size, as in h100:4x8.")
    logging.disable(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")  # CPU devices stand in for the machine's.
    jax.config.update("jax_num_cpu_devices", args.machine.device_count)

    given = {"model_name": args.model, "hardware": args.machine.platform}
    free, flags, plan = advise(given | _maxtext.parse(args.flags), args.machine, args.memory_budget)
    ratio = plan.step_seconds / free.step_seconds
    print(f"\nUnder the flags, a step takes {ratio:.3f} times as long as under the plan:")
    print(*(f"  - {loss}" for loss in losses(free, plan)), sep="\n")
    print("\nAdd to MaxText's flags:")
    print(shlex.join(f"{name}={value}" for name, value in flags.items()))
    if plan.compiler_options:
        variable = "LIBTPU_INIT_ARGS" if args.machine.platform == "tpu" else "XLA_FLAGS"
        print(f"\nAdd to {variable}, for JAX {jax.__version__}:")
        print(xla_words(plan.compiler_options))


if __name__ == "__main__":
    main()
