"""The number format in which a matmul multiplies, from its dtypes and its precision."""

import re
from collections.abc import Iterable

import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from .graph import Multiplier, Tensor

_SLOWER_LAST = "int8", "float8", "bfloat16", "float32", "float32_high", "float32_highest", "float64"
_OF_ALGORITHM = {"bf16": "bfloat16", "f16": "bfloat16", "f32": "float32_highest", "f64": "float64"}


def multiplier_of(op: ir.Operation, operands: Iterable[Tensor]) -> Multiplier:
    """Narrower operands are widened to the widest. A complex product is four real ones."""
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
        return "bfloat16"
    if dtype.startswith("float"):
        return "float8"
    return "int8" if jnp.dtype(dtype).itemsize == 1 else "float32_highest"
