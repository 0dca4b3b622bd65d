"""The result of `verify`: a plan's predictions, beside what the compiler made of the plan.

Each predicted collective is paired with a compiled one. A collective that has no partner, or that
the compiler changed, becomes a `Difference`. So does a mismatch in memory. On request, the
function's results are compared with those of the unsharded function too.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard._machine.network import CollectiveKind
from jaxshard._sharding.spans import Collective
from jaxshard._units import format_bytes

from ..document import Document, Notes, Report, Section, Table, Tables, columns, table_of
from ..hlo import CompiledCollective, CompiledMemory
from ..plan import Plan
from .overview import as_records

AnyCollective = Collective | CompiledCollective
_SHOWN_RESULTS = 20


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One way in which a compiled program departs from its plan. Bytes are totals over one call.

    Attributes:
        subject: What differs: a kind of collective, "arguments", or "temporaries and results".
        axes: The mesh axes that the collective runs over. Empty for a difference in memory.
        source: The file and line that need the collective.
        cause: How the program differs, such as "not in the plan" or "widened to 32 bits".
    """

    subject: str
    axes: tuple[str, ...]
    source: str
    predicted_bytes: float
    compiled_bytes: float
    cause: str


def _collective_differences(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> Iterator[Difference]:
    """Yields the ways in which compiled collectives depart from predicted ones, largest first."""
    totals: dict[tuple, list[float]] = defaultdict(lambda: [0, 0])
    for planned, emitted, count in _pairs(predicted, compiled):
        either, cause = planned or emitted, _cause(planned, emitted)
        if either and cause:
            sizes = totals[either.kind, either.axes, either.source, cause]
            sizes[0] += planned.bytes * count if planned else 0
            sizes[1] += emitted.bytes * count if emitted else 0
    for (kind, axes, source, cause), (a, b) in sorted(totals.items(), key=lambda x: -max(x[1])):
        yield Difference(
            subject=kind, axes=axes, source=source, predicted_bytes=a, compiled_bytes=b, cause=cause
        )


def unplanned_seconds(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> float:
    """Returns the modelled time of the collectives that XLA added, minus those that it dropped."""
    return sum(
        count * ((emitted.seconds if emitted else 0) - (planned.seconds if planned else 0))
        for planned, emitted, count in _pairs(predicted, compiled)
        if planned is None or emitted is None
    )


def _memory_differences(plan: Plan, compiled: CompiledMemory) -> Iterator[Difference]:
    arguments = max(plan.stages, key=lambda stage: stage.peak_bytes)._argument_bytes
    arguments += plan.waiting_bytes
    predicted = {"arguments": arguments, "temporaries and results": plan.peak_bytes - arguments}
    for (subject, a), b in zip(predicted.items(), compiled):
        if a != b:
            cause = "more than planned" if b > a else "less than planned"
            yield Difference(
                subject=subject,
                axes=(),
                source="",
                predicted_bytes=a,
                compiled_bytes=b,
                cause=cause,
            )


def _loose_kind(collective: AnyCollective) -> str:
    """Returns the collective's kind, with a reduce-scatter counted as an all-reduce."""
    is_scatter = collective.kind == CollectiveKind.REDUCE_SCATTER
    return CollectiveKind.ALL_REDUCE.value if is_scatter else collective.kind


_PAIRING_KEYS: tuple[Callable[[AnyCollective, int], Hashable], ...] = (
    lambda c, size: (c.kind, frozenset(c.axes), size, c.source),
    lambda c, size: (c.kind, frozenset(c.axes), size),
    lambda c, size: (_loose_kind(c), frozenset(c.axes), size, c.source),
    lambda c, size: (_loose_kind(c), frozenset(c.axes), size),
    lambda c, size: (_loose_kind(c), size),
)
"""Keys by which a predicted collective may be paired with a compiled one, the strictest first."""


def _pairs(
    predicted: Sequence[Collective], compiled: Sequence[CompiledCollective]
) -> Iterator[tuple[Collective | None, CompiledCollective | None, float]]:
    """Matches predicted collectives with compiled ones, and yields `(predicted, compiled, runs)`.
    `runs` is how many of their runs the match covers.

    Exact matches are made first, and looser ones next. Collectives that XLA has widened from 16 to
    32 bits are matched last. A collective with no partner is paired with `None`.
    """
    planned_runs, emitted_runs = ([each.count for each in side] for side in (predicted, compiled))
    for widens, key in itertools.product((False, True), _PAIRING_KEYS):
        by_key = defaultdict(list)
        for j, emitted in enumerate(compiled):
            by_key[key(emitted, emitted.bytes)].append(j)
        for i, planned in enumerate(predicted):
            size = planned.bytes * (2 if widens and "16[" in planned.array else 1)
            for j in by_key[key(planned, size)]:
                if runs := min(planned_runs[i], emitted_runs[j]):
                    planned_runs[i] -= runs
                    emitted_runs[j] -= runs
                    yield planned, compiled[j], runs
    yield from ((each, None, runs) for each, runs in zip(predicted, planned_runs) if runs > 1e-6)
    yield from ((None, each, runs) for each, runs in zip(compiled, emitted_runs) if runs > 1e-6)


def _cause(planned: Collective | None, emitted: CompiledCollective | None) -> str:
    """Says how a compiled collective differs from the planned one, or returns "" if it does not."""
    if planned is None or emitted is None:
        return "not in the plan" if planned is None else "not in the program"
    changes = []
    if planned.kind != emitted.kind:
        changes.append(f"as {'an' if emitted.kind.startswith('a') else 'a'} {emitted.kind}")
    if set(planned.axes) != set(emitted.axes):
        changes.append(f"over {'+'.join(emitted.axes)}")
    if planned.bytes != emitted.bytes:
        changes.append("widened to 32 bits")
    return ", ".join(changes)


@dataclass(frozen=True, kw_only=True)
class ResultDifference:
    """How far one array of the sharded function's result is from the unsharded function's.

    Attributes:
        absolute_error: The largest error of any element.
        relative_error: `absolute_error` divided by the largest magnitude in the unsharded array.
        is_close: For floats, whether `absolute_error <= eps + sqrt(eps) * that magnitude`, where
            `eps` is the dtype's epsilon. For other dtypes, whether the arrays are equal.
    """

    path: str
    absolute_error: float
    relative_error: float
    is_close: bool


def result_difference(path: str, got: Any, want: Any) -> ResultDifference:
    """Compares two arrays that are on the host. NaNs in the same positions count as equal."""
    if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = (np.asarray(jax.random.key_data(keys)) for keys in (got, want))
    is_inexact = jnp.issubdtype(want.dtype, jnp.inexact)
    epsilon = float(jnp.finfo(want.dtype).eps) if is_inexact else 0.0
    wide = np.complex128 if np.iscomplexobj(want) else np.float64
    ours, theirs = (np.ravel(array).astype(wide) for array in (got, want))
    differs = np.ravel(got != want) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf)
    error = float(gaps.max(initial=0))
    scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    return ResultDifference(
        path=path,
        absolute_error=error,
        relative_error=error / (scale or 1),
        is_close=error <= epsilon + epsilon**0.5 * scale if is_inexact else not differs.any(),
    )


@dataclass(frozen=True, repr=False)
class Verification(Report):
    """A plan's predicted communication and memory, beside those of the compiled program.

    Bytes are for one device and one call.

    Attributes:
        predicted_collective_bytes: For each kind of collective, the plan's sum of `bytes * count`.
        compiled_collective_bytes: The same sums, read from the compiled program. XLA's CPU backend
            turns a reduce-scatter into an all-reduce, and widens bf16 collectives to f32.
        predicted_peak_bytes: The plan's `peak_bytes`.
        compiled_peak_bytes: The compiler's figure for the arguments, results and temporaries.
        memory_budget: The plan's budget per device.
        collectives: The collectives in the compiled program, the costliest first.
        differences: Each way in which the compiled program departs from the plan.
        results: With `compare_results=True`, how far each result is from the unsharded function's.
    """

    function: str
    predicted_collective_bytes: Mapping[str, float]
    compiled_collective_bytes: Mapping[str, float]
    predicted_peak_bytes: int
    compiled_peak_bytes: int
    memory_budget: int
    collectives: tuple[CompiledCollective, ...]
    differences: tuple[Difference, ...]
    results: tuple[ResultDifference, ...] | None = None

    @property
    def fits(self) -> bool:
        """Whether the peak memory that the compiler reports is within the budget."""
        return self.compiled_peak_bytes <= self.memory_budget

    @property
    def results_match(self) -> bool | None:
        """Whether all results are close to the unsharded function's. `None` if not compared."""
        return None if self.results is None else all(each.is_close for each in self.results)

    def _totals(self) -> list[tuple[str, float, float]]:
        predicted, compiled = self.predicted_collective_bytes, self.compiled_collective_bytes
        totals = [
            (k, predicted.get(k, 0), compiled.get(k, 0)) for k in sorted({*predicted, *compiled})
        ]
        if len(totals) > 1:
            totals.append(("all collectives", sum(predicted.values()), sum(compiled.values())))
        return [*totals, ("peak memory", self.predicted_peak_bytes, self.compiled_peak_bytes)]

    def _tables(self) -> Tables:
        names = "subject", "predicted_bytes", "compiled_bytes"
        return {
            "summary": [dict(zip(names, row)) for row in self._totals()],
            "differences": as_records(self.differences),
            "collectives": as_records(self.collectives),
            "results": as_records(self.results or ()),
        }

    def _document(self) -> Document:
        totals = [(name, *map(format_bytes, figures)) for name, *figures in self._totals()]
        verdict = "fits" if self.fits else "does NOT fit"
        fit = f"The compiled program {verdict} the budget of {format_bytes(self.memory_budget)}."
        rows = [
            {
                "what": each.subject,
                "`axes": "+".join(each.axes),
                "#predicted": format_bytes(each.predicted_bytes),
                "#compiled": format_bytes(each.compiled_bytes),
                "`source": each.source,
                "how": each.cause,
            }
            for each in self.differences
        ]
        summary = Table(columns("per device", "#predicted", "#compiled"), totals)
        sections = [
            Section("", [summary, Notes([fit])]),
            Section("Differences", [table_of(rows) if rows else Notes(["none"])]),
        ]
        if self.results is not None:
            sections.append(self._result_section(self.results))
        return Document(f"Verification of {self.function}", sections)

    def _result_section(self, results: Sequence[ResultDifference]) -> Section:
        rows = []
        for each in sorted(results, key=lambda each: (each.is_close, -each.relative_error)):
            errors = f"{each.absolute_error:.2g}", f"{each.relative_error:.2g}"
            rows.append((each.path, *errors, "" if each.is_close else "DIFFERS"))
        verdict = "match" if self.results_match else "do NOT match"
        table = Table(columns("`path", "#largest error", "#relative", ""), rows, _SHOWN_RESULTS)
        return Section("Results", [Notes([f"They {verdict} the unsharded function's."]), table])


def verification(
    plan: Plan,
    predicted: Sequence[Collective],
    compiled: tuple[CompiledCollective, ...],
    memory: CompiledMemory,
) -> Verification:
    """Compares the `predicted` collectives with the `compiled` ones. It also compares the memory
    that `plan` predicts with the compiler's figures in `memory`."""
    return Verification(
        plan.function,
        _bytes_by_kind(predicted),
        _bytes_by_kind(compiled),
        plan.peak_bytes,
        memory.peak,
        plan.memory_budget,
        compiled,
        (*_collective_differences(predicted, compiled), *_memory_differences(plan, memory)),
    )


def _bytes_by_kind(collectives: Iterable[AnyCollective]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for collective in collectives:
        totals[collective.kind] += collective.bytes * collective.count
    return dict(totals)
