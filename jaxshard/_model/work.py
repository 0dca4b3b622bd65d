"""Counts each group's memory traffic, arithmetic and matrix products."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._graph.records import Graph, Kind, Op, Role
from .fusion import Fusion
from .groups import Grouping, Member, Place
from .relayout import DirectRead

_MOVE_NOTHING = {Kind.ARGUMENT, Kind.CONSTANT, Kind.LITERAL, Kind.ALIAS, Kind.ENTER, Kind.SLOT}
_MOVE_NOTHING |= {Kind.STORE, Kind.RESULT}


class Matmul(NamedTuple):
    """A dot or a convolution, as a batch of (rows x depth) by (depth x columns) products."""

    group: int
    sizes: tuple[int, int, int, int]
    """Batch, rows, columns and depth."""
    roles: tuple[int, ...]
    """For each factor of the group, which of the four it is part of."""
    traffic: tuple[Place, ...]
    """What it reads and writes."""


class Halo(NamedTuple):
    """Rows that an op fetches from the neighbouring shards, if `factor` of its group is split."""

    op: int
    place: Place
    factor: int
    rows: int


@dataclass(frozen=True)
class Work:
    """Totals over one call of the function."""

    passes: Counter[Place] = field(default_factory=Counter)
    """How many times each tensor is read or written."""
    arithmetic: Counter[Place] = field(default_factory=Counter)
    """Operations on each element of each tensor."""
    matmuls: Counter[Matmul] = field(default_factory=Counter)
    direct_reads: Counter[DirectRead] = field(default_factory=Counter)
    halos: list[Halo] = field(default_factory=list)


def count_work(graph: Graph, grouping: Grouping, fusion: Fusion) -> Work:
    work, unpaid_reads = Work(), set(fusion.reads)
    for index, (op, member) in enumerate(zip(graph.ops, grouping.members)):
        if op.kind in (Kind.ENTER, Kind.RESULT) and grouping.free[op.operands[0]]:
            work.passes[_operand(graph, op, member, 0)] += op.repeats
        if op.kind in _MOVE_NOTHING or not op.results or grouping.free[op.results[0]]:
            continue
        result = grouping.origins[op.results[0]]
        if op.kind in (Kind.MATMUL, Kind.REDUCE):
            work.halos.extend(_halos(graph, index, member))
        if op.kind is Kind.MATMUL:
            work.matmuls[_matmul(graph, op, member, result, fusion)] += op.repeats
        elif op.kind is Kind.UPDATE:  # It touches only what it updates, unless it makes the rest.
            update = 1 if op.name == "dynamic_update_slice" else -1
            work.passes[_operand(graph, op, member, update)] += 2 * op.repeats
            work.passes[result] += op.repeats * grouping.free[op.operands[0]]
        else:
            for place in _traffic(graph, grouping, fusion, index, unpaid_reads):
                work.passes[place] += op.repeats
        if op.kind is Kind.ELEMENTWISE:
            work.arithmetic[result] += op.repeats * len(fusion.kernels[index])
        elif op.kind in (Kind.REDUCE, Kind.KERNEL):
            operands = (_operand(graph, op, member, i) for i in range(len(op.operands)))
            largest = max([result, *operands], key=lambda place: place.tensor.bytes)
            work.arithmetic[largest] += op.repeats * _operations_per_element(op, largest)
    return work


def _operand(graph: Graph, op: Op, member: Member, position: int) -> Place:
    return Place(member.group, member.operands[position], graph.tensors[op.operands[position]])


def _traffic(
    graph: Graph, grouping: Grouping, fusion: Fusion, index: int, unpaid_reads: set[tuple[int, int]]
) -> Iterator[Place]:
    """What an op writes, and what it is the first in a kernel to read."""
    op, member = graph.ops[index], grouping.members[index]
    for position, value in enumerate(op.operands):
        for kernel in fusion.kernels[index]:
            # A matmul pays for its own operands.
            if (value, kernel) in unpaid_reads and graph.ops[kernel].kind is not Kind.MATMUL:
                unpaid_reads.remove((value, kernel))
                if position == 0 and (op.kind is Kind.VIEW or op.name == "gather"):
                    yield grouping.origins[op.results[0]]  # It reads only what it picks.
                else:
                    yield _operand(graph, op, member, position)
    for value in op.results:
        if fusion.stored[value]:
            yield grouping.origins[value]


def _halos(graph: Graph, index: int, member: Member) -> Iterator[Halo]:
    op = graph.ops[index]
    for factor, own in enumerate(member.factors):
        if own >= 0 and op.rule.factors[own].halo:
            yield Halo(index, _operand(graph, op, member, 0), factor, op.rule.factors[own].halo)


def _operations_per_element(op: Op, place: Place) -> float:
    """One for a reduction. Other kernels grow with the dimensions that they cannot split."""
    if op.kind is Kind.REDUCE:
        return 1
    whole = math.prod(n for dim, n in enumerate(place.tensor.shape) if dim not in place.view)
    steps = math.log2(max(whole, 2))
    return {"sort": steps**2, "fft": 5 * steps}.get(op.name, steps)


def _matmul(graph: Graph, op: Op, member: Member, result: Place, fusion: Fusion) -> Matmul:
    rule = op.rule
    in_left, in_right = ({factor for dim in dims for factor in dim} for dims in rule.operands[:2])
    in_result = {factor for dim in rule.results[0] for factor in dim}

    def role(factor: int) -> int:
        if factor not in in_result or rule.factors[factor].role is Role.REDUCED:
            return 3
        return 2 if factor not in in_left else 0 if factor in in_right else 1

    batch, rows, columns, depth = (
        math.prod(factor.size for i, factor in enumerate(rule.factors) if role(i) == wanted)
        for wanted in range(4)
    )
    left, right = (_operand(graph, op, member, position) for position in (0, 1))
    traffic = (left, right, result) if fusion.stored[op.results[0]] else (left, right)
    roles = tuple(map(role, member.factors))
    return Matmul(member.group, (batch, rows, columns, depth), roles, traffic)
