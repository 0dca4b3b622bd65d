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

from .chips import CHIPS, Chip
from .meshes import Topology
from .record import HardwareRecord, chip_in, wired

Device = Any  # `jax.Device` is not a type that checkers can read


def platform_of(device: Device) -> str:
    return "gpu" if device.platform in ("cuda", "rocm") else device.platform


def chip_of(device: Device) -> Chip | None:
    """The known chip that `device` is, if any. If two match, the later in `CHIPS` wins, so that a
    variant can be listed after its family."""
    matching = (chip for chip in reversed(CHIPS) if re.search(chip.device_kind, device.device_kind))
    return next(matching, None)


def described(hardware: HardwareRecord, count: int) -> Topology:
    """The topology of `count` devices that fill `hardware` in row-major order."""
    shape = hardware.nodes, *(hardware._node_shape or (count,))
    return Topology(hardware, np.indices(shape).reshape(len(shape), -1).T)


def detected(devices: Sequence[Device], flat: HardwareRecord) -> Topology:
    """The topology of real devices, each of which has the figures of `flat`."""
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


def memory_of(devices: Sequence[Device]) -> int | None:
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
