"""Joins the graphs of several programs, so that they are planned as one.

The programs exchange *shared arrays*. Each shared array becomes an argument of the joint graph.
Wherever a program takes or returns that array, it must use that argument's sharding. The one
exception is an array that a program only reads, and may *move* to another sharding for many runs:

    shared array ──► move, once ──► the program's argument ──► its ops, in every run
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jaxshard._program.annotations import Annotations
from jaxshard._program.graph import Argument, Graph, Kind, Op, Pin, Region, Rule


class Subprogram(NamedTuple):
    """One of several programs that are planned together. It runs `repeats` times in a step."""

    graph: Graph
    repeats: float
    inputs: tuple[int, ...]
    """For each argument, the index of its `SharedArray`. `outputs` has the same for each result."""
    outputs: tuple[int, ...]
    movable: Collection[int] = ()
    """The positions of the arguments that may be moved to another sharding before the runs."""
    moves: float = 1
    """How many times in a step those arguments are moved."""


class SharedArray(NamedTuple):
    """An array that several programs take or return, and that has one sharding in all of them."""

    path: str
    copies: float
    """How many copies of the array are in memory at once."""
    pin: Pin | None = None


def join_graphs(
    parts: Sequence[Subprogram], arrays: Sequence[SharedArray]
) -> tuple[Graph, list[range]]:
    """Returns two things: a graph that joins all `parts`, and the range of each part's ops in it.
    Value `i` of that graph is `arrays[i]`."""
    examples = {}
    for graph, _, inputs, outputs, *_ in parts:
        producers = graph.producers()
        for array, argument in zip(inputs, graph.arguments):
            examples[array] = (
                graph.tensors[argument.value],
                graph.ops[producers[argument.value]].pin,
            )
        for array, op in zip(outputs, (graph.ops[index] for index in graph.results)):
            examples.setdefault(array, (graph.tensors[op.operands[0]], op.pin))

    tensors, ops, arguments = [], [], []
    for value, (path, copies, pin) in enumerate(arrays):
        tensor, own_pin = examples[value]
        pin = own_pin if pin is None else pin + ((),) * (len(tensor.shape) - len(pin))
        tensors.append(tensor)
        ops.append(
            Op("argument", Kind.ARGUMENT, (), (value,), Rule.elementwise((), (tensor,)), "", 1, pin)
        )
        arguments.append(Argument(path, value, donated=True, copies=copies))

    regions, results, spans = list[Region](), list[int](), []
    for part in parts:
        graph, sources = part.graph, list(part.inputs)
        for position in part.movable:
            tensor, moved = tensors[sources[position]], (len(tensors),)
            rule, free = Rule.elementwise((tensor,), (tensor,)), (None,) * len(tensor.shape)
            ops.append(
                Op("move", Kind.PIN, (sources[position],), moved, rule, "", part.moves, free)
            )
            sources[position] = len(tensors)
            tensors.append(tensor)
        start, offset = len(ops), len(tensors)
        ops += _tied_ops(part, sources, offset)
        tensors += graph.tensors
        arguments += [
            Argument(arrays[array].path, argument.value + offset, argument.donated, copies=0)
            for position, (array, argument) in enumerate(zip(part.inputs, graph.arguments))
            if position not in part.movable
        ]
        regions += [Region(r.start + start, r.stop + start, r.trips) for r in graph.regions]
        regions.append(Region(start, len(ops), 1))  # Nothing fuses or overlaps across parts.
        results += [index + start for index in graph.results]
        spans.append(range(start, len(ops)))
    notes = tuple(dict.fromkeys(note for part in parts for note in part.graph.notes))
    joint = Graph(
        tuple(ops),
        tuple(tensors),
        tuple(regions),
        tuple(arguments),
        tuple(results),
        notes,
        "",
        has_guesses=any(part.graph.has_guesses for part in parts),
    )
    return joint, spans


def annotations_within(joint: Annotations, span: range, part: Graph) -> Annotations:
    """Returns the annotations of `joint` on the ops in `span`, renumbered for the graph `part`."""

    def within(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item._replace(op=item.op - span.start) for item in items if item.op in span)

    return Annotations(
        part.fingerprint,
        within(joint.constraints),
        within(joint.local_ops),
        within(joint.memory_orders),
        joint.has_memory_limit,
        part.is_stand_in,
        part.structure,
    )


def _tied_ops(part: Subprogram, sources: Sequence[int], offset: int) -> list[Op]:
    """Returns the ops of `part`, with `offset` added to each value's index. Each argument or result
    gets an extra operand, and so takes its sharding. That is the `SharedArray` for a result, and
    the entry of `sources` for an argument."""
    ops = [
        op._replace(
            operands=tuple([value + offset for value in op.operands]),
            results=tuple([value + offset for value in op.results]),
            repeats=op.repeats * part.repeats,
        )
        for op in part.graph.ops
    ]
    producers = part.graph.producers()
    for position, (source, argument) in enumerate(zip(sources, part.graph.arguments)):
        op = ops[index := producers[argument.value]]
        rule = op.rule._replace(operands=op.rule.results)
        kind = Kind.ALIAS if position in part.movable else op.kind  # It keeps the moved copy alive.
        ops[index] = op._replace(kind=kind, operands=(source,), rule=rule, pin=None)
    for array, index in zip(part.outputs, part.graph.results):
        op = ops[index]
        rule = op.rule._replace(operands=op.rule.operands[:1] * 2)
        ops[index] = op._replace(operands=(op.operands[0], array), rule=rule, pin=None)
    return ops
