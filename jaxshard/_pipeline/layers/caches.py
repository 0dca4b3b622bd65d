"""Lets a cache that a scan over layers carries be divided among those layers.

A decoder often carries the whole cache through its scan, and has trip `i` read and write only
`cache[i]`. A pipeline would send all of that carry from stage to stage. So such a carry becomes a
stack, of which the scan takes one row in each trip and returns one.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxshard._jaxpr.blocks import Block, Loop, Names, Rewriter, read_block, rewrite
from jaxshard._jaxpr.compat import scan_parts
from jaxshard._jaxpr.dimensions import sliced_type
from jaxshard._jaxpr.equations import (
    Atom,
    Builder,
    add_leading_axis,
    free_variables,
    producers,
    rank,
    shape,
)
from jaxshard._jaxpr.indexing import columns_of, is_indexing
from jaxshard._jaxpr.traversal import without_dead_code


class _Access(NamedTuple):
    """An op that reads or writes one row of its first operand."""

    position: int
    """Which operand has the row's number."""
    column: int | None
    """Where the number lies along that operand's last axis, or `None` if it is a scalar."""
    writes: bool


def with_caches_stacked(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Returns `closed`, with every carry turned into a stack if each trip uses only its own row."""
    block = read_block(closed)
    found = {scan: _caches(block, scan) for scan in block.scans}

    def rule(out: Rewriter, equation: JaxprEqn) -> Names | None:
        caches = found.get(equation)
        return _stacked(out, equation, block.scans[equation], caches) if caches else None

    return rewrite(block, rule).jaxpr() if any(found.values()) else closed


def _caches(block: Block, scan: JaxprEqn) -> dict[int, dict[JaxprEqn, _Access]]:
    """Maps the number of each carry that can become a stack to the ops that touch it."""
    body, caches = block.scans[scan], {}
    makers = producers(body.equations)
    for number, carry in enumerate(body.inputs[scan_parts(scan).carries]):
        if rank(carry) > 1 and shape(carry)[0] == scan.params["length"]:
            accesses = _accesses(body, carry, number)
            rows = [_row_number(each, access, makers) for each, access in accesses.items()]
            if rows and _are_trip_numbers(block, scan, rows):
                caches[number] = accesses
    return caches


def _accesses(body: Block, carry: Var, number: int) -> dict[JaxprEqn, _Access]:
    """The ops that touch `carry` or an update of it. Empty if any may touch several rows."""
    versions, accesses = [carry], {}
    for version in versions:
        for equation in body.readers[version]:
            if (access := _access(equation)) is None or version in equation.invars[1:]:
                return {}
            accesses[equation] = access
            versions += equation.outvars if access.writes else []
    returned = [i for i, atom in enumerate(body.outputs) if any(atom is each for each in versions)]
    return accesses if returned == [number] else {}


def _access(equation: JaxprEqn) -> _Access | None:
    name, params = equation.primitive.name, equation.params
    if name == "dynamic_slice" and params["slice_sizes"][0] == 1:
        return _Access(1, None, writes=False)
    if name == "dynamic_update_slice" and shape(equation.invars[1])[0] == 1:
        return _Access(2, None, writes=True)
    if is_indexing(equation):
        _, dropped, indexed, *_ = params["dimension_numbers"]
        if 0 in dropped and 0 in indexed:
            return _Access(1, indexed.index(0), writes=name != "gather")
    return None


def _row_number(equation: JaxprEqn, access: _Access, makers: dict[Var, JaxprEqn]) -> Atom:
    """The array that holds the row's number, if it can be told from the other indices."""
    columns = [] if access.column is None else columns_of(equation, makers)
    return columns[access.column or 0] if columns else equation.invars[access.position]


def _are_trip_numbers(block: Block, scan: JaxprEqn, atoms: Sequence[Atom]) -> bool:
    """Whether each of `atoms`, in the body of `scan`, holds only the trip's number. That is found
    by running just the ops that compute them, which must need no argument."""
    body, builder, count = block.scans[scan], Builder(), scan_parts(scan).carry_count
    stacks = Loop.of(scan, body).add(builder, scan, body.equations, [*body.outputs[:count], *atoms])
    earlier = block.equations[: block.equations.index(scan)]
    whole = replace(block, equations=[*earlier, *builder.equations], outputs=stacks[count:])
    pruned = read_block(without_dead_code(whole.jaxpr()))
    needs = set(free_variables(pruned.equations, pruned.outputs))
    if not needs.isdisjoint(pruned.inputs) or any(each.effects for each in pruned.equations):
        return False
    numbers = np.arange(scan.params["length"])
    return all(
        np.equal(np.asarray(x).T, numbers).all() for x in replace(pruned, inputs=()).function()()
    )


def _stacked(
    out: Rewriter, scan: JaxprEqn, body: Block, caches: dict[int, dict[JaxprEqn, _Access]]
) -> Names:
    """Writes `scan` with the carries in `caches` as stacks. In the body, each has a single row."""
    loop, inner = Loop.of(scan, body).renamed(out.read), Rewriter()
    accesses = {equation: own for each in caches.values() for equation, own in each.items()}
    for carry in [list(loop.carries)[number] for number in caches]:
        row = Var(carry.aval.update(shape=shape(carry)[1:]))
        loop.stacks[row] = loop.carries.pop(carry)
        inner.names[carry] = inner.apply(scan, add_leading_axis, row)

    def on_row_zero(inner: Rewriter, equation: JaxprEqn) -> Names | None:
        if (access := accesses.get(equation)) is None:
            return None
        operands, (result,) = inner.read(equation.invars), equation.outvars
        zeroed = functools.partial(_zeroed, column=access.column)
        operands[access.position] = inner.apply(equation, zeroed, operands[access.position])
        kind = sliced_type(result, 0 if access.writes else None, 1)
        return {result: inner.append(equation, operands, [kind])[0]}

    outputs = list(rewrite(body, on_row_zero, inner).outputs)
    order = [*(i for i in range(len(outputs)) if i not in caches), *caches]
    for number in caches:
        outputs[number] = inner.apply(scan, lambda x: x.squeeze(0), outputs[number])
    results = loop.add(out, scan, inner.equations, [outputs[i] for i in order])
    return {scan.outvars[i]: result for i, result in zip(order, results)}


def _zeroed(indices: Any, column: int | None) -> Any:
    if column is None:
        return jnp.zeros_like(indices)
    return jnp.where(jnp.arange(indices.shape[-1]) == column, 0, indices).astype(indices.dtype)
