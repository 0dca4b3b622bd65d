"""Computes a program's largest temporary a piece at a time, with all that is made from it.

That is most often the logits, [batch, position, vocabulary]. A scan takes some of the positions on
each trip, and goes all the way through their loss and back:

    hidden ► logits ► softmax ► loss of each token ► gradient of the logits ► gradient of hidden
                                                                            ► += that of the weights

It works along any dimension that threads through all those ops (`threads.py`). The vocabulary does
not, since the softmax sums over it and then reads the sum.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from .blocks import Block, Loop, Names, as_closed, read_block
from .equations import Builder, downstream, dtype, needed, renamed, shape, size, variables
from .threads import Thread, add_shortened, shortened, threads_to_shorten

Stretch = dict[JaxprEqn, Thread]
"""The equations that run in pieces, in order, each with the dimension that is cut."""

_HALVES = jnp.bfloat16, jnp.float16
_SUMS = frozenset({"dot_general", "reduce_sum"})


def in_pieces(closed: ClosedJaxpr, count: int) -> ClosedJaxpr | None:
    """Returns `None` if the largest temporary cannot be cut into so many pieces."""
    block = read_block(closed)
    made = (each.outvars[0] for each in block.equations if any(threads_to_shorten(each)))
    largest = max(made, key=size, default=None)
    if largest is None or not (members := _members(block, largest)):
        return None
    for length, dim in sorted(((n, dim) for dim, n in enumerate(shape(largest))), reverse=True):
        if length % count == 0 and (stretch := _threaded(members, largest, dim)):
            return _rewritten(block, stretch, count)
    return None


def _members(block: Block, seed: Var) -> list[JaxprEqn]:
    """The equations that touch arrays as large as `seed`, and any that lie between those. Empty if
    such an array is an argument or a result, and so would be whole anyway."""
    readers, makers = block.readers(), {v: e for e in block.equations for v in e.outvars}
    returned, touching, pending = set(variables(block.outputs)), set[JaxprEqn](), [seed]
    while pending:
        if (var := pending.pop()) not in makers or var in returned:
            return []
        for equation in {makers[var], *readers[var]} - touching:
            touching.add(equation)
            arrays = variables([*equation.invars, *equation.outvars])
            pending += (array for array in arrays if size(array) == size(seed))
    results = _results(touching)
    later = downstream(block.equations, results)
    return [each for each in needed(block.equations, results) if not later.isdisjoint(each.outvars)]


def _threaded(members: list[JaxprEqn], seed: Var, seed_dim: int) -> Stretch | None:
    """Follows a dimension of `seed` through all the `members`, if it runs through them."""
    inner, chosen = _results(members), Stretch()
    dims: dict[Var, int | None] = {seed: seed_dim}

    def ends(equation: JaxprEqn, thread: Thread) -> list[tuple[Var, int | None]]:
        pairs = zip((*equation.invars, *equation.outvars), (*thread.operands, thread.result))
        return [(var, dim) for var, dim in pairs if isinstance(var, Var) and var in inner]

    while reached := [
        each
        for each in members
        if each not in chosen and any(v in dims for v in variables([*each.invars, *each.outvars]))
    ]:
        for equation in reached:
            for thread in threads_to_shorten(equation):
                if all(dims.get(var, dim) == dim for var, dim in ends(equation, thread)):
                    chosen[equation] = thread
                    dims |= ends(equation, thread)
                    break
            else:
                return None
    read = {var for each in members for var in variables(each.invars)}
    # A sum over the dimension is complete only after the last piece.
    summed = (each for each in chosen if chosen[each].result is None)
    can_wait = all(e.primitive.name in _SUMS and read.isdisjoint(e.outvars) for e in summed)
    is_whole = can_wait and len(chosen) == len(members)
    return {each: chosen[each] for each in members} if is_whole else None


def _rewritten(block: Block, stretch: Stretch, count: int) -> ClosedJaxpr | None:
    """The scan goes where the last of its equations was, and what reads from it is put off."""
    *_, last = stretch
    end = block.equations.index(last)
    others = [each for each in block.equations[:end] if each not in stretch]
    waiting = downstream(others, _results(stretch))
    put_off = [each for each in others if not waiting.isdisjoint(variables(each.invars))]
    if any(each.effects for each in put_off):
        return None
    builder, late, rest = Builder(inlined=()), set(put_off), block.equations[end + 1 :]
    builder.equations += (each for each in others if each not in late)
    read = variables([*block.outputs, *(x for each in (*put_off, *rest) for x in each.invars)])
    names = _add_scan(builder, stretch, set(read), count)
    builder.equations += (e.replace(invars=renamed(e.invars, names)) for e in (*put_off, *rest))
    return as_closed(block, builder.equations, renamed(block.outputs, names))


def _add_scan(builder: Builder, stretch: Stretch, wanted: Collection[Var], count: int) -> Names:
    """Returns the new names of the `wanted` values that the stretch made."""
    *_, site = stretch
    body, loop, pieces = Builder(inlined=()), Loop({}, {}, {}), Names()

    @functools.cache
    def given(var: Var, dim: int | None) -> Var:
        if dim is None:
            loop.shared[piece := Var(var.aval)] = var
        else:
            piece = Var(shortened(var, dim, count))
            (loop.stacks[piece],) = builder.call(lambda x: _dealt(x, dim, count), var, site=site)
        return piece

    totals, stacked = Names(), dict[Var, int]()
    for equation, thread in stretch.items():
        (result,) = equation.outvars
        operands = [
            pieces.get(atom) or given(atom, dim) if isinstance(atom, Var) else atom
            for atom, dim in zip(equation.invars, thread.operands)
        ]
        pieces[result] = add_shortened(body, equation, operands, thread.result, count)
        if thread.result is None:
            (start,) = builder.call(functools.partial(_wide_zeros, result.aval), site=equation)
            loop.carries[total := Var(start.aval)] = start
            (totals[result],) = body.call(jnp.add, total, pieces[result], site=equation)
        elif result in wanted:
            stacked[result] = thread.result

    outputs = [*totals.values(), *renamed(stacked, pieces)]
    results = loop.add(
        builder, site, body.equations, outputs, length=count, reverse=False, unroll=1
    )
    finishes = [functools.partial(jnp.asarray, dtype=dtype(var)) for var in totals]
    finishes += [functools.partial(_collected, dim=dim) for dim in stacked.values()]
    return {
        var: builder.call(finish, result, site=site)[0]
        for var, finish, result in zip([*totals, *stacked], finishes, results)
    }


def _results(equations: Collection[JaxprEqn]) -> set[Var]:
    return {var for each in equations for var in each.outvars}


def _wide_zeros(kind: Any) -> Any:
    return jnp.zeros(kind.shape, jnp.float32 if kind.dtype in _HALVES else kind.dtype)


def _dealt(array: Any, dim: int, count: int) -> Any:
    """Deals a dimension out like cards, so that each piece has a share of every device's shard."""
    cut = array.reshape(*array.shape[:dim], -1, count, *array.shape[dim + 1 :])
    return jnp.moveaxis(cut, dim + 1, 0)


def _collected(pieces: Any, dim: int) -> Any:
    """The inverse of `_dealt`."""
    return jax.lax.collapse(jnp.moveaxis(pieces, 0, dim + 1), dim, dim + 2)
