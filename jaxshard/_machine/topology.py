"""Where each device sits in a machine, and the ways to lay a logical mesh over the devices.

The devices form a physical grid, and a mesh cuts that grid into nested blocks, one level for each
mesh axis. On a 4x4 torus, the minor axis of a 4x4 mesh may be a row of the torus, or a 2x2 square.
Those meshes have the same shape, but their collectives have different costs.

`detected` reads the topology of JAX's devices. `described` builds one from a machine's description.
"""

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .chips import CHIPS, Chip
from .network import CollectiveKind, LinearCost, Network
from .record import HardwareRecord, chip_in, with_layout

AXIS_NAMES = ("x", "y", "z")
_LARGE_BYTES = 2**26

Device = Any  # Type checkers cannot read `jax.Device`.

Nesting = tuple[tuple[int, ...], ...]
"""A way to cut a grid of devices into nested blocks, with one level for each mesh axis.

Each level, outermost first, says into how many parts it cuts each axis of the grid. So `((1, 2),
(4, 2))` cuts a 4x4 grid into 1x2 blocks, and each block into 4x2 devices.
"""

Submeshes = tuple[tuple[int, ...], ...]
"""For each stage of a pipeline, the indices of the stage's devices."""


@dataclass(frozen=True)
class LogicalMesh:
    """Like `jax.sharding.Mesh`, but holds device indices, so that the devices need not be present.

    `order` lists those indices in the mesh's row-major order.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def device_count(self) -> int:
        return math.prod(self.sizes)

    def reversed(self) -> "LogicalMesh":
        """Transposes the devices, and leaves the axis names: "x=2 y=4" becomes "x=4 y=2"."""
        order = np.reshape(self.order, self.sizes).T.ravel().tolist()
        return LogicalMesh(self.names, self.sizes[::-1], tuple(order))

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in zip(self.names, self.sizes))


@dataclass(frozen=True, eq=False)
class Topology:
    """A set of devices, and where each sits in the machine.

    `coordinates` has a row for each device: the index of its node (its TPU slice or NVLink domain),
    and then its position in that node.
    """

    hardware: HardwareRecord
    coordinates: np.ndarray

    def __len__(self) -> int:
        return len(self.coordinates)

    def network(self, mesh: LogicalMesh, axes: tuple[str, ...]) -> Network:
        """Returns the cost model for collectives on `mesh`, with its axes in the order of `axes`.

        Any axis of `mesh` that is not among `axes` must have size 1.
        """
        placed = self.coordinates[list(mesh.order)].reshape(*mesh.sizes, -1)
        moved = np.moveaxis(placed, [mesh.names.index(name) for name in axes], range(len(axes)))
        return Network(self.hardware, moved.reshape(*moved.shape[: len(axes)], -1))

    def part(self, devices: tuple[int, ...]) -> "Topology":
        """Returns the topology of just the devices with these indices."""
        return Topology(self.hardware, self.coordinates[list(devices)])

    def link(self, source: tuple[int, ...], target: tuple[int, ...]) -> LinearCost:
        """Returns the cost of a transfer from each device `source[i]` to the device `target[i]`.
        If one side has more devices, only as many take part as the other side has."""
        if source == target:
            return LinearCost(0.0, 0.0)
        network = Network(self.hardware, self.coordinates[np.array(list(zip(source, target))).T])
        least, most = (network.seconds(CollectiveKind.PERMUTE, (0,), n) for n in (0, _LARGE_BYTES))
        return LinearCost(least, (most - least) / _LARGE_BYTES)

    def submeshes(self, count: int) -> Submeshes:
        """Divides the devices into `count` blocks, one for each stage of a pipeline. If they cannot
        be equal, the devices are divided into more blocks, and the first stages each take several.

        Each block spans as few hosts as possible, because stages that share a host have to wait for
        one another to transfer an array. Ties go to the division with the fastest collectives
        within a stage, which leaves the slow links between stages.
        """
        hosts = self.hosts()

        def inner_cost(mesh: LogicalMesh) -> tuple[int, float, float]:
            cost = self.network(mesh, mesh.names).cost(CollectiveKind.REDUCE_SCATTER, (1,))
            stages = hosts[np.reshape(mesh.order, mesh.sizes)].tolist()
            return sum(len(set(stage)) for stage in stages), cost.seconds_per_byte, cost.latency

        grid = self.grid()
        splits = (_mesh(grid, blocks) for blocks in _nestings(grid.shape, 2))
        equal = next(n for n in range(count, len(self) + 1) if len(self) % n == 0)
        best = min((mesh for mesh in splits if mesh.sizes[0] == equal), key=inner_cost)
        stages = np.array_split(np.reshape(best.order, best.sizes), count)
        return tuple(tuple(blocks.ravel().tolist()) for blocks in stages)

    def hosts(self) -> np.ndarray:
        """Returns, for each device, the index of the host machine that drives it."""
        chip, torus = chip_in(self.hardware), self.hardware.torus
        positions = self.coordinates[:, :1]
        # A host drives a block of a torus or a rack, and otherwise a whole node.
        if chip.host_shape and (chip.is_rack or (torus and chip.torus)):
            positions = self.coordinates[:, : 1 + len(torus or chip.host_shape)].copy()
            for column, extent in zip(positions.T[1:], chip.host_shape):
                column //= extent
        return np.unique(positions, axis=0, return_inverse=True)[1].ravel()

    def grid(self) -> np.ndarray:
        """Returns an array of the devices' indices, laid out like the physical devices. If the
        devices do not fill a rectangular grid, the array has one dimension."""
        order = np.lexsort(self.coordinates.T[::-1])
        shape = [len(np.unique(column)) for column in self.coordinates.T]
        fills_box = math.prod(shape) == len(np.unique(self.coordinates, axis=0)) == len(self)
        return order.reshape([n for n in shape if n > 1] or [1]) if fills_box else order

    def meshes(self, rank: int) -> list[LogicalMesh]:
        """Returns the ways to lay a mesh of `rank` axes over these devices. If several meshes have
        the same axis sizes and the same collective costs, only the first is kept."""
        return self._distinct(self._all_meshes(rank))

    def refinements(self, mesh: LogicalMesh) -> list[LogicalMesh]:
        """Returns the three-axis meshes that can express every sharding that `mesh` can express.

        Each axis of `mesh` corresponds to one or more axes of such a mesh. The meshes whose axes
        are closest in size come first.
        """
        needed = _device_groups(mesh, [1])
        finer = (each for each in self._all_meshes(3) if needed <= _device_groups(each, [1, 2, 3]))
        return sorted(self._distinct(finer), key=lambda candidate: max(candidate.sizes))

    def _all_meshes(self, rank: int) -> Iterator[LogicalMesh]:
        grid = self.grid()
        for blocks in _nestings(grid.shape, rank):
            if rank == 1 or all(math.prod(block) > 1 for block in blocks):
                mesh = _mesh(grid, blocks)
                yield _in_ring_order(mesh, blocks) if self.hardware.torus else mesh

    def _distinct(self, meshes: Iterable[LogicalMesh]) -> list[LogicalMesh]:
        """Drops each mesh whose axes have the same sizes and costs as those of an earlier mesh."""
        distinct: dict[tuple, LogicalMesh] = {}
        for mesh in meshes:
            distinct.setdefault(tuple(sorted(self._axis_costs(mesh))), mesh)
        return list(distinct.values())

    def _axis_costs(self, mesh: LogicalMesh) -> list[tuple[float, ...]]:
        """Returns, for each axis: its size, and the seconds per byte of a reduce-scatter and of an
        all-to-all over it."""
        network = self.network(mesh, mesh.names)
        kinds = CollectiveKind.REDUCE_SCATTER, CollectiveKind.ALL_TO_ALL
        return [
            (size, *(network.cost(kind, (axis,)).seconds_per_byte for kind in kinds))
            for axis, size in enumerate(mesh.sizes)
        ]


def _device_groups(mesh: LogicalMesh, axis_counts: Sequence[int]) -> set[frozenset[int]]:
    """Returns the replica group of the mesh's first device, for each of several sets of axes. With
    `axis_counts=[1, 2]`, those sets are every single axis and every pair of axes."""
    devices, axes = np.reshape(mesh.order, mesh.sizes), range(len(mesh.sizes))
    return {
        frozenset(devices[tuple(slice(None) if axis in chosen else 0 for axis in axes)].flat)
        for count in axis_counts
        for chosen in itertools.combinations(axes, count)
    }


def _nestings(shape: tuple[int, ...], depth: int) -> Iterator[Nesting]:
    """Yields every way to cut a grid of `shape` into `depth` levels of nested, equal blocks."""
    if depth == 1:
        yield (shape,)
        return
    divisors = [[d for d in range(1, size + 1) if size % d == 0] for size in shape]
    for inner in itertools.product(*divisors):
        for outer in _nestings(tuple(size // d for size, d in zip(shape, inner)), depth - 1):
            yield (*outer, inner)


def _mesh(grid: np.ndarray, blocks: Nesting) -> LogicalMesh:
    """Lays a mesh over a `grid` of devices, with an axis for each level of the nested `blocks`."""
    depth = len(blocks)
    split = grid.reshape([block[dim] for dim in range(grid.ndim) for block in blocks])
    by_block = [dim * depth + level for level in range(depth) for dim in range(grid.ndim)]
    order = tuple(split.transpose(by_block).ravel().tolist())
    return LogicalMesh(AXIS_NAMES[:depth], tuple(math.prod(block) for block in blocks), order)


def _in_ring_order(mesh: LogicalMesh, blocks: Nesting) -> LogicalMesh:
    """Reorders each axis of `mesh` so that consecutive devices are neighbours on the TPU's torus.

    `blocks` has, for each mesh axis, the shape of the physical grid that the axis covers.
    """
    devices = np.reshape(mesh.order, mesh.sizes)[np.ix_(*map(_ring_order, blocks))]
    return replace(mesh, order=tuple(devices.ravel().tolist()))


def _ring_order(shape: tuple[int, ...]) -> list[int]:
    """Returns the flat indices of a grid's cells, ordered so that consecutive cells are adjacent.

    If the grid allows, the last cell is also adjacent to the first.

    >>> _ring_order((2, 4))
    [0, 1, 2, 3, 7, 6, 5, 4]
    """
    first, *rest = [size for size in shape if size > 1] or [1]
    if not rest:
        return list(range(first))
    cells = np.arange(math.prod(shape)).reshape(first, -1)[:, _ring_order(tuple(rest))]
    if cells.size % 2:  # No ring has an odd length.
        cells[1::2] = cells[1::2, ::-1]
        return cells.ravel().tolist()
    if len(cells) % 2:
        cells = cells.T
    # Weave through the rows, and leave the first column for the way back.
    rows = (row[:0:-1] if number % 2 else row[1:] for number, row in enumerate(cells))
    return np.concatenate([cells[0, :1], *rows, cells[:0:-1, 0]]).tolist()


# Finding a machine's topology


def described(hardware: HardwareRecord, count: int) -> Topology:
    """Returns the topology of `count` devices of `hardware`. They need not be present."""
    shape = hardware.nodes, *(hardware._node_shape or (count,))
    return Topology(hardware, np.indices(shape).reshape(len(shape), -1).T)


def detected(devices: Sequence[Device], hardware: HardwareRecord) -> Topology:
    """Reads the layout of real `devices`. `hardware` gives the speeds and memory of each device."""
    chip = chip_in(hardware)
    nodes = np.unique(_node_ids(devices, chip), return_inverse=True)[1]
    if chip.torus is not None and hasattr(devices[0], "coords"):
        positions = np.array([device.coords for device in devices])
        positions = (positions - positions.min(axis=0))[:, : chip.torus.rank]
    else:
        positions = _occurrence_numbers(nodes[:, None])[:, None]
    coordinates = np.column_stack([nodes, positions])
    cores = _occurrence_numbers(coordinates)  # The devices of one chip share a position.
    if cores.any():
        coordinates = np.column_stack([coordinates, cores])
    hardware = replace(hardware, devices_per_chip=int(cores.max()) + 1)
    shape = tuple((positions.max(axis=0) + 1).tolist())
    return Topology(with_layout(hardware, int(nodes.max()) + 1, shape), coordinates)


def _occurrence_numbers(rows: np.ndarray) -> np.ndarray:
    """Returns, for each row, how many equal rows come before it."""
    counters: dict[bytes, Iterator[int]] = defaultdict(itertools.count)
    return np.array([next(counters[row.tobytes()]) for row in rows])


def _node_ids(devices: Sequence[Device], chip: Chip) -> list[int]:
    """Returns, for each device, the number of its TPU slice, NVLink domain or CPU process."""
    platform, processes = platform_of(devices[0]), [device.process_index for device in devices]
    if platform == "tpu":  # The only slice of a job may have no index.
        return [getattr(device, "slice_index", 0) for device in devices]
    if platform != "gpu":  # A CPU's `slice_index` is its host, but its processes talk by sockets.
        return processes
    domains = [_nvlink_domain(device, chip) for device in devices]
    # Users can give one partition index to more GPUs than NVLink can join. Ignore it if they have.
    is_possible = max(Counter(domains).values()) <= (chip.largest_node or 0)
    return domains if is_possible else processes


def _nvlink_domain(gpu: Device, chip: Chip) -> int:
    """Returns a number that `gpu` shares with all the GPUs that it can reach over NVLink.

    XLA calls this number `partition_index`, or formerly `slice_index`. The user can set it in
    `jax.distributed.initialize`. By default it identifies the GPU's NVLink fabric or host.
    """
    client = getattr(gpu, "client", None)
    if getattr(client, "runtime_type", None) == "compile_only_runtime":
        # Every compile-only GPU reports index 0. Its first coordinate is its partition, and its
        # process is its host. Only in a rack does NVLink join several hosts.
        return gpu.coords[0] if chip.is_rack else gpu.process_index
    return getattr(gpu, "partition_index", getattr(gpu, "slice_index", gpu.process_index))


def platform_of(device: Device) -> str:
    return "gpu" if device.platform in ("cuda", "rocm") else device.platform


def chip_of(device: Device) -> Chip | None:
    """Returns the datasheet for the chip of `device`, or `None` if the chip is not known.

    If two entries of `CHIPS` match, the later one wins. So list a variant after its general family.
    """
    matching = (chip for chip in reversed(CHIPS) if re.search(chip.device_kind, device.device_kind))
    return next(matching, None)


def memory_of(devices: Sequence[Device]) -> int | None:
    """Returns the bytes that a program may use on each of `devices`, or `None` if unknown."""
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
