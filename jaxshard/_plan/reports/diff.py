"""Compares two plans: their costs, and the arguments, layers and collectives that differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxshard._program.graph import format_ranges, format_spec
from jaxshard._program.stablehlo.validate import shard_counts
from jaxshard._units import format_bytes, format_change, format_seconds

from ..document import Cell, Document, Notes, Record, Report, Row, Section, Table, Tables, columns
from ..record import PlanRecord
from .arrays import fold, type_text
from .charts import tiling
from .overview import SHOWN_COLLECTIVES, summary_record

Figures = dict[str, tuple[str, Callable[[float], str]]]
"""Maps the label of a table's row to a pair: the attribute to show, and a function to format it."""
_Reader = Callable[[PlanRecord], dict[Any, Record]]

_SIDES = "before", "after"
_FIGURES: Figures = {
    "step time, modelled": ("step_seconds", format_seconds),
    "compute": ("compute_seconds", format_seconds),
    "exposed communication": ("communication_seconds", format_seconds),
    "peak memory": ("peak_bytes", format_bytes),
    "budget": ("memory_budget", format_bytes),
}
_WORDS: dict[str, Callable[[PlanRecord], str]] = {
    "function": lambda plan: plan.function,
    "hardware": lambda plan: plan.hardware.name,
    "mesh": lambda plan: plan._mesh_text,
    "strategy": lambda plan: plan.strategy,
    "schedule": lambda plan: plan.pipeline.schedule if plan.pipeline else "",
}


def compared_figures(before: Any, after: Any, figures: Figures) -> Iterator[Row]:
    """Yields a table row for each figure: its label, its two values, and the change in percent."""
    for label, (name, show) in figures.items():
        old, new = getattr(before, name), getattr(after, name)
        yield label, show(old), show(new), format_change(old, new)


@dataclass(frozen=True, repr=False)
class PlanDiff(Report):
    """Two plans side by side, with the arguments, layers and collectives in which they differ."""

    before: PlanRecord
    after: PlanRecord

    def _changes(self, read: _Reader) -> Iterator[tuple[Any, Any, Any]]:
        """Calls `read` on both plans, and yields `(key, before, after)` where the two dicts differ.

        A key that one plan lacks has the value `None` there.
        """
        old, new = read(self.before), read(self.after)
        return ((k, old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k))

    def _records(self, read: _Reader, *key_names: str) -> Iterator[Record]:
        for key, *sides in self._changes(read):
            record = dict(zip(key_names, key))
            for side, values in zip(_SIDES, sides):
                record |= {f"{name}_{side}": value for name, value in (values or {}).items()}
            yield record

    def _tables(self) -> Tables:
        return {
            "summary": [{"side": side, **summary_record(getattr(self, side))} for side in _SIDES],
            "arguments": list(self._records(_arguments, "path")),
            "layers": list(self._records(_layers, "layer")),
            "collectives": list(self._records(_collectives, "kind", "source")),
        }

    def _document(self) -> Document:
        details = {
            "Arguments": self._argument_table(),
            "Layers": self._layer_table(),
            "Collectives": self._collective_table(),
        }
        sections = [Section(title, [table]) for title, table in details.items() if table.rows]
        same = Section("Details", [Notes(["The arguments, layers and collectives are the same."])])
        headline = Table(columns("", *_SIDES, "#change"), list(self._headline()))
        return Document("Two plans compared", [Section("", [headline]), *(sections or [same])])

    def _headline(self) -> Iterator[Row]:
        for label, read in _WORDS.items():
            if read(self.before) or read(self.after):
                yield label, read(self.before), read(self.after), ""
        yield from compared_figures(self.before, self.after, _FIGURES)

    def _argument_table(self) -> Table:
        def cells(array: Record | None) -> Row:
            if array is None:
                return "absent", ""
            spec = Cell(array["spec"], tiling(array["ways"]))
            return spec, format_bytes(array["bytes_per_device"])

        changes, rows = list(self._changes(_arguments)), list[Row]()
        paths = [path for (path,), _, _ in changes]
        for path, members in fold(paths, (str(sides) for _, *sides in changes)):
            _, old, new = changes[members[0]]
            types = " to ".join(dict.fromkeys(own["type"] for own in (old, new) if own))
            rows.append((path, types, *cells(old), *cells(new)))
        return Table(columns("`path", "`type", "`before", "#each", "`after", "#each"), rows)

    def _layer_table(self) -> Table:
        groups = defaultdict(list)
        for (layer,), *sides in self._changes(_layers):
            words = (f"stage {x['stage']}, recompute {x['recompute']}" if x else "" for x in sides)
            groups[tuple(words)].append(layer)
        rows = [(format_ranges(layers), *sides) for sides, layers in groups.items()]
        return Table(columns("hidden layers", *_SIDES), rows)

    def _collective_table(self) -> Table:
        rows = []
        for key, *sides in self._changes(_collectives):
            sizes, times = ([x[name] if x else 0 for x in sides] for name in ("bytes", "seconds"))
            cells = *key, *map(format_bytes, sizes), *map(format_seconds, times)
            rows.append((abs(times[1] - times[0]), cells))
        header = columns("kind", "`source", "#bytes before", "#after", "#time before", "#after")
        return Table(header, [row for _, row in sorted(rows, reverse=True)], SHOWN_COLLECTIVES)


def _arguments(plan: PlanRecord) -> dict[Hashable, Record]:
    return {
        (array.path,): {
            "type": type_text(array),
            "spec": format_spec(array.layout),
            "ways": shard_counts(array.layout, stage.mesh.shape),
            "bytes_per_device": array.bytes_per_device,
        }
        for stage in plan.stages
        for array in stage.arguments
    }


def _layers(plan: PlanRecord) -> dict[Hashable, Record]:
    hidden = enumerate(plan.layers[1:-1])
    return {(i,): {"stage": layer.stage, "recompute": layer.recompute} for i, layer in hidden}


def _collectives(plan: PlanRecord) -> dict[Hashable, Record]:
    totals: dict[Hashable, Record] = defaultdict(lambda: {"bytes": 0, "seconds": 0})
    for each in plan.collectives:
        totals[each.kind, each.source]["bytes"] += each.bytes * each.count
        totals[each.kind, each.source]["seconds"] += each.seconds * each.count
    return dict(totals)
