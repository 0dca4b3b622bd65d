"""Gives each equation of a loop's body to a layer, in the forward pass and in the backward pass.

The forward pass is divided by `layers/detect.py`. Nothing marks the layers of the backward pass, so
each of its equations is placed by what it reads. It goes to the layer whose weights or residuals it
reads, but never to a later layer than its cotangents come from:

    forward     layer 1 ─► layer 2 ─► layer 3
                   │          │          │        residuals
    backward    layer 1 ◄─ layer 2 ◄─ layer 3

Any such assignment gives the right results, since arrays are sent wherever they are read. A good
one sends little, and gives identical layers identical equations.

Some equations belong to no layer, such as attention masks and the casts of weights. This *side
work* is repeated in each layer that needs it.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from scipy.cluster.hierarchy import DisjointSet

from jaxshard._jaxpr.equations import (
    downstream,
    free_variables,
    has_dtype,
    producers,
    size,
    variables,
)
from jaxshard._rewrites.microbatches.facts import is_heavy

from ..layers.forward import origins_of, trunk_of
from .step import Step, backward_of
from .tied_weights import with_sums_deferred

Owners = dict[JaxprEqn, int]
"""The layer of each equation that runs only once."""
Near = defaultdict[Var, frozenset[int]]
"""For each value, the layers in which it is at hand."""


class Slice(NamedTuple):
    """One layer's equations, with the side work that they need."""

    forward: list[JaxprEqn]
    backward: list[JaxprEqn]
    inputs: list[Var]
    outputs: list[Var]
    """The values that another layer reads, or that leave the loop."""


def slice_layers(step: Step) -> tuple[Step, list[Slice]]:
    """Returns each layer of the loop's body. Also returns `step`, with the sums of gradients from
    several layers moved after the loop."""
    backward = backward_of(step.body)
    forward = [equation for equation in step.body if equation not in backward]
    owners = _forward_owners(step, forward)
    near = _near(step, forward, owners)
    owners |= _backward_owners(step, backward, owners, near)
    owners |= _before_their_readers(forward, owners)
    step, owners = with_sums_deferred(step, owners)
    makers, last = producers(step.body), len(step.layers.names) - 1
    for var in *step.sinks, *step.totals:
        owners.setdefault(makers[var], min(near[var], default=last))

    order = {equation: position for position, equation in enumerate(step.body)}
    members: list[set[JaxprEqn]] = [set() for _ in step.layers.names]
    for equation in filter(owners.__contains__, step.body):
        pending, own = [equation], members[owners[equation]]
        while pending:
            own.add(current := pending.pop())
            earlier = (makers[var] for var in variables(current.invars) if var in makers)
            pending += [e for e in earlier if e not in owners and e not in own]
    lists = [sorted(own, key=lambda each: (each in backward, order[each])) for own in members]
    inputs = list(map(free_variables, lists))
    wanted = {*step.sinks, *step.totals, *itertools.chain(*inputs)}
    return step, [
        Slice(
            [equation for equation in own if equation not in backward],
            [equation for equation in own if equation in backward],
            taken,
            [var for var, maker in producers(own).items() if maker in owners and var in wanted],
        )
        for own, taken in zip(lists, inputs)
    ]


def _forward_owners(step: Step, forward: Sequence[JaxprEqn]) -> Owners:
    last, owners, made_in = len(step.layers.names) - 1, Owners(), dict[Var, int]()
    for equation in trunk_of(forward, step.weights, step.sources):
        earliest = max((made_in.get(var, 0) for var in variables(equation.invars)), default=0)
        owners[equation] = max(step.layers.of.get(equation, 0), earliest)
        made_in |= dict.fromkeys(equation.outvars, owners[equation])
    side = [equation for equation in forward if equation not in owners]
    owners |= {e: last for e in side if not step.sinks.keys().isdisjoint(e.outvars)}
    owners |= _penalties(step, forward, side, owners)
    return owners | dict.fromkeys(_layer_identifiers(step, side), 0)


def _layer_identifiers(step: Step, side: Iterable[JaxprEqn]) -> list[JaxprEqn]:
    """Returns the equations among `side` that pick out one layer's own PRNG key or index.

    The input layer runs these equations. If the hidden layers ran them, each layer would differ
    from the next, and no two could share a compiled program.
    """
    weighted = downstream(step.body, (v for v in step.weights if has_dtype(v, jnp.inexact)))
    return [
        equation
        for equation in side
        if variables(equation.invars)
        and weighted.isdisjoint(equation.outvars)
        and equation.primitive.name
        in ("slice", "split", "unstack", "random_fold_in", "random_split")
        and all(size(var) <= 2 or has_dtype(var, jax.dtypes.prng_key) for var in equation.outvars)
    ]


