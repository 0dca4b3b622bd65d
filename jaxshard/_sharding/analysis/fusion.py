"""Predicts which ops XLA fuses, and so which values it stores in memory.

A cheap op joins the fusions that use its result. If there are several, the op is repeated in each.
But its result is stored if repeating would read more memory or do much more arithmetic. A whole
fusion may then run inside the kernel that makes its last input, as that kernel's *epilogue*.

    a = x @ w
    b = a + bias        never stored: the add joins the fusion of the tanh
    c = tanh(b)         on a TPU that fusion is the matmul's epilogue, so `a` is not stored either
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from jaxshard._program.graph import Graph, Kind, Op, Trait

_FUSIBLE = {Kind.ELEMENTWISE, Kind.BROADCAST, Kind.VIEW, Kind.COPY, Kind.PIN}
_FUSES_OPERANDS = _FUSIBLE | {Kind.REDUCE}
_RELABELS = {Kind.BROADCAST, Kind.VIEW}
_LONGEST_REPEATED_CHAIN = 20
_SMALL_OPERANDS = 1.1  # room for the statistics and biases that a chain reads beside its input


@dataclass(frozen=True)
class Fusion:
    """Which ops XLA compiles into one kernel, and so which values it stores.

    Each fusion is named by the index of its last op, its *root*. An op that fuses with nothing is a
    fusion of its own.
    """

    stored: list[bool]
    """For each value, whether it is written to memory."""
    fusions: list[tuple[int, ...]]
    """For each op, the fusions that run the op. A cheap op may be repeated in several."""
    reads: set[tuple[int, int]]
    """A pair `(value, fusion)` for each value that a fusion reads from memory."""
    times: list[int]
    """For each fusion, the index of the op at which it runs. That is usually its own last op."""
    behind_barrier: set[int]
    """The values that are stored only because the plan puts an `optimization_barrier` on them."""
    stencils: set[int]
    """The fusions that read some value at a small offset from the element that they write."""
    reindexed: set[tuple[int, int]]
    """A pair `(value, fusion)` for each value that a fusion reads through a slice, a transpose or
    the like. The fusion cannot overwrite such a value while it runs."""
    quantized: Mapping[int, float]
    """For each value that is never stored, and is widened from 8 bits or fewer, the bytes of one
    narrow element."""
    siblings: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """Maps `(value, fusion)` to an earlier fusion that reads the value on its behalf, because XLA
    merges the two into one kernel with several results."""
    accumulating: Mapping[int, int] = field(default_factory=dict)
    """Maps each matmul that adds its result to a total in place, as cuBLAS can, to that add."""

    def span(self, op: int) -> tuple[int, int]:
        """The times at which op `op` runs first and last. It may be repeated in many fusions."""
        times = [self.times[root] for root in self.fusions[op]]
        return min(times), max(times)

    def renames(self, op: Op) -> bool:
        """Whether `op` only gives a new name to a stored value, as a sharding constraint does."""
        return op.kind in (Kind.ALIAS, Kind.PIN) and self.stored[op.operands[0]]


def fuse(
    graph: Graph,
    free: list[bool],
    behind_barrier: set[int],
    into_matmul: bool,
    read_in_place: Trait,
    postponement: int,
) -> Fusion:
    """Predicts the fusions of `graph`.

    `free` marks the values that XLA makes afresh for each user. The values in `behind_barrier` are
    always stored. The other arguments are `Backend.fuses_into_matmul`, `Backend.read_in_place` and
    `Backend.postpones_matmuls`.
    """
    regions = graph.innermost_regions()
    into_matmuls = [True] * len(free) if into_matmul else _relabels(graph, read_in_place)
    stored, fusions = _fuse_producers(graph, free, behind_barrier, regions, into_matmuls)
    inputs: dict[int, set[int]] = defaultdict(set)
    for op, roots in zip(graph.ops, fusions):
        for value in op.operands:
            if stored[value]:
                for root in roots:
                    inputs[root].add(value)

    shifted = _read_through(graph, stored, fusions, is_stencil_shift)
    reindexed = _read_through(graph, stored, fusions, _moves_elements)
    times = list(range(len(graph.ops)))
    producers = graph.producers()
    handed_over = set()  # the values that pass straight from a kernel to its epilogue
    for root, values in sorted(inputs.items()):
        last = max(values)
        host = producers[last]
        sizes = {value: math.prod(graph.tensors[value].shape) for value in values}
        is_main_input = sizes[last] == max(sizes.values()) and regions[host] == regions[root]
        if (
            is_main_input
            and last not in behind_barrier
            and (last, root) not in shifted
            and _can_be_epilogue(graph.ops[root], graph.ops[host], into_matmul)
        ):
            times[root] = times[host]
            values.remove(last)
            handed_over.add(last)
    reads = {(value, root) for root, values in inputs.items() for value in values}
    for value in handed_over - {value for value, _ in reads}:
        stored[value] = False
    for matmul, time in _postponed(graph, postponement):
        times[matmul] = time
    for index, op in enumerate(graph.ops):  # A transfer to the host starts as soon as it can.
        if Trait.TO_HOST in op.traits and regions[producers[op.operands[0]]] == regions[index]:
            times[index] = times[producers[op.operands[0]]]
    stencils = {root for _, root in shifted}
    quantized = _quantized(graph, stored)
    return Fusion(stored, fusions, reads, times, behind_barrier, stencils, reindexed, quantized)


def _quantized(graph: Graph, stored: list[bool]) -> dict[int, float]:
    """Returns `Fusion.quantized`. A value stays in it through views, and through ops such as the
    product with its scales, whose other operands are smaller."""
    widths: dict[int, float] = {}
    for op in graph.ops:
        if op.kind not in _FUSIBLE or not op.operands or not op.results or stored[op.results[0]]:
            continue
        operand = graph.tensors[op.operands[0]]
        if Trait.CAST in op.traits and operand.element_bytes <= 1 and operand.dtype != "bool":
            widths[op.results[0]] = operand.element_bytes
        elif narrow := [value for value in op.operands if value in widths]:
            size = graph.tensors[op.results[0]].size
            if not any(stored[v] and graph.tensors[v].size >= size for v in op.operands):
                widths[op.results[0]] = widths[narrow[0]]
    return widths


def with_siblings_merged(graph: Graph, fusion: Fusion) -> Fusion:
    """Returns `fusion` with `siblings` filled in.

    Fusions that read one value can be merged if there is a time at which all their inputs are
    ready, and none of their results has yet been needed by a matmul, a reduction or the like.
    """
    ops, users, regions = graph.ops, graph.users(), graph.innermost_regions()
    producers, ready, needed = graph.producers(), list(fusion.times), list(fusion.times)
    for index, op in enumerate(ops):
        if op.kind in _FUSES_OPERANDS:
            makers = (producers[value] for value in op.operands)
            times = (ready[each] if ops[each].kind in _FUSIBLE else each for each in makers)
            ready[index] = max(times, default=0)
    for index, op in reversed(list(enumerate(ops))):
        if op.kind in _FUSES_OPERANDS:
            takers = (user for value in op.results for user in users[value])
            times = (needed[u] if ops[u].kind in _FUSIBLE else fusion.times[u] for u in takers)
            needed[index] = min(times, default=index)

    siblings, leaders = {}, dict[int, tuple[int, int]]()
    for value, root in sorted(fusion.reads):
        if ops[root].kind in _FUSES_OPERANDS:
            leader, deadline = leaders.get(value, (root, 0))
            if ready[root] < deadline and regions[leader] == regions[root]:
                siblings[value, root] = leader
                leaders[value] = leader, min(deadline, needed[root])
            else:
                leaders[value] = root, needed[root]
    return replace(fusion, siblings=siblings)


def with_sums_in_matmuls(graph: Graph, fusion: Fusion) -> Fusion:
    """Returns `fusion` with `accumulating` filled in, for each dot that widens its result only to
    add it to a stored total. Reshapes and transposes may lie between the dot and the add."""
    ops, users, stored, accumulating = graph.ops, graph.users(), list(fusion.stored), {}
    for index, op in enumerate(ops):
        if Trait.DOT not in op.traits:
            continue
        (value,) = op.results
        result, reader = graph.tensors[value], op
        while len(users[value]) == 1 and (reader := ops[users[value][0]]).kind in _RELABELS:
            value = reader.results[0]
        is_wide = graph.tensors[op.operands[0]].element_bytes < result.element_bytes
        is_added = reader.name == "add" and graph.tensors[reader.results[0]].size == result.size
        if is_wide and is_added and len(users[value]) == 1:
            others = (each for each in (*reader.operands, *reader.results) if each != value)
            if all(stored[each] for each in others):
                accumulating[index], stored[op.results[0]] = users[value][0], False
    reads = {(value, root) for value, root in fusion.reads if stored[value]}
    return replace(fusion, stored=stored, reads=reads, accumulating=accumulating)


def is_stencil_shift(op: Op) -> bool:
    """Whether `op` is a slice or a pad that shifts an array by a few rows."""
    return Trait.STENCIL in op.traits


def _moves_elements(op: Op) -> bool:
    return op.kind in (Kind.VIEW, Kind.COPY) and Trait.RESHAPE not in op.traits


def _read_through(
    graph: Graph, stored: list[bool], fusions: list[tuple[int, ...]], test: Callable[[Op], bool]
) -> set[tuple[int, int]]:
    """Returns `(value, fusion)` wherever a fusion reads a stored value through an op for which
    `test` is true."""
    found: dict[int, set[int]] = defaultdict(set)
    for op, roots in zip(reversed(graph.ops), reversed(fusions)):
        if test(op):
            for value in op.operands:
                found[value].update(roots)
        elif op.results and op.results[0] in found and not stored[op.results[0]]:
            for value in op.operands:
                found[value] |= found[op.results[0]]
    return {(value, root) for value, roots in found.items() if stored[value] for root in roots}


def _postponed(graph: Graph, distance: int) -> Iterator[tuple[int, int]]:
    """Yields `(index, time)` for each matmul that no other matmul waits for, such as a weight's
    gradient. The time is `distance` matmuls later, but stays within its loop or branch."""
    if not distance:
        return
    matmuls = [index for index, op in enumerate(graph.ops) if op.kind is Kind.MATMUL]
    awaited: set[int] = set()
    for op in reversed(graph.ops):
        waits = op.kind in (Kind.MATMUL, Kind.ENTER) or Trait.BARRIER in op.traits
        if waits or not awaited.isdisjoint(op.results):
            awaited.update(op.operands)
    for number, index in enumerate(matmuls):
        if graph.ops[index].results[0] not in awaited:
            ends = (
                region.stop - 1 for region in graph.regions if region.start <= index < region.stop
            )
            yield index, min([matmuls[min(number + distance, len(matmuls) - 1)], *ends])


def _can_be_epilogue(root: Op, host: Op, into_matmul: bool) -> bool:
    """Whether the fusion that ends in `root` can run inside `host`, the op that feeds it."""
    if root.kind not in _FUSIBLE - {Kind.COPY} and Trait.EPILOGUE not in root.traits:
        return False
    return host.kind is Kind.ELEMENTWISE or (host.kind is Kind.MATMUL and into_matmul)


def _fuse_producers(
    graph: Graph,
    free: list[bool],
    behind_barrier: set[int],
    regions: list[int],
    into_matmuls: list[bool],
) -> tuple[list[bool], list[tuple[int, ...]]]:
    """Fuses cheap ops into their users. Returns the fields `stored` and `fusions` of `Fusion`.
    `into_matmuls` marks the values that can be made inside a matmul that reads them."""
    ops, users = graph.ops, graph.users()
    repeatable = _repeatable(graph, users, behind_barrier)

    def absorbs(user: Op, value: int) -> bool:
        if user.kind is Kind.MATMUL:
            return into_matmuls[value]
        if user.kind is Kind.UPDATE:
            return user.operands[0] != value
        return user.kind in _FUSES_OPERANDS

    stored = [not is_free for is_free in free]
    fusions: list[tuple[int, ...]] = [(index,) for index in range(len(ops))]
    for index in reversed(range(len(ops))):
        op = ops[index]
        if op.kind not in _FUSIBLE or not op.results or op.results[0] in behind_barrier:
            continue
        (value,) = op.results
        takers, region = users[value], regions[index]
        if free[value] or all(absorbs(ops[u], value) and regions[u] == region for u in takers):
            roots = {root for user in takers for root in fusions[user]}
            if roots and (len(roots) == 1 or free[value] or repeatable[value]):
                stored[value], fusions[index] = False, tuple(roots)
    return stored, fusions


def _repeatable(graph: Graph, users: list[list[int]], behind_barrier: set[int]) -> list[bool]:
    """For each value, whether recomputing it from stored values is as cheap as reading it."""
    sizes = {tensor: tensor.bytes for tensor in set(graph.tensors)}
    size = [sizes[tensor] for tensor in graph.tensors]
    inputs = [frozenset((value,)) for value in range(len(size))]
    depth, repeatable = [0] * len(size), [False] * len(size)
    for op in graph.ops:
        if op.kind is Kind.CONSTANT:
            for value in op.results:
                inputs[value] = frozenset()
        if op.kind not in _FUSIBLE or not op.results or op.results[0] in behind_barrier:
            continue
        (value,) = op.results
        if op.kind is Kind.VIEW and size[value] < size[op.operands[0]]:
            repeatable[value] = True  # A slice reads only what it yields.
            continue
        read = frozenset().union(*[inputs[operand] for operand in op.operands])
        length = max([depth[operand] for operand in op.operands])
        if op.kind is Kind.ELEMENTWISE:
            length += 1
        reads_no_more = sum([size[source] for source in read]) <= _SMALL_OPERANDS * size[value]
        repeatable[value] = reads_no_more and length <= _LONGEST_REPEATED_CHAIN
        if repeatable[value] or len(users[value]) == 1:
            inputs[value], depth[value] = read, length
        elif reads_no_more:
            depth[value] = length  # The rest of a long chain is no cheaper to repeat.
    return repeatable


def _relabels(graph: Graph, read_in_place: Trait) -> list[bool]:
    """For each value, whether a matmul can read it with no copy. That holds for the result of an op
    that is never fused, for its reshapes and simple transposes, and for what `read_in_place` adds:
    a cast from 8 bits, or a scan's row of a stack that does not change, unlike a cache."""
    relabels = [False] * len(graph.tensors)
    updated = graph.overwritten().union(*(op.results for op in graph.ops if op.kind is Kind.UPDATE))
    for op in graph.ops:
        for value in op.results:
            is_relabel = Trait.RESHAPE in op.traits
            if Trait.TRANSPOSE in op.traits:
                is_relabel = len(graph.tensors[value].shape) <= 3
            elif Trait.READS_SLICE in op.traits & read_in_place:
                stack = op.operands[0]
                is_row = graph.tensors[value].shape[1:] == graph.tensors[stack].shape[1:]
                is_relabel = is_row and stack not in updated
            elif Trait.CAST in op.traits & read_in_place:
                is_relabel = graph.tensors[op.operands[0]].element_bytes <= 1
            relabels[value] = op.kind not in _FUSIBLE or (is_relabel and relabels[op.operands[0]])
    return relabels
