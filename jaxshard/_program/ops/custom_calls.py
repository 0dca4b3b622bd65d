"""Ops whose inside XLA's partitioner cannot see: library calls, kernels and generators.

To give one custom call a rule of its own, register a handler under the name of its target.
"""

from ..compat import PLACEMENT
from ..graph import Rule, Trait
from ..placeholder import TARGET, Placeholder
from .handler import MlirOp, guessed_flops, handler, no_flops
from .linalg import library_flops


def _flops(op: MlirOp, rule: Rule) -> float:
    return (library_flops(op.mlir.attributes["call_target_name"].value) or guessed_flops)(op, rule)


@handler("stablehlo.custom_call", flops=_flops)
def custom_call(op: MlirOp) -> Rule:
    """JAX attaches a rule to some custom calls, such as LAPACK's. Summed factors stay whole, since
    nothing would add up the partial sums."""
    return op.shardy_rule().without_partial_sums()


@handler(TARGET, flops=lambda op, rule: Placeholder.read(op.mlir).flops, traits=Trait.KERNEL)
def placeholder(op: MlirOp) -> Rule:
    """It stands for a kernel or a ruled function, and carries its own rule."""
    return Placeholder.read(op.mlir).rule()


@handler(PLACEMENT, flops=no_flops)
def placement(op: MlirOp) -> Rule:
    """A transfer to the host or back. XLA splits it as any elementwise op."""
    return Rule.elementwise(op.operands, op.results)


@handler("stablehlo.rng_bit_generator")
def rng_bit_generator(op: MlirOp) -> Rule:
    """XLA's own generator cannot skip ahead, so every device makes all the bits."""
    return Rule.replicated(op.operands, op.results)
