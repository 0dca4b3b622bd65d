"""Pairs predicted collectives with compiled ones, and lists what is left over or has changed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from jaxshard._machine.network import CollectiveKind
from jaxshard._sharding.collectives import Collective

from ..hlo.collectives import CompiledCollective
from ..hlo.memory import CompiledMemory
from ..plan import Plan

AnyCollective = Collective | CompiledCollective


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A way in which a compiled program departs from its plan. Bytes are over one call.

    Attributes:
        subject: A kind of collective, "arguments", or "temporaries and results".
        cause: In words, such as "not in the plan".
    """

    subject: str
    axes: tuple[str, ...]
    source: str
    predicted_bytes: float
    compiled_bytes: float
    cause: str


def collective_differences(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> list[Difference]:
    """How the compiled collectives depart from the predicted ones, the largest first."""
    totals: dict[tuple, list[float]] = defaultdict(lambda: [0, 0])
    for ours, theirs, count in _pairs(predicted, compiled):
        if (cause := _cause(ours, theirs)) and (first := ours or theirs):
            figures = totals[first.kind, first.axes, first.source, cause]
            for side, collective in enumerate((ours, theirs)):
                figures[side] += collective.bytes * count if collective else 0
    return [
        Difference(
            subject=kind, axes=axes, source=source, predicted_bytes=a, compiled_bytes=b, cause=cause
        )
        for (kind, axes, source, cause), (a, b) in sorted(
            totals.items(), key=lambda item: -max(item[1])
        )
    ]


def unplanned_seconds(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> float:
    """The time of the collectives that the compiler added, less that of those it left out."""
    return sum(
        count * ((theirs.seconds if theirs else 0) - (ours.seconds if ours else 0))
        for ours, theirs, count in _pairs(predicted, compiled)
        if ours is None or theirs is None
    )


def memory_differences(plan: Plan, compiled: CompiledMemory) -> Iterator[Difference]:
    fullest = max(plan.stages, key=lambda stage: stage.peak_bytes)
    held = fullest._argument_bytes
    sides = zip(("arguments", "temporaries and results"), (held, plan.peak_bytes - held), compiled)
    for subject, ours, theirs in sides:
        if ours != theirs:
            cause = "more than planned" if theirs > ours else "less than planned"
            yield Difference(
                subject=subject,
                axes=(),
                source="",
                predicted_bytes=ours,
                compiled_bytes=theirs,
                cause=cause,
            )


def _summing(collective: AnyCollective) -> str:
    """The collective's kind, with a reduce-scatter counted as an all-reduce."""
    is_scatter = collective.kind == CollectiveKind.REDUCE_SCATTER
    return CollectiveKind.ALL_REDUCE.value if is_scatter else collective.kind


_LIKENESSES: tuple[Callable[[AnyCollective, int], Hashable], ...] = (
    lambda c, size: (c.kind, frozenset(c.axes), size, c.source),
    lambda c, size: (c.kind, frozenset(c.axes), size),
    lambda c, size: (_summing(c), frozenset(c.axes), size, c.source),
    lambda c, size: (_summing(c), frozenset(c.axes), size),
    lambda c, size: (_summing(c), size),
)
"""Keys by which to pair collectives, the strictest first.

All are tried at the predicted size, and then again with 16-bit types widened to 32 bits.
"""


def _pairs(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> Iterator[tuple[Collective | None, CompiledCollective | None, float]]:
    """Yields `(predicted, compiled, number of runs)`. One with no partner is paired with `None`."""
    ours, theirs = ([each.count for each in side] for side in (predicted, compiled))
    for widens, likeness in itertools.product((False, True), _LIKENESSES):
        waiting = defaultdict(list)
        for j, emitted in enumerate(compiled):
            waiting[likeness(emitted, emitted.bytes)].append(j)
        for i, planned in enumerate(predicted):
            size = planned.bytes * (2 if widens and "16[" in planned.array else 1)
            for j in waiting[likeness(planned, size)]:
                if count := min(ours[i], theirs[j]):
                    ours[i], theirs[j] = ours[i] - count, theirs[j] - count
                    yield planned, compiled[j], count
    yield from ((each, None, count) for each, count in zip(predicted, ours) if count > 1e-6)
    yield from ((None, each, count) for each, count in zip(compiled, theirs) if count > 1e-6)


def _cause(ours: Collective | None, theirs: CompiledCollective | None) -> str:
    if ours is None or theirs is None:
        return "not in the plan" if ours is None else "not in the program"
    changes = []
    if ours.kind != theirs.kind:
        changes.append(f"as {'an' if theirs.kind.startswith('a') else 'a'} {theirs.kind}")
    if set(ours.axes) != set(theirs.axes):
        changes.append(f"over {'+'.join(theirs.axes)}")
    if ours.bytes != theirs.bytes:
        changes.append("widened to 32 bits")
    return ", ".join(changes)
