"""Shards all of a step's routines together, for one shape of stage.

Whichever stage a layer ends up on, it runs the same routines with the same shardings. So arrays
move between stages without being resharded, and the cuts can be chosen afterwards from exact costs.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import Var

from jaxshard._machine.meshes import LogicalMesh, Topology
from jaxshard._program.annotations import Annotations
from jaxshard._program.equations import nbytes, rank
from jaxshard._program.graph import Graph, Pin, Spec
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.constraints import annotations_of
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.model import build_model
from jaxshard._sharding.parallelism import parallelism
from jaxshard._sharding.repeated_sums import RepeatedSums, Trip, repeated_sums
from jaxshard._sharding.search import MeshSearch
from jaxshard._sharding.spans import SpanCost, span_cost
from jaxshard._solver.limits import Limits

from .catalogue import Catalogue
from .join import SharedArray, annotations_within, join_graphs
from .routines.routine import Routine
from .tasks import Phase


class Load(NamedTuple):
    """What the average stage holds: a `share` of the layers, and `in_flight` microbatches."""

    share: float
    in_flight: float


@dataclass(frozen=True)
class RoutinePlan:
    """What a plan saves of a routine: its inputs' and outputs' shardings, and its annotations."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    annotations: Annotations


@dataclass(frozen=True)
class ShardedRoutines:
    catalogue: Catalogue
    decisions: Decisions
    _spans: Mapping[Routine, range]
    _graphs: Mapping[Routine, Graph]

    @property
    def mesh(self) -> LogicalMesh:
        return self.decisions.solved.mesh

    @functools.cached_property
    def costs(self) -> dict[Routine, SpanCost]:
        repeats = self.catalogue.repeats
        return {r: span_cost(self.decisions, span, repeats[r]) for r, span in self._spans.items()}

    @functools.cached_property
    def parallelism(self) -> tuple[str, ...]:
        graph, producers = self.decisions.model.graph, self.decisions.producers
        state = set(map(self.catalogue.array, self.catalogue.state))
        # A routine's argument has its shared array as an operand.
        arrays = {
            a.value: graph.ops[producers[a.value]].operands or (a.value,) for a in graph.arguments
        }
        return parallelism(
            self.decisions, {v for v, (array,) in arrays.items() if array not in state}
        )

    def repeated_sums(self) -> RepeatedSums | None:
        """The gradients that are summed across a stage's devices for each microbatch."""
        variants = itertools.chain(*self.catalogue.variants)
        trips = []
        for routine in {call.routine for each in variants for call in each.passes.values()}:
            span, results = self._spans[routine], self._graphs[routine].results
            trips.append(Trip(span, {span.start + results[i] for i in routine.in_place}))
        return repeated_sums(self.decisions, trips)

    def spec(self, var: Var) -> Spec:
        if (array := self.catalogue.array(var)) is None:
            return ((),) * rank(var)
        return self._spec(array)[: rank(var)]

    def bytes(self, var: Var) -> int:
        """The size of one device's shard of `var`."""
        if (array := self.catalogue.array(var)) is None:
            return nbytes(var)
        return self._sizes[array]

    def routine_plans(self, routines: Sequence[Routine]) -> Iterator[RoutinePlan]:
        joint = annotations_of(self.decisions)
        for routine in routines:
            part = self.catalogue.part(routine, self._graphs[routine])
            inputs, outputs = (
                tuple(self._spec(array)[: rank(var)] for array, var in zip(arrays, own))
                for arrays, own in ((part.inputs, routine.inputs), (part.outputs, routine.outputs))
            )
            own = annotations_within(joint, self._spans[routine], part.graph)
            yield RoutinePlan(inputs, outputs, own)

    def _spec(self, array: int) -> Spec:
        return self.decisions.spec(self.decisions.model.grouping.origins[array])

    @functools.cached_property
    def _sizes(self) -> list[int]:
        origins = self.decisions.model.grouping.origins[: self.catalogue.array_count]
        return list(map(self.decisions.shard_bytes, origins))


class RoutineSharder:
    def __init__(
        self,
        catalogue: Catalogue,
        graph_of: Callable[[Routine], Graph],
        topology: Topology,
        load: Load,
        pins: Mapping[Var, Pin],
    ) -> None:
        """`topology` covers the devices of one stage."""
        self._catalogue, self._topology = catalogue, topology
        self._graphs = {routine: graph_of(routine) for routine in catalogue.repeats}
        parts = list(itertools.starmap(catalogue.part, self._graphs.items()))
        graph, spans = join_graphs(parts, _shared_arrays(catalogue, load, pins))
        self._spans = dict(zip(self._graphs, spans))
        self._model = build_model(graph, BACKENDS[topology.hardware.platform])

    def within(
        self, budget: float, mesh: LogicalMesh | None, limits: Limits, report: Callable[[str], None]
    ) -> ShardedRoutines:
        """The fastest sharding that fits the average stage, or else the one with least memory."""
        search = MeshSearch(self._model, self._topology, mesh, report, may_limit_memory=False)
        decisions = Decisions(self._model, search.fastest(budget, limits))
        return ShardedRoutines(self._catalogue, decisions, self._spans, self._graphs)


def _shared_arrays(catalogue: Catalogue, load: Load, pins: Mapping[Var, Pin]) -> list[SharedArray]:
    copies: dict[int | None, float] = defaultdict(float)
    for residents, variants in zip(catalogue.residents, catalogue.variants):
        for var in residents:
            copies[catalogue.array(var)] += load.share
        for var in catalogue.waiting_for(Phase.BACKWARD, variants[-1].passes):
            copies[catalogue.array(var)] += load.share * load.in_flight
    names = {catalogue.array(var): name for var, name in [*catalogue.split.paths.items()][::-1]}
    pinned = {catalogue.array(var): pin for var, pin in pins.items()}
    return [
        SharedArray(names.get(array, f"shared{array}"), copies[array], pinned.get(array))
        for array in range(catalogue.array_count)
    ]
