"""Splits a whole step into routine calls: before, inside and after the loop over microbatches.

The work outside the loop, such as the optimizer's, is divided among the layers too. An op goes to
the layer that holds its arrays. Scalars that several layers share, such as the global norm, go to
the output layer. This work runs in rounds. In each round, every layer runs one routine (a small
program). Between rounds, layers exchange values. Every op runs in the last round that it can, so
that one routine both reads and writes a layer's state.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._jaxpr.equations import (
    Atom,
    Builder,
    as_jaxpr,
    downstream,
    dtype,
    free_variables,
    needed,
    producers,
    rank,
    renamed,
    size,
    variables,
)
from jaxshard._program.annotations import Rewrites
from jaxshard._program.program import Program
from jaxshard._rewrites.chunking import in_chunks
from jaxshard._rewrites.microbatches.loop import empty_total
from jaxshard._rewrites.remat.candidates import Candidates

from ..layers.recompute import Recompute
from .owners import Slice, slice_layers
from .passes import LayerPasses, Passes
from .routine import RoutineCall, Routines
from .step import Step, backward_of
from .unstack import LeafVariables, Unstacked, unstack


def _assign_layers(
    before: Sequence[JaxprEqn], after: Sequence[JaxprEqn], seeds: Mapping[Var, int], last: int
) -> tuple[dict[JaxprEqn, int], dict[Var, int]]:
    """Assigns the work `before` and `after` the loop over microbatches to layers. Returns two maps:
    each equation's layer, and the layer that holds each variable.

    `seeds` gives the layers of the variables that the loop reads or writes. Anything that is
    connected to no layer goes to the layer `last`.
    """
    layer_of, homes = dict[JaxprEqn, int](), dict(seeds)
    taken = {equation: _arrays(equation.invars) for equation in after}
    for equation in reversed(before):
        layer = layer_of[equation] = min(homes.get(var, last) for var in equation.outvars)
        homes |= dict.fromkeys(equation.outvars, layer)
        homes |= {var: min(homes.get(var, last), layer) for var in variables(equation.invars)}

    def place(equation: JaxprEqn, layer: int) -> None:
        layer_of[equation] = layer
        homes.update(dict.fromkeys(equation.outvars, layer))
        homes.update({v: layer for v in taken[equation] if v not in homes})

    def follow_operands() -> None:
        for equation in (equation for equation in after if equation not in layer_of):
            if placed := [var for var in taken[equation] if var in homes]:
                # A weight that several layers share lives with the first of them.
                place(equation, homes[max(placed, key=lambda var: (size(var), -homes[var]))])
                continue
            operands, is_scalar = variables(equation.invars), not taken[equation]
            if is_scalar and not _arrays(equation.outvars) and all(v in homes for v in operands):
                layers = {homes[var] for var in operands}
                place(equation, layers.pop() if len(layers) == 1 else last)

    follow_operands()
    for equation in reversed(after):
        if equation in layer_of:
            place(equation, layer_of[equation])
        elif wanted := [homes[var] for var in _arrays(equation.outvars) if var in homes]:
            place(equation, wanted[0])
    follow_operands()
    for equation in after:
        place(equation, layer_of.get(equation, last))
        homes.update({var: last for var in variables(equation.invars) if var not in homes})
    return layer_of, homes


def _outer_calls(
    name: str,
    equations: Sequence[JaxprEqn],
    layer_of: Mapping[JaxprEqn, int],
    wanted: Collection[Var],
    donors: Mapping[Var, Var],
    routines: Routines,
    layer_names: Sequence[str],
) -> list[RoutineCall]:
    """Groups `equations`, which are outside the loop over microbatches, into `RoutineCall`s. Each
    layer gets one call in each round (see `_rounds`). Returns the calls in order.

    `wanted` are the values needed afterwards. `donors` has, for some results, the donated argument
    that the result may overwrite.
    """
    rounds = _rounds(equations, layer_of)
    ordered = sorted(equations, key=lambda equation: (rounds[equation], layer_of[equation]))
    groups = [list(g) for _, g in itertools.groupby(ordered, lambda e: (rounds[e], layer_of[e]))]
    calls, read_later = [], set(wanted)
    for group in reversed(groups):
        inputs, layer = free_variables(group), layer_of[group[0]]
        outputs = [var for var in producers(group) if var in read_later]
        in_place = {
            position: inputs.index(donor)
            for position, var in enumerate(outputs)
            if (donor := donors.get(var)) in inputs and donor not in read_later
        }
        calls.append(routines.call(f"{layer_names[layer]} {name}", layer, group, outputs, in_place))
        read_later.update(inputs)
    return calls[::-1]


def _rounds(equations: Sequence[JaxprEqn], layer_of: Mapping[JaxprEqn, int]) -> dict[JaxprEqn, int]:
    """Returns the latest round in which each equation can run, if layers exchange values only
    between rounds. The last round is 0, and earlier rounds are negative."""
    readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
    rounds: dict[JaxprEqn, int] = {}
    for equation in reversed(equations):
        later = (reader for var in equation.outvars for reader in readers[var])
        delays = (rounds[reader] - (layer_of[reader] != layer_of[equation]) for reader in later)
        rounds[equation] = min(delays, default=0)
        for var in variables(equation.invars):
            readers[var].append(equation)
    return rounds


def _arrays(atoms: Iterable[Atom]) -> list[Var]:
    return [var for var in variables(atoms) if size(var) > 1]


@dataclass(frozen=True)
class SplitStep:
    """A training or inference step, as calls of small programs that each belong to one layer.

    The calls name their arrays by jaxpr variables. A variable that is made inside the loop over
    microbatches stands for one array in each microbatch.
    """

    layer_names: tuple[str, ...]
    forced_cuts: tuple[int, ...]
    microbatches: int
    is_training: bool
    has_narrow_gradients: bool
    """Whether some gradients have a narrower dtype than the totals that they are added to."""
    before: tuple[RoutineCall, ...]
    after: tuple[RoutineCall, ...]
    arguments: tuple[LeafVariables, ...]
    results: tuple[LeafVariables, ...]
    carried: Mapping[Var, Var]
    """For each result that the next step takes as an argument, the variable of that argument."""
    index: Var
    """The number of the microbatch, which a call inside the loop may read."""
    data: frozenset[Var]
    """The arrays that hold the inputs and the kept outputs of all the microbatches."""
    homes: Mapping[Var, int]
    """For each variable outside the loop over microbatches, the layer that holds it."""
    paths: Mapping[Var, str]
    """The pytree path of each argument variable, such as `params.w[3]` for one row of a stack."""
    joined: tuple[JaxprEqn, ...]
    """The equations that cannot run layer by layer, and so need a whole stack of layers at once."""
    rewrites: Rewrites
    """The microbatches into which jaxshard split the batch, the chunks of the logits, and how
    gradients are accumulated."""
    _constants: Mapping[Var, Any]
    _layers: LayerPasses

    def passes(self, layer: int, recompute: Recompute, splits_backward: bool) -> Passes:
        """Returns the calls that run the forward and backward passes of `layer`. With
        `splits_backward`, the weights' gradients are computed in a third call."""
        return self._layers.passes(layer, recompute, splits_backward)

    def residuals(self, layer: int) -> Candidates:
        """Returns the values that `layer` could keep for its backward pass, or recompute."""
        return self._layers.residuals(layer)

    @property
    def constants(self) -> dict[Var, Any]:
        return {**self._constants, **self._layers.constants}

    @property
    def hidden_count(self) -> int:
        return len(self.layer_names) - 2


