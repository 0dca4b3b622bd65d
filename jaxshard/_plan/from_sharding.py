"""Builds a `Plan`, with its arrays, collectives and memory, from the solver's answer for one
mesh."""

import math
from collections.abc import Sequence

import numpy as np

from jaxshard._jaxpr.scopes import located
from jaxshard._machine.hardware import as_public
from jaxshard._program.graph import Graph, Kind, Trait
from jaxshard._program.program import Leaf, Program
from jaxshard._program.stablehlo.validate import divides
from jaxshard._sharding.analysis.weights import find_weights, served_weights
from jaxshard._sharding.constraints import annotations_of, splits_of
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.descriptions import parallelism
from jaxshard._sharding.groups import Place
from jaxshard._sharding.notes import notes_of
from jaxshard._sharding.spans import merged, span_cost

from .plan import Plan
from .record import NO_BOUND
from .stage import PlannedArray, Stage, indivisible, padded_note

_MEMORY_LIMIT_NOTE = (
    "the budget is tight, so the compiler is told of it, and may recompute to meet it"
)
LISTED_BUFFERS = 8
_RENAMES = {Kind.ALIAS, Kind.BROADCAST, Kind.ENTER, Kind.PIN, Kind.VIEW}
_CURVE_POINTS = 120
_LARGE_BYTES = 2**20


def plan_of_program(decisions: Decisions, program: Program, budget: int) -> Plan:
    """Returns a `Plan` with no pipeline, which shards `program` as the solver's `decisions` say."""
    solution = decisions.solved.solution
    return Plan(
        function=program.name,
        stages=(stage_of(decisions, program),),
        hardware=as_public(decisions.mesh_costs.network.hardware),
        memory_budget=budget,
        gap=NO_BOUND if decisions.model.graph.has_guesses else solution.gap,
        timed_out=solution.timed_out,
        _splits=splits_of(decisions),
    )


def stage_of(decisions: Decisions, program: Program) -> Stage:
    """Returns the shardings, collectives, time and memory that `decisions` give to `program`."""
    graph, grouping = decisions.model.graph, decisions.model.grouping
    returned = [grouping.members[i].operand(graph, graph.ops[i], 0) for i in graph.results]
    taken = [grouping.origins[argument.value] for argument in graph.arguments]
    arguments = _arrays(decisions, program.arguments, taken)
    results = _arrays(decisions, program.results, returned)
    buffers = _largest_buffers(decisions)
    weights = find_weights(graph, decisions.model.batch)
    cost = span_cost(decisions, range(len(graph.ops)), served_weights(graph, weights))
    notes = list(notes_of(decisions))
    if decisions.mesh_costs.has_memory_limit:
        notes.append(_MEMORY_LIMIT_NOTE)
    notes += indivisible(decisions.solved.mesh, arguments, _LARGE_BYTES) + padded_note(arguments)
    return Stage(
        arguments=arguments,
        results=results,
        collectives=merged(cost.collectives),
        step_seconds=decisions.step_seconds,
        compute_seconds=cost.compute_seconds,
        computations=cost.computations,
        matmul_flops=cost.matmul_flops,
        peak_bytes=math.ceil(decisions.solved.solution.peak),
        host_bytes=decisions.host_bytes,
        memory_curve=memory_curve(decisions.memory[: len(graph.ops) or 1]),
        largest_buffers=buffers,
        notes=tuple(notes),
        parallelism=parallelism(decisions, weights),
        network_axes=decisions.network_axes,
        _mesh=decisions.solved.mesh,
        _annotations=annotations_of(decisions),
    )


def _arrays(
    decisions: Decisions, leaves: Sequence[Leaf], places: Sequence[Place]
) -> tuple[PlannedArray, ...]:
    mesh = dict(zip(decisions.solved.mesh.names, decisions.solved.mesh.sizes))

    def array(leaf: Leaf, place: Place) -> PlannedArray:
        # A pinned dimension keeps the user's spec, which may name axes of size 1.
        pin = leaf.pin or (None,) * len(leaf.shape)
        axes = tuple(
            chosen if pinned is None else pinned
            for pinned, chosen in zip(pin, decisions.spec(place))
        )
        return PlannedArray(
            path=leaf.path,
            shape=leaf.shape,
            dtype=str(leaf.dtype),
            layout=axes,
            bytes_per_device=decisions.shard_bytes(place),
            is_on_host=leaf.is_on_host,
            is_padded=not divides(axes, leaf.shape, mesh),
        )

    return tuple(map(array, leaves, places))


def _largest_buffers(decisions: Decisions) -> tuple[PlannedArray, ...]:
    model, problem = decisions.model, decisions.solved.problem
    sizes = problem.sizes(decisions.solved.solution.assignment)
    peak = decisions.memory.argmax()
    starts, stops, usages = problem.lifetimes.T
    live_sizes = sizes[usages] * ((starts <= peak) & (peak < stops))
    producers, arrays = decisions.producers, []
    for index in np.argsort(-live_sizes, kind="stable")[:LISTED_BUFFERS]:
        buffer = model.buffers[index]
        tensor = buffer.place.tensor
        name = _maker(model.graph, producers, buffer.value)
        if buffer.condition is not None or buffer.scale != 1:
            name += " (copy)"
        if live_sizes[index]:
            spec, size = decisions.spec(buffer.place), decisions.shard_bytes(buffer.place)
            size = round(size * buffer.scale)
            arrays.append(
                PlannedArray(
                    path=name,
                    shape=tensor.shape,
                    dtype=tensor.dtype,
                    layout=spec,
                    bytes_per_device=size,
                )
            )
    return tuple(arrays)


def _maker(graph: Graph, producers: list[int], value: int) -> str:
    """Names the argument or the op that `value` comes from. If `value` is a loop's carry, this
    names the op that computes it inside the loop."""
    stores = {op.operands[1]: op.operands[0] for op in graph.ops if op.kind is Kind.STORE}
    paths = {argument.value: argument.path for argument in graph.arguments}
    stacked, is_in_loop = "", False
    while True:
        op = graph.ops[producers[value]]
        if value in stores:
            value, is_in_loop = stores.pop(value), True
        elif is_in_loop and Trait.WRITES_SLICE in op.traits:
            value, stacked = op.operands[1], "stack of "
        elif is_in_loop and op.kind in _RENAMES and op.operands:
            value = op.operands[0]
        else:
            return stacked + (paths.get(value) or located(op.name, op.source))


def memory_curve(bytes_in_use: np.ndarray) -> tuple[int, ...]:
    """Downsamples memory over time for a plot, keeping the maximum of each interval."""
    stretches = np.array_split(bytes_in_use, min(_CURVE_POINTS, len(bytes_in_use)))
    return tuple(math.ceil(stretch.max()) for stretch in stretches)
