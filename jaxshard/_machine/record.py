"""A machine as plain data, and the figures that follow from it."""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import TypeVar

from .calibration import Calibration, fitted
from .chips import CHIPS, FALLBACKS, STAND_INS, Chip


@dataclass(frozen=True, kw_only=True)
class HardwareRecord:
    """The fields of `Hardware`, which documents them."""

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
    """If the machine has been measured. Otherwise its chip's is used."""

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
        self._check_topology()

    def _check_topology(self) -> None:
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
        """The number of devices. `None` for a flat machine, which takes its size from the devices
        that it is used with."""
        return math.prod(self._node_shape) * self.nodes if self._node_shape else None

    @property
    def _node_shape(self) -> tuple[int, ...] | None:
        """The grid of a node's devices. Those of one chip are its last dimension, if several."""
        if not self.torus:
            return (self.devices_per_node,) if self.devices_per_node else None
        return self.torus + (self.devices_per_chip,) * (self.devices_per_chip > 1)


AnyHardware = TypeVar("AnyHardware", bound=HardwareRecord)


def _check_figure(name: str, value: object, may_be_zero: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        kind = "number that is not negative" if may_be_zero else "positive number"
        raise ValueError(f"Hardware: {name}={value!r} must be a finite {kind}, in SI units.")


def chip_named(name: str) -> Chip | None:
    """The chip of a preset's name, such as "h100" or "h100:2x8"."""
    return next((chip for chip in CHIPS if chip.name == name.partition(":")[0]), None)


def chip_in(hardware: HardwareRecord) -> Chip:
    """The chip of `hardware`, for the figures that `Hardware` has no field for, such as tiles. For
    a machine that the user described, it is the platform's entry in `STAND_INS`."""
    chip = chip_named(hardware.name)
    if chip is None or chip.platform != hardware.platform:
        chip = chip_named(STAND_INS[hardware.platform or "cpu"])
    assert chip is not None
    return chip


def calibration_of(hardware: HardwareRecord) -> Calibration:
    chip, known = chip_in(hardware), fitted()
    own = hardware._calibration or known.get(chip.name) or known.get(chip.calibrated_as or "")
    return own or Calibration()


def speed_of(hardware: HardwareRecord, number_format: str) -> float:
    """The matrix rate for a number format, over `hardware.flops`."""
    rates = chip_in(hardware).flops
    speeds = {name: rate / rates["bfloat16"] for name, rate in rates.items()}
    speeds |= dict(calibration_of(hardware).rates)
    while number_format not in speeds:
        number_format = FALLBACKS[number_format]
    return speeds[number_format]


def wired(flat: AnyHardware, nodes: int, shape: tuple[int, ...]) -> AnyHardware:
    """A machine of `nodes` nodes, each a grid of `shape`, with the figures of `flat`."""
    torus = chip_in(flat).torus
    if torus is None:
        (count,) = shape
        return replace(
            flat, nodes=nodes, devices_per_node=count, name=f"{flat.name}:{nodes}x{count}"
        )
    name = f"{flat.name}:{'x'.join(map(str, shape))}"
    if nodes > 1:
        name += f"*{nodes}"
    return replace(flat, nodes=nodes, torus=shape, wraparound=torus.wraparound(shape), name=name)
