"""Unrolls a scan over layers that is inside another scan, such as one over microbatches.

On a GPU, a matmul needs arrays of its own. So every trip of a scan over layers copies its weights
out of their stacks, and copies its residuals and its gradients into stacks. Inside an outer loop,
the weights are copied again for each microbatch, and small microbatches cannot hide that:

    for x in microbatches:                  rows = [w[0], w[1], ...]            # copied once
        scan(layer, x, w)                   for x in microbatches:
        total += stack(gradients)               layer(layer(x, rows[0]), rows[1]) ...
                                                totals[0] += gradient of rows[0]; ...
                                            total = concatenate(totals)

The right side takes memory for a second copy of the weights, and takes longer to compile.
"""

import itertools
from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxshard._jaxpr.blocks import Block, Loop, Names, read_block, rewrite
from jaxshard._jaxpr.compat import CHECKPOINT, scan_parts
from jaxshard._jaxpr.dimensions import Dimension, sliced_type
from jaxshard._jaxpr.equations import (
    Atom,
    as_jaxpr,
    downstream,
    free_variables,
    needed,
    producers,
    shape,
    variables,
)
from jaxshard._jaxpr.rows import RowWriter, row_dimensions
from jaxshard._jaxpr.traversal import map_equations, nested, without_dead_code
from jaxshard._program.graph import Kind, Trait
from jaxshard._sharding.decisions import Decisions

from .partial_sums import accumulators

_MOST_EQUATIONS = 40_000
"""An outer loop is left alone if its body would grow to more equations than this, which is about
100 layers of a transformer. Planning and compiling take time in proportion."""


def with_layers_unrolled(closed: ClosedJaxpr) -> ClosedJaxpr | None:
    """Unrolls the scans over stacks that are directly inside the outermost scans of `closed`.
    Returns `None` if there are none."""
    block = read_block(closed)
    loops = {scan: body for scan, body in block.scans.items() if _can_unroll(scan, body)}

    def rule(out: RowWriter, equation: JaxprEqn) -> Names | None:
        return _with_flat_body(out, equation, loops[equation]) if equation in loops else None

    return without_dead_code(rewrite(block, rule, RowWriter()).jaxpr()) if loops else None


def seconds_in_nested_stacks(decisions: Decisions) -> float:
    """The time that a plan's inner loops spend copying rows out of stacks and into them. A row that
    an elementwise op reads in place is no copy."""
    model, bandwidth = decisions.model, decisions.mesh_costs.compute.bandwidth
    ops, fusion, copied = model.graph.ops, model.fusion, 0.0
    loops = [region for region in model.graph.regions if region.trips > 1]
    for index, op in enumerate(ops):
        if Trait.READS_SLICE in op.traits:
            row, is_copy = (
                op.results[0],
                all(ops[i].kind is Kind.VIEW for i in fusion.fusions[index]),
            )
        elif Trait.WRITES_SLICE in op.traits:
            row, is_copy = op.operands[1], True
        else:
            continue
        if is_copy and sum(loop.start <= index < loop.stop for loop in loops) > 1:
            copied += op.repeats * decisions.shard_bytes(model.grouping.origins[row])
    return 2 * copied / bandwidth


def _can_unroll(outer: JaxprEqn, body: Block) -> bool:
    inner = list(filter(_is_over_stacks, body.scans))
    size = sum(each.params["length"] * len(list(nested(each))) for each in inner)
    return outer.params["length"] > 1 and 0 < size <= _MOST_EQUATIONS


def _is_over_stacks(scan: JaxprEqn) -> bool:
    return scan.params["length"] > 1 and bool(scan.invars[scan_parts(scan).stacks])


