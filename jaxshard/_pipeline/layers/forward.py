"""Traces the forward pass of one microbatch, and finds where the weights enter it.

The *trunk* is the equations that depend on both the weights and the data. The rest, such as
attention masks and casts of weights, is *side work*. Each layer repeats the side work that it
needs, so the results of side work need not be sent between stages.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jaxshard._jaxpr.dimensions import rows_taken
from jaxshard._jaxpr.equations import (
    Atom,
    Builder,
    as_function,
    downstream,
    needed,
    rank,
    shape,
    size,
    variables,
)
from jaxshard._jaxpr.traversal import inline_checkpoints, nested, types_of, without_dead_code
from jaxshard._rewrites.microbatches.loop import Trip


@dataclass(frozen=True, eq=False)
class Forward:
    """The forward pass of one microbatch, with its calls inlined."""

    equations: tuple[JaxprEqn, ...]
    weights: tuple[Var, ...]
    """The inputs that all microbatches share."""
    data: tuple[Var, ...]
    """The inputs that differ between microbatches."""
    outputs: tuple[Var, ...]
    names: Mapping[Var, str]
    """The pytree path of each weight that is an argument. A closed-over array has no entry."""

    def as_trip(self, trained_count: int) -> Trip:
        """Returns the forward pass, followed by the gradient of its first output with respect to
        its first `trained_count` weights. Those gradients are the totals of the trip."""
        inputs, equations, outputs = [*self.weights, *self.data], self.equations, self.outputs
        if trained_count:
            run, builder = as_function(equations, inputs, outputs), Builder()

            def with_gradients(*arrays: Any) -> list[Any]:
                def objective(trained: Sequence[Any]) -> tuple[Any, list[Any]]:
                    results = run(*trained, *arrays[trained_count:])
                    return results[0], results

                gradients, results = jax.grad(objective, has_aux=True)(arrays[:trained_count])
                return [*results, *gradients]

            closed = without_dead_code(jax.make_jaxpr(with_gradients)(*types_of(inputs)))
            outputs = tuple(builder.distinct(builder.splice(closed, inputs), inputs))
            equations = (*_holding(builder.constants), *builder.equations)
        names = [self.names.get(var, "") for var in self.weights]
        return Trip(inputs, equations, outputs, names, ["reduce_sum"] * trained_count)


def _holding(constants: Mapping[Var, Any]) -> list[JaxprEqn]:
    """Returns equations that define each variable of `constants`, by a call that holds its array.
    A backward rule may close over such arrays, and a `Trip` has no constants."""
    builder = Builder(inlined=())
    for var, array in constants.items():
        builder.define(var, jax.jit(lambda array=array: jnp.copy(array)))
    return builder.equations


ignores_remat = jax.make_user_context(False)
"""Whether `trace_forward` drops the user's `jax.checkpoint`s. JAX keys its caches on this value."""


def trace_forward(
    function: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
    weights: Sequence[Any],
    data: Sequence[Any],
    names: Sequence[str],
) -> tuple[Forward, list[Any]]:
    """Traces `function(weights, data)`, which takes and returns lists of arrays.

    Returns the trace and a list of arrays: `weights`, then the arrays that `function` closes over.
    `names` are the weights' paths.
    """

    def outputs_of(*inputs: Any) -> list[Any]:
        # A copy makes each output a variable of its own, even an input or a repeat.
        return list(map(jnp.copy, function(inputs[: len(weights)], inputs[len(weights) :])))

    def without_checkpoints(*inputs: Any) -> list[Any]:
        return jaxpr_as_fun(inline_checkpoints(jax.make_jaxpr(outputs_of)(*inputs)))(*inputs)

    builder = Builder()
    shared, own = ([Var(jax.typeof(x)) for x in side] for side in (weights, data))
    copies = builder.call(without_checkpoints if ignores_remat.value else outputs_of, *shared, *own)
    outputs = builder.distinct(copies)
    forward = Forward(
        equations=tuple(needed(builder.equations, outputs, keep_effects=True)),
        weights=(*shared, *builder.constants),
        data=tuple(own),
        outputs=tuple(outputs),
        names=dict(zip(shared, names)),
    )
    return forward, [*weights, *builder.constants.values()]


