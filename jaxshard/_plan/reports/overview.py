"""What a plan shows of itself: the document that `print(plan)` renders, and `plan.tables()`.

Both need only a `PlanRecord`, so they work on a plan that was loaded from a file.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxshard._pipeline.schedules import SCHEDULES
from jaxshard._program.graph import format_ranges, format_spec, short_type
from jaxshard._sharding.spans import Collective
from jaxshard._units import format_bytes, format_seconds

from ..document import (
    Cell,
    Document,
    Element,
    Fact,
    Facts,
    Figure,
    Notes,
    Record,
    Section,
    Table,
    Tables,
    as_record,
    table_of,
    tag,
)
from ..record import NO_BOUND, Alternative, PlanRecord
from ..residuals import Residual
from ..stage import Stage
from . import charts
from .arrays import argument_figure, array_table

SHOWN_COLLECTIVES = 12
_SHOWN_LINES = 8
_SHOWN_RESIDUALS = 8
_SPEC_KEY = (
    "A spec lists the mesh axes that split each dimension; - leaves one whole. In its sketch, "
    "blue is one device's shard, and grey an array that every device holds."
)


def plan_document(plan: PlanRecord) -> Document:
    notes = dict.fromkeys(note for stage in plan.stages for note in stage.notes)
    options = [f"{name}={value}" for name, value in plan.compiler_options.items()]
    key = Figure(lambda: tag("p", _SPEC_KEY, class_="jxs-faint"))
    sections = [
        Section("", [Facts([*_mesh_facts(plan), *_cost_facts(plan), _gap_fact(plan)])]),
        Section("Stages", list(_stages(plan))),
        Section("Alternatives", [table_of(list(map(_alternative_row, plan.alternatives)))]),
        Section("Compute", [_compute_table(plan)]),
        Section("Arguments", [key, argument_figure(plan)]),
        Section("Collectives", [collective_table(plan.collectives, _array_and_shardings)]),
        _memory(plan),
        Section("Recomputed", [_residual_table(plan.recomputed)]),
        Section("Offloaded to the host", [_residual_table(plan.offloaded)]),
        Section("Compiler options", [Notes(options)]),
        Section("Notes", [Notes(list(notes))]),
    ]
    return Document(f"Plan for {plan.function} on {plan.hardware.name}", sections)


def _mesh_facts(plan: PlanRecord) -> Iterator[Fact]:
    count, nodes = sum(stage.mesh.size for stage in plan.stages), plan.hardware.nodes
    devices = f"on {count} device{'s' if count > 1 else ''}"
    if plan.alternatives and not plan.pipeline:
        devices += ", no pipeline"
    yield Fact("mesh", plan._mesh_text, devices)
    if crossing := plan.stages[0].network_axes:
        yield Fact("slow network", "+".join(crossing), f"of the mesh, between {nodes} nodes")
    elif plan.pipeline and nodes > 1:
        yield Fact("slow network", "between stages", f"only, on {nodes} nodes")
    if plan.strategy:
        yield Fact("strategy", plan.strategy)


def _cost_facts(plan: PlanRecord) -> Iterator[Fact]:
    total, compute, exposed = plan.step_seconds, plan.compute_seconds, plan.communication_seconds
    parts = f"{format_seconds(compute)} compute, {format_seconds(exposed)} exposed communication"
    if plan.pipeline:
        parts += f", {format_seconds(max(total - compute - exposed, 0))} idle"
    bar = charts.meter([(compute, charts.BLUE), (exposed, charts.ORANGE)], total)
    yield Fact("step time", format_seconds(total), f"modelled: {parts}", bar)
    phases = {name: seconds for name, seconds in plan.phase_seconds.items() if seconds}
    if len(phases) > 1:
        by_phase = ", ".join(f"{format_seconds(own)} {name}" for name, own in phases.items())
        yield Fact("compute", format_seconds(compute), by_phase)
    if hidden := plan.hidden_communication_seconds:
        split = f"{format_seconds(hidden)} hidden behind compute, {format_seconds(exposed)} exposed"
        yield Fact("communication", format_seconds(hidden + exposed), split)
    if plan.pipeline:
        bubble = plan.pipeline.bubble
        causes = ", ".join(f"{share:.1%} {cause}" for cause, share in vars(bubble).items())
        yield Fact("bubble", f"{bubble.total:.1%}", f"of useful time: {causes}")
    usage, peak, budget = plan.flop_utilization, plan.peak_bytes, plan.memory_budget
    bar = charts.meter([(usage, charts.GREEN)], 1)
    yield Fact("FLOP utilisation", f"{usage:.1%}", "of the peak rate, in matmuls", bar)
    bar = charts.meter([(peak, charts.RED if peak > budget else charts.BLUE)], budget)
    limit = f"per device, of a budget of {format_bytes(budget)}"
    yield Fact("peak memory", format_bytes(peak), limit, bar)
    if plan.waiting_bytes:
        yield Fact(
            "waiting state", format_bytes(plan.waiting_bytes), "of that, for other functions"
        )
    if plan.host_bytes:
        yield Fact("host memory", format_bytes(plan.host_bytes), "per device")


def _gap_fact(plan: PlanRecord) -> Fact:
    """Returns the headline that says how close to optimal the plan is, and among which plans."""
    ending = "; the time limit ended the search" if plan.timed_out else ""
    if plan.gap == NO_BOUND:
        return Fact("solver", "no bound", f"since some costs are guesses: see the notes{ending}")
    choices = "shardings and cuts for this schedule" if plan.pipeline else "shardings"
    scope = f"of the best {choices}, given what is recomputed and rewritten"
    return Fact("solver", f"within {plan.gap:.1%}", scope + ending)


def _stages(plan: PlanRecord) -> Iterator[Element]:
    if not plan.layers:
        return
    if (pipeline := plan.pipeline) is not None:
        schedule = f"{pipeline.schedule}, {pipeline.microbatches} microbatches"
        update = format_seconds(pipeline.update_seconds)
        yield Notes([f"{schedule}. {update} of the step is outside the pipeline."])
        yield Figure(lambda: charts.timeline_chart(pipeline.timeline(), len(plan.stages)))
    yield Figure(lambda: charts.layer_chart(plan.layers, len(plan.stages)))
    yield table_of([_stage_row(plan, number) for number in range(len(plan.stages))])


def _stage_row(plan: PlanRecord, number: int) -> dict[str, str]:
    stage, (first, *middle, last) = plan.stages[number], plan.layers
    hidden = {i: layer.recompute for i, layer in enumerate(middle) if layer.stage == number}
    start, end = (layer.name if layer.stage == number else "" for layer in (first, last))
    recomputed = []
    for option in "selective", "full":
        if indices := [i for i in hidden if hidden[i] == option]:
            recomputed.append(f"{option} {format_ranges(indices)}")
    return {
        "stage": str(number),
        "layers": ", ".join(filter(None, [start, format_ranges(hidden), end])),
        "devices": format_ranges(_device_numbers(stage)),
        "#busy": format_seconds(stage.step_seconds),
        "#memory": format_bytes(stage.peak_bytes),
        "recompute": "; ".join(recomputed) or "none",
    }


def _device_numbers(stage: Stage) -> tuple[int, ...]:
    """Returns the ids of a stage's devices, or their positions if the machine is not present."""
    if isinstance(stage.mesh, Mesh):
        return tuple(sorted(device.id for device in stage.mesh.devices.flat))
    return tuple(sorted(stage._mesh.order))


