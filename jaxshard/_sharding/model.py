"""Runs the analyses of a program, and collects their results in a `Model` for `costs/` to price.

Nothing here depends on the mesh, so it is done once for a program. Groups of ops that play the same
part in repeated layers are *tied* into one *class*, which takes one strategy and is one node for
the solver. If twelve tied layers have the same reshard, `Totals` lists that reshard once, with a
count of 12. Its cost is then worked out only once for each mesh.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxshard._program.graph import Graph, Kind, Trait
from jaxshard._solver.problem import live_bytes

from .analysis.batch import batch_arguments, batch_dimensions
from .analysis.fusion import Fusion, fuse, with_siblings_merged, with_sums_in_matmuls
from .analysis.host_transfers import HostTransfer, host_transfers
from .analysis.liveness import Buffer, Condition, live_buffers, residual_stacks
from .analysis.memory_order import direct_reads
from .analysis.overlap import Window, pipelined_buffers, sums_at_once, windows
from .analysis.work import Label, Work, count_work, total_work
from .backends.backend import Analysed, Backend
from .groups import Grouping, Place, StrategySpace, group_ops

_FEWEST_ROUNDS = 2
_AFFORDABLE_CLASSES = 900
"""The most solver nodes that `tie` may create by telling repeated layers apart, once it has run
`_FEWEST_ROUNDS`. More nodes allow layers to differ in sharding, but slow the solver."""


def tie(grouping: Grouping, work: Work) -> list[int]:
    """Gives each group of ops a *class* number. Matching groups in repeated layers share a class.

    This is colour refinement. At first, groups share a colour if they do the same work. Each round
    then separates groups whose neighbours differ in colour. For a chain of equal layers between an
    input and an output:

        at the start      in  A  A  A  A  A  out
        after a round     in  B  A  A  A  C  out        the three in the middle are still one class

    Enough rounds would give every layer its own classes, so on a large program refinement stops
    early. Classes are numbered from 0, in program order.
    """
    traits: dict[int, list[Hashable]] = defaultdict(list)
    for tag, counts in enumerate((work.accesses, work.arithmetic, work.transforms, work.lookups)):
        for place, count in counts.items():
            traits[place.group].append((tag, place.view, place.tensor, count))
    for matmul, count in work.matmuls.items():
        traits[matmul.result.group].append((matmul.sizes, matmul.roles, matmul.multiplier, count))
    for kernel, count in work.kernels.items():
        traits[kernel.arrays[0].group].append((kernel.flops, count))
    colours = _number((space, frozenset(traits[g])) for g, space in enumerate(grouping.spaces))

    labels = _number(
        (edge.source.view, edge.target.view, edge.source.tensor) for edge in grouping.edges
    )
    neighbours: list[list[tuple[int, int]]] = [[] for _ in colours]
    for edge, label in zip(grouping.edges, labels):
        neighbours[edge.source.group].append((2 * label, edge.target.group))
        neighbours[edge.target.group].append((2 * label + 1, edge.source.group))

    for round_number in range(len(colours)):
        refined = _number(
            (colour, *sorted([(label, colours[other]) for label, other in around]))
            for colour, around in zip(colours, neighbours)
        )
        count, previous = max(refined), max(colours)
        if count == previous or (round_number >= _FEWEST_ROUNDS and count > _AFFORDABLE_CLASSES):
            break
        colours = refined
    return colours


def _number(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


Tied = TypeVar("Tied", bound=tuple)


class Reshard(NamedTuple):
    """A change of an array's sharding between two ops, with all that its cost depends on."""

    source: Place
    target: Place
    window: Window
    """The compute that can run during the reshard."""
    breaks_fusion: bool
    """Whether the value is normally fused away, but a collective would force XLA to store it."""
    sums_at_once: int
    """How many all-reduces, counting this reshard's, are merged and so share their latency."""
    has_batch: bool
    """Whether the array has a batch dimension, as an activation does."""


class BufferSize(NamedTuple):
    """All that the size of a buffer depends on. Buffers that are alike share one such record."""

    place: Place
    condition: Condition | None
    scale: float
    is_temporary: bool
    """Whether the buffer's size is multiplied by `Backend.slack`. That is not done for buffers that
    XLA never copies or moves: those held throughout the step, and a scan's residuals."""


