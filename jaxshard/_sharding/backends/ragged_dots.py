"""The buffers of a `ragged_dot` on a backend with no kernel for it."""

from collections.abc import Iterator

from ..analysis.liveness import Buffer
from ..analysis.ragged_dots import masked_copies
from .backend import Analysed


def masked_rows(program: Analysed) -> Iterator[Buffer]:
    for index, op in enumerate(program.graph.ops):
        for value, copies in zip(
            op.operands, masked_copies(program.graph, program.grouping, index)
        ):
            yield Buffer(index, index + 1, copies, value)