def _alternative_row(each: Alternative) -> dict[str, str]:
    schedule, seconds = each.schedule or "no pipeline", each.step_seconds
    if schedule in SCHEDULES and SCHEDULES[schedule].chunk_counts:
        schedule += f" x{each.chunks_per_stage}"
    return {
        "stages": str(each.stages),
        "mesh": each.mesh,
        "schedule": schedule,
        "#step time": "does not fit" if seconds is None else format_seconds(seconds),
        "#memory": format_bytes(each.peak_bytes),
    }


def _compute_table(plan: PlanRecord) -> Table:
    """Returns a row for each source line, with its compute time in each phase."""
    lines = defaultdict[str, dict[str, float]](dict)
    for each in plan.computations:
        lines[each.source][each.phase] = each.seconds
    phases = [name for name, seconds in plan.phase_seconds.items() if seconds]
    totals = {source: sum(own.values()) for source, own in lines.items()}
    rows: list[dict[str, str | Cell]] = [
        {
            "`source": source,
            **{
                f"#{name}": format_seconds(own) if (own := lines[source].get(name)) else ""
                for name in phases
            },
            "#share": f"{totals[source] / plan.compute_seconds:.1%}",
            "+": Cell("", charts.share_bar(totals[source] / max(totals.values()), charts.BLUE)),
        }
        for source in sorted(totals, key=lambda source: -totals[source])
    ]
    return table_of(rows, _SHOWN_LINES)


