"""What each candidate costs on one device, to keep, to offload and to recompute."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshard._program.annotations import Retention
from jaxshard._program.equations import nbytes, shape
from jaxshard._program.graph import Kind
from jaxshard._program.kernels.flops import count_flops
from jaxshard._program.residuals.candidates import ResidualCandidate, Residuals

from ..decisions import Decisions
from ..spans import op_seconds

HOLD_ACCESSES = 2
"""A value that is held is written once and read once, even if it could have been fused."""
_FLOPS_SHARE = 0.01


class Prices(NamedTuple):
    """Seconds are for a whole call. The first five have an entry for each candidate."""

    bytes: np.ndarray
    hold_seconds: np.ndarray
    transfer_seconds: np.ndarray
    """In one direction, whether or not compute hides it."""
    recompute_seconds: np.ndarray
    slack: np.ndarray
    """The memory that the compiler takes for it, over its size."""
    windows: np.ndarray
    """For each segment, the forward compute that can hide its transfers."""
    others: np.ndarray
    """At each equation, the bytes of all buffers but the candidates that are idle then."""
    host_others: float = 0.0
    """The host memory that the program takes as it was written."""

    def memory_rows(self, candidates: Sequence[ResidualCandidate]) -> tuple[np.ndarray, np.ndarray]:
        """A row for each stretch of time in which the same candidates are idle: the memory that a
        byte of each takes if it is kept, and the most that all other buffers take."""
        starts, stops = np.array([(each.idle.start, each.idle.stop) for each in candidates]).T
        times = np.unique([0, *starts, *stops[stops < len(self.others)]])
        is_idle = (starts <= times[:, None]) & (times[:, None] < stops)
        return is_idle * self.slack, np.maximum.reduceat(self.others, times)


def unsharded_prices(residuals: Residuals) -> Prices:
    """Prices in proportion, for before there is any sharding. They serve to find the leanest
    choice, and of several such, that with the fewest transfers and then the fewest FLOPs."""
    sizes = np.array([nbytes(each.var) for each in residuals.candidates], float)
    flops = np.array([count_flops([each.maker]).total for each in residuals.candidates], float)
    flops *= _FLOPS_SHARE * sizes.sum() / (flops.sum() or 1)
    windows, others = np.zeros(len(residuals.segments)), np.zeros(len(residuals.numbers))
    return Prices(sizes, sizes, sizes, flops, np.ones_like(sizes), windows, others)


def prices_of(residuals: Residuals, current: Retention, decisions: Decisions) -> Prices:
    """Reads them from a solution for the numbered program that `current` gave."""
    candidates, costs = residuals.candidates, decisions.mesh_costs
    sizes = _shard_bytes(residuals, decisions)
    traffic = sizes * [each.runs for each in candidates]
    seconds, matrix_seconds = _equation_seconds(len(residuals.numbers), decisions)
    windows = [sum(matrix_seconds[residuals.numbers[e]] for e in own) for own in residuals.segments]
    slack = np.array([costs.slack if each.copies == 1 else 1 for each in candidates])

    others = _memory_by_equation(len(residuals.numbers), decisions)
    held = sizes * [each.copies for each in candidates]
    for i in residuals.kept(current):
        idle = candidates[i].idle
        others[idle.start : idle.stop] -= slack[i] * held[i]
    return Prices(
        bytes=sizes,
        hold_seconds=HOLD_ACCESSES * traffic / costs.compute.bandwidth,
        transfer_seconds=traffic / costs.communication.host_bandwidth,
        recompute_seconds=np.array(
            [0 if each.is_light else seconds[residuals.numbers[each.maker]] for each in candidates]
        ),
        windows=np.array(windows),
        slack=slack,
        others=others,
        host_others=decisions.host_bytes - sum(held[i] for i in current.offloaded),
    )


def _shard_bytes(residuals: Residuals, decisions: Decisions) -> np.ndarray:
    """A candidate is taken to be sharded as the last array of its shape that its equation makes."""
    graph, homes = decisions.model.graph, decisions.model.grouping.homes
    places = {
        (max(number, ~number), graph.tensors[value].shape): homes[value]
        for op, numbers in zip(graph.ops, graph.equations)
        for number, value in itertools.product(numbers, op.results)
        if not graph.tensors[value].is_shard
    }

    def size(each: ResidualCandidate) -> float:
        place = places.get((residuals.numbers[each.maker], shape(each.var)))
        if place is None or not place.tensor.bytes:
            return nbytes(each.var) / decisions.solved.mesh.device_count
        return nbytes(each.var) * decisions.shard_bytes(place) / place.tensor.bytes

    return np.array(list(map(size, residuals.candidates)))


def _equation_seconds(count: int, decisions: Decisions) -> tuple[np.ndarray, np.ndarray]:
    """The time of each equation, and of its matmuls alone. If it is recomputed now, that may take
    longer than its first run, as when it must gather its weights again."""
    graph, costs = decisions.model.graph, decisions.mesh_costs
    rate = costs.compute.flops * math.prod(costs.network.sizes)
    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for op, numbers, seconds in zip(graph.ops, graph.equations, op_seconds(decisions)):
        for number in numbers:
            totals[number] += seconds, op.matrix_flops * op.repeats / rate
    seconds, matrix_seconds = np.array([np.maximum(totals[n], totals[~n]) for n in range(count)]).T
    return seconds, matrix_seconds


def _memory_by_equation(count: int, decisions: Decisions) -> np.ndarray:
    graph, memory = decisions.model.graph, np.zeros(count)
    # A constant may have been made for an earlier equation, or moved out of a later one.
    own = (
        -1 if op.kind is Kind.CONSTANT else max(numbers, default=-1)
        for op, numbers in zip(graph.ops, graph.equations)
    )
    times = np.maximum.accumulate([0, *own])[1:]
    np.maximum.at(memory, times, decisions.memory[: len(times)])
    return memory
