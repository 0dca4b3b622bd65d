"""Writes a block in which some stacked arrays are held as one variable for each row.

A row keeps the stacked axis, with a length of 1, so an op runs on a row with the parameters that it
had for the stack:

    w: f32[2, 8, 8]      becomes    w0, w1: f32[1, 8, 8]
    w - 0.1 * g                     w0 - 0.1 * g0, w1 - 0.1 * g1

A stack is sliced into rows, or its rows are concatenated, only when some op needs the other form.
"""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from .blocks import Names, Rewriter
from .compat import scan_parts
from .dimensions import CHEAP, COMBINERS, Dimension, add_sliced, dimensions
from .equations import Atom, shape

_BY_ROWS = CHEAP - {"iota", "slice"} | {"dot_general"}
"""The primitives that can be run on each row of a stack."""


def row_dimensions(equation: JaxprEqn) -> list[Dimension]:
    """Returns the dimensions along which `equation` can run one row at a time."""
    return dimensions(equation) if equation.primitive.name in _BY_ROWS else []


class RowWriter(Rewriter):
    """A `Rewriter` for which an old value may be one new array, a list of rows, or both."""

    def __init__(self, inlined: Container[str] = ()) -> None:
        super().__init__(inlined)
        self.made_as_rows: dict[Var, int] = {}
        """For each old value that is computed as separate rows, the axis on which to join them."""
        self._rows: dict[tuple[Var, int], Sequence[Atom]] = {}

    def set_rows(self, var: Var, axis: int, rows: Sequence[Atom]) -> None:
        self._rows[var, axis], self.made_as_rows[var] = rows, axis

    def whole(self, atom: Atom, site: JaxprEqn | None = None) -> Atom:
        """Returns `atom` as one array. Its rows are concatenated, the first time that is needed."""
        if isinstance(atom, Var) and atom in self.made_as_rows and atom not in self.names:
            axis = self.made_as_rows[atom]
            rows = self._rows[atom, axis]
            self.names[atom] = self.apply(site, lambda *x: jax.lax.concatenate(x, axis), *rows)
        return self.read([atom])[0]

    def rows(self, atom: Any, axis: int) -> Sequence[Atom]:
        """Returns the rows of `atom` along `axis`. They are sliced the first time."""
        if isinstance(atom, Var) and (atom, axis) in self._rows:
            return self._rows[atom, axis]
        rows = self.call(
            lambda x: [jax.lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(x.shape[axis])],
            self.whole(atom),
        )
        if isinstance(atom, Var):
            self._rows[atom, axis] = rows
        return rows

    def by_rows(self, equation: JaxprEqn, dimension: Dimension) -> Names:
        """Runs `equation` on each row. If it reduces over `dimension`, merges the results."""
        operands = [
            itertools.repeat(self.whole(atom)) if axis is None else self.rows(atom, axis)
            for atom, axis in zip(equation.invars, dimension.operands)
        ]
        (result,) = equation.outvars
        ends = zip((*equation.invars, result), (*dimension.operands, dimension.result))
        count = next(shape(atom)[axis] for atom, axis in ends if axis is not None)
        taken = itertools.islice(zip(*operands), count)
        rows = [self.on_one_row(equation, row, dimension) for row in taken]
        if dimension.result is None:
            combine = COMBINERS[equation.primitive.name]
            merge = functools.partial(self.apply_alike, equation, combine)
            return {result: functools.reduce(merge, rows)}
        self.set_rows(result, dimension.result, rows)
        return {}

    def on_one_row(self, equation: JaxprEqn, operands: Sequence[Atom], along: Dimension) -> Atom:
        return add_sliced(self, equation, operands, along, 1)

    def unroll(self, scan: JaxprEqn, trip: Callable[[int, list[Atom]], list[Atom]]) -> Names:
        """Writes `scan` one trip at a time, and leaves its stacked results as rows.

        `trip(row, operands)` writes one trip, as if it were a scan of length 1 over that row.
        """
        parts, made = scan_parts(scan), []
        given = [self.whole(atom) for atom in scan.invars[: parts.stacks.start]]
        stacks = [self.rows(atom, 0) for atom in scan.invars[parts.stacks]]
        order = -1 if scan.params["reverse"] else 1
        for row in range(scan.params["length"])[::order]:
            results = trip(row, [*given, *(stack[row] for stack in stacks)])
            given[parts.carries] = results[: parts.carry_count]
            made.append(results[parts.carry_count :])
        for var, rows in zip(scan.outvars[parts.carry_count :], zip(*made[::order])):
            self.set_rows(var, 0, rows)
        return dict(zip(scan.outvars[: parts.carry_count], given[parts.carries]))
