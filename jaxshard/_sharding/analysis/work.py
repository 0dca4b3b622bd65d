"""Counts the memory traffic, arithmetic and matrix products of each group of ops.

The counts do not depend on the mesh. Each count is stored with the `Place` of the array that the
work is done on. Later, `costs/` divides the work by the number of shards of that array.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxshard._program.graph import Exchange, Graph, Kind, Multiplier, Op, Role, Trait

from ..groups import Grouping, Member, Place
from .fusion import Fusion
from .host_transfers import HostTransfer
from .memory_order import DirectRead, StoredOperand


def masked_copies(graph: Graph, grouping: Grouping, index: int) -> tuple[Place, ...]:
    """The operand copies that op `index` needs if it is a `ragged_dot`. Other ops need none.

    With no kernel for a `ragged_dot`, XLA copies the rows once for each group, and in each copy
    zeroes the rows of the other groups. It copies only the left operand, except in a gradient,
    where it copies both.
    """
    op, member = graph.ops[index], grouping.members[index]
    if Trait.RAGGED not in op.traits:
        return ()
    left, right, sizes = (member.operand(graph, op, position) for position in range(3))
    is_gradient = len(right.tensor.shape) <= len(left.tensor.shape)
    stack = grouping.origins[op.results[0]] if is_gradient else right
    copied = (left, right) if is_gradient else (left,)
    return tuple(_by_group(rows, stack, sizes.tensor.shape[-1]) for rows in copied)


def _by_group(rows: Place, stack: Place, groups: int) -> Place:
    """Returns `rows` with a new first dimension of size `groups`, split like `stack`'s first."""
    view = (
        dim + 1 if dim >= 0 else 0 if at == 0 else dim for dim, at in zip(rows.view, stack.view)
    )
    tensor = rows.tensor._replace(shape=(groups, *rows.tensor.shape))
    return Place(rows.group, tuple(view), tensor)


_MOVE_NOTHING = {Kind.ARGUMENT, Kind.CONSTANT, Kind.LITERAL, Kind.ALIAS, Kind.ENTER, Kind.SLOT}


class Matmul(NamedTuple):
    """A dot or a convolution, as a batch of (rows x depth) by (depth x columns) products."""

    left: Place
    right: Place
    result: Place
    result_accesses: int
    """0 if the result is fused away, 1 if it is written, and 2 if it is added to a total."""
    sizes: tuple[int, ...]
    """The sizes of the batch, the rows, the columns and the depth."""
    roles: tuple[int, ...]
    """For each einsum letter that can be split, which entry of `sizes` the letter belongs to."""
    shards: int
    """The number of shards if the matmul is in a `shard_map`, or else 1. `sizes` is per shard."""
    multiplier: Multiplier
    is_convolution: bool


class KernelRun(NamedTuple):
    """A call of an opaque kernel. Any split of the call is assumed to divide its FLOPs evenly."""

    arrays: tuple[Place, ...]
    flops: tuple[float, ...]
    """The FLOPs of each of the kernel's implementations."""
    shards: int
    """The number of shards if the kernel is in a `shard_map`, or else 1. `flops` is their total."""
    masked: tuple[Place, ...]
    """The `masked_copies` of a `ragged_dot`. They are made only if XLA has no kernel for the op."""
    multiplier: Multiplier


class OwnCollective(NamedTuple):
    """A collective that a `shard_map` or a kernel runs itself, as opposed to a reshard."""

    place: Place
    exchange: Exchange
    source: str
    factor: int | None = None
    """Set only for a kernel, whose collective runs over the axes that split this einsum letter."""
    slowdown: float = 1
    rows: int = 0
    """`slowdown` and `rows` are those of a kernel's `Transfer`."""


class Halo(NamedTuple):
    """The rows that an op fetches from neighbouring shards, if einsum letter `factor` is split."""

    place: Place
    factor: int
    rows: int
    source: str
    is_gathered: bool
    """Whether the rows come from every shard, as the totals of a running sum do."""
    is_copied: bool
    """Whether the shard and the fetched rows are copied into one array, as for a convolution. A
    slice or a pad needs no such copy."""


class Work(NamedTuple):
    """The work in one call of the planned function. Each field maps an item to its count."""

    accesses: dict[Place, float]
    """How many times each whole array is read or written."""
    arithmetic: dict[Place, float]
    """How many operations are done on each element of each array."""
    transforms: dict[Place, float]
    """How many operations FFTs do on each element of each array."""
    lookups: dict[Place, float]
    """How many gathers and scatters use each array of indices."""
    strided: dict[Place, float]
    """How many times gathers and scatters access each array one element at a time."""
    matmuls: dict[Matmul, float]
    stored_operands: dict[StoredOperand, float]
    halos: dict[Halo, float]
    kernels: dict[KernelRun, float]
    collectives: dict[OwnCollective, float]
    transfers: dict[HostTransfer, float]


