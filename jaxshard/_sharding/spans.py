"""Adds up a solution's time, memory and collectives over a range of ops, called a *span*.

A span is usually the whole graph. If the graph joins several programs, each program is a span.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxshard._machine.network import CollectiveKind
from jaxshard._program.graph import Kind, Spec, Trait

from .analysis.work import (
    Halo,
    OwnCollective,
    Work,
    collectives_of,
    kernel_run,
    matmul_of,
    total_work,
)
from .decisions import Decisions
from .groups import Edge
from .model import Reshard
from .resharding import stacks_of

Counted = TypeVar("Counted", bound=Any)
"""A record of a planned or compiled collective, with a `count` and the `seconds` of one run."""


@dataclass(frozen=True, kw_only=True)
class Collective:
    """A collective that the plan expects the compiler to emit.

    Attributes:
        kind: "all-gather", "reduce-scatter", "all-reduce", "all-to-all" or "collective-permute".
        axes: The mesh axes that it runs over.
        bytes: The larger of its operand and its result, on one device.
        count: How often it runs in one call.
        seconds: The modelled time of one run, whether or not compute hides it.
        source: The file and line of the code that causes it.
        array: The type of the whole array. Inside a `shard_map`, it is the type of one shard.
        before: The array's sharding before the collective, written like `PlannedArray.layout`.
        after: The array's sharding after the collective.
        exposed: The share of `seconds` that compute does not hide, from 0 to 1. It is `None` in a
            plan that was saved without this figure.
        weight: The path of the weight that the collective gathers, or whose gradient it sums, with
            `*` for any number in it. It is empty for other arrays.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: float
    seconds: float
    source: str
    array: str
    before: Spec
    after: Spec
    exposed: float | None = None
    weight: str = ""


@dataclass(frozen=True, kw_only=True)
class Computation:
    """The compute that one line of the user's code causes in one phase of the step.

    Attributes:
        source: The file and line.
        phase: "forward", "backward", "recomputation", or "update" for what follows the gradient,
            such as the optimizer.
        seconds: The modelled time in one call. It includes the time to pack and unpack the arrays
            that are resharded for this line.
    """

    source: str
    phase: str
    seconds: float


def summed(parts: Iterable[tuple[str, str, float]]) -> tuple[Computation, ...]:
    """Sums `(source, phase, seconds)` by source and phase. The longest sum comes first."""
    totals = defaultdict[tuple[str, str], float](float)
    for source, phase, seconds in parts:
        totals[source, str(phase)] += float(seconds)
    longest = sorted(totals.items(), key=lambda item: -item[1])
    return tuple(Computation(source=s, phase=p, seconds=time) for (s, p), time in longest if time)


def merged(collectives: Iterable[Counted]) -> tuple[Counted, ...]:
    """Merges the collectives that differ only in `count` and in their times, summing their counts
    and averaging their times. The result is sorted by total time, longest first."""
    groups = defaultdict(list)
    for collective in collectives:
        times = ["seconds", "exposed"] if getattr(collective, "exposed", None) else ["seconds"]
        groups[replace(collective, count=0, **dict.fromkeys(times, -1)), *times].append(collective)
    totals = []
    for (_, *times), own in groups.items():
        if count := sum(each.count for each in own):
            means = {name: _mean(own, name, count) for name in times}
            totals.append(replace(own[0], count=count, **means))
    return tuple(sorted(totals, key=lambda collective: -collective.seconds * collective.count))


def _mean(collectives: list[Any], field: str, count: float) -> float:
    """The mean of a field over all the runs of `collectives`. It is exact if they all agree."""
    first = getattr(collectives[0], field)
    return first + sum((getattr(each, field) - first) * each.count for each in collectives) / count


def total_seconds(collectives: Iterable[Counted]) -> float:
    return math.fsum(collective.seconds * collective.count for collective in collectives)


_ONLY_RENAME = {Kind.ARGUMENT, Kind.ALIAS, Kind.ENTER, Kind.SLOT, Kind.PIN, Kind.VIEW}


class SpanCost(NamedTuple):
    """The modelled cost of running a range of ops once."""

    seconds: float
    compute_seconds: float
    """The part of `seconds` that is not spent waiting for a collective or for the host."""
    matmul_flops: float
    """The FLOPs of matmuls and kernels, summed over all devices."""
    working_bytes: float
    """The most memory that temporaries take at once while these ops run."""
    collectives: tuple[Collective, ...]
    computations: tuple[Computation, ...]
    """`compute_seconds`, by source line and phase."""


