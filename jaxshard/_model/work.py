"""Counts each group's memory traffic, arithmetic and matrix products."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .._graph.records import Graph, Kind, Op, Role, Rule
from .fusion import Fusion
from .groups import Grouping, Member, Place

_MOVE_NOTHING = {Kind.ARGUMENT, Kind.CONSTANT, Kind.LITERAL, Kind.ALIAS, Kind.ENTER, Kind.SLOT}
_MOVE_NOTHING |= {Kind.STORE, Kind.RESULT}


class Matmul(NamedTuple):
    """A dot or a convolution, as a batch of (rows x depth) by (depth x columns) products."""

    sizes: tuple[int, int, int, int]
    """Batch, rows, columns and depth."""
    roles: tuple[int, ...]
    """For each factor of the group, which of the four it is part of."""
    left: Place
    right: Place
    result: Place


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
    halos: list[Halo] = field(default_factory=list)


def count_work(graph: Graph, grouping: Grouping, fusion: Fusion) -> Work:
    work = Work()
    already_read: set[tuple[int, int]] = set()
    for index, op in enumerate(graph.ops):
        if op.kind not in _MOVE_NOTHING and op.results and not grouping.free[op.results[0]]:
            add_op(work, graph, grouping, fusion, index, already_read)
    return work


def add_op(
    work: Work,
    graph: Graph,
    grouping: Grouping,
    fusion: Fusion,
    index: int,
    already_read: set[tuple[int, int]],
) -> None:
    """Adds one op, but no read of a value that its kernel has `already_read`."""
    op, member, kernels = graph.ops[index], grouping.members[index], fusion.kernels[index]
    result = grouping.origins[op.results[0]]

    def operand(position: int) -> Place:
        return Place(member.group, member.operands[position], graph.tensors[op.operands[position]])

    if op.kind in (Kind.MATMUL, Kind.REDUCE):
        for factor, own in enumerate(member.factors):
            if own >= 0 and op.rule.factors[own].halo:
                work.halos.append(Halo(index, operand(0), factor, op.rule.factors[own].halo))
    if op.kind is Kind.MATMUL:
        work.matmuls[_matmul(op.rule, member, operand(0), operand(1), result)] += op.repeats
        return
    if op.kind is Kind.UPDATE:  # It touches only what it updates, unless it must make the rest.
        work.passes[operand(1 if op.name == "dynamic_update_slice" else -1)] += 2 * op.repeats
        work.passes[result] += op.repeats * grouping.free[op.operands[0]]
        return

    takes_part = op.kind is Kind.VIEW or op.name == "gather"
    for position, value in enumerate(op.operands):
        if not fusion.stored[value]:
            continue
        for kernel in kernels:
            # A matmul pays for its own operands.
            if graph.ops[kernel].kind is not Kind.MATMUL and (value, kernel) not in already_read:
                already_read.add((value, kernel))
                work.passes[result if takes_part and position == 0 else operand(position)] += (
                    op.repeats
                )
    for value in op.results:
        if fusion.stored[value]:
            work.passes[grouping.origins[value]] += op.repeats
    if op.kind is Kind.ELEMENTWISE:
        work.arithmetic[result] += op.repeats * len(kernels)
    elif op.kind in (Kind.REDUCE, Kind.KERNEL):
        largest = max(
            [result, *map(operand, range(len(op.operands)))], key=lambda p: p.tensor.bytes
        )
        work.arithmetic[largest] += op.repeats * _operations_per_element(op, largest)


def _operations_per_element(op: Op, place: Place) -> float:
    """One for a reduction. Other kernels grow with the dimensions that they cannot split."""
    if op.kind is Kind.REDUCE:
        return 1
    whole = math.prod(n for dim, n in enumerate(place.tensor.shape) if dim not in place.view)
    steps = math.log2(max(whole, 2))
    return {"sort": steps**2, "fft": 5 * steps}.get(op.name, steps)


def _matmul(rule: Rule, member: Member, left: Place, right: Place, result: Place) -> Matmul:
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
    return Matmul(
        (batch, rows, columns, depth), tuple(map(role, member.factors)), left, right, result
    )
