"""The habits of each of XLA's backends that bear on the choice of a plan."""

from dataclasses import dataclass

from .network import CollectiveKind


@dataclass(frozen=True)
class Compiler:
    tile: tuple[int, int] = (1, 1)
    """Arrays are padded to this in their two minor dimensions."""
    matrix_tile: int = 1
    """The side of the matrix unit: narrower products leave part of it idle."""
    matmul_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    fuses_into_matmul: bool = False
    overlaps: frozenset[CollectiveKind] = frozenset()
    """The collectives that run beside compute."""


COMPILERS = {
    None: Compiler(),
    "cpu": Compiler(),
    "tpu": Compiler(
        tile=(8, 128),
        matrix_tile=128,
        matmul_efficiency=0.8,
        memory_efficiency=0.65,
        fuses_into_matmul=True,
        overlaps=frozenset({CollectiveKind.ALL_GATHER, CollectiveKind.PERMUTE}),
    ),
    "gpu": Compiler(
        matrix_tile=64,
        matmul_efficiency=0.7,
        memory_efficiency=0.85,
        overlaps=frozenset(CollectiveKind),
    ),
}