MARKER = "jaxshard.stage_boundary"


class Weight(NamedTuple):
    """A weight of the model: an input of the forward pass, or one row of that input."""

    var: Var
    row: int | None = None
    """The constant index of the one row of `var` that is meant, or `None` for all of `var`."""


def is_marker(equation: JaxprEqn) -> bool:
    """Whether `equation` was left by a call of `stage_boundary`."""
    return equation.primitive.name == "name" and equation.params["name"] == MARKER


def trunk_of(
    equations: Sequence[JaxprEqn], weights: Iterable[Var], data: Iterable[Var]
) -> list[JaxprEqn]:
    """Returns the equations that depend on both `weights` and `data`. The list also has every side
    effect and stage boundary, and every equation that depends on another in the list."""
    weighted, fed = downstream(equations, weights), downstream(equations, data)
    trunk, inside = [], set[Var]()
    for equation in equations:
        operands = variables(equation.invars)
        is_mixed = not weighted.isdisjoint(operands) and not fed.isdisjoint(operands)
        if is_mixed or equation.effects or is_marker(equation) or not inside.isdisjoint(operands):
            trunk.append(equation)
            inside.update(equation.outvars)
    return trunk


def origins_of(side: Iterable[JaxprEqn], weights: Iterable[Var]) -> dict[Var, tuple[Weight, ...]]:
    """Returns the weights that each value is computed from. The keys are `weights` and the results
    of the equations in `side`. A scalar, such as an L2 penalty, is given no weights."""
    origins: dict[Var, tuple[Weight, ...]] = defaultdict(tuple)
    origins.update({var: (Weight(var),) for var in weights if size(var) > 1})
    for equation in side:
        taken = [weight for var in variables(equation.invars) for weight in origins[var]]
        for result, rows in itertools.zip_longest(equation.outvars, rows_taken(equation)):
            if size(result) > 1:
                narrowed = (_row_of(weight, equation.invars[0], rows) for weight in taken)
                origins[result] = tuple(dict.fromkeys(narrowed))
    return origins


def _row_of(weight: Weight, stack: Atom, rows: range | None) -> Weight:
    """Returns `weight`, narrowed to one row if `rows` selects just one row of `stack`. `stack` is
    an array that is computed from `weight`. If their lengths differ, nothing is narrowed."""
    if rows and len(rows) == 1 and weight.row is None and shape(weight.var)[0] == shape(stack)[0]:
        return Weight(weight.var, rows.start)
    return weight


def weight_rank(weight: Weight) -> int:
    return rank(weight.var) - (weight.row is not None)


def shared_custom_gradients(
    equations: Sequence[JaxprEqn], owners: Mapping[JaxprEqn, int], outputs: Iterable[Var], last: int
) -> dict[JaxprEqn, int]:
    """Finds, in order, the `custom_vjp` equations whose results are used by several layers. Maps
    each to the first layer that uses it. Such an equation must not be repeated in each layer.

    The backward rule of a `custom_vjp` may be nonlinear: it may clip, for example. So the rule must
    see the sum of the layers' cotangents, and not each on its own. `owners` gives the layer of
    every equation that already runs only once, and `outputs` count as used by the layer `last`.
    """
    users: dict[Var, set[int]] = defaultdict(set, {var: {last} for var in outputs})
    shared = {}
    for equation in reversed(equations):
        own = set[int]().union(*(users[var] for var in equation.outvars))
        if equation in owners:
            own = {owners[equation]}
        elif len(own) > 1 and any("custom_vjp" in e.primitive.name for e in nested(equation)):
            shared[equation] = min(own)
            own = {min(own)}
        for var in variables(equation.invars):
            users[var] |= own
    return dict(reversed(shared.items()))
