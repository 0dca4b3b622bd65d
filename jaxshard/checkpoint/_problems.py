"""Collects all that is wrong, for one error."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

_SHOWN = 30
_MOST_COMPARED = 2000


class CheckpointError(ValueError):
    """A checkpoint, its statements and the tree that it is for do not agree.

    Attributes:
        problems: All of them. The message lists the first 30.
    """

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = tuple(problems)
        lines = [f"{len(problems)} problems:", *(f"  - {each}" for each in problems[:_SHOWN])]
        lines += [f"  and {len(problems) - _SHOWN:,} more"] * (len(problems) > _SHOWN)
        super().__init__(problems[0] if len(problems) == 1 else "\n".join(lines))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


class Refusal(Exception):
    """One problem, on its way to whoever knows which statement or key it is about."""


class Problems:
    def __init__(self) -> None:
        self.found: list[str] = []
        self.excused: set[str] = set()
        """Keys and patterns that are missing only because of a problem that has been found."""
        self.is_blind = False
        """Whether not even the checkpoint's keys can be told."""

    def add(self, problem: str, excusing: Iterable[str] = ()) -> None:
        self.found.append(problem)
        self.excused.update(excusing)

    def nearest(self, name: str, names: Collection[str]) -> str:
        """A sentence, for the problems that are shown: the search is slow."""
        if len(self.found) >= _SHOWN:
            return ""
        if len(names) > _MOST_COMPARED:
            words = set(name.split("."))
            names = sorted(names, key=lambda other: len(words ^ {*other.split(".")}))[
                :_MOST_COMPARED
            ]
        close = difflib.get_close_matches(name, names, 3, cutoff=0.3)
        return f" The nearest names are {', '.join(close)}." if close else ""

    def raise_any(self) -> None:
        if self.found:
            raise CheckpointError(self.found)
