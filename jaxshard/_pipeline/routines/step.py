"""A step as three lists of equations: before its loop over microbatches, in the loop, and after it.

The loop's body is already differentiated. It comes from `jaxshard.value_and_grad`, or else from
splitting the batch of a step that took its gradient in any other way (`_rewrites/microbatches/`).
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jaxshard._errors import PlanError
from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._jaxpr.compat import CALLS, DERIVATIVE_WRAPPERS, is_transposed, scan_parts
from jaxshard._jaxpr.equations import (
    Builder,
    Guard,
    dtype,
    has_dtype,
    needed,
    rank,
    variables,
)
from jaxshard._jaxpr.traversal import nested
from jaxshard._program.program import Program
from jaxshard._rewrites.microbatches.facts import is_heavy
from jaxshard._rewrites.microbatches.loop import Trip
from jaxshard._rewrites.microbatches.rewrite import split_batch

from ..layers.caches import with_caches_stacked
from ..layers.detect import Layers, find_layers
from ..layers.forward import Forward, is_marker, trace_forward, trunk_of
from ..layers.loop import left_to_pipeline, loop_p, loops_in


class Total(NamedTuple):
    """A reduction over all microbatches, such as a gradient, and its variable after the loop."""

    var: Var
    reduction: str


@dataclass(frozen=True)
class Step:
    """A training or inference step, as three lists of equations: `before` the loop over
    microbatches, in the loop's `body`, and `after` the loop.

    The body has variables of its own. The fields `weights`, `sources`, `sinks` and `totals` map
    them to the variables outside the loop.
    """

    arguments: tuple[Var, ...]
    constants: Mapping[Var, Any]
    results: tuple[Var, ...]
    carried: Mapping[int, int]
    """Maps a result's position to an argument's, if the next step takes the result there."""
    before: Sequence[JaxprEqn]
    body: Sequence[JaxprEqn]
    after: Sequence[JaxprEqn]
    microbatches: int
    weights: Mapping[Var, Var]
    """For each input of the body that all microbatches share, its value outside the loop."""
    sources: Mapping[Var, Var]
    """For each input of the body that is data, the stack of its values in all microbatches."""
    sinks: Mapping[Var, Var]
    """For each output of the body that is kept, the stack of its values in all microbatches."""
    totals: Mapping[Var, Total]
    """For each output of the body that is one microbatch's share of a total, that total."""
    layers: Layers
    guards: Mapping[JaxprEqn, tuple[Guard, ...]]
    """Equations from a `cond` outside the loop over microbatches are inlined. This maps each of
    them to the conditions under which its branch is taken."""

    @property
    def offset(self) -> int:
        """How many leading axes `sources` and `sinks` add. One microbatch is not stacked."""
        return int(self.microbatches > 1)

    @property
    def is_training(self) -> bool:
        return any(map(is_transposed, self.body))


def read_step(program: Program, microbatches: int = 1) -> Step | Obstacle:
    """Splits `program` into the parts before, inside and after its loop over microbatches. If it
    has no such loop of its own, its batch is split into this many `microbatches`."""
    builder = Builder(CALLS | DERIVATIVE_WRAPPERS | {"cond"})
    arguments = [Var(aval) for aval in program.jaxpr.in_avals]
    is_looped, is_training = has_loop(program), takes_gradient(program)
    if not (is_looped or is_training):
        with program.tracing():
            program = replace(program, jaxpr=with_caches_stacked(program.jaxpr))
    if is_looped:
        _check_loops(program)
        results = builder.splice(program.jaxpr, arguments)
    elif microbatches > 1 or is_training:
        with program.tracing():
            looped = split_batch(program, microbatches, left_to_pipeline)
        if isinstance(looped, Obstacle):
            return looped
        results = builder.splice(looped, arguments)
    else:
        results = builder.call(_as_one_microbatch(program), *arguments)
    returned = builder.distinct(results)
    (loop,) = [each for each in builder.equations if each.primitive is loop_p]
    builder.equations.remove(loop)
    operands = variables(
        x if isinstance(x, Var) else builder.call(jnp.copy, x)[0] for x in loop.invars
    )

    trip, count = loop.params["trip"], loop.params["count"]
    shared, kept = trip.inputs[: len(trip.names)], trip.outputs[: trip.kept_count]
    earlier = needed(builder.equations, operands)
    is_earlier, given, made = set(earlier), iter(operands), iter(loop.outvars)
    return Step(
        arguments=tuple(arguments),
        constants=builder.constants,
        results=tuple(returned),
        carried=program.carried,
        before=earlier,
        body=trip.equations,
        after=[equation for equation in builder.equations if equation not in is_earlier],
        microbatches=count,
        weights={var: next(given) for var in shared},
        sources={var: next(given) for var in trip.inputs[len(shared) :]},
        sinks={var: next(made) for var in variables(kept)},
        totals=dict(zip(trip.outputs[len(kept) :], map(Total, made, trip.reductions))),
        layers=_layers_of(trip),
        guards=builder.guards,
    )


