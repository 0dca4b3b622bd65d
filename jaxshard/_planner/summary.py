"""Describes a solution for people: its arrays, its collectives and its memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .._costs.resharding import Step, stacks_of
from .._lowering.program import Leaf, Program
from .._machine.network import CollectiveKind
from .._model.groups import Link, Place
from .._plan.records import Collective, PlannedArray, Stage
from .._plan.text import format_type
from .._units import format_bytes
from .constraints import annotations_of
from .decisions import Decisions

_SQUEEZED = "the budget is tight, so the compiler is told of it, and may recompute to meet it"
_LISTED_BUFFERS = 8
_LARGE_BYTES = 2**20


def stage_of(decisions: Decisions, program: Program) -> Stage:
    graph, grouping = decisions.model.graph, decisions.model.grouping
    returned = [grouping.members[i].operand(graph, graph.ops[i], 0) for i in graph.results]
    taken = [grouping.origins[argument.value] for argument in graph.arguments]
    arguments = _arrays(decisions, program.arguments, taken)
    results = _arrays(decisions, program.results, returned)
    buffers = _largest_buffers(decisions)
    compute = decisions.pricing.compute.seconds(decisions.model.demands.work)
    thrift = sum(term.at(decisions.choices) for term in decisions.pricing.thrift)
    return Stage(
        arguments=arguments,
        results=results,
        collectives=_merged(_collectives(decisions)),
        step_seconds=max(decisions.outcome.solution.cost - thrift, 0.0),
        compute_seconds=float(sum(table[decisions.choices[group]] for group, table in compute)),
        peak_bytes=math.ceil(decisions.outcome.solution.peak),
        largest_buffers=buffers,
        notes=(
            *graph.notes,
            *[_SQUEEZED] * decisions.pricing.is_squeezed,
            *_indivisible(decisions, arguments + buffers),
        ),
        _mesh=decisions.outcome.mesh,
        _annotations=annotations_of(decisions),
    )


def _arrays(
    decisions: Decisions, leaves: Sequence[Leaf], places: Sequence[Place]
) -> tuple[PlannedArray, ...]:
    def array(leaf: Leaf, place: Place) -> PlannedArray:
        # A pin keeps its own spelling, which may name axes of size 1.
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
        )

    return tuple(map(array, leaves, places))


def _largest_buffers(decisions: Decisions) -> tuple[PlannedArray, ...]:
    """Those that are live at the peak."""
    model, problem = decisions.model, decisions.outcome.problem
    sizes = problem.sizes(decisions.outcome.solution.choices)
    peak = problem.profile(sizes).argmax()
    starts, stops, usages = problem.lifetimes.T
    live_sizes = sizes[usages] * ((starts <= peak) & (peak < stops))
    paths = {argument.value: argument.path for argument in model.graph.arguments}
    producers, arrays = model.graph.producers(), []
    for index in np.argsort(-live_sizes, kind="stable")[:_LISTED_BUFFERS]:
        buffer = model.buffers[index]
        op, tensor = model.graph.ops[producers[buffer.value]], buffer.place.tensor
        name = paths.get(buffer.value) or f"{op.name} at {op.source}".removesuffix(" at ")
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


def _collectives(decisions: Decisions) -> Iterator[Collective]:
    model = decisions.model
    ops, producers = model.graph.ops, model.graph.producers()
    for link, (_, repeats) in zip(model.grouping.links, model.transfers):
        for step in decisions.steps(link):
            if step.kind is not None and repeats:
                made, used = ops[producers[link.value]].source, ops[link.uses[0][0]].source
                source = (made or used) if link.settles else (used or made)
                yield _collective(decisions, link, step, repeats, source)
    pricing = decisions.pricing
    for halo, repeats in model.demands.work.halos.items():
        choice = decisions.choices[halo.place.group]
        strategy = pricing.strategies.of(halo.place.group)[choice]
        if axes := tuple(np.flatnonzero(strategy == halo.factor).tolist()):
            layout = pricing.strategies.layouts(halo.place)[choice].tolist()
            spec = decisions.named(stacks_of(layout, len(halo.place.tensor.shape)))
            size = pricing.communication.halo_bytes(halo)[choice]
            yield Collective(
                kind=CollectiveKind.PERMUTE.value,
                axes=decisions.names(axes),
                bytes=round(size),
                count=repeats,
                seconds=float(pricing.network.halo_seconds(axes, size)),
                source=halo.source,
                array=str(halo.place.tensor),
                before=spec,
                after=spec,
            )


def _collective(
    decisions: Decisions, link: Link, step: Step, repeats: float, source: str
) -> Collective:
    assert step.kind is not None
    network, tensor = decisions.pricing.network, link.source.tensor
    sent = tensor.bytes * step.share(network.sizes)
    growth = (
        math.prod(network.sizes[a] for a in step.axes)
        if step.kind is CollectiveKind.ALL_GATHER
        else 1
    )
    return Collective(
        kind=step.kind.value,
        axes=decisions.names(step.axes),
        bytes=round(sent * growth),
        count=repeats,
        seconds=network.price(step.kind, step.axes).seconds(sent),
        source=source,
        array=str(tensor),
        before=decisions.named(step.before),
        after=decisions.named(step.after),
    )


def _merged(collectives: Iterator[Collective]) -> tuple[Collective, ...]:
    counts: dict[Collective, float] = defaultdict(float)
    for collective in collectives:
        counts[replace(collective, count=0)] += collective.count
    merged = (replace(collective, count=count) for collective, count in counts.items())
    return tuple(sorted(merged, key=lambda collective: -collective.seconds * collective.count))


def _indivisible(decisions: Decisions, arrays: Sequence[PlannedArray]) -> list[str]:
    """Names the large arrays that are replicated, and whose longest dimension does not divide."""
    sizes = dict(zip(decisions.outcome.mesh.names, decisions.outcome.mesh.sizes))
    notes: dict[str, str] = {}
    for array in arrays:
        used = {name for axes in array.layout for name in axes}
        copies = math.prod(size for name, size in sizes.items() if name not in used)
        if copies == 1 or array.bytes_per_device < _LARGE_BYTES:
            continue
        length = max(array.shape)
        ways = copies * math.prod(sizes[name] for name in array.layout[array.shape.index(length)])
        if length % ways:
            notes.setdefault(
                array.path,
                f"{array.path}, {format_type(array.dtype, array.shape)}, is held in {copies} "
                f"copies: {format_bytes(array.bytes_per_device)} on each device, where a split "
                f"would take {format_bytes(array.bytes_per_device / copies)}. {length} does not "
                f"divide by {ways}; {math.ceil(length / ways) * ways} would.",
            )
    return list(notes.values())
