"""Plans a function for several machines, budgets or batch sizes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxshard._machine.hardware import Hardware
from jaxshard._units import format_bytes, format_seconds, parse_bytes

from ..plan import Plan
from ..render.document import Document, Element, Figure, Markup, Notes, Row, Section, Table, columns
from ..render.report import Report, Tables
from ..views.charts import throughput_chart, tradeoff_chart
from ..views.overview import mesh_text
from .trials import Trial, attempt, trial_record


@dataclass(frozen=True, repr=False)
class Sweep(Report):
    """Step time against memory, or throughput against the batch. Times are modelled.

    Attributes:
        trials: One for each machine, budget and batch size, in the order given.
    """

    function: str
    trials: tuple[Trial, ...]

    @property
    def _has_batches(self) -> bool:
        return any("batch" in trial.options for trial in self.trials)

    def _tables(self) -> Tables:
        rows = []
        for t in self.trials:
            sized = {
                "batch": t.options.get("batch"),
                "examples_per_device_second": t.examples_per_device_second,
            }
            setting = {"hardware": self._machine(t), "memory_budget": _budget(t)}
            rows.append(setting | (sized if self._has_batches else {}) | trial_record(t))
        return {"summary": rows}

    def _machine(self, trial: Trial) -> str:
        known = (each.plan.hardware for each in (trial, *self.trials) if each.plan)
        hardware = trial.options.get("hardware") or next(known, "")
        return hardware.name if isinstance(hardware, Hardware) else str(hardware)

    def _document(self) -> Document:
        titles = ["hardware", "#budget", "#step time", "#peak memory", "mesh", "strategy"]
        rows = [[self._machine(trial), *_row(trial)] for trial in self.trials]
        if self._has_batches:
            titles[2:2] = "#batch", "#examples/s a device"
            for row, trial in zip(rows, self.trials):
                row[2:2] = str(trial.options["batch"]), _rate(trial)
        fitting = [trial for trial in self.trials if trial.plan]
        elements: list[Element] = [Table(columns(*titles), rows)]
        if fitting and self._has_batches:
            elements = [Notes([self._verdict(fitting)]), *elements]
        elements += [Figure(lambda: self._chart(fitting))] if fitting else []
        return Document(f"Sweep of {self.function}, with modelled times", [Section("", elements)])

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
            sized = trial.options.get("batch", 0), trial.examples_per_device_second or 0
            point = sized if self._has_batches else (trial.plan.peak_bytes, trial.plan.step_seconds)
            series[self._machine(trial)].append(point)
        return (throughput_chart if self._has_batches else tradeoff_chart)(series)


def sweep(name: str, replan: Callable[..., Plan], given: Mapping[str, Any]) -> Sweep:
    lists = {option: _listed(values) for option, values in given.items() if values is not None}
    if not lists or not all(lists.values()):
        raise ValueError(
            'Give a list to sweep, such as memory_budget=["8GiB", "16GiB"], hardware=[...] '
            "or batch=[...]."
        )
    points = (dict(zip(lists, values)) for values in itertools.product(*lists.values()))
    return Sweep(name, tuple(attempt(replan, **options) for options in points))


def _listed(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _budget(trial: Trial) -> int | None:
    given = trial.plan.memory_budget if trial.plan else trial.options.get("memory_budget")
    return None if given is None else parse_bytes(given, "memory_budget")


def _row(trial: Trial) -> Row:
    plan, budget = trial.plan, _budget(trial)
    setting = format_bytes(budget) if budget else ""
    if plan is None:
        return setting, "does not fit", format_bytes(trial.minimum_bytes or 0), "", ""
    costs = format_seconds(plan.step_seconds), format_bytes(plan.peak_bytes)
    return setting, *costs, mesh_text(plan), plan.strategy


def _rate(trial: Trial) -> str:
    rate = trial.examples_per_device_second
    return "" if rate is None else f"{float(f'{rate:.3g}'):,g}"