def _penalties(
    step: Step, forward: Sequence[JaxprEqn], side: list[JaxprEqn], owners: Owners
) -> Owners:
    """Maps each equation that computes a scalar from a weight (an L2 penalty) to its layer."""
    origins = origins_of(side, step.weights)
    needed_by: dict[Var, int] = defaultdict(lambda: len(step.layers.names) - 1)
    homes = needed_by.copy()
    for equation in reversed(forward):
        layer = owners.get(equation, min((needed_by[v] for v in equation.outvars), default=0))
        for var in variables(equation.invars):
            needed_by[var] = min(needed_by[var], layer)
            for weight in origins[var] if equation in owners else ():
                homes[weight.var] = min(homes[weight.var], layer)
    penalties = {}
    for equation in side:
        weights = {weight.var for var in variables(equation.invars) for weight in origins[var]}
        if len(weights) == 1 and [size(var) for var in equation.outvars] == [1]:
            penalties[equation] = min(homes[weights.pop()], needed_by[equation.outvars[0]])
    return penalties


def _near(step: Step, forward: Sequence[JaxprEqn], owners: Owners) -> Near:
    """Finds the layers that make or read each value of the forward pass. A weight's gradient is
    near the layers that read the weight. The two meet outside the loop, in ops of their size."""
    near: Near = defaultdict(frozenset)
    for equation in reversed(forward):
        layers = frozenset[int]().union(*(near[var] for var in equation.outvars))
        layers = frozenset([owners[equation]]) if equation in owners else layers
        for var in *variables(equation.invars), *equation.outvars:
            near[var] |= layers

    alike, links = DisjointSet(), [*step.weights.items()]
    links += [(share, total.var) for share, total in step.totals.items()]
    links += [(step.results[r], step.arguments[a]) for r, a in step.carried.items()]
    for equation in *step.before, *step.after:
        links += itertools.product(variables(equation.invars), equation.outvars)
    for first, second in links:
        alike.add(first)
        alike.add(second)
        if size(first) == size(second) > 1:
            alike.merge(first, second)
    by_root: Near = defaultdict(frozenset)
    for weight in step.weights:
        by_root[alike[weight]] |= near[weight]
    for share in step.totals:
        near[share] |= by_root[alike[share]]
    return near


def _backward_owners(
    step: Step, backward: Mapping[JaxprEqn, None], forward: Owners, near: Near
) -> Owners:
    """Places the backward pass. An op that reads nothing from the forward pass goes with the op
    that takes its result, unless it adds cotangents: their sum is less to send than they are."""
    last, trunk = len(step.layers.names) - 1, set(producers(forward))
    owners, bounds, floating = Owners(), dict[Var, int](), set[JaxprEqn]()
    for equation in (each for each in step.body if each not in forward):
        operands = variables(equation.invars)
        layers = _common([near[var] for var in (*operands, *equation.outvars)])
        is_side = trunk.isdisjoint(operands) and not (equation in backward and is_heavy(equation))
        if is_side and not equation.effects:
            near |= {var: layers for var in equation.outvars if not near[var]}
            continue
        if equation in step.layers.of:
            layers = frozenset([step.layers.of[equation]])
        bound = min((bounds[var] for var in operands if var in bounds), default=last)
        owners[equation] = max((layer for layer in layers if layer <= bound), default=bound)
        if not layers and equation.primitive.name != "add_any":
            floating.add(equation)
        trunk.update(equation.outvars)
        bounds |= dict.fromkeys(equation.outvars, owners[equation])

    read_by: dict[Var, int] = {}
    for equation in reversed(owners):
        if equation in floating:
            layers_of_readers = (read_by[var] for var in equation.outvars if var in read_by)
            owners[equation] = max(layers_of_readers, default=owners[equation])
        for var in variables(equation.invars):
            read_by[var] = max(read_by.get(var, 0), owners[equation])
    return owners


def _before_their_readers(forward: Sequence[JaxprEqn], owners: Owners) -> Owners:
    """Moves each equation of the forward pass to the first layer that reads its result, if its
    owner is later. That happens when several layers use one scalar, such as a weight's norm."""
    first_reader, moved = defaultdict[Var, int](lambda: sys.maxsize), Owners()
    for equation in reversed(forward):
        layer = min((first_reader[var] for var in equation.outvars), default=sys.maxsize)
        if equation in owners:
            layer = moved[equation] = min(layer, owners[equation])
        for var in variables(equation.invars):
            first_reader[var] = min(first_reader[var], layer)
    return moved


def _common(choices: Iterable[frozenset[int]]) -> frozenset[int]:
    """The layers that are in every nonempty set of `choices`, or failing that in any."""
    sets = [each for each in choices if each] or [frozenset()]
    return frozenset.intersection(*sets) or frozenset.union(*sets)
