"""Tells a program's weights from its batch, and finds the weight that each value serves.

A *weight* is an argument that does not depend on the batch, and is multiplied by a value that does.
A kernel or a `shard_map` counts as one matmul: its largest weight times its largest other operand.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxshard._program.graph import Graph, Kind, Op, Trait

from .batch import batch_arguments, carried_arguments


class Operand(NamedTuple):
    op: int
    position: int
    value: int


_Product = tuple[list[Operand], list[Op]]
"""A matmul, a kernel or a `shard_map`, as a pair: its operands, and the matmuls inside it."""


class WeightUse(NamedTuple):
    """A product of a weight and an input."""

    weight: Operand
    input: Operand
    flops: float
    expert_dims: tuple[int, ...]
    """The weight's dimensions that index a stack of matrices, such as a stack of experts."""
    is_convolution: bool = False


class Weights(NamedTuple):
    """How a program uses its weights."""

    batch: list[int | None]
    """For each value, the dimension that runs over the examples."""
    sources: dict[int, int]
    """Maps each value that is independent of the batch to the largest argument that feeds it."""
    uses: list[WeightUse]

    @property
    def arguments(self) -> set[int]:
        """The arguments that are weights."""
        return {self.sources[use.weight.value] for use in self.uses}


def find_weights(graph: Graph, batch: list[int | None], fed: set[int] | None = None) -> Weights:
    """`batch` is a guess at each value's batch dimension. `fed` is the set of arguments that come
    from the batch, if that is known."""
    products = list(_products(graph))
    if fed is None:
        fed, batch = _batch(graph, batch, products)
    else:
        batch = [0] * len(batch)
    sources = _weight_sources(graph, fed)
    return Weights(batch, sources, list(_weight_uses(graph, products, sources)))


def served_weights(graph: Graph, weights: Weights) -> dict[int, str]:
    """Maps each value that is a copy of a weight, or a gradient that updates one, to the weight's
    path. Numbers in the path become `*`, so that repeated layers share it."""
    own = weights.arguments
    paths = {a.value: re.sub(r"\b\d+\b", "*", a.path) for a in graph.arguments if a.value in own}
    served = {value: paths[source] for value, source in weights.sources.items() if source in own}
    updated: dict[int, str] = {}
    for op in reversed(graph.ops):
        if op.kind in (Kind.RESULT, Kind.STORE):
            path = (paths if op.kind is Kind.RESULT else updated).get(op.operands[-1])
            updated |= {op.operands[0]: path} if path else {}
        elif op.results and op.results[0] in updated and not op.uses_matrix_unit:
            size, is_joined = graph.tensors[op.results[0]].size, op.traits & _JOINS_ROWS
            arrays = (value for value in op.operands if graph.tensors[value].shape)
            parts = (v for v in arrays if is_joined or graph.tensors[v].size == size)
            updated |= dict.fromkeys(parts, updated[op.results[0]])
    return updated | served


_JOINS_ROWS = Trait.WRITES_SLICE | Trait.JOINS


def _batch(
    graph: Graph, dims: list[int | None], products: list[_Product]
) -> tuple[set[int], list[int | None]]:
    """Returns two things: the values that come from the batch, and each value's batch dimension.

    `dims` is a guess at those dimensions. If the guess looks wrong, as when its batch reaches no
    matmul, dimension 0 is used instead.
    """
    fed = {value for value, dim in enumerate(dims) if dim is not None}
    multiplied = {operand.value for operands, _ in products for operand in operands}
    given = {argument.value for argument in graph.arguments} - carried_arguments(graph)
    single = {value for value in given if graph.tensors[value].shape[:1] == (1,)}
    # Microbatches hide the batch. So does a batch of one, for which some other dimension is taken.
    is_mistaken = not batch_arguments(graph, dims) or any(dims[value] for value in single)
    if fed.isdisjoint(multiplied) or (single and is_mistaken):
        return single or given, [0] * len(dims)
    return fed, dims


def _weight_sources(graph: Graph, fed: set[int]) -> dict[int, int]:
    """Maps each value that is independent of the batch to the largest argument that feeds it."""
    fed = set(fed)
    sources = {a.value: a.value for a in graph.arguments if a.value not in fed}
    for op in graph.ops:
        # What leaves a `shard_map` may be a residual, which is split along every axis.
        if Trait.SHARDS in op.traits or not fed.isdisjoint(op.reads):
            fed.update(op.results)
        elif own := [sources[value] for value in op.reads if value in sources]:
            largest = max(own, key=lambda value: graph.tensors[value].bytes)
            sources.update((value, largest) for value in op.results if value not in fed)
    return sources


def _weight_uses(
    graph: Graph, products: list[_Product], weights: Collection[int]
) -> Iterator[WeightUse]:
    def size(operand: Operand) -> float:
        return graph.tensors[operand.value].bytes

    for operands, ops in products:
        own = [operand for operand in operands if operand.value in weights]
        others = [operand for operand in operands if operand.value not in weights]
        if not (own and others):
            continue
        weight, flops = max(own, key=size), sum(op.flops * op.repeats for op in ops)
        op = graph.ops[weight.op]
        if Trait.DOT in op.traits:
            roles = op.rule.dot_roles(weight.position)
            stacked = tuple(dim for dim, role in enumerate(roles) if role == "batch")
        else:
            is_stack = op.kind is not Kind.MATMUL and len(graph.tensors[weight.value].shape) == 3
            stacked = (0,) if is_stack else ()
        is_convolution = op.kind is Kind.MATMUL and Trait.DOT not in op.traits
        yield WeightUse(weight, max(others, key=size), flops, stacked, is_convolution)


def _products(graph: Graph) -> Iterator[_Product]:
    def whole_operands(index: int, op: Op) -> list[Operand]:
        values = enumerate(op.operands[:2] if op.kind is Kind.MATMUL else op.operands)
        return [Operand(index, i, v) for i, v in values if not graph.tensors[v].is_shard]

    entering: list[Operand] = []
    inside: list[Op] = []
    for index, op in enumerate(graph.ops):
        if any(graph.tensors[value].is_shard for value in op.results):
            entering += whole_operands(index, op)
            if op.uses_matrix_unit:
                inside.append(op)
        elif Trait.SHARDS in op.traits:  # The first result ends the `shard_map`.
            if inside:
                yield entering, inside
            entering, inside = [], []
        elif op.uses_matrix_unit:
            yield whole_operands(index, op), [op]
