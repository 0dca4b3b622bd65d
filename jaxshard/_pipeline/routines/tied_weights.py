"""Adds up the gradient of a tied weight after the loop over microbatches, and not inside it.

A weight that several layers use has a gradient in each of them. If each layer keeps a total of its
own, those totals are sent between stages once in a step, and not once for each microbatch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxshard._jaxpr.equations import Builder, dtype, free_variables, producers, size, variables
from jaxshard._jaxpr.linearity import summable_operands
from jaxshard._rewrites.microbatches.loop import total_type

from .step import Step, Total


def with_sums_deferred(
    step: Step, owners: Mapping[JaxprEqn, int]
) -> tuple[Step, dict[JaxprEqn, int]]:
    """Moves after the loop each linear op that only joins gradients from several layers, or only
    makes zeros. `owners` has the layer of each op. Returns the new step, and the new `owners`."""
    tail, made = _linear_tail(step), producers(step.body)
    layers: dict[Var, frozenset[int]] = defaultdict(frozenset)
    for equation in step.body:
        own = frozenset([owners[equation]] if equation in owners else [])
        if equation in tail:
            own = frozenset[int]().union(*(layers[var] for var in variables(equation.invars)))
        layers |= dict.fromkeys(equation.outvars, own)

    deferred, read = list[JaxprEqn](), set[Var]()
    for equation in reversed(step.body):
        operands = variables(equation.invars)
        can_go = (
            equation in tail and read.isdisjoint(equation.outvars) and made.keys() >= {*operands}
        )
        if can_go and (len(layers[equation.outvars[0]]) > 1 or not operands):
            deferred.insert(0, equation)
        else:
            read.update(operands)

    # An op that had followed a deferred op to its layer goes back to where its operands are.
    moved, pending = dict(owners), free_variables(deferred)
    for var in pending:
        if made.get(var) in tail and len(layers[var]) == 1:
            (moved[made[var]],) = layers[var]
            pending += variables(made[var].invars)
    return _after_the_loop(step, deferred), moved


def _linear_tail(step: Step) -> set[JaxprEqn]:
    """The linear ops whose arrays go only into summed totals, directly or through one another."""
    summed = {var for var, total in step.totals.items() if total.reduction == "reduce_sum"}
    read, tail = set(step.sinks), set()
    for equation in reversed(step.body):
        is_summed = all(v in summed and v not in read and size(v) > 1 for v in equation.outvars)
        if is_summed and equation.outvars and _is_linear(equation):
            tail.add(equation)
        (summed if equation in tail else read).update(variables(equation.invars))
    return tail


def _is_linear(equation: JaxprEqn) -> bool:
    """Whether `equation` is linear in its variables together, and its literals are zeros."""
    arrays = [i for i, atom in enumerate(equation.invars) if isinstance(atom, Var)]
    has_offset = any(x.val != 0 for x in equation.invars if not isinstance(x, Var))
    return not has_offset and bool(summable_operands(equation, arrays or [0]))


def _after_the_loop(step: Step, deferred: Sequence[JaxprEqn]) -> Step:
    """Returns `step` with the `deferred` ops applied to the totals of their operands."""
    after, gone, names = Builder(), producers(deferred), {}
    totals = {share: total for share, total in step.totals.items() if share not in gone}
    for share in free_variables(deferred):
        total = totals.setdefault(share, Total(Var(total_type(share.aval)), "reduce_sum"))
        names[share] = after.apply(None, _copy_as(share), total.var)
    for equation in deferred:
        operands = [names[x] if isinstance(x, Var) else x for x in equation.invars]
        names |= zip(equation.outvars, after.add(equation, operands))
    for share, total in step.totals.items():
        if share in gone:
            after.define(total.var, _copy_as(total.var), names[share])
    body = [equation for equation in step.body if gone.keys().isdisjoint(equation.outvars)]
    return replace(step, body=body, after=[*after.equations, *step.after], totals=totals)


def _copy_as(var: Var) -> Callable[[jax.Array], jax.Array]:
    return lambda array: jnp.copy(array.astype(dtype(var)))
