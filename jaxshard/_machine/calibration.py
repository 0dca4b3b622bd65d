"""How far a machine falls short of its datasheet, by measurement.

Each known chip's calibration is in `calibrations.json`, which `python -m benchmarks.fit` writes.
"""

import functools
import math
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np

from jaxshard._records import Format


class Curve(NamedTuple):
    """The measured time of one kind of collective over its ideal time, by size."""

    kind: str
    devices: int
    is_between_nodes: bool
    bytes: tuple[float, ...]
    """The larger of the operand and the result, on one device. Ascending."""
    slowdowns: tuple[float, ...]

    def at(self, size: float) -> float:
        return float(np.interp(math.log2(max(size, 1)), np.log2(self.bytes), self.slowdowns))


class Rate(NamedTuple):
    """How fast matmuls of one number format are, as a multiple of the rate for bfloat16."""

    format: str
    speed: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The defaults are a machine that does all that its datasheet says."""

    matmul_efficiency: float = 1.0
    """The share of the matrix rate that a large matmul reaches."""
    kernel_efficiency: float = 1.0
    """The share of that rate which a kernel reaches, such as flash attention."""
    memory_efficiency: float = 1.0
    """The share of the memory bandwidth that a fusion reaches."""
    fft_efficiency: float = 1.0
    """The share of the vector rate that an FFT reaches."""
    lookup_seconds: float = 0.0
    """What a gather or a scatter takes for each index, beside its memory traffic."""
    convolution_accesses: float = 0.0
    """The extra times that a convolution's arrays are read or written, to lay them out for it."""
    launch_seconds: float = 0.0
    """What the smallest matmul takes."""
    ridge: float = 0.0
    """How much longer than either a matmul takes, as a share, if its arithmetic and its memory
    traffic take equally long. On a true roofline it is 0."""
    rates: tuple[Rate, ...] = ()
    """These take the place of the datasheet's."""
    curves: tuple[Curve, ...] = ()

    def __post_init__(self) -> None:
        shares = (share for name, share in vars(self).items() if name.endswith("_efficiency"))
        if min(*shares, *(rate.speed for rate in self.rates)) <= 0:
            raise ValueError("every efficiency and speed must be positive")
        for kind, devices, _, sizes, slowdowns in self.curves:
            is_ascending = (np.diff([0, *sizes]) > 0).all()
            if not (devices and sizes and is_ascending and len(sizes) == len(slowdowns)):
                raise ValueError(f"the curve of {kind} needs a slowdown for each ascending size")

    def matmul_seconds(self, arithmetic: np.ndarray, traffic: np.ndarray) -> np.ndarray:
        """From the seconds that each would take alone."""
        longer, shorter = np.maximum(arithmetic, traffic), np.minimum(arithmetic, traffic)
        return self.launch_seconds + longer + self.ridge * shorter

    def curve(self, kind: str, devices: int, is_between_nodes: bool) -> Curve | None:
        """The nearest that was measured on such links: of this kind if any, then by group size."""
        return min(
            (curve for curve in self.curves if curve.is_between_nodes == is_between_nodes),
            key=lambda curve: (curve.kind != kind, abs(math.log(curve.devices / devices))),
            default=None,
        )


class Fitted(NamedTuple):
    chip: str
    calibration: Calibration


class FittedChips(NamedTuple):
    chips: tuple[Fitted, ...]


FITTED_FILE = resources.files(__package__) / "calibrations.json"
FITTED_FORMAT = Format("calibration", 1, "benchmarks.fit", "install jaxshard again", ValueError)


@functools.cache
def fitted() -> dict[str, Calibration]:
    """By the name of the chip."""
    build = functools.partial(FITTED_FORMAT.decode, FittedChips, where="file")
    return dict(FITTED_FORMAT.loads(FITTED_FILE.read_bytes(), str(FITTED_FILE), build).chips)
