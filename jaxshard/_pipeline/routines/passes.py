"""Makes separate programs of each layer's forward pass, backward pass and weights' gradients.

A layer's equations are read once, forward and backward together. Each pass is then the part of that
trace that computes the pass's results, starting from the values that earlier passes have kept. What
a layer recomputes is just a set of values that its forward pass does not keep.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, unmapped_aval

from jaxshard._jaxpr.blocks import Block
from jaxshard._jaxpr.compat import CALLS, DERIVATIVE_WRAPPERS
from jaxshard._jaxpr.equations import (
    Builder,
    as_jaxpr,
    downstream,
    dtype,
    free_variables,
    needed,
    operands_of,
    producers,
    rank,
    renamed,
    variables,
)
from jaxshard._jaxpr.fingerprint import fingerprint
from jaxshard._program.annotations import Rewrites
from jaxshard._rewrites.microbatches.loop import accumulated, total_type
from jaxshard._rewrites.partial_sums import in_parts
from jaxshard._rewrites.remat.candidates import Candidates, is_repeatable
from jaxshard._rewrites.wide_products import widened

from ..layers.recompute import Recompute, is_product_with_weights
from ..tasks import Phase
from .owners import Slice
from .remat import layer_residuals
from .routine import RoutineCall, Routines
from .step import Step

_TURN = "jaxshard.turn"
"""The name of a dummy equation that marks where the forward pass ends in a layer's trace."""
_VIEWS = ("broadcast_in_dim", "reshape", "transpose", "squeeze", "copy", "name")

Passes = dict[Phase, RoutineCall]
"""The program that a layer calls in each `Phase`: forward, backward, and the weights' gradients if
a schedule computes those separately. A phase with nothing to do is left out."""


@dataclass(frozen=True, eq=False)
class _Trace(Block):
    """A layer's forward and backward passes, with their calls inlined.

    Its inputs are the layer's, then the microbatch's number, and then the arrays that it fills: its
    running totals, and the stacks of its kept outputs. It reads data from the stack of all the
    microbatches, and returns the new values of the arrays that it fills.
    """

    activations: list[Var]
    """The inputs that differ between microbatches."""
    filled: dict[Var, Var]
    """Maps the new value of each array that the layer fills to its old value."""

    @functools.cached_property
    def turn(self) -> int:
        """The index of the equation at which the forward pass ends and the backward pass starts."""
        return _turn_of(self.equations)

    @functools.cached_property
    def residuals(self) -> Candidates:
        forward, backward = self.equations[: self.turn], self.equations[self.turn :]
        read = set(operands_of(forward))
        return layer_residuals(forward, backward, [var for var in self.activations if var in read])

    def dropped(self, recompute: Recompute) -> set[Var]:
        """The values of the forward pass that the backward pass computes again."""
        if recompute == "none":
            return set()
        if not isinstance(recompute, str):
            return {self.residuals.candidates[number].var for number in recompute}
        return {
            var
            for equation in self.equations[: self.turn]
            if is_repeatable(equation)
            if recompute == "full"
            or not is_product_with_weights(equation.primitive, **equation.params)
            for var in equation.outvars
        }


