"""Writes a plan's notes: how the program was changed, and which of its kernels waste work."""

import math
from collections.abc import Iterator

from jaxshard._jaxpr.scopes import located
from jaxshard._program.annotations import Rewrites
from jaxshard._program.graph import IDLE, Trait
from jaxshard._units import format_seconds

from .analysis.work import kernel_run
from .decisions import Decisions


def notes_of(decisions: Decisions) -> tuple[str, ...]:
    """Returns the notes for a plan's user: what was not modelled, and which kernels waste work."""
    return *decisions.model.graph.notes, *_repeated_kernels(decisions), *_dense_dots(decisions)


def rewrite_notes(rewrites: Rewrites) -> Iterator[str]:
    """Yields a note for the user on each of `rewrites` that changes how the program computes."""
    if rewrites.drops_checkpoints:
        yield "its jax.checkpoint calls keep too much to fit, so the plan chooses what to recompute"
    if rewrites.stacks_chains:
        yield "alike chains of matmuls are stacked, so that each device runs a few of them whole"
    if (count := rewrites.sorted_parts) > 1:
        yield f"the experts' tokens are sorted in {count} parts, so no device sorts another's"
    if (count := rewrites.chunks) > 1:
        yield f"the largest temporary is computed in {count} chunks, by a scan"
    if (count := rewrites.microbatches) > 1:
        yield f"the batch is split into {count} microbatches"
    if rewrites.unrolls_layers:
        yield "the scan over layers is unrolled, so that no microbatch copies rows of its stacks"
    if (count := rewrites.partial_sums) > 1:
        yield f"accumulators hold {count} partial sums, which are added after their loop"


def _dense_dots(decisions: Decisions) -> Iterator[str]:
    if decisions.mesh_costs.compute.backend.has_ragged_kernel:
        return
    ops = (op for op in decisions.model.graph.ops if Trait.RAGGED in op.traits)
    for dot in dict.fromkeys(located("ragged_dot", op.source) for op in ops):
        yield (
            f"{dot} multiplies each row by every group on its device. That is XLA's way on a CPU, "
            "and on a GPU for a ragged_dot with batch dimensions, as under vmap"
        )


def _repeated_kernels(decisions: Decisions) -> Iterator[str]:
    model, costs = decisions.model, decisions.mesh_costs
    wasted: dict[tuple[str, int, str], float] = {}
    for index, (op, member) in enumerate(zip(model.graph.ops, model.grouping.members)):
        if op.advice:
            choice = decisions.choice(member.group)
            strategy = costs.strategies.of(model.classes[member.group])[choice]
            copies = math.prod(n for n, f in zip(costs.strategies.sizes, strategy) if f == IDLE)
            run = model.tied(kernel_run(model.graph, model.grouping, index))
            seconds = op.repeats * costs.compute.kernel_seconds(run)[choice]
            key = located(op.name, op.source), copies, op.advice
            wasted[key] = wasted.get(key, 0) + seconds
    return (
        f"{kernel} is repeated by {copies} devices, which takes {format_seconds(seconds)} where a "
        f"split would take {format_seconds(seconds / copies)}, and its arrays must be gathered. "
        f"{advice}"
        for (kernel, copies, advice), seconds in wasted.items()
        if copies > 1
    )
