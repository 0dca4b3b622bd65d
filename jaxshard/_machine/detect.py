"""Makes a `Topology` from JAX's devices, or from the description of an absent machine."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxshard._errors import warn

from .chips import CHIPS, STAND_INS, Chip
from .hardware import Hardware, chip_in, hardware_of, wired
from .meshes import Topology

Device = Any  # `jax.Device` is not a type that checkers can read


def platform_of(device: Device) -> str:
    return "gpu" if device.platform in ("cuda", "rocm") else device.platform


def chip_of(device: Device) -> Chip | None:
    """The known chip that `device` is, if any. If two match, the later in `CHIPS` wins, so that a
    variant can be listed after its family."""
    matching = (chip for chip in reversed(CHIPS) if re.search(chip.device_kind, device.device_kind))
    return next(matching, None)


def described(hardware: Hardware, count: int) -> Topology:
    """The topology of `count` devices that fill `hardware` in row-major order."""
    shape = hardware.nodes, *(hardware._node_shape or (count,))
    return Topology(hardware, np.indices(shape).reshape(len(shape), -1).T)


def detected(devices: Sequence[Device], flat: Hardware | None = None) -> Topology:
    """The topology of real devices. `flat`, if given, supplies the figures of one device."""
    if flat is None:
        _check_alike(devices)
        chip = chip_of(devices[0])
        flat = hardware_of(chip) if chip else _stand_in(devices[0])
        flat = replace(flat, memory_bytes=_memory_bytes(devices) or flat.memory_bytes)
    nodes = np.unique(_nodes(devices, chip_in(flat)), return_inverse=True)[1]
    torus = chip_in(flat).torus
    if torus is not None and hasattr(devices[0], "coords"):
        positions = np.array([device.coords for device in devices])
        positions = (positions - positions.min(axis=0))[:, : torus.rank]
    else:
        positions = _ranks(nodes[:, None])[:, None]
    shape, places = tuple((positions.max(axis=0) + 1).tolist()), np.column_stack([nodes, positions])
    if (cores := _ranks(places)).any():
        places = np.column_stack([places, cores])
    flat = replace(flat, devices_per_chip=int(cores.max()) + 1)
    return Topology(wired(flat, int(nodes.max()) + 1, shape), places)


def _check_alike(devices: Sequence[Device]) -> None:
    if len(kinds := dict.fromkeys(device.device_kind for device in devices)) > 1:
        warn(
            f"The devices are of several kinds ({', '.join(kinds)}), and all are planned as the "
            "first. Choose those of one kind with devices=, or name the slowest with hardware=."
        )


def _ranks(rows: np.ndarray) -> np.ndarray:
    """For each row, how many equal ones come before it."""
    counters: dict[bytes, Iterator[int]] = defaultdict(itertools.count)
    return np.array([next(counters[row.tobytes()]) for row in rows])


def _nodes(devices: Sequence[Device], chip: Chip) -> list[int]:
    """For each device, a number for its TPU slice, its NVLink domain or its process."""
    platform, processes = platform_of(devices[0]), [device.process_index for device in devices]
    if platform == "tpu":
        return [getattr(device, "slice_index", 0) for device in devices]
    if platform == "gpu" and hasattr(devices[0], "slice_index"):
        slices = [device.slice_index for device in devices]
        # Some runtimes give every GPU one index, though no NVLink joins so many.
        if max(Counter(slices).values()) <= (chip.largest_node or 0):
            return slices
    return processes


def _memory_bytes(devices: Sequence[Device]) -> int | None:
    if platform_of(devices[0]) == "cpu":
        if not hasattr(os, "sysconf"):
            return None
        sharing = max(Counter(device.process_index for device in devices).values())
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // sharing
    for device in devices:
        try:
            return (device.memory_stats() or {}).get("bytes_limit")
        except jax.errors.JaxRuntimeError:
            continue  # The device belongs to another process, or can only be compiled for.
    return None


def _stand_in(device: Device) -> Hardware:
    """Warns that the device is of an unknown kind, and returns its platform's default chip."""
    chip = Hardware.preset(STAND_INS.get(platform_of(device), "cpu"))
    warn(
        f"jaxshard has no figures for {device.device_kind!r} devices, and plans as if they were "
        f"{chip.name}. For a better plan, describe one device:\n"
        f"    hardware=jaxshard.Hardware(flops={chip.flops:.3g}, "
        f"memory_bytes={chip.memory_bytes:.3g}, memory_bandwidth={chip.memory_bandwidth:.3g}, "
        f"link_bandwidth={chip.link_bandwidth:.3g}, link_latency={chip.link_latency:.3g})"
    )
    return chip
