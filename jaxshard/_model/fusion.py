"""Predicts which values XLA keeps in memory, and which it recomputes inside their users' kernels.

A cheap op melts into the kernels that use it. If there are several it is repeated in each, unless
that would read more memory, or do much more arithmetic, than storing its result once.
"""

from dataclasses import dataclass

from .._graph.records import Graph, Kind, Op

_FUSIBLE = {Kind.ELEMENTWISE, Kind.BROADCAST, Kind.VIEW, Kind.COPY, Kind.PIN}
_FUSES_OPERANDS = _FUSIBLE | {Kind.REDUCE}
_LONGEST_REPEATED_CHAIN = 20
_SMALL_OPERANDS = 1.1  # slack for the statistics and biases that a chain reads beside its input


@dataclass(frozen=True)
class Fusion:
    stored: list[bool]
    """For each value, whether it is written to memory."""
    kernels: list[tuple[int, ...]]
    """For each op, the kernels that run it, in order. A kernel is named by its last op."""


def fuse(graph: Graph, free: list[bool], into_matmul: bool) -> Fusion:
    ops, users = graph.ops, graph.users()
    repeatable = _repeatable(graph, users)
    relabels = _relabels(graph)
    regions = [0] * len(ops)
    for number, region in enumerate(reversed(graph.regions), 1):  # outer ones first
        regions[region.start : region.stop] = [number] * (region.stop - region.start)

    def absorbs(user: Op, value: int) -> bool:
        if user.kind is Kind.MATMUL:
            return into_matmul or relabels[value]
        return user.kind in _FUSES_OPERANDS or (
            user.kind is Kind.UPDATE and user.operands[0] != value
        )

    stored = [not is_free for is_free in free]
    kernels = [(index,) for index in range(len(ops))]
    for index in reversed(range(len(ops))):
        op = ops[index]
        if op.kind not in _FUSIBLE or not op.results:
            continue
        (value,) = op.results
        takers = users[value]
        if free[value] or all(
            [absorbs(ops[u], value) and regions[u] == regions[index] for u in takers]
        ):
            hosts = {kernel for user in takers for kernel in kernels[user]}
            if hosts and (len(hosts) == 1 or free[value] or repeatable[value]):
                stored[value], kernels[index] = False, tuple(sorted(hosts))
    return Fusion(stored, kernels)


def _repeatable(graph: Graph, users: list[list[int]]) -> list[bool]:
    """Whether each value is as cheap to recompute from stored ones as to read."""
    sizes = {tensor: tensor.bytes for tensor in set(graph.tensors)}
    size = [sizes[tensor] for tensor in graph.tensors]
    inputs = [frozenset((value,)) for value in range(len(size))]
    depth, repeatable = [0] * len(size), [False] * len(size)
    for op in graph.ops:
        if op.kind is Kind.CONSTANT:
            for value in op.results:
                inputs[value] = frozenset()
        if op.kind not in _FUSIBLE or not op.results:
            continue
        (value,) = op.results
        if op.kind is Kind.VIEW and size[value] < size[op.operands[0]]:
            repeatable[value] = True  # A slice reads only what it yields.
            continue
        read = frozenset().union(*[inputs[operand] for operand in op.operands])
        length = (op.kind is Kind.ELEMENTWISE) + max([depth[operand] for operand in op.operands])
        reads_no_more = sum([size[source] for source in read]) <= _SMALL_OPERANDS * size[value]
        repeatable[value] = reads_no_more and length <= _LONGEST_REPEATED_CHAIN
        if repeatable[value] or len(users[value]) == 1:
            inputs[value], depth[value] = read, length
        elif reads_no_more:
            depth[value] = length  # The rest of a long chain is no cheaper to repeat.
    return repeatable


def _relabels(graph: Graph) -> list[bool]:
    """The reshapes and transposes of stored values, which a library matmul takes as they are."""
    relabels = [False] * len(graph.tensors)
    for op in graph.ops:
        for value in op.results:
            is_relabel = op.name in ("reshape", "transpose") and relabels[op.operands[0]]
            relabels[value] = is_relabel or op.kind not in _FUSIBLE
    return relabels
