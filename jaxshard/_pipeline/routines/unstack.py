"""Takes apart the arrays that stack many layers, so that each row can live with its layer.

The axis that a scan of layers runs over is followed through the whole step: to the gradient, and
through the optimizer to its state. Every value on the way becomes one variable for each row, and
every op is repeated for each row (`_jaxpr/rows.py`). An op that cannot work row by row has its
operands concatenated again.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxshard._jaxpr.blocks import Block, Names, rewrite
from jaxshard._jaxpr.compat import CALLS, scan_parts
from jaxshard._jaxpr.dimensions import (
    CHEAP,
    Dimension,
    rows_taken,
    sliced_type,
)
from jaxshard._jaxpr.equations import (
    Atom,
    add_leading_axis,
    as_function,
    drop_leading_axis,
    dtype,
    rank,
    renamed,
    shape,
    variables,
)
from jaxshard._jaxpr.rows import RowWriter, row_dimensions

from .step import Step, Total

Axis = tuple[Var, int]


class LeafVariables(NamedTuple):
    """The variables that hold one argument or result of the step: a single variable, or one for
    each row if the array is a stack of layers."""

    vars: tuple[Var, ...]
    axis: int | None = None
    """The axis over layers, along which to concatenate `vars`. `None` if the array is no stack."""

    def paths(self, path: str) -> list[str]:
        """Returns a path for each variable, given the `path` of the whole array."""
        return [path] if self.axis is None else [f"{path}[{i}]" for i in range(len(self.vars))]


class Unstacked(NamedTuple):
    """A step in which every array that stacks layers is replaced by one variable per layer."""

    step: Step
    """The rewritten step, whose arguments and results are flat lists of rows and whole arrays."""
    arguments: tuple[LeafVariables, ...]
    results: tuple[LeafVariables, ...]
    joined: tuple[JaxprEqn, ...]
    """The equations for which the rows of a stack had to be concatenated again."""


def unstack(step: Step) -> Unstacked:
    """Returns `step` with each array that stacks layers replaced by one variable for each layer."""
    return _Unstacker(step).run()


def _stacked_axes(step: Step) -> dict[Var, int]:
    """Maps each value that stacks layers to its axis over those layers. An axis counts only if it
    can be followed to an argument, a constant or a total of the step."""
    neighbours: dict[Axis, list[Axis]] = defaultdict(list)
    scans = [equation for equation in step.body if equation in step.layers.scans]
    scanned = variables(x for scan in scans for x in scan.invars[scan_parts(scan).stacks])
    for axes in _alignments(step, set(scanned)):
        for first, second in itertools.pairwise(axes):
            neighbours[first].append(second)
            neighbours[second].append(first)
    stored, found = {*step.arguments, *step.constants, *step.totals}, dict[Var, int]()
    gradients = (var for scan in scans if scan.params["reverse"] for var in _stacked_results(scan))
    for seed in [*scanned, *step.layers.stacks, *gradients]:
        family, pending = dict[Var, int](), [(seed, 0)]
        while pending:
            var, axis = pending.pop()
            if var not in family and var not in found:
                family[var] = axis
                pending += neighbours[var, axis]
        if not stored.isdisjoint(family):
            found |= family
    return found


def _stacked_results(scan: JaxprEqn) -> list[Var]:
    return scan.outvars[scan_parts(scan).carry_count :]


def _alignments(step: Step, scanned: set[Var]) -> Iterator[list[Axis]]:
    """Yields lists of (value, axis) pairs. The axes in one list are all the same dimension. Either
    one op connects them, or they belong to one array as seen inside and outside the loop."""
    for equation in (*step.before, *step.body, *step.after):
        for each in row_dimensions(equation):
            ends = zip((*equation.invars, *equation.outvars), (*each.operands, each.result))
            yield [(x, axis) for x, axis in ends if isinstance(x, Var) and axis is not None]
        # A slice such as `stack[:4]`, for a scan over some of the layers, keeps the axis.
        taken = rows_taken(equation) if equation.primitive.name == "slice" else []
        if taken and (equation.outvars[0] in scanned or len(taken[0]) > 1):
            yield [(var, 0) for var in variables([*equation.invars, *equation.outvars])]
    equals = [*step.weights.items(), *((share, total.var) for share, total in step.totals.items())]
    equals += [(step.results[r], step.arguments[a]) for r, a in step.carried.items()]
    for pairs, offset in (equals, 0), ([*step.sources.items(), *step.sinks.items()], step.offset):
        for first, second in pairs:
            yield from ([(first, axis), (second, axis + offset)] for axis in range(rank(first)))


class _Unstacker(RowWriter):
    """Rewrites a step so that each stack of layers is computed row by row."""

    def __init__(self, step: Step) -> None:
        super().__init__(CALLS)
        self.step, self.axes = step, _stacked_axes(step)
        self.layer_of: dict[JaxprEqn, int] = {}
        self.joined: list[JaxprEqn] = []
        self._zeros: dict[Any, Atom] = {}
        """A row of zeros of each type. The gradient of `w[0]` is mostly such rows."""

    def run(self) -> Unstacked:
        step = self.step
        arguments = [self._define(var) for var in step.arguments]
        constants = dict(pair for var in step.constants for pair in self._constant(var))
        self._rewrite(step.before)
        weights = dict(row for pair in step.weights.items() for row in self._fed(*pair))
        sources = dict(row for pair in step.sources.items() for row in self._fed(*pair))
        before = self._taken()

        self._rewrite(step.body)
        sinks = dict(pair for item in step.sinks.items() for pair in self._collected(*item))
        totals = {
            row: Total(var, total.reduction)
            for share, total in step.totals.items()
            for row, var in self._collected(share, total.var)
        }
        body = self._taken()

        self._rewrite(step.after)
        staged = {self._kind(var) for var in step.arguments if var in self.axes}
        results = [self._pieces(var, self._kind(var) in staged) for var in step.results]
        flat = [[var for pieces in side for var in pieces.vars] for side in (arguments, results)]
        positions = [{var: i for i, var in enumerate(side)} for side in flat]
        carried = {
            positions[1][result]: positions[0][argument]
            for r, a in step.carried.items()
            if results[r].axis == arguments[a].axis
            for result, argument in zip(results[r].vars, arguments[a].vars)
        }
        unstacked = Step(
            arguments=tuple(flat[0]),
            constants=constants | self.constants,
            results=tuple(flat[1]),
            carried=carried,
            before=before,
            body=body,
            after=self._taken(),
            microbatches=step.microbatches,
            weights=weights,
            sources=sources,
            sinks=sinks,
            totals=totals,
            layers=replace(step.layers, of=self.layer_of, scans=frozenset(), stacks=()),
            guards={},
        )
        return Unstacked(unstacked, tuple(arguments), tuple(results), tuple(self.joined))

    def _taken(self) -> list[JaxprEqn]:
        equations, self.equations = self.equations, []
        return equations

    def _kind(self, var: Var) -> tuple[Any, ...]:
        """What a result must share with a stacked argument, to be returned as rows too. Whole types
        will not do, since that of a pinned value also names a mesh."""
        return shape(var), dtype(var), self.axes.get(var)

    def _define(self, var: Var) -> LeafVariables:
        """Returns the jaxpr variables that replace the input `var`. If `var` holds stacked layers,
        there is a new variable for each layer. Any other input stays as it is."""
        if (axis := self.axes.get(var)) is None:
            return LeafVariables((var,))
        rows = tuple(Var(sliced_type(var, axis, 1)) for _ in range(shape(var)[axis]))
        self.set_rows(var, axis, rows)
        return LeafVariables(rows, axis)

    def _pieces(self, var: Var, as_rows: bool) -> LeafVariables:
        if as_rows:
            return LeafVariables(tuple(variables(self.rows(var, self.axes[var]))), self.axes[var])
        return LeafVariables(tuple(variables([self.whole(var)])))

    def _constant(self, var: Var) -> Iterable[tuple[Var, Any]]:
        """Returns the constant `var` as `(variable, value)` pairs. A stack has a pair per row."""
        (pieces, axis), value = self._define(var), self.step.constants[var]
        if axis is None:
            return [(var, value)]
        return [
            (piece, value[(slice(None),) * axis + (slice(i, i + 1),)])
            for i, piece in enumerate(pieces)
        ]

    def _fed(self, inner: Var, outer: Var) -> Iterable[tuple[Var, Var]]:
        """Pairs the loop body's input `inner` with the `outer` variable that feeds it. If `inner`
        is a stack of layers, each row gets a pair."""
        pieces, axis = self._define(inner)
        if axis is None:
            return zip(pieces, variables([self.whole(outer)]))
        return zip(pieces, variables(self.rows(outer, axis + rank(outer) - rank(inner))))

    def _collected(self, inner: Var, outer: Var) -> Iterable[tuple[Var, Var]]:
        """Pairs the loop body's output `inner` with the `outer` variable that receives it. If
        `inner` is a stack of layers, each row gets a pair."""
        pieces = self._pieces(inner, inner in self.axes)
        self.axes.pop(outer, None)
        if pieces.axis is not None:
            self.axes[outer] = pieces.axis + rank(outer) - rank(inner)
        # Two outputs may have come to be one variable, or an input.
        own = variables(self.apply_alike(None, jnp.copy, var) for var in pieces.vars)
        return zip(own, self._define(outer).vars)

    def _rewrite(self, equations: Sequence[JaxprEqn]) -> None:
        rewrite(Block((), equations, ()), _Unstacker._write, self)

    def _write(self, equation: JaxprEqn) -> Names:
        if equation in self.step.layers.scans:
            return self._unroll(equation)
        if (taken := rows_taken(equation)) and self._axis(equation.invars[0]) == 0:
            return self._pick_rows(equation, taken)
        if (rows := self._rows_joined_by(equation)) is not None:
            self.set_rows(equation.outvars[0], 0, rows)
            return {}
        if dimension := self._layer_dimension(equation):
            return self.by_rows(equation, dimension)
        self._as_a_whole(equation)
        return {}

    def _axis(self, atom: Atom) -> int | None:
        return self.axes.get(atom) if isinstance(atom, Var) else None

    def _rows_joined_by(self, equation: JaxprEqn) -> list[Atom] | None:
        """If `equation` builds a stack of layers from some of its rows, returns all the rows. The
        gradient of a stack is built so, if the model takes rows such as `w[0]` or `w[:4]`."""
        name, params = equation.primitive.name, equation.params
        if name not in ("pad", "stack", "concatenate") or self._axis(equation.outvars[0]) != 0:
            return None
        if name == "stack" and params["axis"] == 0:
            return [
                self.apply_alike(equation, add_leading_axis, self.whole(x)) for x in equation.invars
            ]
        if name == "concatenate" and params["dimension"] == 0:
            return [row for x in equation.invars for row in self.rows(x, 0)]
        if name != "pad" or isinstance(filler := equation.invars[1], Var) or filler.val != 0:
            return None
        (low, high, interior), *others = params["padding_config"]
        if min(low, high) < 0 or interior or any(map(any, others)):
            return None
        rows = self.rows(equation.invars[0], 0)
        if (kind := rows[0].aval) not in self._zeros:
            self._zeros[kind] = self.apply(equation, jnp.zeros_like, rows[0])
        return [*[self._zeros[kind]] * low, *rows, *[self._zeros[kind]] * high]

    def _as_a_whole(self, equation: JaxprEqn) -> None:
        start, operands = len(self.equations), variables(equation.invars)
        if any(x in self.axes and (x in self.names or x in self.made_as_rows) for x in operands):
            self.joined.append(equation)
        for var in operands:
            self.whole(var, equation)
        self.copy(equation)
        self._guard(equation)
        # A copy may be that of an output, which goes to its operand's layer.
        if equation in self.step.layers.of and equation.primitive.name != "copy":
            self.layer_of |= dict.fromkeys(self.equations[start:], self.step.layers.of[equation])

    def _guard(self, original: JaxprEqn) -> None:
        """If `original` came from a branch of a `cond`, wraps the equation just written in a `cond`
        too. The equation then runs only when that branch is taken. Otherwise it gives zeros.

        A cheap op is left to run either way, since XLA fuses it with the select on its result.
        """
        if original not in self.step.guards or original.primitive.name in CHEAP:
            return
        equation, guards = self.equations.pop(), self.step.guards[original]
        selectors = [self.whole(guard.selector) for guard in guards]
        operands = list(dict.fromkeys(variables(equation.invars)))
        body = as_function([equation], operands, equation.outvars)

        def skip(*_: Any) -> list[Any]:
            return [jnp.zeros(shape(var), dtype(var)) for var in equation.outvars]

        def guarded(*arrays: Any) -> list[Any]:
            holds = (selector == guard.branch for selector, guard in zip(arrays, guards))
            is_taken = functools.reduce(operator.and_, holds)
            return jax.lax.cond(is_taken, body, skip, *arrays[len(guards) :])

        results = self.call(guarded, *selectors, *operands, site=equation)
        cond, names = self.equations.pop(), dict(zip(variables(results), equation.outvars))
        self.equations.append(cond.replace(outvars=renamed(cond.outvars, names)))

    def _layer_dimension(self, equation: JaxprEqn) -> Dimension | None:
        """Returns the dimension of `equation` that runs over layers, or `None` if it has none. All
        the stacked operands and results must agree on that dimension."""
        axes = [self._axis(atom) for atom in (*equation.invars, *equation.outvars)]
        if all(axis is None for axis in axes):
            return None
        for each in row_dimensions(equation):
            if all(axis in (None, own) for axis, own in zip(axes, (*each.operands, each.result))):
                return each
        return None

    def on_one_row(self, equation: JaxprEqn, operands: Sequence[Atom], along: Dimension) -> Atom:
        terms = [x for x in operands if x is not self._zeros.get(x.aval)] or operands[:1]
        if equation.primitive.name == "add_any" and len(terms) == 1:
            return terms[0]
        row = super().on_one_row(equation, operands, along)
        self._guard(equation)
        return row

    def _pick_rows(self, equation: JaxprEqn, taken: Sequence[range]) -> Names:
        """Replaces an op that selects rows of a stack. Its results become those rows' variables."""
        rows, names = self.rows(equation.invars[0], 0), Names()
        for result, span in zip(equation.outvars, taken):
            if len(span) != 1:
                self.set_rows(result, 0, rows[span.start : span.stop])
            elif equation.primitive.name == "unstack":
                names[result] = self.apply_alike(equation, drop_leading_axis, rows[span.start])
            else:
                names[result] = rows[span.start]
        return names

    def _unroll(self, scan: JaxprEqn) -> Names:
        """Writes each trip of `scan` as a scan of length 1, so that the trips share one body."""
        count = scan_parts(scan).carry_count
        types = [var.aval for var in scan.outvars[:count]]
        types += [sliced_type(var, 0, 1) for var in scan.outvars[count:]]

        def trip(row: int, operands: list[Atom]) -> list[Atom]:
            results = self.append(scan, operands, types, length=1, unroll=1)
            self.layer_of[self.equations[-1]] = self.step.layers.of[scan] + row
            return results

        return self.unroll(scan, trip)
