"""A plan as text for a terminal."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence

from jax.sharding import Mesh

from .._graph.records import Spec
from .._units import format_bytes, format_seconds
from .pipeline import Alternative
from .plan import Plan
from .records import Collective, PlannedArray, Stage

_WIDTH = 100


def explain(plan: Plan) -> str:
    ending = ", when the time limit ended the search" if plan.timed_out else ""
    lines = [
        f"Plan for {plan.function} on {plan.hardware.name}",
        *_headline(plan),
        f"  peak memory  {format_bytes(plan.peak_bytes)} per device, "
        f"of a budget of {format_bytes(plan.memory_budget)}",
        f"  solver       within {plan.gap:.1%} of its bound{ending}",
    ]
    fullest = max(plan.stages, key=lambda stage: stage.peak_bytes)
    notes = dict.fromkeys(note for stage in plan.stages for note in stage.notes)
    sections = {
        "Stages": _stage_table(plan) if plan.layers else [],
        "Alternatives": _alternative_table(plan.alternatives),
        "Arguments": array_table(array for stage in plan.stages for array in stage.arguments),
        "Collectives": _collective_table(plan.collectives) or ["  none"],
        "Largest buffers at the peak": array_table(fullest.largest_buffers),
        "Notes": [
            textwrap.fill(note, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
            for note in notes
        ],
    }
    for title, rows in sections.items():
        lines += ["", title, *rows] if rows else []
    return "\n".join(lines)


def _headline(plan: Plan) -> list[str]:
    stage, pipeline = plan.stages[0], plan.pipeline
    if pipeline is None:
        exposed = max(stage.step_seconds - stage.compute_seconds, 0)
        return [
            f"  mesh         {stage._mesh}" + ", no pipeline" * bool(plan.alternatives),
            f"  step time    {format_seconds(stage.step_seconds)} modelled: "
            f"{format_seconds(stage.compute_seconds)} compute, "
            f"{format_seconds(exposed)} exposed communication",
        ]
    bubble = pipeline.bubble
    return [
        f"  pipeline     {len(plan.stages)} stages, {pipeline.schedule}, "
        f"{pipeline.microbatches} microbatches",
        f"  mesh         {stage._mesh} on each stage",
        f"  step time    {format_seconds(plan.step_seconds)} modelled, "
        f"{format_seconds(pipeline.update_seconds)} of it outside the pipeline",
        f"  bubble       {bubble.total:.1%}: {bubble.ideal:.1%} ideal, "
        f"{bubble.imbalance:.1%} imbalance, {bubble.transfer:.1%} transfer, "
        f"{bubble.recompute:.1%} recompute",
    ]


def _stage_table(plan: Plan) -> list[str]:
    rows = []
    for number, stage in enumerate(plan.stages):
        hidden = [(i, layer) for i, layer in enumerate(plan.layers[1:-1]) if layer.stage == number]
        ends = [
            layer.name if layer.stage == number else ""
            for layer in (plan.layers[0], plan.layers[-1])
        ]
        layers = [ends[0], format_ranges(i for i, _ in hidden), ends[1]]
        recomputed = (
            f"{option} {indices}"
            for option in ("selective", "full")
            if (indices := format_ranges(i for i, layer in hidden if layer.recompute == option))
        )
        rows.append(
            (
                str(number),
                ", ".join(filter(None, layers)),
                format_ranges(device_numbers(stage)),
                format_seconds(stage.step_seconds),
                format_bytes(stage.peak_bytes),
                "; ".join(recomputed) or "none",
            )
        )
    return table(("stage", "layers", "devices", "busy", "memory", "recompute"), rows)


def _alternative_table(alternatives: Iterable[Alternative]) -> list[str]:
    rows = [
        (
            str(row.stages),
            row.mesh,
            (row.schedule or "no pipeline")
            + f" x{row.chunks_per_stage}" * (row.schedule == "interleaved"),
            "does not fit" if row.step_seconds is None else format_seconds(row.step_seconds),
            format_bytes(row.peak_bytes),
        )
        for row in alternatives
    ]
    return table(("stages", "mesh", "schedule", "step time", "memory"), rows)


def device_numbers(stage: Stage) -> list[int]:
    """Their ids; or if they are absent, their places in the machine."""
    if isinstance(stage.mesh, Mesh):
        return sorted(device.id for device in stage.mesh.devices.flat)
    return sorted(stage._mesh.order)


def format_ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3, 8"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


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
