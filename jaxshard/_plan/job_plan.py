"""`JobPlan`: the plans of several functions that were made together."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxshard._errors import PlanError
from jaxshard._program.graph import format_spec
from jaxshard._search.frames import Frame
from jaxshard._units import format_bytes, format_seconds

from . import storage
from .document import Cell, Document, Fact, Facts, Notes, Report, Section, Tables, table_of
from .plan import Plan
from .reports import charts
from .reports.arrays import fold, spec_cell, type_text
from .reports.overview import summary_record
from .stage import PlannedArray

_SHOWN_ARRAYS = 24


class _Use(NamedTuple):
    """One function's use of an array of the job."""

    function: str
    array: PlannedArray
    is_moved: bool


@dataclass(frozen=True, repr=False)
class JobPlan(Report, Sequence[Plan]):
    """What `plan_together` returns: a sequence with a `Plan` for each function, all on one mesh.

    Attributes:
        plans: The plans, in the order of the calls.
    """

    plans: tuple[Plan, ...]

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, index: Any) -> Any:
        return self.plans[index]

    @property
    def runs(self) -> tuple[float, ...]:
        """How often each function runs in one round of the job."""
        return tuple(frame.runs for frame in self._frames)

    @property
    def move_seconds(self) -> float:
        """The modelled time that one round spends moving shared arrays between shardings."""
        return sum(frame.move_seconds for frame in self._frames)

    @property
    def seconds(self) -> float:
        """The modelled time of one round: all the `runs`, and `move_seconds`."""
        calls = (runs * plan.step_seconds for runs, plan in zip(self.runs, self.plans))
        return sum(calls) + self.move_seconds

    @property
    def peak_bytes(self) -> int:
        """The modelled peak memory of one device, over the whole job."""
        return max(plan.peak_bytes for plan in self.plans)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all the plans to one file, which `plan_together(plan=path)` takes."""
        storage.save_all(self.plans, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "JobPlan":
        """Reads a file that `save` wrote."""
        plans = Plan.load_all(path)
        if any(plan._frame is None for plan in plans):
            raise PlanError(f"{path} holds plans that were not made together. Use Plan.load_all.")
        return cls(plans)

    @property
    def _frames(self) -> list[Frame]:
        return [plan._frame for plan in self.plans if plan._frame is not None]

    def _uses(self) -> dict[str, list[_Use]]:
        """Maps the name of each array that stays on the devices to the functions that have it."""
        uses = defaultdict[str, dict[int, _Use]](dict)
        for call, (plan, frame) in enumerate(zip(self.plans, self._frames)):
            stage = plan.stages[0]
            arrays = {array.path: array for array in (*stage.results, *stage.arguments)}
            for each in *frame.arguments, *frame.results:
                use = _Use(plan.function, arrays[each.path], each.is_moved)
                uses[each.name].setdefault(call, use)
        # The first use of each is in the sharding that the array is kept in.
        return {
            name: sorted(own.values(), key=lambda use: use.is_moved) for name, own in uses.items()
        }

    def _document(self) -> Document:
        first, seconds = self.plans[0], self.seconds
        budget = min(plan.memory_budget for plan in self.plans)
        moving = f", with {format_seconds(self.move_seconds)} of moves" if self.move_seconds else ""
        facts = [
            Fact("mesh", first._mesh_text, f"on {first.mesh.size} devices"),
            Fact("one round", format_seconds(seconds), f"modelled{moving}"),
            Fact(
                "peak memory",
                format_bytes(self.peak_bytes),
                f"per device, of a budget of {format_bytes(budget)}",
                charts.meter([(self.peak_bytes, charts.BLUE)], budget),
            ),
        ]
        rows: list[dict[str, str | Cell]] = [
            {
                "`function": plan.function,
                "#runs": f"{runs:g}",
                "#step time": format_seconds(plan.step_seconds),
                "#share": f"{(share := runs * plan.step_seconds / (seconds or 1)):.0%}",
                "+": Cell("", charts.share_bar(share, charts.BLUE)),
                "#peak memory": format_bytes(plan.peak_bytes),
                "#waiting": format_bytes(plan.waiting_bytes),
                "strategy": plan.strategy,
            }
            for runs, plan in zip(self.runs, self.plans)
        ]
        names = ", ".join(dict.fromkeys(plan.function for plan in self.plans))
        notes = (f"{plan.function}: {note}" for plan in self.plans for note in plan.stages[0].notes)
        sections = [
            Section("", [Facts(facts)]),
            Section("Functions", [table_of(rows)]),
            Section("State", [table_of(list(self._state_rows()), _SHOWN_ARRAYS)]),
            Section("Notes", [Notes(list(dict.fromkeys(notes)))]),
        ]
        return Document(f"Plan for {names} on {first.hardware.name}", sections)

    def _state_rows(self) -> Iterator[dict[str, str | Cell]]:
        uses = self._uses()
        texts = [", ".join(map(_use_text, own)) for own in uses.values()]
        kept = [own[0].array for own in uses.values()]
        traits = (
            (array.shape, array.dtype, array.layout, text) for array, text in zip(kept, texts)
        )
        folded = fold((name.partition(": ")[2] for name in uses), traits)
        sizes = {
            each: len(each.members) * kept[each.members[0]].bytes_per_device for each in folded
        }
        for each in sorted(folded, key=lambda each: -sizes[each]):
            array = kept[each.members[0]]
            yield {
                "`path": each.path,
                "`type": type_text(array),
                "`spec": spec_cell(array.layout, self.plans[0].mesh.shape),
                "#per device": format_bytes(sizes[each]),
                "used by": texts[each.members[0]],
            }

    def _tables(self) -> Tables:
        return {
            "summary": [
                summary_record(plan) | {"runs": runs, "waiting_bytes": plan.waiting_bytes}
                for runs, plan in zip(self.runs, self.plans)
            ],
            "state": [
                {
                    "name": name,
                    "function": use.function,
                    "path": use.array.path,
                    "layout": format_spec(use.array.layout),
                    "bytes_per_device": use.array.bytes_per_device,
                    "is_moved": use.is_moved,
                }
                for name, uses in self._uses().items()
                for use in uses
            ],
        }


def _use_text(use: _Use) -> str:
    return use.function + (f" (moved to {format_spec(use.array.layout)})" if use.is_moved else "")
