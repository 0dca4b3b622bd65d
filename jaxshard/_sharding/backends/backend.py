"""Defines `Backend`. Also lists the scratch buffers that XLA needs on more than one platform."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxshard._machine.chips import Chip
from jaxshard._machine.network import CollectiveKind
from jaxshard._program.graph import Graph, Kind, Op, Trait

from ..analysis.fusion import Fusion
from ..analysis.liveness import Buffer
from ..analysis.memory_order import DirectRead
from ..analysis.work import masked_copies
from ..groups import Grouping

LEAST_EXPOSED = 0.05
"""The share of a transfer's time that is exposed at best, with compute to hide all of it."""


@dataclass(frozen=True)
class Analysed:
    """A program's graph with some analyses of it. This is the input to `Backend.extra_buffers`."""

    graph: Graph
    grouping: Grouping
    fusion: Fusion
    direct_reads: list[DirectRead]


ShardShape = Callable[[int], np.ndarray]
"""A function that returns the shape of one device's shard of a value, under the chosen plan."""

OrderedOps = Iterable[tuple[int, tuple[int, ...]]]
"""Pairs of an op's index and the memory layout that its result must have, major dimension first."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """How XLA compiles for one platform. The defaults describe an ideal compiler."""

    # Compute.
    has_ragged_kernel: bool = True
    """Whether XLA has a kernel for `ragged_dot`. If not, each row is multiplied by every matrix."""
    fuses_into_matmul: bool = False
    """Whether the elementwise ops before and after a matmul run inside it."""
    read_in_place: Trait = Trait.NONE
    """The ops that a matmul does itself as it reads an operand, even if it fuses with no others."""
    sums_in_matmuls: bool = False
    """Whether a matmul can add its result to a total in place, though it fuses with no other op."""
    merges_siblings: bool = False
    """Whether fusions that read the same array become one kernel, which reads the array once."""
    sector_bytes: int = 0
    """The fewest bytes that one access to memory moves."""
    reorder_accesses: float = 0.0
    """The time to copy an array into another memory layout, as a number of reads of that array."""

    # Communication.
    overlaps: frozenset[CollectiveKind] = frozenset()
    """The kinds of collective that can run while the device computes."""
    least_exposed: float = LEAST_EXPOSED
    """The share of such a collective's time that is exposed even if there is compute to hide all of
    it."""
    least_exposed_if_queued: float = LEAST_EXPOSED
    """Replaces `least_exposed` under `overlap_options`, for a collective that is not pipelined. It
    still delays the collectives that a matmul is waiting for, since they share one queue."""
    overlap_options: Mapping[str, Mapping[str, int | str]] = field(default_factory=dict)
    """Two sets of compiler options that hide more communication. Under "queued", XLA may have
    several collectives in flight. Under "pipelined", it also moves collectives into another trip of
    their loop, at a cost in memory and copies. `Decisions.overlap` says which set a plan needs."""
    merges_sums: bool = False
    """Whether all-reduces that no matmul waits for are merged, and so share their latency."""
    launch_seconds: float = 0.0
    """The fixed time that each collective takes, beyond the network's time."""
    narrowest_scatter: tuple[int, int] = (1, 1)
    """The limits `(rows, columns)` on a reduce-scatter's shards. If the last dimension is
    scattered, its shards must be at least `columns` long. Shards of any other scattered dimension
    must be a multiple of `rows`. Otherwise XLA uses an all-reduce."""
    scatter_padding: float = 0.0
    """The padding that a reduce-scatter sends, as a share of its data. There is no padding if the
    result's last dimension is split."""
    packs_contiguous_shards: bool = True
    """Whether gathering or summing contiguous shards takes memory traffic beyond the network's
    time. It does not if the network's time was measured with that traffic in it, as NCCL's is."""
    strided_accesses: float = 0.0
    """The extra memory traffic to transpose an array whose collective runs along an inner
    dimension, as a multiple of what the collective itself reads and writes."""

    # Memory.
    has_host_memory: bool = False
    """Whether the host's memory is separate from the device's, so that offloading saves memory."""
    goes_by_peak: bool = False
    """Whether `peak_memory_in_bytes` decides if a compiled program fits. Otherwise, the sum of the
    program's arguments, results and temporaries must fit."""
    overwrites_operands: bool = True
    """Whether an elementwise fusion overwrites an operand that it is the last to read."""
    postpones_matmuls: int = 0
    """If no other matmul needs a matmul's result, XLA may run it this many matmuls later."""
    slack: float = 1.0
    """The memory that XLA allocates for temporaries, divided by their peak size if ops run in
    program order. The excess goes to fragmentation, prefetches and copies."""
    limited_slack: float | None = None
    """Replaces `slack` when XLA is given a memory limit. `None` if the backend accepts no limit."""
    limited_slowdown: float = 1.0
    """The compute time under `memory_options`, as a multiple of the time without those options."""
    extra_buffers: tuple[Callable[[Analysed], Iterable[Buffer]], ...] = ()
    """Functions that each list some buffers that XLA needs beyond the program's own values."""

    # Workarounds. `tests/program/test_workarounds.py` finds each in the lowered text.
    barriers: Callable[[Graph, list[bool]], set[int]] = lambda graph, free: set()
    """Finds the values that XLA must not fuse. The plan puts an `optimization_barrier` on each."""
    memory_orders: Callable[[Graph, ShardShape, Chip], OrderedOps] = lambda graph, shard, chip: ()
    """Finds the results whose memory layout must not be left to XLA, and the layout for each."""
    assumed_options: Callable[[Chip], Mapping[str, int]] = lambda chip: {}
    """Returns the compiler options for a chip. The other fields assume that these are set."""
    memory_options: Callable[[int, int], Mapping[str, int]] = lambda budget, argument_bytes: {}
    """Returns compiler options that make XLA try to fit, given `(budget, argument_bytes)`."""
    barrier_options: Mapping[str, str] = field(default_factory=dict)
    """The compiler options without which XLA would remove optimization barriers too early."""
    all_reduce_drops_nan: bool = True
    """Whether a maximum or a minimum across devices may lose a NaN."""