def collective_table(
    collectives: Sequence[Any], details: Callable[[Any], Mapping[str, str]]
) -> Table | Notes:
    """Returns a table of planned or compiled collectives. `details(collective)` returns extra cells
    for that collective's row, keyed by column title."""
    longest = max((each.seconds * each.count for each in collectives), default=0) or 1
    rows: list[dict[str, str | Cell]] = [
        {
            "kind": each.kind,
            "`axes": "+".join(each.axes),
            **details(each),
            "#bytes": format_bytes(each.bytes),
            "#count": f"{each.count:g}",
            "#total time": format_seconds(each.seconds * each.count),
            "+": Cell("", charts.share_bar(each.seconds * each.count / longest, charts.ORANGE)),
            "`for": " ".join(filter(None, [getattr(each, "weight", ""), each.source])),
        }
        for each in collectives
    ]
    return table_of(rows, SHOWN_COLLECTIVES) if rows else Notes(["none"])


def _array_and_shardings(each: Collective) -> dict[str, str]:
    prefix = "sum of " if "reduce" in each.kind else ""
    shardings = f"{prefix}{format_spec(each.before)} → {format_spec(each.after)}"
    exposed = "" if each.exposed is None else f"{each.exposed:.0%}"
    return {"`array": short_type(each.array), "`shardings": shardings, "+#exposed": exposed}


def _residual_table(residuals: Sequence[Residual]) -> Table:
    rows = [
        {
            "`op": each.name,
            "`array": short_type(each.array),
            "#count": str(each.count),
            "#saved": format_bytes(each.bytes_saved),
            "#total time": format_seconds(each.seconds),
            "`source": each.source,
        }
        for each in residuals
    ]
    return table_of(rows, _SHOWN_RESIDUALS)


def _memory(plan: PlanRecord) -> Section:
    stage = max(plan.stages, key=lambda stage: stage.peak_bytes)
    curve, arguments, budget = stage.memory_curve, stage._argument_bytes, plan.memory_budget
    chart = [Figure(lambda: charts.memory_chart(curve, arguments, budget))] if curve else []
    buffers = array_table(stage.largest_buffers, stage.mesh.shape)
    where = f" of stage {plan.stages.index(stage)}" if plan.pipeline else ""
    return Section(f"Memory{where}, and the largest buffers at its peak", [*chart, buffers])


def plan_tables(plan: PlanRecord) -> Tables:
    stages = list(enumerate(plan.stages))
    figures = "step_seconds", "compute_seconds", "matmul_flops", "peak_bytes"

    def by_stage(field: str) -> list[Record]:
        return [{"stage": i, **x} for i, stage in stages for x in as_records(getattr(stage, field))]

    return {
        "summary": [summary_record(plan)],
        "arguments": by_stage("arguments"),
        "results": by_stage("results"),
        "computations": by_stage("computations"),
        "collectives": by_stage("collectives"),
        "buffers": by_stage("largest_buffers"),
        "memory": [
            {"stage": number, "progress": i / len(stage.memory_curve), "bytes": used}
            for number, stage in stages
            for i, used in enumerate(stage.memory_curve)
        ],
        "stages": [
            {"stage": number, "devices": _device_numbers(stage), **as_record(stage, *figures)}
            for number, stage in stages
        ],
        "layers": as_records(plan.layers),
        "recomputed": as_records(plan.recomputed),
        "offloaded": as_records(plan.offloaded),
        "tasks": as_records(plan.pipeline.timeline() if plan.pipeline else ()),
        "alternatives": as_records(plan.alternatives),
    }


def summary_record(plan: PlanRecord) -> Record:
    """Returns the plan's headline figures as a flat dict."""
    times = "step_seconds", "compute_seconds", "communication_seconds"
    others = "hidden_communication_seconds", "flop_utilization", "peak_bytes", "memory_budget"
    return {
        "function": plan.function,
        "hardware": plan.hardware.name,
        "stages": len(plan.stages),
        "mesh": str(plan.stages[0]._mesh),
        **as_record(plan, "strategy", *times, *others, "gap", "timed_out"),
    }


def as_records(items: Iterable[Any]) -> list[Record]:
    """Returns each dataclass in `items` as a dict, with any sharding written as text."""
    return [
        record | {k: format_spec(record[k]) for k in ("layout", "before", "after") if k in record}
        for record in map(as_record, items)
    ]
