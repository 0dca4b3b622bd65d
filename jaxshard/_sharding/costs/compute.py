"""Tabulates the roofline time of ops and the padded size of arrays, under each sharding strategy.

A matmul or a kernel takes as long as the slower of its arithmetic and its memory traffic. Other ops
take the sum of the two. Shards are padded to the chip's tiles, so splitting a small dimension may
save nothing.
"""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from jaxshard._machine.chips import Chip
from jaxshard._machine.record import HardwareRecord, calibration_of, chip_in, speed_of
from jaxshard._program.graph import IDLE, Multiplier

from ..analysis.memory_order import StoredOperand
from ..analysis.work import Halo, KernelRun, Matmul, Work
from ..backends import BACKENDS
from ..groups import Place
from ..strategies import Strategies


class ComputeCosts:
    """The time of ops and the size of arrays on one device, under each strategy on one mesh."""

    def __init__(
        self, strategies: Strategies, hardware: HardwareRecord, has_memory_limit: bool = False
    ) -> None:
        self._strategies, self._hardware = strategies, hardware
        self.backend, self._chip = BACKENDS[hardware.platform], chip_in(hardware)
        self._calibration = calibration_of(hardware)
        self.flops = hardware.flops * self._calibration.matmul_efficiency
        self.bandwidth = hardware.memory_bandwidth * self._calibration.memory_efficiency
        self._slowdown = self.backend.limited_slowdown if has_memory_limit else 1.0
        self._speed = functools.cache(self._speed_of)
        self._bytes: dict[tuple, np.ndarray] = {}

    def seconds(self, work: Work) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(group, seconds)` for each item of `work`, with a time for each strategy."""
        return ((group, self._slowdown * table) for group, table in self._tables(work))

    def _tables(self, work: Work) -> Iterator[tuple[int, np.ndarray]]:
        for place, accesses in work.accesses.items():
            if not place.tensor.is_on_host:
                yield place.group, self.shard_bytes(place) * (accesses / self.bandwidth)
        if rate := self._hardware.vector_flops:
            yield from self._arithmetic(work.arithmetic, rate)
            yield from self._arithmetic(work.transforms, rate * self._calibration.fft_efficiency)
        for place, count in work.lookups.items():
            windows = self._strategies.shard_shapes(place)[:, :-1].prod(axis=1)
            yield place.group, windows * (count * self._calibration.lookup_seconds)
        for place, accesses in work.strided.items():
            waste = max(self.backend.sector_bytes / (place.tensor.element_bytes or 1) - 1, 0)
            yield place.group, self.shard_bytes(place) * (waste * accesses / self.bandwidth)
        for matmul, count in work.matmuls.items():
            yield matmul.result.group, count * self.matmul_seconds(matmul)
        for kernel, count in work.kernels.items():
            yield kernel.arrays[0].group, count * self.kernel_seconds(kernel)
        for halo, count in work.halos.items():
            if halo.is_copied:
                copied = self.shard_bytes(halo.place) * self.has_halo(halo)
                yield halo.place.group, copied * (2 * count / self.bandwidth)
        for read, count in work.stored_operands.items():
            accesses = count * self.reorder_accesses(read)
            yield read.place.group, self.shard_bytes(read.place) * accesses / self.bandwidth

    def has_halo(self, halo: Halo) -> np.ndarray:
        """For each strategy, whether it splits `halo.factor`, and so needs the halo exchange."""
        return np.asarray((self._strategies.of(halo.place.group) == halo.factor).any(axis=1))

    def _arithmetic(
        self, operations: Mapping[Place, float], rate: float
    ) -> Iterator[tuple[int, np.ndarray]]:
        for place, count in operations.items():
            seconds_per_byte = count / rate / (place.tensor.element_bytes or 1)
            yield place.group, self.shard_bytes(place) * seconds_per_byte

    def kernel_seconds(self, kernel: KernelRun) -> np.ndarray:
        """The time of one run of `kernel`, under each strategy."""
        is_split = self._strategies.of(kernel.arrays[0].group) != IDLE
        ways = np.where(is_split, self._strategies.sizes, 1).prod(axis=1) * kernel.shards
        rate = (
            self._hardware.flops
            * self._calibration.kernel_efficiency
            * self._speed(kernel.multiplier)
        )
        masked = () if self.backend.has_ragged_kernel else kernel.masked
        groups = masked[0].tensor.shape[0] if masked else 1
        # The masked copies are written before the product starts, and read while it runs.
        copying = sum(map(self.shard_bytes, masked)) / self.bandwidth
        streaming = sum(map(self.shard_bytes, kernel.arrays)) / self.bandwidth + copying
        flops = np.array(kernel.flops)[self._strategies.implementations(kernel.arrays[0].group)]
        flops = flops * self._strategies.padding(kernel.arrays[0].group).prod(axis=1)
        return copying + np.maximum(flops * groups / ways / rate, streaming)

    def reorder_accesses(self, read: StoredOperand) -> np.ndarray:
        """For each strategy, the reads and writes needed to copy a dot's operand into a memory
        layout that suits the dot. That is 0 if the shard's two minor dimensions suit it already."""
        shards = self._strategies.shard_shapes(read.place)[:, read.order]
        roles, (rows, lanes) = np.array(read.roles)[list(read.order)], self._chip.tile
        accesses = np.zeros(len(shards))
        for index, shard in enumerate(shards):
            minor = np.flatnonzero(shard > 1)[-2:]
            # An argument that would not fill its lanes does not arrive row-major.
            if (
                len(minor) == 2
                and {*roles[minor]} != {"summed", "free"}
                and shard[minor[1]] % lanes == 0
            ):
                accesses[index] = self.backend.reorder_accesses * max(1, rows / shard[minor[0]])
        return accesses

    def shard_bytes(self, place: Place) -> np.ndarray:
        """For each strategy, the padded size of one device's shard of the array at `place`."""
        key = self._strategies.key(place)
        if key not in self._bytes:
            shapes = self._strategies.shard_shapes(place)
            self._bytes[key] = (
                shapes.prod(axis=1) * self._padding(shapes) * place.tensor.element_bytes
            )
        return self._bytes[key]

    def _padding(self, shapes: np.ndarray) -> np.ndarray | float:
        """For each shard shape in `shapes`, the padded size divided by the true size. XLA is
        assumed to choose the memory layout that fills the chip's tiles best."""
        rows, lanes = self._chip.tile
        rank = shapes.shape[1]
        if lanes == 1 or rank == 0:
            return 1.0
        sizes = np.maximum(shapes, 1)
        as_lanes = _round_up(sizes, lanes) / sizes
        if rank == 1:
            return as_lanes[:, 0]
        as_rows = np.minimum(_round_up(sizes, rows), 2 ** np.ceil(np.log2(sizes))) / sizes
        pairs = as_rows[:, :, None] * as_lanes[:, None, :]
        return pairs[:, ~np.eye(rank, dtype=bool)].min(axis=1)

    def matmul_seconds(self, matmul: Matmul) -> np.ndarray:
        """The time of one run of `matmul`, under each strategy."""
        roles = np.array([*matmul.roles, -1])[self._strategies.of(matmul.result.group)]
        has_role = np.equal.outer(np.arange(4), matmul.roles)
        padding = (self._strategies.padding(matmul.result.group)[:, None] ** has_role).prod(axis=2)
        sizes = padding * matmul.sizes / self._strategies.ways(roles, 4)
        batch, rows, columns, depth = sizes.round(6).T
        flops = batch * padded_flops(self._chip, rows, columns, depth)
        traffic = self.shard_bytes(matmul.left) + self.shard_bytes(matmul.right)
        # To keep padding out of the sum, XLA first writes a masked copy of each operand.
        masking = (
            2
            * traffic
            / self.bandwidth
            * (padding[:, 3] > 1)
            * (not self.backend.fuses_into_matmul)
        )
        traffic += matmul.result_accesses * self.shard_bytes(matmul.result)
        rate = self.flops * self._speed(matmul.multiplier)
        streaming = traffic / self.bandwidth
        copies = streaming * self._calibration.convolution_accesses if matmul.is_convolution else 0
        return self._calibration.matmul_seconds(flops / rate, streaming) + copies + masking

    def _speed_of(self, multiplier: Multiplier) -> float:
        return speed_of(self._hardware, multiplier.format) / multiplier.passes


def padded_flops(
    chip: Chip, rows: np.ndarray, columns: np.ndarray, depth: np.ndarray
) -> np.ndarray:
    """The FLOPs of a matmul on `chip`, including those wasted on padding. One operand is padded to
    the size of the matrix unit and held there, while the other operand streams through."""
    side, (streamed, _) = chip.matrix_unit, chip.tile
    area = np.minimum(
        _round_up(rows, streamed) * _round_up(columns, side),
        _round_up(rows, side) * _round_up(columns, streamed),
    )
    return 2 * area * _round_up(depth, side)


def _round_up(sizes: np.ndarray, multiple: int) -> np.ndarray:
    return np.ceil(sizes / multiple) * multiple
