"""A machine as plain data: its datasheet figures, and how far real programs fall short of them.

A `Calibration` records the shortfall. `python -m benchmarks.fit` writes one for each known chip to
`calibrations.json`, and `Hardware.measure` makes one for the devices that are present.
"""

import functools
import math
import numbers
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import NamedTuple, TypeVar

import numpy as np

from jaxshard._records import Format

from .chips import CHIPS, FALLBACKS, STAND_INS, Chip


class Curve(NamedTuple):
    """The measured slowdown of one kind of collective, over what latency and bandwidth predict.

    Attributes:
        devices: How many devices took part in the measured collective.
        bytes: The measured sizes, ascending: of a device's operand or result, whichever is larger.
        slowdowns: For each size, the measured time divided by the predicted time.
    """

    kind: str
    devices: int
    is_between_nodes: bool
    bytes: tuple[float, ...]
    slowdowns: tuple[float, ...]

    def at(self, size: float) -> float:
        return float(np.interp(math.log2(max(size, 1)), np.log2(self.bytes), self.slowdowns))


class Rate(NamedTuple):
    """How fast matmuls of one number format are, as a multiple of the rate for bfloat16."""

    format: str
    speed: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Measured corrections to a chip's datasheet figures. The defaults make no correction.

    Attributes:
        matmul_efficiency: The share of peak matmul FLOP/s that a large matmul reaches.
        kernel_efficiency: The share of peak matmul FLOP/s that flash attention and the like reach.
        memory_efficiency: The share of the memory bandwidth that an XLA fusion reaches.
        fft_efficiency: The share of peak elementwise FLOP/s that an FFT reaches.
        lookup_seconds: The time for each index of a gather or scatter, besides its memory traffic.
        convolution_accesses: How many extra times a convolution's arrays are read or written, to
            change their layout.
        launch_seconds: The time of the smallest matmul.
        ridge: A matmul takes `max(compute, memory) + ridge * min(compute, memory)`, given its times
            for arithmetic and for memory traffic. In a pure roofline model, `ridge` is 0.
        rates: Measured matmul speeds by number format, which replace the datasheet's.
        curves: The measured slowdowns of collectives.
    """

    matmul_efficiency: float = 1.0
    kernel_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    fft_efficiency: float = 1.0
    lookup_seconds: float = 0.0
    convolution_accesses: float = 0.0
    launch_seconds: float = 0.0
    ridge: float = 0.0
    rates: tuple[Rate, ...] = ()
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
        """Returns a matmul's time, given the seconds for its arithmetic and for memory traffic."""
        longer, shorter = np.maximum(arithmetic, traffic), np.minimum(arithmetic, traffic)
        return self.launch_seconds + longer + self.ridge * shorter

    def curve(self, kind: str, devices: int, is_between_nodes: bool) -> Curve | None:
        """Returns the measured slowdowns that best match a collective among `devices` devices.

        Only curves with the same `is_between_nodes` count. Among those, it prefers the same `kind`
        of collective, and then the nearest number of devices.
        """
        return min(
            (curve for curve in self.curves if curve.is_between_nodes == is_between_nodes),
            key=lambda curve: (curve.kind != kind, abs(math.log(curve.devices / devices))),
            default=None,
        )


class Fitted(NamedTuple):
    chip: str
    calibration: Calibration


class FittedChips(NamedTuple):
    """The content of `calibrations.json`: the measured corrections of each known chip."""

    chips: tuple[Fitted, ...]


FITTED_FILE = resources.files(__package__) / "calibrations.json"
FITTED_FORMAT = Format("calibration", 1, "benchmarks.fit", "install jaxshard again", ValueError)


@functools.cache
def _calibrations_by_chip() -> dict[str, Calibration]:
    build = functools.partial(FITTED_FORMAT.decode, FittedChips, where="file")
    return dict(FITTED_FORMAT.loads(FITTED_FILE.read_bytes(), str(FITTED_FILE), build).chips)


