"""Tables of a plan's arrays, kept short by folding the paths of repeated layers into one row.

>>> [each.path for each in fold(["h.0.w", "h.1.w", "h.2.w", "head"], ["same"] * 4)]
['h.{0-2}.w', 'head']
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxshard._program.graph import Spec, format_ranges, format_spec, format_type, short_type
from jaxshard._program.stablehlo.validate import shard_counts
from jaxshard._units import format_bytes

from ..document import Cell, Figure, Markup, Row, Table, collapsible, columns, joined
from ..record import PlanRecord
from ..stage import PlannedArray
from .charts import tiling

_FEWEST_FOLDED = 3
"""Two paths are easier to read in full, so folding starts at three."""
_MOST_TREES = 6
"""The most arguments that get a collapsible tree of their own in HTML."""
_LONGEST_OPEN = 15
"""In HTML, an argument's tree starts collapsed if it has at least this many rows. The first
argument's tree always starts open."""
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


class Folded(NamedTuple):
    """Several paths written as one, such as "params.blocks.{0-47}.w"."""

    path: str
    members: tuple[int, ...]
    """The indices, in the list given to `fold`, of the paths that `path` stands for."""


def fold(paths: Iterable[str], traits: Iterable[Hashable]) -> list[Folded]:
    """Merges paths that differ only in their numbers, such as "h.0.w", "h.1.w" and "h.2.w".

    `traits` has a value for each path, such as a shape. Only paths with equal traits are merged.
    """
    entries = [
        (tuple(_NUMBER.split(path)), trait, [index])
        for index, (path, trait) in enumerate(zip(paths, traits))
    ]
    # The numbers are at the odd places of a split path. The last number is folded first.
    for place in reversed(range(1, max((len(parts) for parts, _, _ in entries), default=0), 2)):
        groups = defaultdict(list)
        for entry in entries:
            parts, trait, _ = entry
            groups[parts[:place], parts[place + 1 :], trait].append(entry)
        entries = []
        for (head, tail, trait), group in groups.items():
            numbers = sorted({int(parts[place]) for parts, _, _ in group if tail})
            if len(numbers) < _FEWEST_FOLDED:
                entries += group
            else:
                label = f"{{{format_ranges(numbers).replace(' ', '')}}}"
                entries.append(((*head, label, *tail), trait, [i for e in group for i in e[2]]))
    folded = (Folded("".join(parts), tuple(sorted(members))) for parts, _, members in entries)
    return sorted(folded, key=lambda each: each.members)


def spec_cell(spec: Spec, sizes: Mapping[str, int]) -> Cell:
    """Returns a table cell that shows `spec` as text. In HTML, it also has a sketch of the
    shards."""
    return Cell(format_spec(spec), tiling(shard_counts(spec, sizes)))


def type_text(array: PlannedArray) -> str:
    """Returns the array's type in the form "f32[8,16]"."""
    return short_type(format_type(array.dtype, array.shape))


def array_table(arrays: Iterable[PlannedArray], sizes: Mapping[str, int]) -> Table:
    rows = [
        (a.path, type_text(a), spec_cell(a.layout, sizes), format_bytes(a.bytes_per_device))
        for a in arrays
    ]
    return Table(columns("`path", "`type", "`spec", "#per device"), rows)


def argument_figure(plan: PlanRecord) -> Figure:
    """Lists the plan's arguments. In plain text they form one table. In HTML, each argument gets a
    collapsible tree."""
    arrays = [array for stage in plan.stages for array in stage.arguments]
    stage_of = [number for number, stage in enumerate(plan.stages) for _ in stage.arguments]
    traits = ((a.shape, a.dtype, a.layout, a.bytes_per_device) for a in arrays)
    folded = fold((array.path for array in arrays), traits)
    header = columns("`path", "`type", "`spec", "+#shards", "+#arrays", "#per device")
    if plan.pipeline:
        header += columns("#stages")

    def bytes_on_fullest_stage(members: Iterable[int]) -> str:
        totals = Counter[int]()
        for member in members:
            totals[stage_of[member]] += arrays[member].bytes_per_device
        return format_bytes(max(totals.values()))

    def row(label: Cell, leaf: Folded | None) -> Row:
        if leaf is None:
            return [label, *[""] * (len(header) - 1)]
        array, sizes = arrays[leaf.members[0]], plan.stages[stage_of[leaf.members[0]]].mesh.shape
        cells: list[str | Cell] = [label, type_text(array), spec_cell(array.layout, sizes)]
        cells += str(math.prod(shard_counts(array.layout, sizes))), str(len(leaf.members))
        cells.append(bytes_on_fullest_stage(leaf.members))
        if plan.pipeline:
            cells.append(format_ranges(sorted({stage_of[i] for i in leaf.members})))
        return cells

    def tree(name: str, leaves: list[Folded], shared: int) -> Markup:
        members = [member for leaf in leaves for member in leaf.members]
        rows = [row(label, leaf) for label, leaf in _tree_rows(leaves, shared)]
        count = f"{len(members):,} array{'s' if len(members) > 1 else ''}"
        summary = f"{name}: {count}, {bytes_on_fullest_stage(members)} per device"
        is_open = leaves[0] is folded[0] or len(rows) < _LONGEST_OPEN
        return collapsible(summary, Table(header, rows), is_open)

    flat = Table(header, [row(Cell(leaf.path), leaf) for leaf in folded])
    return Figure(lambda: joined(tree(*group) for group in _by_argument(folded)), flat)


def _by_argument(folded: list[Folded]) -> Iterator[tuple[str, list[Folded], int]]:
    """Groups paths by argument, and yields `(title, paths, n)` for each group. The title stands for
    the first `n` dotted parts of each path.

    A final group holds the leftovers: arguments with a single path, and arguments after the first
    `_MOST_TREES`.
    """
    groups = defaultdict(list)
    for leaf in folded:
        groups[leaf.path.partition(".")[0]].append(leaf)
    trees = [name for name, own in groups.items() if len(own) > 1][:_MOST_TREES]
    yield from ((name, groups.pop(name), 1) for name in trees)
    if groups:
        name = ", ".join(groups) if len(groups) < _MOST_TREES else "others"
        yield name, [leaf for own in groups.values() for leaf in own], 0


def _tree_rows(
    leaves: Sequence[Folded], shared: int, depth: int = 0
) -> Iterator[tuple[Cell, Folded | None]]:
    """Arranges dotted paths as a tree, and yields `(indented label, leaf)` for each row. The leaf
    is `None` for an inner node.

    The labels omit the first `shared` parts of the paths. An only child shares its parent's row.
    """
    groups: dict[Hashable, list[Folded]] = defaultdict(list)
    for leaf in leaves:
        parts = leaf.path.split(".")
        groups[parts[shared] if len(parts) > shared + 1 else leaf].append(leaf)
    for group in groups.values():
        paths = [leaf.path.split(".") for leaf in group]
        if len(group) == 1:
            yield Cell(".".join(paths[0][shared:]) or group[0].path, depth=depth), group[0]
            continue
        stop = shared + 1
        while all(len(path) > stop + 1 and path[stop] == paths[0][stop] for path in paths):
            stop += 1
        yield Cell(".".join(paths[0][shared:stop]), depth=depth), None
        yield from _tree_rows(group, stop, depth + 1)
