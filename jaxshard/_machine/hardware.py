"""`Hardware`, the public description of a machine, and the ways to get one.

A `Hardware` can be named by a preset, read from a file, measured, or looked up for JAX's devices.
"""

import functools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from jaxshard._errors import warn
from jaxshard._files import write_text
from jaxshard._records import Format

from .chips import CHIPS, STAND_INS, Chip
from .measure import measure
from .record import HardwareRecord, chip_named, with_layout
from .topology import Device, chip_of, detected, memory_of, platform_of

_FILE = Format("hardware", 1, "Hardware.save", "measure again", ValueError, is_strict=True)
_PRESET = re.compile(r"([\w-]+)(?::([1-9]\d*(?:x[1-9]\d*)*)(?:\*([1-9]\d*))?)?")


@dataclass(frozen=True, kw_only=True)
class Hardware(HardwareRecord):
    """Describes a machine: the speeds and memory of one device, and how the devices are linked.

    Figures are in SI units. If one switch connects all the devices, the first five fields are
    enough. The rest add a torus, or several nodes with a slower network between them.

    Attributes:
        flops: Matmul FLOP/s, in bfloat16.
        memory_bytes: The memory that a program may use.
        memory_bandwidth: Bytes/s between a device and its own memory.
        link_bandwidth: Bytes/s in one direction, over one link of a torus or into the switch.
        link_latency: Seconds for each hop of a torus, or for a collective through the switch.
        vector_flops: Elementwise operations/s. If `None`, only memory bandwidth is a limit.
        host_bandwidth: Bytes/s from the host to a device. If `None`, feeding a batch takes no time.
        torus: The shape of a TPU slice's grid of chips, or `None` if a switch connects the chips.
        wraparound: For each axis of the torus, whether its ends are linked. Default: none are.
        devices_per_chip: On a torus: how many devices are on one chip and share its links.
        nodes: The number of nodes (NVLink domains, or TPU slices), joined by a slower network.
        devices_per_node: The size of a node. Needed for several nodes without a torus.
        network_bandwidth: Bytes/s between nodes, for each device. Needed for several nodes.
        network_latency: Seconds for a collective that crosses nodes.
        platform: "tpu", "gpu" or "cpu": the XLA backend whose padding, fusion and overlap are
            modelled. If `None`, costs come from a plain roofline model.
        name: The machine's name, as shown in plans.
    """

    @classmethod
    def preset(cls, name: str) -> "Hardware":
        """Describes a TPU slice such as "tpu-v5e:4x8", or GPUs such as "h100:4x8" (nodes x GPUs).

        "tpu-v6e:16x16*4" is four slices. A bare chip name, such as "h100", describes one device.
        The plan then uses as many devices as are present, or as you pass in `devices=`.

        >>> from jaxshard import Hardware
        >>> Hardware.preset("tpu-v5e:4x8").torus
        (4, 8)
        >>> cluster = Hardware.preset("h100:4x8")
        >>> cluster.nodes, cluster.device_count
        (4, 32)

        To change a figure, use `dataclasses.replace`:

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
        if match[2] is None:
            return hardware_of(chip)
        shape = tuple(int(size) for size in match[2].split("x"))
        nodes, node_shape = _preset_layout(name, chip, shape, int(match[3]) if match[3] else None)
        if chip.largest_node and math.prod(node_shape) > chip.largest_node:
            most = chip.largest_node
            example = f"{'x'.join('4' * len(node_shape))}*2" if chip.torus else f"2x{most}"
            warn(
                f"{name!r} is planned as given, but no such machine is built: these links join at "
                f"most {most} chips. More are joined by a slower network, as in "
                f'"{chip.name}:{example}".'
            )
        return with_layout(hardware_of(chip), nodes, node_shape)

    @classmethod
    def measure(cls, devices: Sequence[Device] | None = None) -> "Hardware":
        """Describes a machine by timing the compute, memory and links of `devices`.

        The default is all of JAX's devices. They must be idle, and measuring takes under a minute.
        Every process must call this, and all processes get the same figures.
        """
        devices = jax.devices() if devices is None else list(np.ravel(devices))
        return as_public(measure(detected(devices, nearest_hardware(devices)), devices))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes this description as JSON, atomically. To use it, pass the path as `hardware=`."""
        write_text(path, _FILE.dumps(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Hardware":
        """Reads a file that `Hardware.save` or the command `jaxshard measure` wrote."""
        build = functools.partial(_FILE.decode, cls, where="hardware")
        return _FILE.loads(Path(path).read_bytes(), str(path), build)


def hardware_named(given: str | os.PathLike[str] | Hardware) -> Hardware:
    """Returns the `Hardware` for a value of `hardware=`, such as a preset's name or a file's path.

    The name of a preset is never taken for a path, even if a file has that name.
    """
    if isinstance(given, Hardware):
        return given
    if isinstance(given, str):
        is_path = given.lower().endswith(".json") or os.sep in given or Path(given).is_file()
        if chip_named(given.strip().lower()) or not is_path:
            return Hardware.preset(given)
    return Hardware.load(given)


def _preset_layout(
    name: str, chip: Chip, shape: tuple[int, ...], slices: int | None
) -> tuple[int, tuple[int, ...]]:
    """Returns a preset's number of nodes, and the shape of the grid of chips in each node.

    For the preset "tpu-v5e:4x8*2", `shape` is (4, 8) and `slices` is 2.
    """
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


def hardware_of(chip: Chip) -> Hardware:
    """Returns a machine with the datasheet figures of `chip`, and no fixed number of devices."""
    return Hardware(
        name=chip.name,
        platform=chip.platform,
        flops=chip.peak_flops,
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


def as_public(record: HardwareRecord) -> Hardware:
    return Hardware(**vars(record))


def nearest_hardware(devices: Sequence[Device]) -> Hardware:
    """Returns the datasheet figures for `devices[0]`, but with the memory size that JAX reports.

    A device that is not recognised gets the figures of a typical chip of its platform.
    """
    chip, stand_in = chip_of(devices[0]), STAND_INS.get(platform_of(devices[0]), "cpu")
    hardware = hardware_of(chip) if chip else Hardware.preset(stand_in)
    return replace(hardware, memory_bytes=memory_of(devices) or hardware.memory_bytes)


def assumed_hardware(devices: Sequence[Device]) -> Hardware:
    """Returns the figures that planning assumes for `devices` when no `hardware=` is given. Warns
    if the chips are unknown, or are of several kinds."""
    hardware = nearest_hardware(devices)
    kinds = dict.fromkeys(device.device_kind for device in devices)
    if len(kinds) > 1:
        warn(
            f"The devices are of several kinds ({', '.join(kinds)}), and all are planned as the "
            "first. Choose those of one kind with devices=, or name the slowest with hardware=."
        )
    if chip_of(devices[0]) is None:
        fields = "flops", "memory_bytes", "memory_bandwidth", "link_bandwidth", "link_latency"
        figures = ", ".join(f"{name}={getattr(hardware, name):.3g}" for name in fields)
        warn(
            f"jaxshard has no figures for {devices[0].device_kind!r} devices, and plans as if they "
            f"were {hardware.name}. For a better plan, use Hardware.measure(), or describe one "
            f"device:\n    hardware=jaxshard.Hardware({figures})"
        )
    return hardware
