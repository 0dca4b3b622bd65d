"""The public description of a machine: a chip's figures, and how many are wired together."""

import math
import numbers
import re
from dataclasses import dataclass, field, replace

from jaxshard._errors import warn

from .calibration import Calibration, fitted
from .chips import CHIPS, FALLBACKS, STAND_INS, Chip

_PRESET = re.compile(r"([\w-]+)(?::([1-9]\d*(?:x[1-9]\d*)*)(?:\*([1-9]\d*))?)?")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A machine: the figures of one device, in SI units, and how the devices are linked.

    The first five fields describe a flat machine, in which any device reaches any other.

    Attributes:
        flops: Matrix FLOP/s, in bfloat16.
        memory_bytes: The memory that a program may use.
        memory_bandwidth: Bytes/s.
        link_bandwidth: Bytes/s in one direction, over one link of a torus or into the switch.
        link_latency: Seconds for each hop of a torus, or for a collective through the switch.
        vector_flops: Elementwise operations/s. If `None`, only memory bandwidth bounds them.
        host_bandwidth: Bytes/s from the host, at which a batch is fed. If `None`, feeding is free.
        torus: The shape of the grid that links a node's chips. If `None`, a switch does.
        wraparound: For each axis of the torus, whether its ends are linked. Default: none are.
        devices_per_chip: On a torus: how many devices share each chip, and its links.
        nodes: The number of nodes (NVLink domains, or TPU slices), joined by a slower network.
        devices_per_node: Needed for several nodes without a torus.
        network_bandwidth: Bytes/s between nodes, for each device. Needed for several nodes.
        network_latency: Seconds for a collective that crosses nodes.
        platform: "tpu", "gpu" or "cpu": the compiler whose habits (tiles, fusion, overlap) are
            modelled. If `None`, costs are the bare roofline.
        name: What plans call this machine.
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

    @classmethod
    def preset(cls, name: str) -> "Hardware":
        """Describes a TPU slice such as "tpu-v5e:4x8", or GPUs such as "h100:4x8" (nodes x GPUs).

        "tpu-v6e:16x16*4" is four slices. A bare chip name, such as "h100", takes its size from the
        devices that it is used with.

        >>> from jaxshard import Hardware
        >>> Hardware.preset("tpu-v5e:4x8").torus
        (4, 8)
        >>> cluster = Hardware.preset("h100:4x8")
        >>> cluster.nodes, cluster.device_count
        (4, 32)

        To change a figure, replace it:

        >>> import dataclasses
        >>> slower = dataclasses.replace(cluster, network_bandwidth=1.25e10)
        """
        match = _PRESET.fullmatch(name.strip().lower())
        if match is None or (chip := chip_named(match[1])) is None:
            known = ", ".join(chip.name for chip in CHIPS)
            raise ValueError(
                f'Unknown hardware {name!r}. Give "chip:shape", such as "tpu-v5e:4x8" or '
                f'"h100:2x8" (nodes x GPUs), where chip is one of {known}; or describe '
                "the machine with jaxshard.Hardware(...)."
            )
        flat = hardware_of(chip)
        if match[2] is None:
            return flat
        shape = tuple(int(size) for size in match[2].split("x"))
        nodes, node = _nodes_of(name, chip, shape, int(match[3]) if match[3] else None)
        if math.prod(node) > (most := chip.largest_node or math.inf):
            example = (
                f"{chip.name}:{'x'.join(['4'] * len(node))}*2"
                if chip.torus
                else f"{chip.name}:2x{most}"
            )
            warn(
                f"{name!r} is planned as given, but no such machine is built: these links join at "
                f'most {most} chips. More are joined by a slower network, as in "{example}".'
            )
        return wired(flat, nodes, node)


def _nodes_of(
    name: str, chip: Chip, shape: tuple[int, ...], slices: int | None
) -> tuple[int, tuple[int, ...]]:
    """How many nodes a preset has, and the grid of chips in each."""
    if chip.torus is not None:
        if len(shape) != (rank := chip.torus.rank):
            example = "x".join("4" * rank)
            raise ValueError(f'{name!r}: a slice has {rank} axes, as in "{chip.name}:{example}".')
        return slices or 1, shape
    if len(shape) > 2 or slices:
        raise ValueError(f'{name!r}: give nodes x devices in each, as in "{chip.name}:2x8".')
    if len(shape) == 1 and shape[0] > (most := chip.largest_node or math.inf):
        raise ValueError(
            f'{name!r}: a node holds {most}. Give nodes x GPUs, as in "{chip.name}:2x{most}".'
        )
    return math.prod(shape[:-1]), shape[-1:]


def _check_figure(name: str, value: object, may_be_zero: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        kind = "number that is not negative" if may_be_zero else "positive number"
        raise ValueError(f"Hardware: {name}={value!r} must be a finite {kind}, in SI units.")


def chip_named(name: str) -> Chip | None:
    """The chip of a preset's name, such as "h100" or "h100:2x8"."""
    return next((chip for chip in CHIPS if chip.name == name.partition(":")[0]), None)


def chip_in(hardware: Hardware) -> Chip:
    """The chip of `hardware`, for the figures that `Hardware` has no field for, such as tiles. For
    a machine that the user described, it is the platform's entry in `STAND_INS`."""
    chip = chip_named(hardware.name)
    if chip is None or chip.platform != hardware.platform:
        chip = chip_named(STAND_INS[hardware.platform or "cpu"])
    assert chip is not None
    return chip


def calibration_of(hardware: Hardware) -> Calibration:
    chip, known = chip_in(hardware), fitted()
    own = hardware._calibration or known.get(chip.name) or known.get(chip.calibrated_as or "")
    return own or Calibration()


def speed_of(hardware: Hardware, number_format: str) -> float:
    """The matrix rate for a number format, over `hardware.flops`."""
    rates = chip_in(hardware).flops
    speeds = {name: rate / rates["bfloat16"] for name, rate in rates.items()}
    speeds |= dict(calibration_of(hardware).rates)
    while number_format not in speeds:
        number_format = FALLBACKS[number_format]
    return speeds[number_format]


def hardware_of(chip: Chip) -> Hardware:
    """A flat machine of `chip`, with no particular number of devices."""
    return Hardware(
        name=chip.name,
        platform=chip.platform,
        flops=chip.flops["bfloat16"],
        vector_flops=chip.vector_flops,
        memory_bytes=chip.memory_bytes,
        memory_bandwidth=chip.memory_bandwidth,
        host_bandwidth=chip.host_bandwidth,
        link_bandwidth=chip.link_bandwidth,
        link_latency=chip.link_latency,
        devices_per_chip=chip.devices,
        network_bandwidth=chip.network_bandwidth,
        network_latency=chip.network_latency,
    )


def wired(flat: Hardware, nodes: int, shape: tuple[int, ...]) -> Hardware:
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
