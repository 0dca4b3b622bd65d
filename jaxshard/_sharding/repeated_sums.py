"""Finds the sums across devices that a loop repeats only to add them to an accumulator."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxshard._program.graph import Graph, Kind

from .decisions import Decisions
from .groups import PARTIAL


class RepeatedSums(NamedTuple):
    ways: int
    """How many devices each is summed over."""
    seconds: float
    bytes: float
    """What one device's partial sums would take, if they were all held."""


class Trip(NamedTuple):
    """Ops that run once for each microbatch, and those of them that leave a running total."""

    ops: range
    stores: Container[int]


def outermost_trips(graph: Graph) -> Iterator[Trip]:
    loops = [r for r in graph.regions if graph.ops[r.start - 1].kind is Kind.ENTER and r.trips > 1]
    for start, stop, _ in loops:
        if not any(other.start < start < other.stop for other in loops):
            ops = range(start, stop)
            yield Trip(ops, {index for index in ops if graph.ops[index].kind is Kind.STORE})


def repeated_sums(decisions: Decisions, trips: Iterable[Trip]) -> RepeatedSums | None:
    """Those over the number of devices that takes most time, if there are any.

    A sum is taken for a gradient if it reaches a trip's store by way of no matmul.
    """
    model, costs = decisions.model, decisions.mesh_costs
    accumulated: set[int] = set()
    for trip in trips:
        for index in reversed(trip.ops):
            op = model.graph.ops[index]
            is_reached = index in trip.stores or not accumulated.isdisjoint(op.results)
            if is_reached and not op.matrix_flops:
                accumulated.update(op.reads)

    totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for edge, (reshard, repeats) in zip(model.grouping.edges, model.reshards):
        if edge.settles and edge.value in accumulated:
            sharding = zip(costs.network.sizes, decisions.sharding(edge.source))
            ways = math.prod(size for size, dim in sharding if dim == PARTIAL)
            seconds = repeats * decisions.reshard_seconds(reshard)
            totals[ways] += seconds, decisions.shard_bytes(edge.source)
    found = [RepeatedSums(ways, *total) for ways, total in totals.items() if ways > 1]
    return max(found, key=lambda sums: sums.seconds, default=None)