class LayerPasses:
    """Makes the forward and backward `Routine`s of a step's layers, on demand."""

    def __init__(
        self,
        step: Step,
        slices: Sequence[Slice],
        routines: Routines,
        rewrites: Rewrites,
        donors: Mapping[Var, Var],
    ) -> None:
        """`rewrites` says how gradients are accumulated: in how many partial sums, and whether by
        wide products. `donors` has, for some results of the step, the argument that the result may
        overwrite."""
        self._step, self._slices, self._routines = step, slices, routines
        self._rewrites, partial_sums = rewrites, rewrites.partial_sums
        self.index = Var(jnp.int32(0).aval)
        """The number of the microbatch."""
        self.filled = dict(step.sinks if step.offset else {})
        """Maps some outputs of the body to the arrays that they are added to or written into."""
        for own in slices:
            gradients = producers(own.backward)
            for share in filter(step.totals.__contains__, own.outputs):
                kind = total_type(share.aval)
                is_summed = share in gradients and step.totals[share].reduction == "reduce_sum"
                is_in_parts = partial_sums > 1 and is_summed
                self.filled[share] = Var(
                    unmapped_aval(partial_sums, 0, kind) if is_in_parts else kind
                )
        self.outside = {**step.weights, **step.sources, **step.sinks, **self.filled}
        """Maps each input and output of the body to its array outside the loop."""
        self.constants: dict[Var, Any] = {}
        """The new constants that appeared when the layers' calls were inlined."""
        readers = Counter(renamed((var for own in slices for var in own.inputs), self.outside))
        readers.update(free_variables(step.after, step.results))
        self._donors = {new: old for new, old in donors.items() if readers[old] == 1}
        self._keys = list(map(self._key, slices))
        self._templates: dict[Hashable, Passes] = {}
        self._traces: dict[Hashable, _Trace] = {}
        self.passes = functools.cache(self._passes)

    def residuals(self, layer: int) -> Candidates:
        """Returns the values that `layer` could keep or recompute. Identical layers share them."""
        return self._trace(layer).residuals

    def _passes(self, layer: int, recompute: Recompute, splits_backward: bool) -> Passes:
        """Returns the layer's `RoutineCall` for each `Phase`, on the layer's own variables. With
        `splits_backward`, the weights' gradients are computed in a phase of their own."""
        own, trace = self._slices[layer], self._trace(layer)
        if (key := (trace, recompute, splits_backward)) not in self._templates:
            self._templates[key] = self._template(layer, recompute, splits_backward)
        filled = filter(self.filled.__contains__, own.outputs)
        outside = renamed([*own.inputs, self.index, *filled, *own.outputs], self.outside)
        names = dict(zip(variables([*trace.inputs, *trace.outputs]), outside, strict=True))
        for call in self._templates[key].values():
            names |= {var: Var(var.aval) for var in call.outputs if var not in names}
        return {
            phase: RoutineCall(
                routine, layer, tuple(renamed(inputs, names)), tuple(renamed(made, names))
            )
            for phase, (routine, _, inputs, made) in self._templates[key].items()
        }

    def _key(self, own: Slice) -> Hashable:
        """Returns a key that is equal for two layers only if they can run the same programs."""
        step = self._step
        taken = tuple((var in step.weights, var in step.sources) for var in own.inputs)
        reductions = (step.totals[var].reduction for var in own.outputs if var in step.totals)
        made = *((var in step.sinks, var in step.totals) for var in own.outputs), *reductions
        form = fingerprint(own.inputs, [*own.forward, *own.backward], own.outputs)
        return form, len(own.forward), taken, made, *self._overwritten(own).items()

    def _overwritten(self, own: Slice) -> dict[int, int]:
        """Maps outputs of a layer to the inputs that they overwrite, by their positions. With one
        microbatch and no backward pass, a layer can update its row of a cache in place."""
        if self._step.offset or own.backward:
            return {}
        inputs, outputs = (renamed(side, self.outside) for side in (own.inputs, own.outputs))
        donors = enumerate(map(self._donors.get, outputs))
        return {position: inputs.index(old) for position, old in donors if old in inputs}

    def _trace(self, layer: int) -> _Trace:
        if (key := self._keys[layer]) not in self._traces:
            self._traces[key] = self._new_trace(self._slices[layer])
        return self._traces[key]

    def _new_trace(self, own: Slice) -> _Trace:
        step, index, forward = self._step, Var(self.index.aval), _inlining_builder()
        inputs = [Var(self.outside.get(var, var).aval) for var in own.inputs]
        operands = [
            forward.apply(None, _row, new, index) if rank(new) > rank(old) else new
            for new, old in zip(inputs, own.inputs)
        ]
        results = forward.splice(self._flat(own), operands)
        self.constants |= forward.constants
        turn, backward = _turn_of(forward.equations), Builder()
        forward.equations, backward.equations = forward.equations[:turn], forward.equations[turn:]

        # Each output is finished in the pass that makes it, so that no pass waits for a later one.
        late, early = producers(own.backward), producers(forward.equations)
        outputs, filled, taken = [], {}, {*inputs, *forward.constants}
        for var, result in zip(own.outputs, results):
            builder = backward if var in late else forward
            if var in self.filled:
                old = Var(self.filled[var].aval)
                if var in step.totals:
                    add = functools.partial(accumulated, step.totals[var].reduction)
                    result = builder.apply(None, add, old, result)
                else:
                    result = builder.apply(None, _with_row, old, result, index)
                filled[variables([result])[0]] = old
            outputs += builder.distinct([result], taken.union(early) if var in late else taken)
            taken.add(outputs[-1])
        is_shared = step.weights.keys() | (step.sources if step.offset else ())
        activations = [new for new, old in zip(inputs, own.inputs) if old not in is_shared]
        equations = [*forward.equations, *backward.equations]
        inputs = [*inputs, index, *filled.values()]
        trace = _Trace(inputs, equations, outputs, [*activations, index], filled)
        if not self._rewrites.widens_products:
            return trace
        adds = (each for each in backward.equations if not filled.keys().isdisjoint(each.outvars))
        return widened(trace, operands_of(adds))

    def _flat(self, own: Slice) -> ClosedJaxpr:
        """Returns both passes of a layer as one jaxpr, with a marker between them. Its gradients
        are in partial sums if their totals are."""
        marker, flat = Builder(), _inlining_builder()
        marker.call(lambda: checkpoint_name(0, _TURN))
        equations = [*own.forward, *marker.equations, *own.backward]
        results = flat.splice(as_jaxpr(equations, own.inputs, own.outputs), own.inputs)
        whole = Block(own.inputs, flat.equations, results, constants=flat.constants).jaxpr()
        shares = ((i, var) for i, var in enumerate(own.outputs) if var in self._step.totals)
        parted = [position for position, var in shares if rank(self.filled[var]) > rank(var)]
        return in_parts(whole, parted, self._rewrites.partial_sums) if parted else whole

    def _template(self, layer: int, recompute: Recompute, splits: bool) -> Passes:
        """Returns the `Passes` of a layer on the variables of its trace. Identical layers reuse
        this result, and substitute their own variables."""
        trace = self._trace(layer)
        early, results = producers(trace.equations[: trace.turn]), variables(trace.outputs)
        overwritten = self._overwritten(self._slices[layer]).items()
        donors = trace.filled | {results[new]: trace.inputs[old] for new, old in overwritten}

        def phase_of(result: Var) -> Phase:
            is_put_off = splits and result in trace.filled
            return Phase.FORWARD if result in early else Phase(Phase.BACKWARD + is_put_off)

        wanted = [[var for var in results if phase_of(var) is each] for each in Phase][: 2 + splits]
        varying = {*trace.activations, *trace.filled.values()}
        parts = _phases(trace, wanted, varying, trace.dropped(recompute))
        taken = [free_variables(part) for part in parts]
        passes = {}
        for phase, part, reads, results_of_phase in zip(Phase, parts, taken, wanted):
            later = {var for variables_read in taken[phase + 1 :] for var in variables_read}
            kept = (var for var in producers(part) if var in later)
            made = list(dict.fromkeys((*results_of_phase, *kept)))
            olds = enumerate(map(donors.get, made))
            in_place = {position: reads.index(old) for position, old in olds if old in reads}
            name = f"{self._step.layers.names[layer]} {phase.name.lower()}"
            if part:
                passes[phase] = self._routines.call(name, layer, part, made, in_place)
        return passes


