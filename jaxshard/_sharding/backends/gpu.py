"""XLA's GPU backend.

Its figures were set by hand to match the benchmark workloads as XLA compiles them for H100s. The
workloads were compiled with no GPU present.
"""

import itertools
from collections.abc import Iterator

import jax

from jaxshard._machine.chips import Chip
from jaxshard._machine.network import CollectiveKind
from jaxshard._program.graph import Graph, Kind, Trait

from ..analysis.liveness import Buffer, residual_stacks
from .backend import Analysed, Backend, OrderedOps, ShardShape, masked_rows, sort_scratch

_NEARBY = 16
"""A matmul's operand may need a copy for cuBLAS. If the operand is made within this many ops of the
matmul, the copy is assumed to be made along with the operand."""


def _library_operands(program: Analysed) -> Iterator[Buffer]:
    """Yields the copies of dot operands that XLA makes for cuBLAS. To avoid a copy, an operand must
    be a batch of matrices whose sides are multiples of 8, and have the wider operand's dtype."""
    graph, grouping, fusion = program.graph, program.grouping, program.fusion
    producers = graph.producers()
    for index, (op, member) in enumerate(zip(graph.ops, grouping.members)):
        if Trait.DOT in op.traits:
            width = max(graph.tensors[value].element_bytes for value in op.operands)
            for position, value in enumerate(op.operands):
                place = member.operand(graph, op, position)
                is_odd = any(size > 8 and size % 8 for size in place.tensor.shape[-2:])
                is_matrices = _is_matrices(op.rule.dot_roles(position), place.tensor.shape)
                if place.tensor.element_bytes < width or is_odd or not is_matrices:
                    is_fresh = graph.ops[producers[value]].kind in (Kind.ELEMENTWISE, Kind.VIEW)
                    stop = fusion.times[index] + 1
                    scale = width / place.tensor.element_bytes
                    start = (
                        producers[value]
                        if is_fresh and index - producers[value] < _NEARBY
                        else index
                    )
                    yield Buffer(start, stop, place, value, scale=scale)


def _is_matrices(roles: tuple[str, ...], shape: tuple[int, ...]) -> bool:
    """Whether a dot's operand reshapes to a batch of matrices with no transpose. For that,
    dimensions with the same role must be adjacent, and the batch dimensions must come first."""
    runs = [role for role, _ in itertools.groupby(r for r, size in zip(roles, shape) if size > 1)]
    return len(runs) == len(set(runs)) and "batch" not in runs[1:]


def _row_major_residuals(graph: Graph, shard_shape: ShardShape, chip: Chip) -> OrderedOps:
    """Keeps row-major each slice of a scan's residuals that is multiplied by a batch of vectors.

    XLA turns such a dot into a product and a sum, and moves the slice's leading dimension of size 1
    to suit them. It then gives the whole stack that layout, by a transposed copy between the loops.
    """
    stacks, producers = residual_stacks(graph), graph.producers()

    def is_stack(value: int) -> bool:
        op = graph.ops[producers[value]]
        return value in stacks or (op.kind in (Kind.ENTER, Kind.ALIAS) and is_stack(op.operands[0]))

    def source(value: int) -> int:
        """The index of the op that makes `value`, looking through reshapes and transposes."""
        op = graph.ops[producers[value]]
        is_view = op.kind in (Kind.VIEW, Kind.PIN) and Trait.READS_SLICE not in op.traits
        return source(op.operands[0]) if is_view else producers[value]

    dots = (op for op in graph.ops if Trait.DOT in op.traits)
    by_vectors = (op for op in dots if any("free" not in op.rule.dot_roles(i) for i in (0, 1)))
    for index in sorted({source(value) for op in by_vectors for value in op.operands}):
        op = graph.ops[index]
        if Trait.READS_SLICE in op.traits and is_stack(op.operands[0]):
            yield index, tuple(range(len(graph.tensors[op.results[0]].shape)))


def _assumed_options(chip: Chip) -> dict[str, int]:
    return {} if chip.overlaps_by_default else {"xla_gpu_enable_latency_hiding_scheduler": True}


_IN_FLIGHT = "xla_gpu_experimental_parallel_collective_overlap_limit"
"""How many collectives XLA may have queued at once. The default is 1, so a collective that is ready
waits until the compute beside the previous one has ended. A long queue delays urgent ones."""


def _pipelining_options() -> dict[str, int | str]:
    """The options that pipeline collectives and host transfers, as the installed JAX spells them.

    The queue must hold the collectives of a whole layer, so its gradients' are merged to save room.
    Pipelining copies each gathered weight into the loop's carry, and unrolling the loop twice saves
    half of those copies.

    XLA overestimates the memory of a pipelined loop by up to three times. Near its own limit it
    would stop overlapping, and recompute matmuls. The plan keeps to the budget, so that limit is
    raised out of reach.
    """
    options: dict[str, int | str] = {}
    for kind in "all_gather", "reduce_scatter", "all_reduce":
        if jax.__version_info__ < (0, 11):
            options[f"xla_gpu_enable_pipelined_{kind}"] = True
        else:
            options[f"xla_gpu_pipeline_{kind}"] = "COLLECTIVE_PIPELINING_MODE_ON"
    return options | {
        "xla_gpu_enable_pipelined_host_offloading": True,
        "xla_gpu_experimental_parallel_async_compute_limit": 8,  # Host copies in flight, from 2.
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**27,
        "xla_gpu_memory_limit_slop_factor": 1000,
        _IN_FLIGHT: 16,
    }


_READ_IN_PLACE = Trait.CAST | (Trait.READS_SLICE if jax.__version_info__ >= (0, 11) else Trait.NONE)
"""XLA's Triton matmuls widen quantized weights as they read them. Before JAX 0.11, every trip of a
scan copies its weights out of their stacks, which triples the memory traffic of decoding."""

GPU = Backend(
    read_in_place=_READ_IN_PLACE,
    has_host_memory=True,
    sector_bytes=32,
    # Set against the compiled programs.
    overlaps=frozenset(CollectiveKind),
    least_exposed=0.4,
    least_exposed_if_queued=0.2,
    overlap_options={"queued": {_IN_FLIGHT: 2}, "pipelined": _pipelining_options()},
    merges_sums=True,
    packs_contiguous_shards=False,
    strided_accesses=2.0,
    sums_in_matmuls=True,
    merges_siblings=True,
    overwrites_operands=False,
    postpones_matmuls=40,
    extra_buffers=(_library_operands, masked_rows, sort_scratch),
    has_ragged_kernel=False,
    memory_orders=_row_major_residuals,
    assumed_options=_assumed_options,
    # Set against `memory_analysis()`.
    slack=1.22,
)