Label = TypeVar("Label")


def count_work(
    graph: Graph,
    grouping: Grouping,
    fusion: Fusion,
    direct_reads: list[DirectRead],
    transfers: dict[int, list[HostTransfer]],
    labels: Mapping[int, Label],
) -> Mapping[Label, Work]:
    """Counts the work of the ops whose indices are keys of `labels`, summed by label. Any other
    label maps to no work."""
    works = defaultdict[Label, Work](no_work)
    unread = dict.fromkeys(fusion.reads, 1.0)
    kept = {argument.value for argument in graph.arguments if not argument.donated}
    in_matmuls = set(fusion.accumulating.values())
    for index, label in labels.items():
        op, member, work = graph.ops[index], grouping.members[index], works[label]
        if op.kind in (Kind.ENTER, Kind.RESULT) and grouping.free[op.operands[0]]:
            work.accesses[member.operand(graph, op, 0)] += op.repeats
        if op.kind in _MOVE_NOTHING or not op.results or grouping.free[op.results[0]]:
            continue
        if index in in_matmuls or (fusion.renames(op) and fusion.stored[op.results[0]]):
            continue
        result = grouping.origins[op.results[0]]
        for collective in collectives_of(graph, op, member):
            work.collectives[collective] += op.repeats
        if Trait.KERNEL in op.traits:
            work.kernels[kernel_run(graph, grouping, index)] += op.repeats
            continue
        if op.exchange is not None:
            continue
        if op.kind is Kind.MATMUL:
            work.matmuls[matmul_of(graph, grouping, fusion, index)] += op.repeats
        elif op.kind is Kind.UPDATE:
            position = update_position(op)
            # New values that are fused into the write were read by the ops that make them.
            only_writes = (
                Trait.WRITES_SLICE in op.traits and not fusion.stored[op.operands[position]]
            )
            work.accesses[member.operand(graph, op, position)] += (2 - only_writes) * op.repeats
            if grouping.free[op.operands[0]]:  # The array is written out first.
                work.accesses[result] += op.repeats
            elif op.operands[0] in kept:  # The caller keeps the array, so it is copied first.
                work.accesses[result] += 2 * op.repeats
        else:
            for place, share in _traffic(graph, grouping, fusion, index, unread):
                work.accesses[place] += share * op.repeats
        if op.kind is Kind.ELEMENTWISE:
            runs = op.repeats * len(fusion.fusions[index])
            work.arithmetic[result] += runs * _flops_per_element(op, result)
            continue
        if op.kind in (Kind.REDUCE, Kind.UNFUSED):
            operands = (member.operand(graph, op, i) for i in range(len(op.operands)))
            largest = max([result, *operands], key=lambda place: place.tensor.bytes)
            operations = work.transforms if Trait.FFT in op.traits else work.arithmetic
            operations[largest] += op.repeats * _flops_per_element(op, largest)
        if Trait.INDEXED in op.traits:
            indices = member.operand(graph, op, len(op.results))
            work.lookups[indices] += op.repeats
            for place, accesses in _strided(graph, op, member, result):
                work.strided[place] += accesses * op.repeats
        for halo in halos_of(graph, op, member):
            work.halos[halo] += op.repeats
    for index, made in transfers.items():
        for transfer in made if index in labels else ():
            works[labels[index]].transfers[transfer] += graph.ops[index].repeats
    for read in direct_reads:
        if read.op in labels:
            works[labels[read.op]].stored_operands[read.operand] += graph.ops[read.op].repeats
    return works


def total_work(works: Iterable[Work]) -> Work:
    """Adds up the counts of several `Work`s."""
    total = no_work()
    for work in works:
        for sums, counts in zip(list[Any](total), list[Any](work)):
            for item, count in counts.items():
                sums[item] += count
    return total


def no_work() -> Work:
    return Work._make(defaultdict(float) for _ in Work._fields)


def update_position(op: Op) -> int:
    """Which operand of a scatter or a `dynamic_update_slice` holds the new values."""
    return 1 if Trait.WRITES_SLICE in op.traits else -1


def halos_of(graph: Graph, op: Op, member: Member) -> Iterator[Halo]:
    """Yields a `Halo` for each dimension that `op` can split only by fetching neighbours' rows."""
    for factor, own in enumerate(member.factors):
        if own >= 0 and (split := op.rule.factors[own]).halo:
            place = member.operand(graph, op, 0)
            is_copied = not op.traits & (Trait.SHIFTS | Trait.TOP_K)
            yield Halo(place, factor, split.halo, op.source, split.is_manual, is_copied)