def _turn_of(equations: Sequence[JaxprEqn]) -> int:
    return next(i for i, each in enumerate(equations) if each.params.get("name") == _TURN)


def _row(stack: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _with_row(stack: Any, row: Any, index: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, row, index, 0, allow_negative_indices=False)


def _inlining_builder() -> Builder:
    return Builder(CALLS | DERIVATIVE_WRAPPERS | {"scan"})


def _phases(
    trace: _Trace, wanted: list[list[Var]], varying: set[Var], dropped: set[Var]
) -> list[list[JaxprEqn]]:
    """Returns a layer's equations for each `Phase`, given the results that are `wanted` from each.

    A phase keeps the values that later phases need. Three kinds are computed again instead:

    - values that depend on none of the `varying` inputs, and so are the same for all microbatches;
    - the `dropped` values of the forward pass;
    - cheap views such as reshapes, except in the forward pass when `dropped` is not empty.
    """
    equations, turn = trace.equations, trace.turn
    varying, kept, parts, done = downstream(equations, varying), set[Var](), [], set[JaxprEqn]()
    for phase, results in enumerate(wanted):
        scope = equations[:turn] if phase == Phase.FORWARD else equations
        effects = [e for e in scope if e.effects and e not in done]
        reads = [*results, *operands_of(effects)]
        chosen = {*effects, *needed(equations, reads, kept)}
        parts.append([equation for equation in equations if equation in chosen])
        done |= chosen
        is_chosen = bool(dropped) and phase == Phase.FORWARD
        for equation in parts[-1]:
            is_free_view = _is_view(equation) and not is_chosen
            is_cheap = varying.isdisjoint(equation.outvars) or is_free_view
            if not (is_cheap and is_repeatable(equation)):
                kept.update(var for var in equation.outvars if not (is_chosen and var in dropped))
        kept.update(var for var in results if var not in dropped)
    return parts


def _is_view(equation: JaxprEqn) -> bool:
    """Whether `equation` only rearranges or widens its operand, and so is cheap to repeat."""
    if equation.primitive.name == "convert_element_type":
        before, after = (dtype(x).itemsize for x in (*equation.invars, *equation.outvars))
        return after >= before
    return equation.primitive.name in _VIEWS
