"""Shards all of a step's routines together, and works out what each layer then costs.

A *routine* is a small program, such as one layer's backward pass. On all stages of one size, a
layer runs the same routines with the same shardings. So arrays move between such stages without
being resharded, and the cuts can be chosen afterwards, from each layer's seconds and bytes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from jaxshard._jaxpr.equations import nbytes, rank
from jaxshard._machine.network import LinearCost
from jaxshard._machine.topology import LogicalMesh, Topology
from jaxshard._program.annotations import Annotations
from jaxshard._program.graph import Graph, Pin, Spec
from jaxshard._rewrites.partial_sums import RepeatedSums, Trip, repeated_sums
from jaxshard._sharding.analysis.weights import Weights, find_weights, served_weights
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.constraints import annotations_of
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.descriptions import parallelism
from jaxshard._sharding.join import SharedArray, annotations_within, join_graphs
from jaxshard._sharding.mesh_search import MeshSearch
from jaxshard._sharding.model import build_model
from jaxshard._sharding.spans import SpanCost, span_cost
from jaxshard._solver.limits import Limits

from .catalogue import Catalogue, Variant
from .cuts import LayerCost, RecomputeCost
from .routines.passes import Passes
from .routines.routine import Routine, RoutineCall
from .tasks import Phase

DISPATCH_SECONDS = 5e-5
"""The host's time to launch one of a pipeline's programs. No call is priced at less than this."""


class Load(NamedTuple):
    """What the average stage holds: its `share` of the layers, and its microbatches `in_flight`."""

    share: float
    in_flight: float


@dataclass(frozen=True)
class RoutinePlan:
    """The shardings of the inputs, outputs and ops of one of a pipeline's programs."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    annotations: Annotations


@dataclass(frozen=True)
class ShardedRoutines:
    """The shardings chosen for all of a pipeline's programs (routines), on one stage's mesh."""

    catalogue: Catalogue
    decisions: Decisions
    _spans: Mapping[Routine, range]
    _graphs: Mapping[Routine, Graph]

    @property
    def mesh(self) -> LogicalMesh:
        return self.decisions.solved.mesh

    @functools.cached_property
    def costs(self) -> dict[Routine, SpanCost]:
        """The modelled seconds and bytes of one call of each `Routine`."""
        served = served_weights(self.decisions.model.graph, self._weights)
        return {
            routine: span_cost(self.decisions, span, served, self.catalogue.repeats[routine])
            for routine, span in self._spans.items()
        }

    @functools.cached_property
    def parallelism(self) -> tuple[str, ...]:
        """What each axis of a stage's mesh does, such as "FSDP" or "tensor parallel"."""
        return parallelism(self.decisions, self._weights)

    @functools.cached_property
    def _weights(self) -> Weights:
        graph, producers = self.decisions.model.graph, self.decisions.producers
        state = set(map(self.catalogue.array, self.catalogue.state))
        # A routine's argument has its shared array as an operand.
        data = set()
        for argument in graph.arguments:
            (array,) = graph.ops[producers[argument.value]].operands or (argument.value,)
            if array not in state:
                data.add(argument.value)
        return find_weights(graph, self.decisions.model.batch, data)

    def repeated_sums(self) -> RepeatedSums | None:
        """Returns the all-reduces of gradients that run for every microbatch, if there are any."""
        variants = itertools.chain(*self.catalogue.variants)
        trips = []
        for routine in {call.routine for each in variants for call in each.passes.values()}:
            span, results = self._spans[routine], self._graphs[routine].results
            trips.append(Trip(span, {span.start + results[i] for i in routine.in_place}))
        return repeated_sums(self.decisions, trips)

    def spec(self, var: Var) -> Spec:
        """Returns the sharding of `var`. An array that no `Routine` uses is replicated."""
        if (array := self.catalogue.array(var)) is None:
            return ((),) * rank(var)
        return self._spec(array)[: rank(var)]

    def bytes(self, var: Var) -> int:
        """Returns the size of one device's shard of `var`."""
        if (array := self.catalogue.array(var)) is None:
            return nbytes(var)
        return self._sizes[array]

    def routine_plan(self, routine: Routine) -> RoutinePlan:
        """Returns the shardings of `routine`, in the form that a plan saves."""
        part = self.catalogue.part(routine, self._graphs[routine])
        inputs, outputs = (
            tuple(self._spec(array)[: rank(var)] for array, var in zip(arrays, own))
            for arrays, own in ((part.inputs, routine.inputs), (part.outputs, routine.outputs))
        )
        own = annotations_within(self._annotations, self._spans[routine], part.graph)
        return RoutinePlan(inputs, outputs, own)

    @functools.cached_property
    def _annotations(self) -> Annotations:
        return annotations_of(self.decisions)

    def _spec(self, array: int) -> Spec:
        return self.decisions.spec(self.decisions.model.grouping.origins[array])

    @functools.cached_property
    def _sizes(self) -> list[int]:
        origins = self.decisions.model.grouping.origins[: self.catalogue.array_count]
        return list(map(self.decisions.shard_bytes, origins))


