"""Computes a weight's gradient in the dtype of the total that it is added to.

Gradients in bfloat16 are accumulated in float32. As JAX writes that, the gradient is stored, and a
second kernel reads it back to add it. If the matmul yields float32 itself, cuBLAS does the add:

    total + (x.T @ dy).astype(f32)    becomes    total + dot(x.T, dy, preferred_element_type=f32)

That also skips one rounding. But if the gradient must first be summed across devices, it sends
twice the bytes. So the search pairs this rewrite with partial sums (`partial_sums.py`).
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxshard._jaxpr.blocks import Block, Loop, Names, Rewriter, read_block, rewrite
from jaxshard._jaxpr.equations import Atom, dtype, producers, size, variables
from jaxshard._jaxpr.linearity import narrows

from .partial_sums import accumulators

AnyBlock = TypeVar("AnyBlock", bound=Block)

_VIEWS = ("broadcast_in_dim", "copy", "reshape", "squeeze", "transpose")


def with_wide_products(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Widens the matmuls whose results the outermost scans of `closed` add to accumulators."""
    block = read_block(closed)

    def rule(out: Rewriter, scan: JaxprEqn) -> Names | None:
        if (body := block.scans.get(scan)) is None:
            return None
        wide = widened(body, [each.addend for each in accumulators(scan, body)])
        loop = Loop.of(scan, body).renamed(out.read)
        return dict(zip(scan.outvars, loop.add(out, scan, wide.equations, wide.outputs)))

    return rewrite(block, rule).jaxpr()


def widened(block: AnyBlock, addends: Iterable[Atom]) -> AnyBlock:
    """Returns `block` with each of `addends` made by a wider matmul, if it is only a cast of one.
    The equations keep their places, and the cast no longer does anything."""
    makers, returned = producers(block.equations), set(variables(block.outputs))
    edited: dict[JaxprEqn, JaxprEqn] = {}

    def chain_before(cast: JaxprEqn) -> list[JaxprEqn]:
        """The matmul and the views that lead only to `cast`, in order, or else an empty list."""
        chain = [cast]
        while chain[0].primitive.name != "dot_general":
            (value,) = chain[0].invars
            maker = makers.get(value) if isinstance(value, Var) else None
            if maker is None or value in returned or len(block.readers[maker.outvars[0]]) > 1:
                return []
            is_view = maker.primitive.name in _VIEWS and size(maker.invars[0]) == size(value)
            if not (is_view or (maker.primitive.name == "dot_general" and not narrows(maker))):
                return []
            chain.insert(0, maker)
        return chain[:-1]

    for cast in filter(None, map(makers.get, variables(addends))):
        is_widening = cast.primitive.name == "convert_element_type" and not narrows(cast)
        if is_widening and (chain := chain_before(cast)):
            wide = dtype(cast.outvars[0])
            results = [Var(each.outvars[0].aval.update(dtype=wide)) for each in chain]
            params = chain[0].params | {"preferred_element_type": wide}
            edited[chain[0]] = chain[0].replace(outvars=results[:1], params=params)
            for view, operand, result in zip(chain[1:], results, results[1:]):
                edited[view] = view.replace(invars=[operand], outvars=[result])
            edited[cast] = cast.replace(invars=[results[-1]])
    return replace(block, equations=[edited.get(each, each) for each in block.equations])
