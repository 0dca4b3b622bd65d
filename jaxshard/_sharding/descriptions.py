"""Describes a solution in words: what each mesh axis does, and which kernels waste work.

An axis is named by how it splits the matmuls that apply weights:

    the axis splits                    its name
    a weight                           tensor parallel, or expert parallel if by expert
    the batch dimension of the input   data parallel, or FSDP if the weights are stored split
    another dimension of the input     sequence parallel, or spatially parallel in a convolution

A kernel or a `shard_map` counts as one matmul: its largest weight times its largest other operand.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxshard._jaxpr.scopes import located
from jaxshard._program.annotations import Rewrites
from jaxshard._program.graph import IDLE, Graph, Kind, Op, Spec, Trait
from jaxshard._units import format_seconds

from .analysis.batch import batch_arguments, carried_arguments
from .analysis.work import kernel_run
from .decisions import Decisions

_LEAST_NAMED_SHARE = 0.2
"""A mesh axis's description names each kind of parallelism that covers this share of the FLOPs."""


class _Operand(NamedTuple):
    op: int
    position: int
    value: int


_Product = tuple[list[_Operand], list[Op]]
"""A matmul, a kernel or a `shard_map`, as a pair: its operands, and the matmuls inside it."""


class _WeightUse(NamedTuple):
    """A product of a weight and an input."""

    weight: _Operand
    input: _Operand
    flops: float
    expert_dims: tuple[int, ...]
    """The weight's dimensions that index a stack of matrices, such as a stack of experts."""
    is_convolution: bool = False


def parallelism(decisions: Decisions, fed: set[int] | None = None) -> tuple[str, ...]:
    """Describes each mesh axis in words such as "FSDP" or "tensor parallel".

    `fed` is the set of arguments that come from the batch. If it is `None`, they are guessed.
    """
    graph = decisions.model.graph
    products = list(_products(graph))
    batch: list[int | None] = [0] * len(graph.tensors)
    if fed is None:
        fed, batch = _batch(graph, decisions.model.batch, products)
    sources = _weight_sources(graph, fed)
    namer = _AxisNamer(decisions, batch, sources, list(_weight_uses(graph, products, sources)))
    return tuple(map(namer.words, decisions.solved.mesh.names))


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
    # Microbatches hide the batch, as does a batch of one.
    if fed.isdisjoint(multiplied) or (single and not batch_arguments(graph, dims)):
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
) -> Iterator[_WeightUse]:
    def size(operand: _Operand) -> float:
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
        yield _WeightUse(weight, max(others, key=size), flops, stacked, is_convolution)


def _products(graph: Graph) -> Iterator[_Product]:
    def whole_operands(index: int, op: Op) -> list[_Operand]:
        values = enumerate(op.operands[:2] if op.kind is Kind.MATMUL else op.operands)
        return [_Operand(index, i, v) for i, v in values if not graph.tensors[v].is_shard]

    entering: list[_Operand] = []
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


