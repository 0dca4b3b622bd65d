"""What a plan says about a program: how to rewrite it, and which constraints to insert.

The constraints name ops by their index in the program's `Graph`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxshard._records import stored_as

from .graph import NO_STRUCTURE, Spec, Structure

Chain = tuple[Spec | None, ...]
"""The shardings that a value passes through, in order. `None` stands for an optimization barrier. A
barrier keeps XLA from fusing ops across it, and from merging two equal reshards."""


class Constraint(NamedTuple):
    """The sharding constraints to insert on one operand of one op."""

    op: int
    operand: int
    chain: Chain


class LocalOp(NamedTuple):
    """Marks an op that each device runs on its own shards, as in a `shard_map`. The record gives
    the shardings of the op's operands and results."""

    op: int
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...]
    implementation: int = 0
    """If the op is a `Kernel`, the index of the chosen entry of `Kernel.implementations`."""

    @property
    def stops_loops(self) -> bool:
        """Whether the op is the `any` that decides if a vmapped `while_loop` goes on. Each device
        applies it to its own examples alone. It is the only `LocalOp` that returns a scalar."""
        return self.results == ((),)


class MemoryOrder(NamedTuple):
    """The layout in memory that an op's result must have: its dimensions, from major to minor."""

    op: int
    dims: tuple[int, ...]
    spec: Spec


class RuleSplit(NamedTuple):
    """How a plan splits a function that has a `sharding_rule`. The dimension that the rule calls
    `names[i]` is split over the mesh axes `axes[i]`."""

    key: str
    """Identifies the call by the function's name, its arguments' types and its sharding rule."""
    names: tuple[str, ...]
    axes: tuple[tuple[str, ...], ...]
    implementation: int = 0
    """The plan's choice among `Kernel.implementations`. `names` come from that one's rule."""


@dataclass(frozen=True)
class Rewrites:
    """How a program is changed before it is sharded. The defaults change nothing."""

    chunks: int = stored_as("pieces", 1)
    """The number of chunks in which the largest temporary, usually the logits, is computed."""
    partial_sums: int = 1
    """The number of partial sums in which a loop accumulates each gradient. These are added
    together only after the loop, so that no iteration needs an all-reduce."""
    offloaded_state: tuple[int, ...] = stored_as("hosted", ())
    """The positions of the arguments that stay in host memory between calls."""
    drops_checkpoints: bool = False
    """Whether the function's own `jax.checkpoint`s are undone, because the step does not fit with
    what they keep."""
    stacks_chains: bool = False
    """Whether chains of ops that are alike, such as an optimizer's for each weight, are stacked."""
    sorted_parts: int = 1
    """The number of parts in which a layer of experts sorts its tokens, each part by itself."""
    microbatches: int = 1
    """The number of parts into which the batch is split, after the step is differentiated."""
    unrolls_layers: bool = False
    """Whether the scans over layers are unrolled inside the loop over microbatches."""
    widens_products: bool = False
    """Whether a matmul that yields a gradient does so in the dtype of the gradient's total."""
    paddable: tuple[int, ...] = ()
    """The positions of the arguments that may be split unevenly, and so become `PaddedArray`s."""


class Remat(NamedTuple):
    """Rematerialization: the values of the forward pass that are recomputed or offloaded, instead
    of staying on the device. Each value is given as an index into `Residuals.candidates`."""

    recomputed: tuple[int, ...] = ()
    offloaded: tuple[int, ...] = ()


@dataclass(frozen=True)
class Annotations:
    """All the edits that a plan makes to one lowered program."""

    fingerprint: str
    """The `Graph.fingerprint` of the graph that these annotations were made for."""
    constraints: tuple[Constraint, ...]
    local_ops: tuple[LocalOp, ...]
    memory_orders: tuple[MemoryOrder, ...]
    has_memory_limit: bool
    """Whether the program fits the memory budget only if XLA is given that budget as a limit."""
    is_stand_in: bool = False
    """Whether the program was lowered for the local machine instead of the target machine. That
    happens if the target is not attached and JAX cannot lower the program without it."""
    structure: Structure = NO_STRUCTURE
    """A hash of the graph that ignores the values of constants. It lets the plan be reused for a
    program that differs only in those values."""