def has_loop(program: Program) -> bool:
    """Whether `program`, traced for a pipeline, has a loop over microbatches."""
    return loops_in(*program.jaxpr.eqns) > 0


def takes_gradient(program: Program) -> bool:
    """Whether `program` has a backward pass outside any loop over microbatches."""
    return any(map(is_transposed, nested(*program.jaxpr.eqns)))


def backward_of(equations: Sequence[JaxprEqn]) -> dict[JaxprEqn, None]:
    """Returns, in order, the equations of the backward pass and all that read from it."""
    found, made = dict[JaxprEqn, None](), set[Var]()
    for equation in equations:
        if is_transposed(equation) or not made.isdisjoint(variables(equation.invars)):
            found[equation] = None
            made.update(equation.outvars)
    return found


def _layers_of(trip: Trip) -> Layers:
    """Finds the layers of a differentiated `trip`.

    They are found among the ops that the undifferentiated function has too. An op that only makes a
    residual joins the op before it. A scan of the backward pass joins the scan that it reads from.
    """
    backward, count = backward_of(trip.equations), len(trip.names)
    forward = [equation for equation in trip.equations if equation not in backward]
    landmarks = (each for each in forward if is_heavy(each) or is_marker(each))
    roots = [*trip.outputs, *(var for each in landmarks for var in each.outvars)]
    shared, data = tuple(trip.inputs[:count]), tuple(trip.inputs[count:])
    names = {var: name for var, name in zip(shared, trip.names) if name}
    primal = tuple(needed(forward, roots, keep_effects=True))
    layers = find_layers(Forward(primal, shared, data, (), names))

    of, latest = dict(layers.of), 0
    for equation in trunk_of(forward, shared, data):
        latest = of.setdefault(equation, latest)
    scanned = {
        var: scan
        for scan in filter(layers.scans.__contains__, forward)
        for var in variables([*scan.invars[scan_parts(scan).stacks], *scan.outvars])
    }
    scans = set(layers.scans)
    for scan in (each for each in backward if each.primitive.name == "scan"):
        twins = (
            scanned[v] for v in variables(scan.invars[scan_parts(scan).stacks]) if v in scanned
        )
        for twin, _ in Counter(twins).most_common(1):
            if twin.params["length"] == scan.params["length"]:
                of[scan] = of[twin]
                scans.add(scan)
    return replace(layers, of=of, scans=frozenset(scans))


def _check_loops(program: Program) -> None:
    """Raises unless `program` has one loop over microbatches, outside all control flow."""
    flat = Builder()
    flat.splice(program.jaxpr, [Var(aval) for aval in program.jaxpr.in_avals])
    holders = [equation for equation in flat.equations if loops_in(equation)]
    if holders[0].primitive is not loop_p:
        raise PlanError(
            f"{program.name} calls jaxshard.value_and_grad inside a {holders[0].primitive.name}, "
            "where it cannot be pipelined. Call it directly in the step, and loop in Python."
        )
    if (count := loops_in(*holders)) > 1:
        raise PlanError(
            f"{program.name} calls jaxshard.value_and_grad or microbatched {count} times, and a "
            "pipeline has one such loop. Give each a function of its own."
        )


def _as_one_microbatch(program: Program) -> Callable[..., Any]:
    """Wraps `program` in a loop over microbatches that has one trip. The argument with the most
    matrices is taken to hold the weights. Closed-over arrays count as weights too."""
    roots = [leaf.path.partition(".")[0] for leaf in program.arguments]
    jaxpr = program.jaxpr.jaxpr
    matrices = Counter(root for root, var in zip(roots, jaxpr.invars) if _is_matrix(var))
    heaviest = None
    if matrices and len(set(roots)) > 1:
        ((root, most),) = matrices.most_common(1)
        # A lone matrix is the batch, if the function closes over other matrices.
        if most > 1 or not any(map(_is_matrix, jaxpr.constvars)):
            heaviest = root
    order = sorted(range(len(roots)), key=lambda position: roots[position] != heaviest)
    count = sum(root == heaviest for root in roots)

    def function(weights: Sequence[Any], data: Sequence[Any]) -> list[Any]:
        given = dict(zip(order, (*weights, *data)))
        return jaxpr_as_fun(program.jaxpr)(*map(given.get, range(len(order))))

    def looped(*leaves: Any) -> Any:
        ordered, names = [leaves[i] for i in order], [program.arguments[i].path for i in order]
        forward, weights = trace_forward(function, ordered[:count], ordered[count:], names)
        return loop_p.bind(*weights, *ordered[count:], trip=forward.as_trip(0), count=1)

    return looped


def _is_matrix(var: Var) -> bool:
    """Whether `var` may be a matrix of weights, which may be quantized to small integers."""
    is_quantized = has_dtype(var, jnp.integer) and dtype(var).itemsize == 1
    return rank(var) > 1 and (has_dtype(var, jnp.inexact) or is_quantized)
