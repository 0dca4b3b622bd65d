"""What a plan tells its user about kernels that waste work, and about rewrites."""

import math
from collections.abc import Iterator

from jaxshard._program.annotations import Rewrites
from jaxshard._program.graph import IDLE, Trait
from jaxshard._program.sources import located
from jaxshard._units import format_seconds

from .analysis.work import kernel_run
from .decisions import Decisions


def notes_of(decisions: Decisions) -> tuple[str, ...]:
    return *decisions.model.graph.notes, *_repeated_kernels(decisions), *_dense_dots(decisions)


def rewrite_notes(rewrites: Rewrites) -> Iterator[str]:
    if (count := rewrites.pieces) > 1:
        yield f"the largest temporary is computed in {count} pieces, by a scan"
    if (count := rewrites.partial_sums) > 1:
        yield f"accumulators hold {count} partial sums, which are added after their loop"


def _dense_dots(decisions: Decisions) -> Iterator[str]:
    if decisions.mesh_costs.compute.backend.has_ragged_kernel:
        return
    ops = (op for op in decisions.model.graph.ops if Trait.RAGGED in op.traits)
    for dot in dict.fromkeys(located("ragged_dot", op.source) for op in ops):
        yield (
            f"{dot} multiplies each row by every group on its device, as XLA has a kernel for it "
            "only on a TPU. Split the groups, or call a grouped matmul under a sharding_rule"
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
