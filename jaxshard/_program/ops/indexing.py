"""Ops that read or write at indices which are known only when the program runs."""

from jaxlib.mlir import ir

from ..graph import Kind, Rule, Trait
from .aranges import batch_gather, batch_scatter
from .handler import MlirOp, Partitioning, handler, no_flops
from .reducers import reducer_of
from .repairs import (
    clamp_starts,
    clamp_windows,
    fence_single_write,
    keep_nans,
    sum_rows_in_place,
    widen_indices,
)
from .windows import (
    scatter_function,
    scatter_numbers,
    scatter_on_shards,
    update_slice_on_shards,
    window_dims,
    with_split_windows,
)


def _repair_gather(op: ir.Operation, partitioning: Partitioning) -> None:
    widen_indices(op, [1])
    clamp_windows(op)
    sum_rows_in_place(op, partitioning)


@handler(
    "stablehlo.gather",
    kind=Kind.COPY,
    flops=no_flops,
    traits=Trait.PICKS | Trait.INDEXED,
    attributes=("dimension_numbers",),
    rewrite=batch_gather,
    repair=_repair_gather,
)
def gather(op: MlirOp) -> Rule:
    """`table[ids]`. If the table's rows are split, each device looks up the rows that it holds, and
    the outcomes are summed."""
    return op.shardy_rule()


def _repair_scatter(op: ir.Operation, partitioning: Partitioning) -> None:
    widen_indices(op, [len(op.results)])
    fence_single_write(op, partitioning)
    are_indices_split = any(partitioning.operands.get(1) or ())
    if are_indices_split and partitioning.all_reduce_drops_nan:
        keep_nans(op)


@handler(
    "stablehlo.scatter",
    kind=Kind.UPDATE,
    flops=no_flops,
    traits=Trait.INDEXED,
    attributes=("scatter_dimension_numbers",),
    rewrite=batch_scatter,
    local=scatter_on_shards,
    repair=_repair_scatter,
)
def scatter(op: MlirOp) -> Rule:
    """`x.at[ids].add(updates)`. The updates can be split only if an all-reduce can combine the
    outcomes, as it can for `add` but not for `set`."""
    windows = window_dims(scatter_numbers(op.mlir), len(op.operands[0].shape))
    is_known = scatter_function(op.mlir) is not None
    rule = with_split_windows(op, 2, windows.items()) if is_known else op.shardy_rule()
    return rule if reducer_of(op.mlir) else rule.without_partial_sums()


def _repair_dynamic_slice(op: ir.Operation, _: Partitioning) -> None:
    widen_indices(op, range(1, len(op.operands)))
    clamp_starts(op)


@handler(
    "stablehlo.dynamic_slice",
    kind=Kind.VIEW,
    flops=no_flops,
    traits=Trait.READS_SLICE | Trait.KEEPS_MEMORY_ORDER,
    repair=_repair_dynamic_slice,
)
def dynamic_slice(op: MlirOp) -> Rule:
    return op.shardy_rule()


@handler(
    "stablehlo.dynamic_update_slice",
    kind=Kind.UPDATE,
    flops=no_flops,
    traits=Trait.WRITES_SLICE,
    local=update_slice_on_shards,
)
def dynamic_update_slice(op: MlirOp) -> Rule:
    return with_split_windows(op, 1, enumerate(range(len(op.operands[0].shape))))
