"""A plan as text for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

from .._graph.records import Spec
from .._units import format_bytes, format_seconds
from .plan import Plan
from .records import Collective, PlannedArray

_WIDTH = 100


def explain(plan: Plan) -> str:
    (stage,) = plan.stages
    exposed = max(stage.step_seconds - stage.compute_seconds, 0)
    ending = ", when the time limit ended the search" if plan.timed_out else ""
    lines = [
        f"Plan for {plan.function} on {plan.hardware.name}",
        f"  mesh         {stage._mesh}",
        f"  step time    {format_seconds(stage.step_seconds)} modelled: "
        f"{format_seconds(stage.compute_seconds)} compute, "
        f"{format_seconds(exposed)} exposed communication",
        f"  peak memory  {format_bytes(stage.peak_bytes)} per device, "
        f"of a budget of {format_bytes(plan.memory_budget)}",
        f"  solver       within {plan.gap:.1%} of its bound{ending}",
    ]
    sections = {
        "Arguments": array_table(stage.arguments),
        "Collectives": _collective_table(stage.collectives) or ["  none"],
        "Largest buffers at the peak": array_table(stage.largest_buffers),
        "Notes": [
            textwrap.fill(note, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
            for note in stage.notes
        ],
    }
    for title, rows in sections.items():
        lines += ["", title, *rows] if rows else []
    return "\n".join(lines)


def format_spec(spec: Spec) -> str:
    """Such as "[x+y, -]": the first dimension is split over two axes, and the second is whole."""
    return f"[{', '.join('+'.join(axes) or '-' for axes in spec)}]"


def format_type(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def array_table(arrays: Iterable[PlannedArray]) -> list[str]:
    return table(
        ("path", "type", "spec", "per device"),
        [
            (
                a.path,
                format_type(a.dtype, a.shape),
                format_spec(a.layout),
                format_bytes(a.bytes_per_device),
            )
            for a in arrays
        ],
    )


def _collective_table(collectives: Iterable[Collective]) -> list[str]:
    return table(
        ("kind", "axes", "array", "bytes", "count", "total time", "source"),
        [
            (
                c.kind,
                "+".join(c.axes),
                c.array,
                format_bytes(c.bytes),
                f"{c.count:g}",
                format_seconds(c.seconds * c.count),
                c.source,
            )
            for c in collectives
        ],
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented and aligned lines; none if there are no rows."""
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in (header, *rows)]
