"""Several plans for one function, compiled and timed."""

import math
from dataclasses import dataclass, fields

from jaxshard._units import format_bytes, format_seconds

from ..plan import Plan
from ..render.document import Document, Notes, Row, Section, Table, columns
from ..render.report import Report, Tables


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One plan that `tune` tried.

    Attributes:
        name: How it was found, such as "FSDP" or "your shardings".
        plan: `None` if none could be made that way.
        predicted_seconds: The plan's modelled time. If it was compiled for the platform that is
            modelled, whatever it communicates beyond the plan is added.
        measured_seconds: The median of its runs. `None` if it was not run.
        noise_seconds: The standard error of that median.
        runs: How many were timed. One that is clearly slower stops early.
        compiled_peak_bytes: The compiler's own figure, per device.
        failure: Why it was dropped, if it was.
    """

    name: str
    plan: Plan | None
    predicted_seconds: float | None = None
    measured_seconds: float | None = None
    noise_seconds: float | None = None
    runs: int = 0
    compiled_peak_bytes: int | None = None
    failure: str | None = None

    def _rank(self) -> float:
        return math.inf if self.failure else self.measured_seconds or self.predicted_seconds or 0


@dataclass(frozen=True, repr=False)
class Tuning(Report):
    """What `tune` found.

    Attributes:
        candidates: The fastest first, and those that were dropped last.
        timed_out: Whether the time limit cut the planning, the compiling or the timing short.
    """

    function: str
    candidates: tuple[Candidate, ...]
    timed_out: bool

    @property
    def best(self) -> Plan:
        """The fastest by measurement, or if nothing could run, by the model. Give it as `plan=`."""
        plan = self.candidates[0].plan
        assert plan is not None
        return plan

    def _tables(self) -> Tables:
        names = [field.name for field in fields(Candidate) if field.name != "plan"]
        rows = (
            {name: getattr(each, name) for name in names}
            | {"strategy": each.plan and each.plan.strategy}
            for each in self.candidates
        )
        return {"summary": list(rows)}

    def _document(self) -> Document:
        header = columns(
            "plan", "strategy", "#predicted", "#measured", "#noise", "#runs", "#memory"
        )
        rows = [_row(each) for each in self.candidates if not each.failure]
        dropped = [f"{each.name}: {each.failure}" for each in self.candidates if each.failure]
        limit = ["The time limit cut the tuning short."] * self.timed_out
        sections = [
            Section("", [Notes([self._verdict(), *limit]), Table(header, rows)]),
            Section("Dropped", [Notes(dropped)]),
        ]
        return Document(f"Tuning of {self.function} on {self.best.hardware.name}", sections)

    def _verdict(self) -> str:
        first, *others = self.candidates
        if first.measured_seconds is None:
            return f'Nothing could run here. By the model, the fastest is "{first.name}".'
        close = [
            f'"{each.name}"'
            for each in others
            if each._rank() - first._rank()
            <= 2 * math.hypot(first.noise_seconds or 0, each.noise_seconds or 0)
        ]
        ties = f" Within the noise of it: {', '.join(close)}." if close else ""
        return f'The fastest is "{first.name}", at {format_seconds(first.measured_seconds)}.{ties}'


def _row(each: Candidate) -> Row:
    assert each.plan is not None
    measured = ("", "", "")
    if each.measured_seconds:
        noise = (
            f"±{(each.noise_seconds or 0) / each.measured_seconds:.1%}" if each.runs > 2 else "?"
        )
        measured = format_seconds(each.measured_seconds), noise, str(each.runs)
    predicted, memory = format_seconds(each.predicted_seconds or 0), each.compiled_peak_bytes or 0
    return each.name, each.plan.strategy, predicted, *measured, format_bytes(memory)