class LayeredStep(NamedTuple):
    """A step whose stacks are taken apart, with each layer's share of the loop's body."""

    unstacked: Unstacked
    slices: Sequence[Slice]


def by_layer(whole: Step) -> LayeredStep:
    """Does the part of `split_step` that does not depend on how gradients are accumulated."""
    unstacked = unstack(whole)
    step, slices = slice_layers(unstacked.step)
    return LayeredStep(unstacked._replace(step=step), slices)


def with_output_in_chunks(layered: LayeredStep, count: int) -> LayeredStep | None:
    """Computes the output layer's largest temporary, usually the logits, in `count` chunks. Returns
    `None` if that cannot be done.

    The loop over the chunks goes through the loss and back, so it belongs to the backward pass.
    """
    *others, own = layered.slices
    chunked = in_chunks(as_jaxpr([*own.forward, *own.backward], own.inputs, own.outputs), count)
    if isinstance(chunked, Obstacle) or chunked.consts:
        return None
    builder = Builder(inlined=())
    for var, result in zip(own.outputs, builder.splice(chunked, own.inputs)):
        builder.define(var, jnp.copy, result)
    loops = (each for each in builder.equations if each.primitive.name == "scan")
    late = downstream(builder.equations, producers([*loops, *backward_of(builder.equations)]))
    forward, backward = list[JaxprEqn](), list[JaxprEqn]()
    for equation in builder.equations:
        is_backward = own.backward and not late.isdisjoint(equation.outvars)
        (backward if is_backward else forward).append(equation)
    return layered._replace(slices=[*others, own._replace(forward=forward, backward=backward)])