@dataclass(frozen=True, kw_only=True)
class HardwareRecord:
    """The figures and layout of a machine, as plain data.

    The public subclass `jaxshard.Hardware` documents the fields, and adds presets and measuring.
    """

    flops: float
    memory_bytes: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    vector_flops: float | None = None
    host_bandwidth: float | None = None
    torus: tuple[int, ...] | None = None
    wraparound: tuple[bool, ...] | None = None
    devices_per_chip: int = 1
    nodes: int = 1
    devices_per_node: int | None = None
    network_bandwidth: float | None = None
    network_latency: float = 3e-5
    platform: str | None = None
    name: str = "custom"
    _calibration: Calibration | None = field(default=None, repr=False)
    """The corrections that `Hardware.measure` found. If `None`, `calibrations.json` is used."""

    def __post_init__(self) -> None:
        for name in ("flops", "memory_bytes", "memory_bandwidth", "link_bandwidth"):
            _check_figure(name, getattr(self, name))
        for name in ("link_latency", "network_latency"):
            _check_figure(name, getattr(self, name), may_be_zero=True)
        for name in ("vector_flops", "host_bandwidth", "network_bandwidth"):
            if getattr(self, name) is not None:
                _check_figure(name, getattr(self, name))
        for name in ("torus", "wraparound"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))
        counts = (self.nodes, *(self.torus or ()), self.devices_per_node, self.devices_per_chip)
        if not all(n is None or (isinstance(n, numbers.Integral) and n > 0) for n in counts):
            raise ValueError("Hardware: nodes, torus and counts of devices take positive integers.")
        if self.torus and self.devices_per_node not in (None, math.prod(self._node_shape or ())):
            raise ValueError("Hardware: devices_per_node contradicts torus. Give only the torus.")
        if self.wraparound is not None and len(self.wraparound) != len(self.torus or ()):
            raise ValueError("Hardware: wraparound needs one entry for each axis of torus.")
        if self.nodes > 1 and (self.network_bandwidth is None or self.device_count is None):
            raise ValueError(
                "Hardware: several nodes need network_bandwidth, and devices_per_node or torus."
            )
        if self.platform not in (None, "tpu", "gpu", "cpu"):
            raise ValueError(
                f'Hardware: platform={self.platform!r} is not "tpu", "gpu", "cpu" or None.'
            )

    @property
    def device_count(self) -> int | None:
        """The number of devices, or `None` if the description does not fix it, as with "h100"."""
        return math.prod(self._node_shape) * self.nodes if self._node_shape else None

    @property
    def _node_shape(self) -> tuple[int, ...] | None:
        """The shape of the grid of devices in one TPU slice or GPU node, or `None` if not fixed.

        If each chip of a torus holds several devices, those devices form an extra last axis.
        """
        if not self.torus:
            return (self.devices_per_node,) if self.devices_per_node else None
        return (*self.torus, self.devices_per_chip) if self.devices_per_chip > 1 else self.torus


AnyHardware = TypeVar("AnyHardware", bound=HardwareRecord)


def _check_figure(name: str, value: object, may_be_zero: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        kind = "number that is not negative" if may_be_zero else "positive number"
        raise ValueError(f"Hardware: {name}={value!r} must be a finite {kind}, in SI units.")


def chip_named(name: str) -> Chip | None:
    """Returns the datasheet for a preset's name, such as "h100" or "h100:2x8", if it is known."""
    return next((chip for chip in CHIPS if chip.name == name.partition(":")[0]), None)


def chip_in(hardware: HardwareRecord) -> Chip:
    """Returns the datasheet of the machine's chip. It has figures that `hardware` lacks.

    For a machine that is not a preset, it returns a typical chip of the same platform.
    """
    chip = chip_named(hardware.name)
    if chip is None or chip.platform != hardware.platform:
        chip = chip_named(STAND_INS[hardware.platform or "cpu"])
    assert chip is not None
    return chip


def calibration_of(hardware: HardwareRecord) -> Calibration:
    """Returns the measured corrections to the machine's datasheet. It prefers those from
    `Hardware.measure`, then those stored for the chip, then those of a similar chip."""
    chip, known = chip_in(hardware), _calibrations_by_chip()
    own = hardware._calibration or known.get(chip.name) or known.get(chip.calibrated_as or "")
    return own or Calibration()


def speed_of(hardware: HardwareRecord, number_format: str) -> float:
    """Returns how fast matmuls in `number_format` are, as a multiple of `Hardware.flops`."""
    chip = chip_in(hardware)
    speeds = {name: rate / chip.peak_flops for name, rate in chip.flops.items()}
    speeds |= dict(calibration_of(hardware).rates)
    while number_format not in speeds:
        number_format = FALLBACKS[number_format]
    return speeds[number_format]


def with_layout(hardware: AnyHardware, nodes: int, shape: tuple[int, ...]) -> AnyHardware:
    """Returns `hardware` resized to `nodes` nodes. `shape` is the grid of chips in one node."""
    torus = chip_in(hardware).torus
    if torus is None:
        (count,) = shape
        name = f"{hardware.name}:{nodes}x{count}"
        return replace(hardware, nodes=nodes, devices_per_node=count, name=name)
    name = f"{hardware.name}:{'x'.join(map(str, shape))}"
    if nodes > 1:
        name += f"*{nodes}"
    wraparound = torus.wraparound(shape)
    return replace(hardware, nodes=nodes, torus=shape, wraparound=wraparound, name=name)
