"""Reports that plan a function several times, with one option changed each time.

`why` pins an argument to each nearby sharding, and shows what the step would then cost. `sweep`
varies the machine, the memory budget or the batch size. Each new plan is recorded as a `Trial`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxshard._errors import MemoryBudgetError
from jaxshard._machine.hardware import Hardware
from jaxshard._program.graph import Spec, format_spec, format_type
from jaxshard._program.program import Leaf
from jaxshard._program.specs import partition_spec, pin_of
from jaxshard._program.stablehlo.validate import divides
from jaxshard._units import format_bytes, format_change, format_seconds, parse_bytes

from ..document import (
    Document,
    Element,
    Figure,
    Markup,
    Notes,
    Record,
    Report,
    Section,
    Tables,
    table_of,
)
from ..plan import Plan
from ..stage import PlannedArray
from .arrays import spec_cell
from .charts import line_chart

_FIGURES = "step_seconds", "compute_seconds", "communication_seconds", "peak_bytes", "strategy"
_TIE = 1e-6
"""Two modelled times that differ by less than this share are reported as equal."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The outcome of planning a function again with some options changed.

    Attributes:
        options: The options that were changed, with their new values.
        plan: The new plan, or `None` if no plan fits the memory budget.
        minimum_bytes: If no plan fits, a budget that would be enough.
    """

    options: Mapping[str, Any]
    plan: Plan | None
    minimum_bytes: int | None = None

    @property
    def examples_per_device_second(self) -> float | None:
        """The modelled throughput of one device, or `None` if there is no batch size or no plan."""
        if self.plan is None or "batch" not in self.options:
            return None
        devices = sum(stage._mesh.device_count for stage in self.plan.stages)
        return self.options["batch"] / devices / (self.plan.step_seconds or math.inf)

    @property
    def _peak_bytes(self) -> int:
        return self.plan.peak_bytes if self.plan else self.minimum_bytes or 0

    @property
    def _time_text(self) -> str:
        return format_seconds(self.plan.step_seconds) if self.plan else "does not fit"

    def _record(self) -> Record:
        figures = {name: getattr(self.plan, name, None) for name in _FIGURES}
        return {"fits": self.plan is not None, **figures, "minimum_bytes": self.minimum_bytes}


def _try_options(replan: Callable[..., Plan], **options: Any) -> Trial:
    try:
        return Trial(options=options, plan=replan(**options))
    except MemoryBudgetError as error:
        return Trial(options=options, plan=None, minimum_bytes=error.minimum_bytes)


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """An argument's sharding, beside what the step would cost with other shardings of it.

    Times are modelled.

    Attributes:
        pattern: The argument path that was asked about, which may have wildcards.
        array: The first array that `pattern` matches, with its planned sharding.
        plan: The plan that is being explained.
        is_pinned: Whether the user chose this sharding.
        alternatives: The other shardings, the fastest first. In each trial, the matching arrays are
            pinned to another spec, and everything else is planned again on the same mesh.
    """

    pattern: str
    array: PlannedArray
    plan: Plan
    is_pinned: bool
    alternatives: tuple[Trial, ...]

    def _spec(self, trial: Trial) -> Spec:
        pin = pin_of(trial.options["pins"][self.pattern], len(self.array.shape))
        return tuple(axes or () for axes in pin)

    def _trials(self) -> list[Trial]:
        own = Trial(options={"pins": {self.pattern: self.array.spec}}, plan=self.plan)
        return [own, *self.alternatives]

    def _tables(self) -> Tables:
        rows = [
            {"spec": format_spec(self._spec(trial)), "is_chosen": i == 0, **trial._record()}
            for i, trial in enumerate(self._trials())
        ]
        return {"summary": rows}

    def _document(self) -> Document:
        table = table_of(list(map(self._row, self._trials())))
        array = f"{self.pattern}, {format_type(self.array.dtype, self.array.shape)},"
        title = f"Why {array} is {format_spec(self.array.layout)} on {self.plan._mesh_text}"
        reason = "No other way to split it divides its shape."
        if self.alternatives:
            reason = self._why_fixed() + self._reason()
        return Document(title, [Section("", [Notes([reason]), table])])

    def _why_fixed(self) -> str:
        shared = self.plan._frame.arguments if self.plan._frame else ()
        if any(each.path == self.array.path for each in shared):
            return "It was chosen for the whole job, and the times here are this function's alone. "
        return "It is pinned. " if self.is_pinned else ""

    def _row(self, trial: Trial) -> Record:
        spec = spec_cell(self._spec(trial), _held(self.plan, self.array.path)[1])
        row = {"`spec": spec, "#step time": trial._time_text}
        if (plan := trial.plan) is not None:
            change = format_change(self.plan.step_seconds, plan.step_seconds)
            row["#change"] = "chosen" if plan is self.plan else change
            row["#compute"] = format_seconds(plan.compute_seconds)
            row["#communication"] = format_seconds(plan.communication_seconds)
        return row | {"#peak memory": format_bytes(trial._peak_bytes)}

    def _reason(self) -> str:
        chosen, best = self.plan, self.alternatives[0].plan
        if best is None:
            return f"With any other spec, nothing fits in {format_bytes(chosen.memory_budget)}."
        spec = format_spec(self._spec(self.alternatives[0]))
        extra = best.step_seconds - chosen.step_seconds
        if abs(extra) <= _TIE * chosen.step_seconds:
            return f"{spec} is modelled as just as fast."
        if extra < 0:
            faster = f"{spec} is modelled as {format_seconds(-extra)} faster."
            advice = "The solver stops when near its bound: pin it to have that."
            return faster if self.is_pinned else f"{faster} {advice}"
        is_compute = best.compute_seconds - chosen.compute_seconds > extra / 2
        return (
            f"The next best, {spec}, would add {format_seconds(extra)} to the step, "
            f"mostly of {'compute' if is_compute else 'communication or waiting'}."
        )


def explain_argument(
    pattern: str, leaves: Sequence[Leaf], plan: Plan, replan: Callable[..., Plan]
) -> Explanation:
    """Plans again with the arrays that `pattern` matches pinned to each similar sharding in turn.

    `leaves` are those arrays. `replan` takes options of `autoshard`, and returns the new plan.
    """
    first = leaves[0]
    if other := next((leaf for leaf in leaves if len(leaf.shape) != len(first.shape)), None):
        raise ValueError(
            f"{pattern!r} matches {first.path} and {other.path}, whose ranks differ, so no spec "
            "suits both. Ask about one of them."
        )
    array, sizes = _held(plan, first.path)
    shapes = {array.shape, *(leaf.shape for leaf in leaves)}
    trials = [
        _try_options(replan, pins={pattern: partition_spec(spec)})
        for spec in dict.fromkeys(_neighbours(array.layout, sizes))
        if _splitting_axes(spec, sizes) != _splitting_axes(array.layout, sizes)
        if all(divides(spec, shape, sizes) for shape in shapes)
    ]
    trials.sort(key=lambda t: (0, t.plan.step_seconds) if t.plan else (1, t.minimum_bytes))
    whole = replace(array, path=first.path, shape=first.shape)
    return Explanation(pattern, whole, plan, first.pin is not None, tuple(trials))


def _held(plan: Plan, path: str) -> tuple[PlannedArray, Mapping[str, int]]:
    """Returns the plan's argument at `path`, and the shape of the mesh that holds it."""
    names = path, f"{path}[0]"  # A pipeline lists a stack of layers row by row.
    held = ((array, stage.mesh.shape) for stage in plan.stages for array in stage.arguments)
    return next(pair for pair in held if pair[0].path in names)