def split_step(layered: LayeredStep, program: Program, rewrites: Rewrites) -> SplitStep:
    """Splits a step into small programs that each belong to one layer. `layered` comes from
    `by_layer`, for the microbatches and the chunks in `rewrites`."""
    (step, arguments, results, joined), slices = layered
    routines, names = Routines(), step.layers.names
    donated = {v for leaf, p in zip(program.arguments, arguments) if leaf.donated for v in p.vars}
    states = [(step.results[r], step.arguments[a]) for r, a in step.carried.items()]
    donors = {result: argument for result, argument in states if argument in donated}
    layers = LayerPasses(step, slices, routines, rewrites, donors)
    seeds: dict[Var, int] = {}
    for layer, own in reversed(list(enumerate(slices))):
        ports = filter(layers.outside.__contains__, (*own.inputs, *own.outputs))
        seeds |= dict.fromkeys(renamed(ports, layers.outside), layer)

    zeros, sums, totals = _totals(step, layers.filled)
    after = [*sums, *(e.replace(invars=renamed(e.invars, totals)) for e in step.after)]
    returned = renamed(step.results, totals)
    after = needed(after, returned, keep_effects=True)
    wanted = {*seeds, *free_variables(after, returned)}
    before = needed([*step.before, *zeros], wanted, keep_effects=True)
    layer_of, homes = _assign_layers(before, after, seeds, len(names) - 1)

    carried = {totals.get(result, result): argument for result, argument in states}
    donors = {totals.get(result, result): argument for result, argument in donors.items()}
    calls = functools.partial(_outer_calls, routines=routines, layer_names=names)
    return SplitStep(
        layer_names=names,
        forced_cuts=step.layers.forced_cuts,
        microbatches=step.microbatches,
        is_training=step.is_training,
        has_narrow_gradients=any(dtype(v) != dtype(layers.filled.get(v, v)) for v in step.totals),
        before=tuple(calls("preparation", before, layer_of, wanted, {})),
        after=tuple(calls("update", after, layer_of, set(returned), donors)),
        arguments=arguments,
        results=tuple(p._replace(vars=tuple(renamed(p.vars, totals))) for p in results),
        carried=carried,
        index=layers.index,
        data=frozenset((*step.sources.values(), *step.sinks.values())),
        homes=dict.fromkeys((*step.arguments, *step.constants), len(names) - 1) | homes,
        paths={
            var: path
            for leaf, pieces in zip(program.arguments, arguments)
            for var, path in zip(pieces.vars, pieces.paths(leaf.path))
        },
        joined=joined,
        rewrites=rewrites,
        _constants=step.constants,
        _layers=layers,
    )


def _totals(
    step: Step, filled: Mapping[Var, Var]
) -> tuple[Sequence[JaxprEqn], Sequence[JaxprEqn], dict[Var, Any]]:
    """Sets up the arrays that the loop fills, and returns three things.

    The first is the equations that start those arrays. The second is the equations that add up any
    partial sums after the loop. The third maps each total to the variable that replaces it.
    """
    starts, sums, finished = Builder(), Builder(), {}
    for output, var in filled.items():
        total = step.totals.get(output)
        starts.define(var, _empty(total and total.reduction, var.aval))
        if total is not None:
            is_in_parts = rank(var) > rank(output)
            finished[total.var] = sums.apply_alike(None, _sum_of_parts, var) if is_in_parts else var
    return starts.equations, sums.equations, finished


def _sum_of_parts(parts: jax.Array) -> jax.Array:
    return parts.sum(0)


@functools.lru_cache(maxsize=256)
def _empty(reduction: str | None, kind: Any) -> Callable[[], jax.Array]:
    """A function that makes an empty total, or a stack of zeros if there is no `reduction`."""
    if reduction is None:
        return lambda: jnp.copy(jax.lax.full(kind.shape, 0, kind.dtype))
    return lambda: jnp.copy(empty_total(reduction, kind))