def _with_flat_body(out: RowWriter, scan: JaxprEqn, body: Block) -> Names:
    """Writes the outer loop `scan`, with the scans in its `body` unrolled. An accumulator of a
    stack becomes one carry for each row."""
    loop, inner = Loop.of(scan, body).renamed(out.read), _Unroller(scan, body)
    rewrite(body, _Unroller.write, inner)
    axes = [inner.made_as_rows.get(carry) for carry in loop.carries]
    carries, outputs = Names(), list[Atom]()
    for (carry, start), new, axis in zip(loop.carries.items(), body.outputs, axes):
        if axis is None:
            carries[carry] = start
            outputs.append(inner.whole(new))
        else:
            carries |= zip(variables(inner.rows(carry, axis)), out.rows(start, axis))
            outputs += inner.rows(new, axis)
    outputs += map(inner.whole, body.outputs[len(axes) :])

    early, trip = _hoisted_slices(inner.equations, [*carries, *loop.stacks])
    made_early = producers(early)
    rows = [var for var in free_variables(trip, outputs) if var in made_early]
    sliced = out.splice(as_jaxpr(early, [*loop.shared], rows), [*loop.shared.values()])
    flat = Loop(loop.shared | dict(zip(rows, sliced)), carries, loop.stacks)
    results, names = iter(flat.add(out, scan, trip, outputs)), Names()
    for var, axis in itertools.zip_longest(scan.outvars, axes):
        if axis is not None:
            out.set_rows(var, axis, list(itertools.islice(results, shape(var)[axis])))
        names[var] = next(results) if axis is None else out.whole(var, scan)
    return names


def _hoisted_slices(
    equations: Sequence[JaxprEqn], varying: Sequence[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """Divides a loop's body in two: the slices that depend on none of the `varying` inputs, with
    all that they need, and then the rest."""
    with_effects = (var for each in equations if each.effects for var in each.outvars)
    changing = downstream(equations, [*varying, *with_effects])
    slices = (each.outvars[0] for each in equations if each.primitive.name == "slice")
    early = needed(equations, [var for var in slices if var not in changing])
    is_early = set(early)
    return early, [each for each in equations if each not in is_early]


class _Unroller(RowWriter):
    """Copies the body of an outer loop, and unrolls its scans. Their stacked results stay as rows
    for as long as the ops that read them can run row by row."""

    def __init__(self, outer: JaxprEqn, body: Block) -> None:
        super().__init__()
        self._scans = body.scans
        self._totals = {each.add: each.carry for each in accumulators(outer, body)}

    def write(self, equation: JaxprEqn) -> Names | None:
        if equation in self._scans and _is_over_stacks(equation):
            body = map_equations(equation.params["jaxpr"], _kept_apart)
            scan = equation.replace(params=equation.params | {"jaxpr": body})
            return self.unroll(scan, lambda _, operands: self.single_trip(scan, operands))
        if (along := self._along_rows(equation)) is None:
            for operand in equation.invars:
                self.whole(operand, equation)
            return None
        if (carry := self._totals.get(equation)) and (axis := along.result) is not None:
            rows = [Var(sliced_type(carry, axis, 1)) for _ in range(shape(carry)[axis])]
            self.set_rows(carry, axis, rows)
        return self.by_rows(equation, along)

    def _along_rows(self, equation: JaxprEqn) -> Dimension | None:
        """The dimension of `equation` along which all its operands that are rows lie, if any."""
        operands = enumerate(equation.invars)
        axes = {i: self.made_as_rows.get(x) for i, x in operands if isinstance(x, Var)}
        axes = {position: axis for position, axis in axes.items() if axis is not None}
        for each in row_dimensions(equation) if axes else ():
            if all(each.operands[position] == axis for position, axis in axes.items()):
                return each
        return None


def _kept_apart(equation: JaxprEqn) -> JaxprEqn:
    """Gives a `jax.checkpoint` its barrier. Once no loop lies between the two passes, XLA would
    otherwise merge the recomputation with the forward pass, and keep all its values."""
    if equation.primitive.name != CHECKPOINT:
        return equation
    return equation.replace(params=equation.params | {"prevent_cse": True})
