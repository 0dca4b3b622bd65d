"""Compares what a plan predicted with what the compiler made of it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from .._lowering.reader import ASSUMED_TRIPS
from .._plan.text import table
from .._units import format_bytes
from . import compiled as hlo
from .specialize import AnySpecialization


@dataclass(frozen=True, repr=False)
class Verification:
    """Predicted against compiled figures, for one device and one call.

    Attributes:
        predicted_collective_bytes: For each kind of collective, the sum of `bytes * count`.
        compiled_collective_bytes: The same, read from the compiled program. XLA's CPU backend
            turns a reduce-scatter into an all-reduce, and widens bf16 collectives to f32.
        predicted_peak_bytes: The plan's `peak_bytes`.
        compiled_peak_bytes: The compiler's own figure: arguments, results and temporaries.
        memory_budget: The plan's.
    """

    predicted_collective_bytes: Mapping[str, float]
    compiled_collective_bytes: Mapping[str, float]
    predicted_peak_bytes: int
    compiled_peak_bytes: int
    memory_budget: int

    @property
    def fits(self) -> bool:
        """Whether the compiler's figure is within the budget."""
        return self.compiled_peak_bytes <= self.memory_budget

    def __repr__(self) -> str:
        predicted, compiled = self.predicted_collective_bytes, self.compiled_collective_bytes
        figures = [
            (kind, predicted.get(kind, 0), compiled.get(kind, 0))
            for kind in sorted({*predicted, *compiled})
        ]
        figures.append(("peak memory", self.predicted_peak_bytes, self.compiled_peak_bytes))
        rows = [(name, format_bytes(ours), format_bytes(theirs)) for name, ours, theirs in figures]
        verdict = "fits" if self.fits else "does NOT fit"
        closing = (
            f"The compiled program {verdict} the budget of {format_bytes(self.memory_budget)}."
        )
        return "\n".join([*table(("per device", "predicted", "compiled"), rows), closing])


def verify(specialization: AnySpecialization) -> Verification:
    plan, runs = specialization.plan, list(specialization.compiled_runs())
    predicted: dict[str, float] = defaultdict(float)
    for stage in {stage for stage, _, _ in runs}:
        for collective in plan.stages[stage].collectives:
            predicted[collective.kind] += collective.bytes * collective.count
    compiled: dict[str, float] = defaultdict(float)
    for _, program, count in runs:
        for kind, size in hlo.collective_bytes(program, ASSUMED_TRIPS).items():
            compiled[kind] += size * count
    return Verification(
        dict(predicted),
        dict(compiled),
        plan.peak_bytes,
        specialization.compiled_peak(),
        plan.memory_budget,
    )
