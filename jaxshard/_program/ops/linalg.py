"""Decompositions and solves. They split along batch dimensions, and need each matrix whole."""

import re
from collections.abc import Callable

from ..graph import Rule
from .handler import MlirOp, handler

_ROUTINES = {
    "potrf": 1 / 3,  # Cholesky
    "getrf": 2 / 3,  # LU
    "geqrf|geqp3|orgqr|ungqr|sytrd|hetrd": 4 / 3,  # QR, its Q, and tridiagonal form
    "gehrd": 10 / 3,  # Hessenberg form
    "syevd|heevd": 9,  # eigh
    "gesdd|gesvdj?": 21,  # SVD
    "geev|gees": 25,  # eig and Schur
}
"""By LAPACK's names: the FLOPs for an n x n matrix over n cubed (Golub and Van Loan)."""


def _cubic(factor: float) -> Callable[[MlirOp, Rule], float]:
    def flops(op: MlirOp, rule: Rule) -> float:
        matrices = op.operands[0]
        return factor * matrices.size * min(matrices.shape[-2:]) * _passes(op)

    return flops


def _solve_flops(op: MlirOp, rule: Rule) -> float:
    triangle, sides = op.operands[:2]
    return triangle.shape[-1] * sides.size * _passes(op)


def _passes(op: MlirOp) -> int:
    return 4 if op.operands[0].dtype.startswith("complex") else 1


def library_flops(target: str) -> Callable[[MlirOp, Rule], float] | None:
    """For a call of LAPACK or of its like on a GPU, such as "cusolver_syevd_ffi"."""
    if re.fullmatch(r"(lapack|blas)_[sdcz]trsm(_ffi)?", target):
        return _solve_flops
    for names, factor in _ROUTINES.items():
        if re.fullmatch(rf"(lapack_[sdcz]|(cu|hip)(solver|hybrid)_)({names})_ffi", target):
            return _cubic(factor)
    return None


@handler("stablehlo.cholesky", flops=_cubic(1 / 3))
def cholesky(op: MlirOp) -> Rule:
    """XLA would gather the batch, so each device is made to factor its own matrices."""
    return op.shardy_rule()._replace(manual=True)


@handler("stablehlo.triangular_solve", flops=_solve_flops, attributes=("left_side",))
def triangular_solve(op: MlirOp) -> Rule:
    return op.shardy_rule()._replace(manual=True)


@handler("LuDecomposition", flops=_cubic(2 / 3))
def lu(op: MlirOp) -> Rule:
    """On a TPU. It returns the factors, the pivots and the permutation."""
    return op.einsum("... _ _ -> ... _ _, ... _, ... _")


@handler("Qr", flops=_cubic(4 / 3))
@handler("Eigh", flops=_cubic(9))
def qr_or_eigh(op: MlirOp) -> Rule:
    """On a TPU. Each returns matrices and vectors."""
    return op.einsum("... _ _ -> ... _ _, ... _")


@handler("ProductOfElementaryHouseholderReflectors", flops=_cubic(4 / 3))
def householder_product(op: MlirOp) -> Rule:
    """The second half of a QR decomposition on a TPU."""
    return op.einsum("... _ _, ... _ -> ... _ _")
