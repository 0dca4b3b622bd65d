"""Runs the analyses, and sums their findings over each class of tied groups."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._graph.batch import batch_arguments
from .._graph.records import Graph
from .._machine.compilers import Compiler
from .._solver.problem import live_bytes
from .fusion import Fusion, fuse
from .groups import Grouping, Place, Space, group_ops
from .liveness import Buffer, live_buffers
from .overlap import hiding_flops
from .relayout import DirectRead, direct_reads
from .tying import tie
from .work import Halo, Work, count_work


class Transfer(NamedTuple):
    """A link, with all that its cost depends on."""

    source: Place
    target: Place
    hiding_flops: float
    breaks_fusion: bool


class Holding(NamedTuple):
    """A buffer, with all that its size depends on."""

    place: Place
    ends: tuple[Place, Place] | None
    """If set, it exists only if these differ in layout."""
    relayout: tuple[DirectRead, float] | None
    is_temporary: bool


@dataclass(frozen=True)
class Demands:
    """The program's totals. Every `Place` in here names a class, not a group."""

    spaces: list[Space]
    work: Work
    halos: Counter[Halo]
    batch: list[Place]
    """The arguments that are fed anew for each call."""
    transfers: Counter[Transfer]
    holdings: list[Holding]
    lifetimes: np.ndarray
    """For each buffer: its start, its stop and its holding."""

    @functools.cached_property
    def temporary_bytes(self) -> float:
        """The most that temporaries hold at once, with nothing sharded or copied."""
        sizes = [h.place.tensor.bytes * (h.is_temporary and not h.ends) for h in self.holdings]
        return float(live_bytes(self.lifetimes, np.array(sizes)).max())


@dataclass(frozen=True)
class Model:
    graph: Graph
    grouping: Grouping
    fusion: Fusion
    halos: list[Halo]
    buffers: list[Buffer]
    classes: list[int]
    transfers: list[tuple[Transfer, float]]
    """For each link: its transfer, and how often that runs."""
    demands: Demands

    def tied(self, place: Place) -> Place:
        return _tied(self.classes, place)


def build_model(graph: Graph, compiler: Compiler) -> Model:
    grouping = group_ops(graph)
    fusion = fuse(graph, grouping.free, compiler)
    work = count_work(graph, grouping, fusion)
    buffers = live_buffers(graph, grouping, fusion)
    for index, value, read, scale in direct_reads(graph, grouping):
        work.direct_reads[read] += graph.ops[index].repeats
        if scale:
            buffers.append(Buffer(0, len(graph.ops), read.place, value, relayout=(read, scale)))
    classes = tie(grouping, work)
    transfers = _transfers(graph, grouping, fusion, classes)

    holdings: dict[Holding, int] = {}
    lifetimes = []
    for buffer in buffers:
        ends = None if buffer.link is None else transfers[buffer.link][0][:2]
        place = _tied(classes, buffer.place)
        relayout = buffer.relayout and (
            buffer.relayout[0]._replace(place=place),
            buffer.relayout[1],
        )
        holding = Holding(place, ends, relayout, buffer.stop - buffer.start < len(graph.ops))
        lifetimes.append((buffer.start, buffer.stop, holdings.setdefault(holding, len(holdings))))
    transfer_counts: Counter[Transfer] = Counter()
    for transfer, repeats in transfers:
        transfer_counts[transfer] += repeats
    halo_counts: Counter[Halo] = Counter()
    for halo in work.halos:
        halo_counts[halo._replace(op=0, place=_tied(classes, halo.place))] += graph.ops[
            halo.op
        ].repeats
    demands = Demands(
        list(dict(zip(classes, grouping.spaces)).values()),
        tied_work(work, classes),
        halo_counts,
        [_tied(classes, grouping.origins[value]) for value in batch_arguments(graph)],
        transfer_counts,
        list(holdings),
        np.array(lifetimes, dtype=np.int64).reshape(-1, 3),
    )
    return Model(graph, grouping, fusion, work.halos, buffers, classes, transfers, demands)


def tied_work(work: Work, classes: list[int]) -> Work:
    total = Work()
    for counts, sums in ((work.passes, total.passes), (work.arithmetic, total.arithmetic)):
        for place, count in counts.items():
            sums[_tied(classes, place)] += count
    for matmul, count in work.matmuls.items():
        traffic = tuple(_tied(classes, place) for place in matmul.traffic)
        total.matmuls[matmul._replace(group=classes[matmul.group], traffic=traffic)] += count
    for read, count in work.direct_reads.items():
        total.direct_reads[read._replace(place=_tied(classes, read.place))] += count
    return total


def _transfers(
    graph: Graph, grouping: Grouping, fusion: Fusion, classes: list[int]
) -> list[tuple[Transfer, float]]:
    producers, transfers = graph.producers(), []
    for link, flops in zip(grouping.links, hiding_flops(graph, fusion, grouping.links)):
        breaks_fusion = (
            not fusion.stored[link.value]
            and link.source == (grouping.origins if link.settles else grouping.homes)[link.value]
        )
        transfer = Transfer(
            _tied(classes, link.source), _tied(classes, link.target), flops, breaks_fusion
        )
        transfers.append((transfer, _repeats(graph, producers[link.value], link.uses[0][0])))
    return transfers


def _repeats(graph: Graph, producer: int, user: int) -> float:
    """A value is resharded where it is defined, and a carry at the top of every trip."""
    op = graph.ops[producer]
    return graph.ops[user].repeats if op.name == "enter" else op.repeats


def _tied(classes: list[int], place: Place) -> Place:
    return Place(classes[place.group], place.view, place.tensor)
