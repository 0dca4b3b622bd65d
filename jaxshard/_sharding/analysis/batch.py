"""Finds which dimension of each value descends from the batch."""

import itertools
from collections import Counter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxshard._program.graph import Graph, Kind, Trait

_KEPT_SHARE = 0.6
"""A dimension is likely to be the batch if at least this share of the matmuls keep it in their
results. In training, two in three keep the batch: those for weights' gradients sum over it."""


def batch_arguments(graph: Graph, dimensions: list[int | None]) -> list[int]:
    """The arguments that are fed anew for each call. These have a batch dimension in `dimensions`,
    and are not among the `carried_arguments`."""
    carried = carried_arguments(graph)
    values = (argument.value for argument in graph.arguments if argument.copies)
    return [value for value in values if dimensions[value] is not None and value not in carried]


def carried_arguments(graph: Graph) -> set[int]:
    """The arguments for which `graph` returns an updated value, as it does for weights."""
    return {value for index in graph.results for value in graph.ops[index].operands[1:]}


def batch_dimensions(graph: Graph) -> list[int | None]:
    """For each value of `graph`, the dimension that is the batch, or `None` if it has none.

    Dimensions belong to one *family* if an op lines them up. The candidates for the batch are the
    families of each argument's first dimension, and of the second in a stack of microbatches.
    Arguments that are not carried state are preferred. Among those, the batch is the family that
    most matmuls keep in their results.
    """
    starts = np.cumsum([0, *(len(tensor.shape) for tensor in graph.tensors)]).tolist()
    is_constant = [graph.ops[op].kind is Kind.CONSTANT for op in graph.producers()]
    pairs = [(0, 0)]
    kept_by_matmuls, in_matmuls, cuts = [], list[int](), []
    for op in graph.ops:
        if op.kind is Kind.BROADCAST and not graph.tensors[op.operands[0]].shape:
            is_constant[op.results[0]] = True  # Shared by unrelated ops, it would join families.
        first_seen: dict[int, int] = {}
        for value, dims in zip(op.operands + op.results, op.rule.operands + op.rule.results):
            sizes = () if is_constant[value] else graph.tensors[value].shape
            for node, (factors, size) in enumerate(zip(dims, sizes), starts[value]):
                if factors and size > 1:
                    pairs.append((first_seen.setdefault(factors[0], node), node))
        if Trait.SHARDS in op.traits:  # A shard has its array's dimensions, but not its factors.
            pairs += zip(*(range(starts[v], starts[v + 1]) for v in op.operands + op.results))
        if Trait.RESHAPE in op.traits and (rows := op.rule.operands[0][:1]) and len(rows[0]) > 1:
            inner = (i for i, own in enumerate(op.rule.results[0]) if own[:1] == rows[0][1:2])
            cuts += [(starts[op.operands[0]], starts[op.results[0]] + dim) for dim in inner]
        if op.kind is Kind.MATMUL:
            kept = {factor for dim in op.rule.results[0] for factor in dim}
            in_matmuls += first_seen.values()
            kept_by_matmuls += [node for factor, node in first_seen.items() if factor in kept]

    families = _families(pairs, starts[-1] + 1)
    # A batch that is cut into microbatches lives on in the rows of each, and not in their count.
    multiplied = {families[node] for node in in_matmuls}
    cuts = [(whole, part) for whole, part in cuts if families[whole] not in multiplied]
    if cuts:
        families = _families(pairs + cuts, starts[-1] + 1)
        multiplied = {families[node] for node in in_matmuls}
    matmuls, members = Counter(families[node] for node in kept_by_matmuls), Counter(families)
    taken, leading = Counter(families[node] for node in in_matmuls), []
    for value in (argument.value for argument in graph.arguments):
        shape = graph.tensors[value].shape
        is_stack = len(shape) > 1 and shape[0] > 1 and families[starts[value]] not in multiplied
        if shape:
            leading.append((value, 0))
        if is_stack and matmuls:
            leading.append((value, 1))
    carried, total = carried_arguments(graph), sum(op.kind is Kind.MATMUL for op in graph.ops)

    def merit(value: int, dim: int) -> tuple[bool, bool, int, int, int]:
        family = families[starts[value] + dim]
        # State is the batch only if no matmul sums over it, as with the `x` of `x + mlp(x)`.
        may_be_batch = value not in carried or 0 < taken[family] == matmuls[family]
        is_likely = may_be_batch and matmuls[family] >= _KEPT_SHARE * total
        return (
            is_likely,
            may_be_batch and matmuls[family] > 0,
            matmuls[family],
            members[family],
            family,
        )

    merits = itertools.starmap(merit, leading)
    batch = max(merits, key=lambda each: each[:-1])[-1] if leading else None
    return [
        own.index(batch) if batch in (own := families[start:stop]) else None
        for start, stop in itertools.pairwise(starts)
    ]


def _families(pairs: list[tuple[int, int]], size: int) -> list[int]:
    """Labels `size` nodes by their connected component, given the edges in `pairs`."""
    adjacency = coo_array((np.ones(len(pairs)), np.array(pairs).T), shape=(size, size))
    return connected_components(adjacency, directed=False)[1].tolist()
