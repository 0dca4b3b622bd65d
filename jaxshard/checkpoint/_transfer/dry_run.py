"""Tells what a load would do."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxshard._plan.render.document import Document, Notes, Section, Table, columns
from jaxshard._plan.render.folding import fold
from jaxshard._plan.render.report import Report, Tables
from jaxshard._units import format_bytes

from .._mapping.boxes import volume, whole
from .._problems import Problems
from .._rules.parse import Rules
from .requests import plan_reading


@dataclass(frozen=True, repr=False)
class DryRun(Report):
    """What `load` would do in this process.

    Attributes:
        reads: For each key of the checkpoint that this process needs, how many bytes of it.
        missing: The keys of the target that have no source.
        added: The keys of the target that a statement such as `_ -> b` leaves without one.
        unused: The keys of the checkpoint that no process needs.
        problems: The problems that `load` would raise as a `CheckpointError`.
    """

    path: str
    reads: Mapping[str, int]
    missing: tuple[str, ...]
    added: tuple[str, ...]
    unused: tuple[str, ...]
    problems: tuple[str, ...]

    def _lists(self) -> dict[str, tuple[str, ...]]:
        return {"missing": self.missing, "added": self.added, "unused": self.unused}

    def _tables(self) -> Tables:
        return {
            "reads": [{"key": key, "bytes": size} for key, size in self.reads.items()],
            **{name: [{"key": key} for key in keys] for name, keys in self._lists().items()},
            "problems": [{"problem": problem} for problem in self.problems],
        }

    def _document(self) -> Document:
        sizes = list(self.reads.values())
        rows = [
            (path, format_bytes(sum(sizes[i] for i in own)))
            for path, own in fold(self.reads, sizes)
        ]
        sections = [
            Section(f"Read: {format_bytes(sum(sizes))}", [Table(columns("`key", "#bytes"), rows)])
        ]
        for name, keys in self._lists().items():
            key_rows = [[each.path] for each in fold(keys, [None] * len(keys))]
            sections.append(Section(name.capitalize(), [Table(columns("`key"), key_rows)]))
        return Document(
            f"Dry run of loading {self.path}",
            [*sections, Section("Problems", [Notes(self.problems)])],
        )


def dry_run(path: str | os.PathLike[str], target: Any, rules: Rules = None) -> DryRun:
    """Lists what `load` would read, miss and leave unused. It reads no data.

    It takes the first three arguments of `load`. Problems are listed too, and raised only if the
    checkpoint's keys or the file of statements cannot be read.

    Example:
        >>> import numpy as np
        >>> from jaxshard import checkpoint
        >>> x = np.ones(4, "float32")
        >>> checkpoint.save("draft.safetensors", {"w": x, "bias": x})
        >>> report = checkpoint.dry_run("draft.safetensors", {"w": x, "b": x})
        >>> report.reads, report.missing, report.unused
        ({'w': 16}, ('b',), ('bias',))
        >>> checkpoint.dry_run("draft.safetensors", {"w": x, "b": x}, "bias -> b").problems
        ()
    """
    problems = Problems()
    store, resolution, requests = plan_reading(path, target, rules, problems)
    boxes = defaultdict(set)
    for part in (part for request in requests for shard in request.shards for part in shard.parts):
        boxes[part.key].add(part.source)
    used = {part.key for t in resolution.tensors.values() for part in t.parts(whole(t.shape))}
    return DryRun(
        path=os.fspath(path),
        reads={
            key: min(sum(map(volume, boxes[key])), volume(whole(shape))) * dtype.itemsize
            for key, (shape, dtype) in sorted(store.types.items())
            if key in boxes
        },
        missing=tuple(resolution.missing),
        added=tuple(resolution.added),
        unused=tuple(key for key in sorted(store.types) if key not in used),
        problems=tuple(problems.found),
    )