def span_cost(
    decisions: Decisions, span: range, served: Mapping[int, str], runs: float = 1
) -> SpanCost:
    """Returns the cost of one run of the ops in `span`, given that a step has `runs` such runs.
    `served` has the path of the weight that each value serves, if any."""
    model, mesh_costs = decisions.model, decisions.mesh_costs
    origins = list(zip((op.source for op in model.graph.ops), decisions.phases))
    works = model.work_by({index: origins[index] for index in span})
    work = total_work(works.values())

    def chosen(tables: Iterable[tuple[int, np.ndarray]]) -> float:
        return sum(table[decisions.assignment[group]] for group, table in tables)

    parts = [(*origin, chosen(mesh_costs.compute.seconds(own))) for origin, own in works.items()]
    waiting, collectives = chosen(mesh_costs.communication.waits(work)), list[Collective]()
    for edge, (reshard, count) in zip(model.grouping.edges, model.reshards):
        if edge.uses[0][0] in span and count:
            waits, packs = decisions.waiting_and_packing(reshard)
            waiting += count * waits
            parts.append(
                (_cause(decisions, edge), origins[_payer(decisions, edge)][1], count * packs)
            )
            own = _edge_collectives(decisions, edge, reshard, count / runs)
            collectives += (replace(each, weight=served.get(edge.value, "")) for each in own)
    compute = sum(seconds for _, _, seconds in parts)
    for halo, count in work.halos.items():
        collectives += _halo_collectives(decisions, halo, count / runs)
    for collective, count in work.collectives.items():
        collectives += _own_collectives(decisions, collective, count / runs)
    memory = decisions.memory
    return SpanCost(
        seconds=float(compute + waiting) / runs,
        compute_seconds=float(compute) / runs,
        matmul_flops=_flops(decisions, work) / runs,
        working_bytes=float(memory[span.start : span.stop].max(initial=memory[0]) - memory[0]),
        collectives=tuple(collectives),
        computations=summed((source, phase, seconds / runs) for source, phase, seconds in parts),
    )


def op_seconds(decisions: Decisions) -> np.ndarray:
    """Returns, for each op, the time that recomputing the op would add to a step.

    A matmul or a kernel costs its full time. Any other op may fuse, so it costs only one pass over
    its largest array. A reshard is charged to the first op that needs it. But if its edge
    `reduces_or_pins`, it is charged to the op that makes the value.
    """
    model, costs, graph = decisions.model, decisions.mesh_costs, decisions.model.graph
    seconds = np.zeros(len(graph.ops))
    for index, (op, member) in enumerate(zip(graph.ops, model.grouping.members)):
        choice = decisions.choice(member.group)
        if not op.results or model.grouping.free[op.results[0]] or op.kind in _ONLY_RENAME:
            continue
        if Trait.KERNEL in op.traits:
            run = model.tied(kernel_run(graph, model.grouping, index))
            once = costs.compute.kernel_seconds(run)[choice]
        elif op.kind is Kind.MATMUL:
            matmul = model.tied(matmul_of(graph, model.grouping, model.fusion, index))
            once = costs.compute.matmul_seconds(matmul)[choice]
        elif op.exchange is not None:
            once = 0.0
        else:
            taken = range(len(op.operands)) if op.kind in (Kind.REDUCE, Kind.UNFUSED) else ()
            places = [member.operand(graph, op, position) for position in taken]
            if model.fusion.stored[op.results[0]] or op.kind is Kind.COPY:
                places.append(model.grouping.origins[op.results[0]])
            once = max(map(decisions.shard_bytes, places), default=0) / costs.compute.bandwidth
        for own in collectives_of(graph, op, member):
            once += costs.communication.own_wait(model.tied(own))[choice]
        seconds[index] = op.repeats * once
    for edge, (reshard, repeats) in zip(model.grouping.edges, model.reshards):
        seconds[_payer(decisions, edge)] += repeats * decisions.reshard_seconds(reshard)
    return seconds


def _payer(decisions: Decisions, edge: Edge) -> int:
    """The index of the op that the reshard along `edge` is charged to."""
    return decisions.producers[edge.value] if edge.reduces_or_pins else edge.uses[0][0]