INDEX_BYTES = 4
_LARGEST_TOP_K = 16
_SHORTEST_TOP_K_ROW = 1024
"""XLA's GPU kernel for `top_k` needs rows at least this long. It also needs
`k <= _LARGEST_TOP_K`."""
_OWN_THEIR_RESULTS = {Kind.ELEMENTWISE, Kind.COPY, Kind.REDUCE, Kind.MATMUL, Kind.UNFUSED}


def sort_scratch(program: Analysed) -> Iterator[Buffer]:
    """Yields the scratch memory of each sort, and of each `top_k` that is compiled to a sort.

    A stable sort carries an index for each element, and a `top_k` also needs a copy of its operand
    to sort. An operand that no later op reads can be overwritten, so its size is subtracted.
    """
    graph, sorts = program.graph, list(sorting_ops(program.graph))
    users, producers = (graph.users(), graph.producers()) if sorts else ([], [])
    donated = {argument.value for argument in graph.arguments if argument.donated}
    for index, op in sorts:
        keys, result = graph.tensors[op.operands[0]], graph.tensors[op.results[0]]
        element_bytes: float = INDEX_BYTES
        if Trait.TOP_K in op.traits:
            has_kernel = result.shape[-1] <= _LARGEST_TOP_K and keys.dtype in (
                "float32",
                "bfloat16",
            )
            if has_kernel and keys.shape[-1] >= _SHORTEST_TOP_K_ROW:
                continue
            element_bytes += keys.element_bytes
        for value in op.operands:
            is_writable = graph.ops[producers[value]].kind in _OWN_THEIR_RESULTS or value in donated
            last_read = max(user for user in users[value] if value in graph.ops[user].reads)
            if is_writable and last_read == index:
                element_bytes -= graph.tensors[value].element_bytes
        yield scratch_like_operand(program, index, max(element_bytes, 0))


def sorting_ops(graph: Graph) -> Iterator[tuple[int, Op]]:
    """Yields each sort and each `top_k`, with its index."""
    for index, op in enumerate(graph.ops):
        if Trait.SORT in op.traits or Trait.TOP_K in op.traits:
            yield index, op


def scratch_like_operand(program: Analysed, index: int, element_bytes: float) -> Buffer:
    """Returns a scratch buffer for op `index`, with the shape and sharding of its first operand."""
    op = program.graph.ops[index]
    place = program.grouping.members[index].operand(program.graph, op, 0)
    scale = element_bytes / place.tensor.element_bytes
    return Buffer(index, index + 1, place, op.results[0], scale=scale)


def masked_rows(program: Analysed) -> Iterator[Buffer]:
    """Yields buffers for the `masked_copies` of each `ragged_dot`, for when XLA has no kernel."""
    for index, op in enumerate(program.graph.ops):
        for value, copies in zip(
            op.operands, masked_copies(program.graph, program.grouping, index)
        ):
            yield Buffer(index, index + 1, copies, value)