@dataclass(frozen=True)
class Totals:
    """A program's work, reshards and buffers, summed over repeated layers. The `group` of each
    `Place` in these totals is a node of the solver's problem, as numbered by `Model.classes`."""

    spaces: list[StrategySpace]
    work: Work
    batch: list[Place]
    """The arguments that hold the batch, and so are sent to the devices for each call."""
    reshards: dict[Reshard, float]
    """How many times each reshard runs in one call of the function."""
    buffer_sizes: list[BufferSize]
    lifetimes: np.ndarray
    """A row `(start, stop, index)` for each `Buffer`. Its size is `buffer_sizes[index]`."""

    @functools.cached_property
    def temporary_bytes(self) -> float:
        """The most bytes that temporaries hold at once, if nothing is sharded or copied."""
        sizes = [
            size.place.tensor.bytes if size.is_temporary and not size.condition else 0
            for size in self.buffer_sizes
        ]
        return float(live_bytes(self.lifetimes, np.array(sizes)).max())


@dataclass(frozen=True)
class Model(Analysed):
    """All that is known of a program before a mesh is chosen."""

    transfers: dict[int, list[HostTransfer]]
    buffers: list[Buffer]
    host_buffers: list[Buffer]
    classes: list[int]
    """For each group of ops, its node in the solver's problem. Repeated layers share nodes."""
    reshards: list[tuple[Reshard, float]]
    """A pair for each edge of `grouping`: its reshard, and how often that runs in one call."""
    batch: list[int | None]
    """For each value, the dimension that descends from the batch."""
    totals: Totals

    def tied(self, record: Tied) -> Tied:
        """Returns a copy of `record` in which each `Place.group` is mapped through `classes`."""
        return _tied(self.classes, record)

    def batch_factors(self) -> dict[int, int]:
        """Maps the solver node of each matmul that has a batch to the batch's einsum letter."""
        return {
            self.classes[member.group]: view.index(dim)
            for op, member in zip(self.graph.ops, self.grouping.members)
            if op.uses_matrix_unit
            for value, view in zip(op.operands, member.operands)
            if (dim := self.batch[value]) is not None and dim in view
        }

    @property
    def suits_overlap_options(self) -> bool:
        """Whether `Backend.overlap_options` are safe for this program. They are not in two cases.

        The layers' loop may be inside another, as when gradients are accumulated. XLA would then
        pipeline and unroll the outer loop too. It holds two microbatches at once, and loses the
        loop's trip count, so that every trip waits for the host.

        Or the program may have a `ragged_dot` that no grouped matmul can replace. The many copies
        of its rows fit only under XLA's own limit on memory, which the options lift.
        """
        if any(Trait.RAGGED in op.traits for op in self.graph.ops):
            return False
        loops = [region for region in self.graph.regions if region.trips > 1]
        pairs = zip(self.grouping.edges, self.reshards)
        times = {edge.uses[0][0] for edge, (reshard, _) in pairs if reshard.window.pipelined}
        return all(sum(loop.start <= time < loop.stop for loop in loops) <= 1 for time in times)

    def work_by(self, labels: Mapping[int, Label]) -> dict[Label, Work]:
        """The work of the ops whose indices are keys of `labels`, summed by label."""
        works = count_work(
            self.graph, self.grouping, self.fusion, self.direct_reads, self.transfers, labels
        )
        return {label: _tied_work(self.classes, work) for label, work in works.items()}


