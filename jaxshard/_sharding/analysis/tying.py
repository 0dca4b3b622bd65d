"""Ties groups that play the same part in repeated layers, so that they take one strategy.

This is colour refinement. Groups start with the colour of their own work, and each round mixes in
their neighbours' colours. For a chain of equal layers between an input and an output:

    at the start      in  A  A  A  A  A  out
    after a round     in  B  A  A  A  C  out        the three in the middle are still one class

Run to its end it would tell every layer from the next by its distance from the input, so on a large
program it stops early. Tying only narrows the search: each group's costs are still counted in full.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from ..groups import Grouping
from .work import Work

_FEWEST_ROUNDS = 2
_AFFORDABLE_CLASSES = 900


def tie(grouping: Grouping, work: Work) -> list[int]:
    """Returns the class of each group. Classes are numbered from 0, in program order."""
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
