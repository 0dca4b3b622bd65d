"""What a plan writes into the module, by the numbers of the graph's ops."""

from dataclasses import dataclass
from typing import NamedTuple

from .records import Spec

Chain = tuple[Spec | None, ...]
"""The layouts that a value passes through. `None` is a barrier, which keeps XLA from merging what
follows with an equal reshard elsewhere and holding its result in between."""


class Constraint(NamedTuple):
    op: int
    operand: int
    chain: Chain


class LocalOp(NamedTuple):
    """An op to run shard by shard, with the layouts of its operands and results."""

    op: int
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...]


@dataclass(frozen=True)
class Annotations:
    fingerprint: str
    """Of the graph that the numbers refer to."""
    constraints: tuple[Constraint, ...]
    local_ops: tuple[LocalOp, ...]