def _splitting_axes(spec: Spec, sizes: Mapping[str, int]) -> list[set[str]]:
    return [{name for name in axes if sizes[name] > 1} for axes in spec]


def _neighbours(spec: Spec, sizes: Mapping[str, int]) -> Iterator[Spec]:
    """Yields variants of `spec`. Each moves one mesh axis to some dimension of the array, or drops
    that axis. Further variants do the same with all the mesh axes at once."""
    names = [name for name, size in sizes.items() if size > 1]
    now = {name: dim for dim, axes in enumerate(spec) for name in axes}
    for moved in (*([name] for name in names), names):
        for target in (None, *range(len(spec))):
            dims = now | dict.fromkeys(moved, target)
            yield tuple(tuple(n for n in names if dims.get(n) == dim) for dim in range(len(spec)))


@dataclass(frozen=True, repr=False)
class Sweep(Report):
    """A function's plans for several machines, memory budgets or batch sizes. Times are modelled.

    Attributes:
        trials: One for each combination of machine, budget and batch size, in the order given.
    """

    function: str
    trials: tuple[Trial, ...]

    @property
    def _has_batches(self) -> bool:
        return any("batch" in trial.options for trial in self.trials)

    def _tables(self) -> Tables:
        rows = []
        for trial in self.trials:
            row: Record = {"hardware": self._machine(trial), "memory_budget": _budget(trial)}
            if self._has_batches:
                row["batch"] = trial.options.get("batch")
                row["examples_per_device_second"] = trial.examples_per_device_second
            rows.append(row | trial._record())
        return {"summary": rows}

    def _machine(self, trial: Trial) -> str:
        known = (each.plan.hardware for each in (trial, *self.trials) if each.plan)
        hardware = trial.options.get("hardware") or next(known, "")
        return hardware.name if isinstance(hardware, Hardware) else str(hardware)

    def _document(self) -> Document:
        elements: list[Element] = [table_of(list(map(self._row, self.trials)))]
        if fitting := [trial for trial in self.trials if trial.plan]:
            elements.append(Figure(lambda: self._chart(fitting)))
            if self._has_batches:
                elements.insert(0, Notes([self._verdict(fitting)]))
        return Document(f"Sweep of {self.function}, with modelled times", [Section("", elements)])

    def _row(self, trial: Trial) -> dict[str, str]:
        plan, budget = trial.plan, _budget(trial)
        row = {"hardware": self._machine(trial), "#budget": format_bytes(budget) if budget else ""}
        if self._has_batches:
            row |= {"#batch": str(trial.options["batch"]), "#examples/s a device": _rate(trial)}
        return row | {
            "#step time": trial._time_text,
            "#peak memory": format_bytes(trial._peak_bytes),
            "mesh": plan._mesh_text if plan else "",
            "strategy": plan.strategy if plan else "",
        }

    def _verdict(self, fitting: list[Trial]) -> str:
        best = max(fitting, key=lambda trial: trial.examples_per_device_second or 0)
        return (
            f"Each device does most on {self._machine(best)} with a batch of "
            f"{best.options['batch']}: {_rate(best)} examples a second."
        )

    def _chart(self, fitting: list[Trial]) -> Markup:
        series = defaultdict(list)
        for trial in fitting:
            assert trial.plan is not None
            point = trial.plan.peak_bytes, trial.plan.step_seconds
            if self._has_batches:
                point = trial.options["batch"], trial.examples_per_device_second or 0
            series[self._machine(trial)].append(point)
        if self._has_batches:
            caption, show = "modelled examples a second on each device, against the batch", "{:g}"
            return line_chart("Throughput against batch", caption, series, show.format, show.format)
        caption = "modelled step time, against peak memory per device"
        return line_chart("Time against memory", caption, series, format_bytes, format_seconds)


def sweep(name: str, replan: Callable[..., Plan], given: Mapping[str, Any]) -> Sweep:
    """Calls `replan` with every combination of options. `given` maps each option to its values."""
    lists = {option: _listed(values) for option, values in given.items() if values is not None}
    if not lists or not all(lists.values()):
        raise ValueError(
            'Give a list to sweep, such as memory_budget=["8GiB", "16GiB"], hardware=[...] '
            "or batch=[...]."
        )
    points = (dict(zip(lists, values)) for values in itertools.product(*lists.values()))
    return Sweep(name, tuple(_try_options(replan, **options) for options in points))


def _listed(values: Any) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    return list(values) if is_list else [values]


def _budget(trial: Trial) -> int | None:
    given = trial.plan.memory_budget if trial.plan else trial.options.get("memory_budget")
    return None if given is None else parse_bytes(given, "memory_budget")


def _rate(trial: Trial) -> str:
    rate = trial.examples_per_device_second
    return "" if rate is None else f"{float(f'{rate:.3g}'):,g}"