def build_model(graph: Graph, backend: Backend, batch: list[int | None] | None = None) -> Model:
    """Analyses `graph` as `backend` would compile it. The result is valid for every mesh. `batch`
    has each value's batch dimension, if that is known already."""
    grouping = group_ops(graph)
    barriers = backend.barriers(graph, grouping.free)
    fusion = fuse(
        graph,
        grouping.free,
        barriers,
        backend.fuses_into_matmul,
        backend.read_in_place,
        backend.postpones_matmuls,
    )
    if backend.sums_in_matmuls:
        fusion = with_sums_in_matmuls(graph, fusion)
    if backend.merges_siblings:
        fusion = with_siblings_merged(graph, fusion)
    reads, transfers = list(direct_reads(graph, grouping)), host_transfers(graph, grouping)
    regions = dict(enumerate(graph.innermost_regions()))
    by_region = count_work(graph, grouping, fusion, reads, transfers, regions)
    work = total_work(by_region.values())
    classes, batch = tie(grouping, work), batch or batch_dimensions(graph)
    hiding = windows(graph, fusion, grouping.edges, batch, by_region)
    buffers = live_buffers(graph, grouping, fusion, backend.overwrites_operands)
    if backend.overlap_options:
        buffers += pipelined_buffers(graph, grouping, hiding)
    for extra_buffers in backend.extra_buffers:
        buffers += extra_buffers(Analysed(graph, grouping, fusion, reads))
    buffers = [b for b in buffers if b.place.tensor.bytes * b.scale and b.start < b.stop]
    host_buffers = [b for b in buffers if b.place.tensor.is_on_host and b.condition is None]
    buffers = [b for b in buffers if not b.place.tensor.is_on_host]
    reshards = [
        (_tied(classes, reshard), repeats)
        for reshard, repeats in _reshards(graph, grouping, fusion, hiding, batch, backend)
    ]

    buffer_sizes: dict[BufferSize, int] = {}
    lifetimes, stacks = [], residual_stacks(graph)
    for start, stop, place, value, condition, scale in buffers:
        has_slack = stop - start < len(graph.ops) and value not in stacks
        buffer_size = _tied(classes, BufferSize(place, condition, scale, has_slack))
        lifetimes.append((start, stop, buffer_sizes.setdefault(buffer_size, len(buffer_sizes))))
    totals = Totals(
        spaces=list(dict(zip(classes, grouping.spaces)).values()),
        work=_tied_work(classes, work),
        batch=[_tied(classes, grouping.origins[value]) for value in batch_arguments(graph, batch)],
        reshards=_summed(reshards),
        buffer_sizes=list(buffer_sizes),
        lifetimes=np.array(lifetimes, dtype=np.int64).reshape(-1, 3),
    )
    return Model(
        graph,
        grouping,
        fusion,
        reads,
        transfers,
        buffers,
        host_buffers,
        classes,
        reshards,
        batch,
        totals,
    )


def _reshards(
    graph: Graph,
    grouping: Grouping,
    fusion: Fusion,
    hiding: list[Window],
    batch: list[int | None],
    backend: Backend,
) -> list[tuple[Reshard, float]]:
    producers, reshards = graph.producers(), []
    merged = sums_at_once(graph, grouping.edges) if backend.merges_sums else itertools.repeat(1)
    for edge, window, sums in zip(grouping.edges, hiding, merged):
        is_first = edge.reduces_or_pins or edge.source == grouping.origins[edge.value]
        breaks_fusion, has_batch = (
            is_first and not fusion.stored[edge.value],
            batch[edge.value] is not None,
        )
        reshard = Reshard(edge.source, edge.target, window, breaks_fusion, sums, has_batch)
        # A value is resharded where it is defined, and a carry at the top of every trip.
        producer = graph.ops[producers[edge.value]]
        at = graph.ops[edge.uses[0][0]] if producer.kind is Kind.ENTER else producer
        reshards.append((reshard, at.repeats))
    return reshards


def _tied(classes: list[int], record: Any) -> Any:
    """Returns `record`, with the group of each `Place` in it replaced by `classes[group]`."""
    if type(record) is Place:
        return Place(classes[record.group], record.view, record.tensor)
    if hasattr(record, "_fields"):
        return type(record)(*[_tied(classes, field) for field in record])
    if isinstance(record, tuple) and record and isinstance(record[0], Place):
        return tuple(_tied(classes, place) for place in record)
    return record


def _tied_work(classes: list[int], work: Work) -> Work:
    tied = (((_tied(classes, item), count) for item, count in counts.items()) for counts in work)
    return Work(*map(_summed, tied))


def _summed(counts: Iterable[tuple[Any, float]]) -> dict[Any, float]:
    total: dict[Any, float] = defaultdict(float)
    for item, count in counts:
        total[item] += count
    return total
