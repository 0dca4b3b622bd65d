"""The handler for `dot_general`, the op that every matmul and einsum lowers to.

Its rule is its einsum. For `x @ w` that is `i j, j k -> i k`, and a mesh axis may split any letter:

    i, the rows of x        each device makes some rows of the result       data parallelism
    k, the columns of w     each device makes some columns of it            tensor parallelism
    j, the contraction      each device makes a partial sum of all of it    then an all-reduce

A batched matmul also has letters that both operands and the result share. These split as `i` does.

A matmul's speed depends on the number format that it multiplies in. `multiplier_of` finds that.
"""

import math
import re
from collections.abc import Iterable

import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from ..graph import Kind, Multiplier, Rule, Tensor, Trait
from .handler import MlirOp, handler


def matmul_flops(op: MlirOp, rule: Rule) -> float:
    """Returns a matmul's FLOPs: twice the product of the sizes of all the letters in its einsum."""
    return 2.0 * math.prod(factor.size for factor in rule.factors)


@handler(
    "stablehlo.dot_general",
    kind=Kind.MATMUL,
    flops=matmul_flops,
    traits=Trait.DOT | Trait.ALLOWS_UNEVEN,
    attributes=("dot_dimension_numbers",),
)
def dot_general(op: MlirOp) -> Rule:
    """Returns a matmul's einsum as its sharding rule. XLA can split every dimension in it."""
    return op.shardy_rule()


def fold_transposed_product(transpose: ir.Operation, device_count: int) -> None:
    """Turns `(a @ b).T` into `b.T @ a.T` before planning. XLA does the same, but cannot once a
    sharding constraint lies between the matmul and the transpose.

    JAX writes weight gradients as `(a @ b).T`. Left alone, the gradient becomes a column-major
    array, and XLA copies the weights and the optimizer's state into that layout. A transpose inside
    a loop causes no such copies, so it is not folded.
    """
    product = transpose.operands[0]
    dot = product.owner
    if getattr(dot, "name", "") != "stablehlo.dot_general" or transpose.parent.name != "func.func":
        return
    numbers = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers)
    batch = len(numbers.lhs_batching_dimensions)
    is_swap = list(transpose.attributes["permutation"]) == [*range(batch), batch + 1, batch]
    is_matrix = dot.lhs.type.rank == dot.rhs.type.rank
    if not (is_swap and is_matrix) or dot.algorithm or len(list(product.uses)) > 1:
        return
    dot.operands[0], dot.operands[1] = dot.rhs, dot.lhs
    dot.dot_dimension_numbers = stablehlo.DotDimensionNumbers.get(
        lhs_batching_dimensions=numbers.rhs_batching_dimensions,
        rhs_batching_dimensions=numbers.lhs_batching_dimensions,
        lhs_contracting_dimensions=numbers.rhs_contracting_dimensions,
        rhs_contracting_dimensions=numbers.lhs_contracting_dimensions,
    )
    if dot.precision_config:
        dot.precision_config = ir.ArrayAttr.get(list(dot.precision_config)[::-1])
    product.set_type(transpose.result.type)
    transpose.result.replace_all_uses_with(product)
    transpose.erase()


_SLOWER_LAST = (
    *("int8", "float8", "float16", "bfloat16"),
    *("float32", "float32_high", "float32_highest", "float64"),
)
_OF_ALGORITHM = {"bf16": "bfloat16", "f16": "float16", "f32": "float32_highest", "f64": "float64"}


def multiplier_of(op: ir.Operation, operands: Iterable[Tensor]) -> Multiplier:
    """Returns the number format in which a matmul or a kernel multiplies. This depends on the op's
    precision and the widest dtype among `operands`. A complex matmul is four real ones."""
    if "algorithm" in op.attributes and op.name == "stablehlo.dot_general":
        algorithm = stablehlo.DotAlgorithm(op.attributes["algorithm"])
        name = str(algorithm.lhs_precision_type)
        own = _OF_ALGORITHM.get(name, "float8" if name.startswith("f8") else "float32")
        return Multiplier(own, algorithm.num_primitive_operations)
    config = str(op.attributes["precision_config"]) if "precision_config" in op.attributes else ""
    precision = max(re.findall(r"HIGH\w*", config), default="").lower()
    dtypes = [tensor.dtype for tensor in operands]
    formats = (_format(dtype, precision) for dtype in dtypes)
    passes = 4 if any(dtype.startswith("complex") for dtype in dtypes) else 1
    return Multiplier(max(formats, key=_SLOWER_LAST.index, default="bfloat16"), passes)


def _format(dtype: str, precision: str) -> str:
    if dtype in ("float64", "complex128"):
        return "float64"
    if dtype in ("float32", "complex64"):
        return f"float32_{precision}" if precision else "float32"
    if dtype in ("bfloat16", "float16"):
        return dtype
    if dtype.startswith("float"):
        return "float8"
    return "int8" if jnp.dtype(dtype).itemsize == 1 else "float32_highest"