class RoutineSharder:
    """Joins the graphs of a pipeline's programs (routines) into one graph, and shards it."""

    def __init__(
        self,
        catalogue: Catalogue,
        graph_of: Callable[[Routine], Graph],
        topology: Topology,
        load: Load,
        pins: Mapping[Var, Pin],
    ) -> None:
        """`topology` describes the devices of one stage. `pins` has the user's own shardings."""
        self._catalogue, self._topology = catalogue, topology
        self._graphs = {routine: graph_of(routine) for routine in catalogue.repeats}
        parts = list(itertools.starmap(catalogue.part, self._graphs.items()))
        graph, spans = join_graphs(parts, _shared_arrays(catalogue, load, pins))
        self._spans = dict(zip(self._graphs, spans))
        self._model = build_model(graph, BACKENDS[topology.hardware.platform])

    def within(
        self,
        budget: float,
        mesh: LogicalMesh | None,
        may_overlap: bool,
        limits: Limits,
        report: Callable[[str], None],
    ) -> ShardedRoutines:
        """Returns the fastest shardings with which the average stage fits in `budget` bytes. If
        none fit, returns those with the lowest peak. If `mesh` is `None`, it also picks a mesh.
        `may_overlap` says whether the compiler may be given `Backend.overlap_options`."""
        overlaps = may_overlap and self._model.suits_overlap_options
        search = MeshSearch(self._model, self._topology, mesh, report, has_overlap_options=overlaps)
        decisions = Decisions(self._model, search.fastest(budget, limits))
        return ShardedRoutines(self._catalogue, decisions, self._spans, self._graphs)


def _shared_arrays(catalogue: Catalogue, load: Load, pins: Mapping[Var, Pin]) -> list[SharedArray]:
    """Returns a `SharedArray` for each set of variables that must have the same sharding. Each says
    how many of its arrays the average stage holds at once."""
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


def layer_costs(
    sharded: ShardedRoutines, link: LinearCost, stages: Sequence[int | None]
) -> tuple[LayerCost, ...]:
    """Returns each layer's seconds and bytes under the chosen shardings, for a `CutProblem`.

    `link` is the slowest link between stages. `stages` has the user's placement, if any.
    """
    catalogue, split = sharded.catalogue, sharded.catalogue.split
    outer: list[list[RoutineCall]] = [[] for _ in split.layer_names]
    for call in (*split.before, *split.after):
        outer[call.layer].append(call)
    costs = []
    for layer, sent in enumerate(_sent_bytes(sharded)):
        residents = catalogue.residents[layer]
        # Another layer's array must be sent, as a tied weight and its gradient are.
        fetched = _bytes(sharded, (v for v in residents if split.homes.get(v, layer) != layer))
        update = sum(_call_seconds(sharded, call) for call in outer[layer])
        working = max((sharded.costs[c.routine].working_bytes for c in outer[layer]), default=0)
        allowed = catalogue.variants[layer][-1 if catalogue.recompute[layer] else 0 :]
        costs.append(
            LayerCost(
                options=tuple(_option(sharded, variant, working) for variant in allowed),
                resident_bytes=_bytes(sharded, residents),
                update_seconds=update + link.seconds_per_byte * fetched,
                sent_bytes=sent,
                stage=stages[layer],
            )
        )
    return tuple(costs)


def phase_seconds(sharded: ShardedRoutines, passes: Passes) -> tuple[float, ...]:
    """Returns a layer's time in each `Phase`. A phase that has nothing to run takes 0."""
    return tuple(_call_seconds(sharded, passes[p]) if p in passes else 0.0 for p in Phase)


def _call_seconds(sharded: ShardedRoutines, call: RoutineCall) -> float:
    return max(sharded.costs[call.routine].seconds, DISPATCH_SECONDS)


def _option(sharded: ShardedRoutines, variant: Variant, least_working: float) -> RecomputeCost:
    catalogue, passes = sharded.catalogue, variant.passes
    held, stashed = (catalogue.waiting_for(p, passes) for p in (Phase.BACKWARD, Phase.WEIGHT))

    def working(call: RoutineCall) -> float:
        passing = {var for var in (*call.inputs, *call.outputs) if catalogue.is_looped(var)}
        return sharded.costs[call.routine].working_bytes + _bytes(sharded, passing - {*held})

    return RecomputeCost(
        variant.recompute,
        phase_seconds(sharded, passes),
        held_bytes=_bytes(sharded, held),
        stashed_bytes=_bytes(sharded, stashed),
        working_bytes=max([least_working, *map(working, passes.values())]),
    )


def _sent_bytes(sharded: ShardedRoutines) -> list[float]:
    """Returns the bytes of activations that would be sent if a stage ended after each layer."""
    forwards = [own[0].passes.get(Phase.FORWARD) for own in sharded.catalogue.variants]
    made = {var: call.layer for call in forwards if call for var in call.outputs}
    last = {var: call.layer for call in forwards if call for var in call.inputs if var in made}
    sent = np.zeros(len(forwards))
    for var, layer in last.items():
        sent[made[var] : layer] += sharded.bytes(var)
    return sent.tolist()


def _bytes(sharded: ShardedRoutines, variables: Iterable[Var]) -> int:
    return sum(map(sharded.bytes, variables))