class _AxisNamer:
    def __init__(
        self,
        decisions: Decisions,
        batch: list[int | None],
        sources: dict[int, int],
        uses: list[_WeightUse],
    ) -> None:
        self._decisions, self._graph = decisions, decisions.model.graph
        self._batch, self._sources, self._uses = batch, sources, uses
        self._argument_size = sum(self._graph.tensors[a.value].size for a in self._graph.arguments)

    def words(self, axis: str) -> str:
        flops: dict[str, float] = defaultdict(float)
        for use in self._uses:
            flops[self._role(use, axis)] += use.flops
        if not flops:
            is_used = any(axis in self._axes(value) for value in range(len(self._graph.tensors)))
            return "split" if is_used else "replicated"
        ranked, total = sorted(flops, key=lambda role: -flops[role]), sum(flops.values())
        names = [role for role in ranked if flops[role] >= _LEAST_NAMED_SHARE * total]
        words = (self._data_words(axis) if name == "data" else name for name in names)
        listed = " and ".join(words)
        return f"a mix of {listed}" if len(names) > 1 else listed

    def _role(self, use: _WeightUse, axis: str) -> str:
        of_weight, of_input = (
            [dim for dim, axes in enumerate(self._spec(operand)) if axis in axes]
            for operand in (use.weight, use.input)
        )
        if of_weight:
            # What outweighs all the arguments is no weight, but a batch that is made on the spot.
            if self._graph.tensors[use.weight.value].size > self._argument_size:
                return "split"
            return "expert parallel" if of_weight[0] in use.expert_dims else "tensor parallel"
        if not of_input:
            return "replicated"
        if self._batch[use.input.value] in (of_input[0], None):
            return "data"
        return "spatially parallel" if use.is_convolution else "sequence parallel"

    def _spec(self, operand: _Operand) -> Spec:
        member = self._decisions.model.grouping.members[operand.op]
        op = self._graph.ops[operand.op]
        return self._decisions.spec(member.operand(self._graph, op, operand.position))

    def _data_words(self, axis: str) -> str:
        weights = {self._sources[use.weight.value] for use in self._uses}
        if self._are_split(weights, axis):
            return "FSDP"
        state = {self._sources.get(a.value, -1) for a in self._graph.arguments} - {-1, *weights}
        matrices = [value for value in state if len(self._graph.tensors[value].shape) > 1]
        if self._are_split(matrices, axis):
            return "data parallel with sharded state"
        return "data parallel"

    def _are_split(self, values: Collection[int], axis: str) -> bool:
        """Whether more than half of the bytes in `values` are in arrays that `axis` splits."""
        sizes = [(self._graph.tensors[v].bytes, axis in self._axes(v)) for v in values]
        return sum(size if is_split else -size for size, is_split in sizes) > 0

    def _axes(self, value: int) -> set[str]:
        spec = self._decisions.spec(self._decisions.model.grouping.origins[value])
        return {name for axes in spec for name in axes}


def notes_of(decisions: Decisions) -> tuple[str, ...]:
    """Returns the notes for a plan's user: what was not modelled, and which kernels waste work."""
    return *decisions.model.graph.notes, *_repeated_kernels(decisions), *_dense_dots(decisions)


def rewrite_notes(rewrites: Rewrites) -> Iterator[str]:
    """Yields a note for the user on each of `rewrites` that changes how the program computes."""
    if rewrites.drops_checkpoints:
        yield "its jax.checkpoint calls keep too much to fit, so the plan chooses what to recompute"
    if rewrites.stacks_chains:
        yield "alike chains of matmuls are stacked, so that each device runs a few of them whole"
    if (count := rewrites.sorted_parts) > 1:
        yield f"the experts' tokens are sorted in {count} parts, so no device sorts another's"
    if (count := rewrites.chunks) > 1:
        yield f"the largest temporary is computed in {count} chunks, by a scan"
    if (count := rewrites.microbatches) > 1:
        yield f"the batch is split into {count} microbatches"
    if rewrites.unrolls_layers:
        yield "the scan over layers is unrolled, so that no microbatch copies rows of its stacks"
    if (count := rewrites.partial_sums) > 1:
        yield f"accumulators hold {count} partial sums, which are added after their loop"


def _dense_dots(decisions: Decisions) -> Iterator[str]:
    if decisions.mesh_costs.compute.backend.has_ragged_kernel:
        return
    ops = (op for op in decisions.model.graph.ops if Trait.RAGGED in op.traits)
    for dot in dict.fromkeys(located("ragged_dot", op.source) for op in ops):
        yield (
            f"{dot} multiplies each row by every group on its device. That is XLA's way on a CPU, "
            "and on a GPU for a ragged_dot with batch dimensions, as under vmap"
        )


def _repeated_kernels(decisions: Decisions) -> Iterator[str]:
    model, costs = decisions.model, decisions.mesh_costs
    wasted: dict[tuple[str, int, str], float] = {}
    for index, (op, member) in enumerate(zip(model.graph.ops, model.grouping.members)):
        if op.advice:
            choice = decisions.choice(member.group)
            strategy = costs.strategies.of(model.classes[member.group])[choice]
            copies = math.prod(n for n, f in zip(costs.strategies.sizes, strategy) if f == IDLE)
            run = model.tied(kernel_run(model.graph, model.grouping, index))
            seconds = op.repeats * costs.compute.kernel_seconds(run)[choice]
            key = located(op.name, op.source), copies, op.advice
            wasted[key] = wasted.get(key, 0) + seconds
    return (
        f"{kernel} is repeated by {copies} devices, which takes {format_seconds(seconds)} where a "
        f"split would take {format_seconds(seconds / copies)}, and its arrays must be gathered. "
        f"{advice}"
        for (kernel, copies, advice), seconds in wasted.items()
        if copies > 1
    )
