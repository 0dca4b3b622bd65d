"""Describes in words what each mesh axis of a solution does.

An axis is named by how it splits the matmuls that apply weights:

    the axis splits                    its name
    a weight                           tensor parallel, or expert parallel if by expert
    the batch dimension of the input   data parallel, or FSDP if the weights are stored split
    another dimension of the input     sequence parallel, or spatially parallel in a convolution
"""

from collections import defaultdict
from collections.abc import Collection

from jaxshard._program.graph import Spec

from .analysis.weights import Operand, Weights, WeightUse
from .decisions import Decisions

_LEAST_NAMED_SHARE = 0.2
"""A mesh axis's description names each kind of parallelism that covers this share of the FLOPs."""


def parallelism(decisions: Decisions, weights: Weights) -> tuple[str, ...]:
    """Describes each mesh axis in words such as "FSDP" or "tensor parallel"."""
    return tuple(map(_AxisNamer(decisions, weights).words, decisions.solved.mesh.names))


def kind_of(words: str) -> str:
    """The kind of parallelism that does most of an axis's work, given the axis's description."""
    first = words.removeprefix("a mix of ").partition(" ")[0].lower()
    return {"spatially": "sequence", "split": "other"}.get(first, first)


class _AxisNamer:
    def __init__(self, decisions: Decisions, weights: Weights) -> None:
        self._decisions, self._graph = decisions, decisions.model.graph
        self._batch, self._sources, self._uses = weights
        self._weights = weights.arguments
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

    def _role(self, use: WeightUse, axis: str) -> str:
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

    def _spec(self, operand: Operand) -> Spec:
        member = self._decisions.model.grouping.members[operand.op]
        op = self._graph.ops[operand.op]
        return self._decisions.spec(member.operand(self._graph, op, operand.position))

    def _data_words(self, axis: str) -> str:
        weights = self._weights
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