def _cause(decisions: Decisions, edge: Edge) -> str:
    """The source line to blame for the reshard along `edge`."""
    ops = decisions.model.graph.ops
    blamed = _payer(decisions, edge), decisions.producers[edge.value], edge.uses[0][0]
    return next(filter(None, (ops[index].source for index in blamed)), "")


def _flops(decisions: Decisions, work: Work) -> float:
    total = sum(2.0 * math.prod(m.sizes) * m.shards * count for m, count in work.matmuls.items())
    for kernel, count in work.kernels.items():
        node = kernel.arrays[0].group
        chosen = decisions.mesh_costs.strategies.implementations(node)[decisions.assignment[node]]
        total += kernel.flops[chosen] * count
    return total


def _own_collectives(
    decisions: Decisions, own: OwnCollective, count: float
) -> Iterator[Collective]:
    costs, chosen = decisions.mesh_costs, decisions.assignment[own.place.group]
    axes, size, sends = costs.communication.own_sends(own)[chosen]
    if not axes:
        return
    if own.exchange.kind == CollectiveKind.ALL_GATHER:
        size *= math.prod(costs.network.sizes[axis] for axis in axes)
    sharding = costs.strategies.shardings(own.place)[chosen].tolist()
    spec = decisions.named(stacks_of(sharding, len(own.place.tensor.shape)))
    seconds = float(costs.communication.own_seconds(own)[chosen])
    yield Collective(
        kind=own.exchange.kind,
        axes=decisions.names(axes),
        bytes=round(size),
        count=count * sends,
        seconds=seconds / sends,
        source=own.source,
        array=str(own.place.tensor),
        before=spec,
        after=spec,
        exposed=float(costs.communication.own_wait(own)[chosen]) / seconds if seconds else 1.0,
    )


def _edge_collectives(
    decisions: Decisions, edge: Edge, reshard: Reshard, count: float
) -> Iterator[Collective]:
    costs, tensor, collectives = decisions.mesh_costs, edge.source.tensor, []
    for move in decisions.moves(edge):
        if move.kind is None:
            continue
        size = tensor.bytes * move.share(costs.network.sizes)
        seconds = costs.network.seconds(move.kind, move.axes, size)
        seconds += costs.compute.backend.launch_seconds
        if move.kind is CollectiveKind.ALL_GATHER:
            size *= math.prod(costs.network.sizes[axis] for axis in move.axes)
        elif move.kind is CollectiveKind.REDUCE_SCATTER:
            surcharges = costs.communication.scatter_surcharge(reshard.source, reshard.target)
            seconds *= 1 + float(surcharges[decisions.choices_at(reshard)])
        collective = Collective(
            kind=move.kind.value,
            axes=decisions.names(move.axes),
            bytes=round(size),
            count=count,
            seconds=seconds,
            source=_cause(decisions, edge),
            array=str(tensor),
            before=decisions.named(move.before),
            after=decisions.named(move.after),
        )
        collectives.append(collective)
    waits, _ = decisions.waiting_and_packing(reshard)
    exposed = min(waits / (sum(each.seconds for each in collectives) or 1), 1.0)
    return (replace(each, exposed=exposed) for each in collectives)


def _halo_collectives(decisions: Decisions, halo: Halo, count: float) -> Iterator[Collective]:
    costs, chosen = decisions.mesh_costs, decisions.assignment[halo.place.group]
    strategy = costs.strategies.of(halo.place.group)[chosen]
    if axes := tuple(np.flatnonzero(strategy == halo.factor).tolist()):
        sharding = costs.strategies.shardings(halo.place)[chosen].tolist()
        spec = decisions.named(stacks_of(sharding, len(halo.place.tensor.shape)))
        size = costs.communication.halo_bytes(halo)[chosen]
        ways = math.prod(costs.network.sizes[axis] for axis in axes)
        yield Collective(
            kind=(CollectiveKind.ALL_GATHER if halo.is_gathered else CollectiveKind.PERMUTE).value,
            axes=decisions.names(axes),
            bytes=round(size * ways if halo.is_gathered else size),
            count=count,
            seconds=float(costs.communication.halo_seconds(halo)[chosen]),
            source=halo.source,
            array=str(halo.place.tensor),
            before=spec,
            after=spec,
            exposed=1.0,
        )
