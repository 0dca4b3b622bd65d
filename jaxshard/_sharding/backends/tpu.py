"""XLA's TPU backend.

Its figures were set by hand, against the benchmark workloads as libtpu 0.0.42 compiles them for a
v5e with no chip present. None was timed on a device.
"""

from collections.abc import Iterator

from jaxshard._machine.chips import Chip
from jaxshard._machine.network import CollectiveKind
from jaxshard._program.graph import Graph, Kind, Trait

from ..analysis.liveness import Buffer, Unscattered
from ..analysis.memory_order import updates_in_place
from ..groups import PARTIAL
from .backend import Analysed, Backend, OrderedOps, ShardShape
from .tpu_barriers import barrier_values


def _reordered_arguments(program: Analysed) -> Iterator[Buffer]:
    """Yields the copies of arguments that are kept in a second memory order.

    If a dot wants a part of an array that is updated in place, such as one layer of a cache, in
    another memory order, the compiler keeps all of the array in that order too.
    """
    end = len(program.graph.ops)
    for read in program.direct_reads:
        if read.copied:
            yield Buffer(0, end, read.operand.place, read.value, read.operand, read.copied)


def _unscattered_sums(program: Analysed) -> Iterator[Buffer]:
    """Yields the unsliced sums that stay live where a reduce-scatter becomes an all-reduce. The
    slice is fused into the sum's users, so the whole sum is held until the last of them."""
    grouping, fusion, producers = program.grouping, program.fusion, program.graph.producers()
    for edge in grouping.edges:
        if PARTIAL in edge.source.view and len(edge.source.tensor.shape) > 1:
            last = max(fusion.span(user)[1] for user, _ in edge.uses)
            condition = Unscattered(edge.source, edge.target)
            yield Buffer(producers[edge.value] + 1, last + 1, edge.source, edge.value, condition)


def _hoisted_casts(program: Analysed) -> Iterator[Buffer]:
    """Yields the casts that the compiler moves out of loops. If a loop casts each slice of a
    stacked array to a narrower dtype, the whole array is cast before the loop starts."""
    graph, grouping = program.graph, program.grouping
    overwritten = graph.overwritten()
    producers = graph.producers()
    for region in graph.regions:
        stacks: dict[int, int] = {}
        for op in graph.ops[region.start : region.stop]:
            if Trait.READS_SLICE in op.traits and op.operands[0] not in overwritten:
                if graph.ops[producers[op.operands[0]]].kind is Kind.ENTER:
                    stacks[op.results[0]] = op.operands[0]
            elif Trait.RESHAPE in op.traits and op.operands[0] in stacks:
                stacks[op.results[0]] = stacks[op.operands[0]]
            elif Trait.CAST in op.traits and op.operands[0] in stacks:
                stack = grouping.homes[stacks[op.operands[0]]]
                scale = graph.tensors[op.results[0]].element_bytes / stack.tensor.element_bytes
                if scale < 1:
                    yield Buffer(region.start, region.stop, stack, op.results[0], scale=scale)


def _orders_of_updates(graph: Graph, shard_shape: ShardShape, chip: Chip) -> OrderedOps:
    """Keeps an argument that is updated in place in the order in which it arrived. The compiler
    would otherwise copy all of it, there and back, to match the order of a small update."""
    rows, lanes = chip.tile
    for index in updates_in_place(graph):
        shard = shard_shape(graph.ops[index].results[0])
        dims = sorted(range(len(shard)), key=lambda dim: shard[dim] > 1)
        # The order in which a shard arrives is known only if it fills its tiles.
        if len(dims) > 1 and shard[dims[-1]] % lanes == 0 and shard[dims[-2]] % rows == 0:
            yield index, tuple(dims)


def _assumed_options(chip: Chip) -> dict[str, int]:
    """By default, a gather of 256 MiB or more and its matmul become a ring of small steps, which
    is neither the collective nor the memory that was planned."""
    return {"xla_jf_spmd_threshold_for_windowed_einsum_mib": 1_000_000}


def _memory_options(budget: int, argument_bytes: int) -> dict[str, int]:
    """Options that make the TPU compiler schedule and recompute to fit `budget`.

    The compiler aims at the bytes that are live at once, but may take twice as many for the
    temporaries among them. So it is told to aim at the arguments, plus half of the rest.
    """
    percent = min(100, round(100 * (argument_bytes + (budget - argument_bytes) / 2) / budget))
    return {
        "xla_tpu_max_hbm_size_mib": -(-budget // 2**20),
        "xla_jf_rematerialization_percent_shared_memory_limit": percent,
        "xla_tpu_scheduler_percent_shared_memory_limit": percent,
    }


TPU = Backend(
    has_host_memory=True,
    goes_by_peak=True,
    # Set against the compiler's own cycle estimates.
    reorder_accesses=2.0,
    launch_seconds=2e-6,
    # Set against the compiled programs.
    fuses_into_matmul=True,
    overlaps=frozenset({CollectiveKind.ALL_GATHER, CollectiveKind.PERMUTE}),
    narrowest_scatter=(8, 256),
    scatter_padding=0.1,
    extra_buffers=(_reordered_arguments, _unscattered_sums, _hoisted_casts),
    slack=1.16,  # `benchmarks.fit` prints it.
    limited_slack=1.0,
    barriers=barrier_values,
    memory_orders=_orders_of_updates,
    assumed_options=_assumed_options,
    memory_options=_memory_options,
    all_reduce_drops_nan=False,
)