def collectives_of(graph: Graph, op: Op, member: Member) -> Iterator[OwnCollective]:
    """Yields the collectives that `op` runs itself, if it is a kernel or is in a `shard_map`."""
    if op.exchange is not None:
        for position in range(len(op.results)):
            yield OwnCollective(member.operand(graph, op, position), op.exchange, op.source)
    for transfer, place, factor in member.transfers:
        exchange = Exchange(transfer.kind, (), transfer.hiding_flops)
        yield OwnCollective(place, exchange, op.source, factor, transfer.slowdown, transfer.rows)


def kernel_run(graph: Graph, grouping: Grouping, index: int) -> KernelRun:
    """Describes the kernel call at op `index` by the arrays and FLOPs that decide its time."""
    op, member = graph.ops[index], grouping.members[index]
    operands = (member.operand(graph, op, i) for i in range(len(op.operands)))
    results = (grouping.origins[value] for value in op.results)
    masked = masked_copies(graph, grouping, index)
    arrays = *operands, *results, *member.scratch
    return KernelRun(arrays, op.flops_by_implementation, op.shards, masked, op.multiplier)


def _traffic(
    graph: Graph,
    grouping: Grouping,
    fusion: Fusion,
    index: int,
    unread: dict[tuple[int, int], float],
) -> Iterator[tuple[Place, float]]:
    """Yields each array that op `index` reads or writes in memory, with the share that it touches.

    A fusion reads a value once at most, however many of its ops take the value. So `unread` maps
    each `(value, fusion)` to the share that no op has read yet. This function updates `unread`.
    """
    op, member = graph.ops[index], grouping.members[index]
    for position, value in enumerate(op.operands):
        readers = (fusion.siblings.get((value, root), root) for root in fusion.fusions[index])
        for root in dict.fromkeys(readers):
            left = unread.get((value, root), 0)
            if left <= 0 or graph.ops[root].kind is Kind.MATMUL:  # A matmul pays for its operands.
                continue
            if position == 0 and (op.kind is Kind.VIEW or Trait.PICKS in op.traits):
                picked = grouping.origins[op.results[0]]
                share = picked.tensor.bytes / (graph.tensors[value].bytes or 1)
                unread[value, root] -= share
                # A gather may pick rows many times over, and so read more than its operand holds.
                yield picked, left / share if left < share <= 1 else 1
            else:
                unread[value, root] = 0
                yield member.operand(graph, op, position), left
    for value in op.results:
        if fusion.stored[value]:
            yield grouping.origins[value], 1


def _strided(graph: Graph, op: Op, member: Member, result: Place) -> Iterator[tuple[Place, int]]:
    """If a gather or a scatter indexes the last dimension, the elements that it touches lie apart.
    In that case, yields the array of those elements and how many times each is accessed."""
    is_scatter = op.kind is Kind.UPDATE
    picked = op.rule.operands[-1] if is_scatter else op.rule.results[0]
    if op.rule.operands[0][-1:] != picked[-1:]:
        yield (member.operand(graph, op, -1), 2) if is_scatter else (result, 1)


def _flops_per_element(op: Op, place: Place) -> float:
    return op.flops / op.shards / (place.tensor.size or 1)


def matmul_of(graph: Graph, grouping: Grouping, fusion: Fusion, index: int) -> Matmul:
    """Describes the dot or convolution at op `index` by the arrays and sizes that set its time."""
    op, member = graph.ops[index], grouping.members[index]
    rule, result = op.rule, grouping.origins[op.results[0]]
    in_left, in_right, in_result = (
        {factor for dim in dims for factor in dim} for dims in (*rule.operands[:2], rule.results[0])
    )

    def role(factor: int) -> int:
        """Whether einsum letter `factor` is batch (0), rows (1), columns (2) or depth (3)."""
        if factor not in in_result or rule.factors[factor].role is Role.REDUCED:
            return 3
        if factor not in in_left:
            return 2
        return 0 if factor in in_right else 1

    sizes = tuple(
        math.prod(factor.size for i, factor in enumerate(rule.factors) if role(i) == wanted)
        for wanted in range(4)
    )
    left, right = (
        _as_read(member.operand(graph, op, position), op.operands[position], fusion)
        for position in (0, 1)
    )
    roles = tuple(map(role, member.factors))
    accesses = 2 if index in fusion.accumulating else int(fusion.stored[op.results[0]])
    is_convolution = Trait.DOT not in op.traits
    return Matmul(
        left, right, result, accesses, sizes, roles, op.shards, op.multiplier, is_convolution
    )


def _as_read(place: Place, value: int, fusion: Fusion) -> Place:
    """Returns a matmul's operand with the width that it has in memory."""
    if value not in fusion.quantized:
        return place
    return place._replace(tensor=place.tensor._replace(element_bytes=fusion.quantized[value]))
