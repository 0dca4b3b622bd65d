"""Finds the batch among a step's arguments, and rewrites the step as a loop over microbatches."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxshard._jaxpr.blocks import Block, Names, Obstacle, Rewriter, read_block
from jaxshard._jaxpr.equations import (
    Builder,
    described,
    dtype,
    free_variables,
    needed,
    operands_of,
    shape,
    variables,
)
from jaxshard._jaxpr.indexing import with_aranges_as_batches
from jaxshard._jaxpr.traversal import without_dead_code
from jaxshard._program.program import Program

from .facts import Bodies, Fact, Facts, State, is_heavy
from .loop import Runner, Trip, scanned
from .trip import TripWriter, joined, stacked
from .ways import Cut

WITHOUT_MICROBATCHES = (
    "Change microbatches=, or take the gradient with jaxshard.value_and_grad, which treats each "
    "microbatch as a batch of its own."
)
"""The way out that an error gives, if the user has asked for microbatches that cannot be made."""


class Batch(NamedTuple):
    """An axis of one of a step's arguments that runs over the examples."""

    position: int
    axis: int
    size: int

    @property
    def counts(self) -> list[int]:
        """The numbers of microbatches that divide the batch, in rising order."""
        return [count for count in range(1, self.size + 1) if self.size % count == 0]


def batch_of(program: Program) -> Batch | None:
    """Finds the batch: the leading axis of an argument that most matmuls keep in their results.

    An argument that is carried to the next call, as weights are, is looked at only if no other
    reaches half of the matmuls. So is an argument's second axis, as in time-major data.
    """
    block, bodies = with_aranges_as_batches(read_block(program.jaxpr)), Bodies()
    carried, merits = set(program.carried.values()), dict[Batch, tuple[int, int]]()
    matmuls = list(_matmuls(block.equations, bodies))
    for is_carried, axis in (False, 0), (False, 1), (True, 0):
        # Arrays of one type in one argument, such as tokens and their labels, are tried together.
        alike = defaultdict[Hashable, list[int]](list)
        for i, leaf in enumerate(program.arguments):
            if (i in carried) == is_carried and math.prod(leaf.shape[axis : axis + 1]) > 1:
                alike[leaf.path.partition(".")[0], leaf.shape, leaf.dtype].append(i)
        for positions in reversed(alike.values()):
            batch = Batch(positions[0], axis, program.arguments[positions[0]].shape[axis])
            seeds = {block.inputs[i]: Fact(cut=Cut(axis), is_fed=True) for i in positions}
            facts = Facts(block, bodies, seeds, batch.counts[1])
            kept = sum(facts.of(each.outvars[0]).cut is not None for each in matmuls)
            merits[batch] = kept, 0 if merits.keys() and (is_carried or axis) else len(facts.ways)
        if merits and 2 * max(merits.values())[0] >= len(matmuls):
            break
    return max(merits, key=merits.__getitem__, default=None)


def _matmuls(equations: Sequence[JaxprEqn], bodies: Bodies) -> Iterator[JaxprEqn]:
    for equation in filter(is_heavy, equations):
        if nest := bodies.nest(equation):
            yield from (each for body in nest.bodies for each in _matmuls(body.equations, bodies))
        else:
            yield equation


def split_batch(program: Program, count: int, run: Runner = scanned) -> ClosedJaxpr | Obstacle:
    """Returns the jaxpr of `program` with its batch split into `count` microbatches, which `run`
    loops over. If that cannot be done, returns an `Obstacle` that says why."""
    cannot = f"the batch cannot be split into {count} microbatches"
    if program.is_explicit or not program.can_be_rewritten:
        return Obstacle(f"{cannot}, on Explicit mesh axes or beside a Ref", math.inf)
    if (batch := batch_of(program)) is None:
        return Obstacle(f"{cannot}, because no argument has more than one example", math.inf)
    paths = [leaf.path for leaf in program.arguments]
    if batch.size % count:
        reason = f"{paths[batch.position]} has {batch.size} examples"
        return Obstacle(f"{cannot}, because {reason}", math.inf)
    block, bodies = with_aranges_as_batches(read_block(program.jaxpr)), Bodies()
    # With no matmul to begin the loop at, it begins at the argument.
    state = State.WHOLE if any(map(is_heavy, block.equations)) else State.SLICED
    seeds = {block.inputs[batch.position]: Fact(state, Cut(batch.axis), is_fed=True)}
    while True:
        facts = Facts(block, bodies, seeds, count)
        late = [each for each in block.equations if _is_late(each, facts)]
        if mixing := _mixing(late, facts):
            return Obstacle(f"{cannot}, because {mixing}", math.inf)
        read = variables([*operands_of(late), *block.outputs])
        wanted = [var for var in dict.fromkeys(read) if facts.of(var).is_looped]
        writer = TripWriter(block.equations, facts, wanted)
        # The other arrays of the batch, such as the labels, are those that are read in slices.
        cuts = {var: writer.is_sliced(var) for var in block.inputs if var not in seeds}
        if not any(cuts.values()):
            break
        seeds |= {var: Fact(cut=cut, is_fed=True) for var, cut in cuts.items() if cut}

    out, is_late = Rewriter(), set(late)
    block = replace(block, constants={**block.constants, **bodies.constants})
    out.equations += [each for each in block.equations if each not in is_late]
    out.names |= _add_loop(out, block, dict(zip(block.inputs, paths)), facts, writer, wanted, run)
    for equation in late:
        out.copy(equation)
    # The ops of the loop are still there on the whole batch too. JAX would keep a dead kernel.
    outputs, constants = out.read(block.outputs), {**block.constants, **out.constants}
    equations = needed(out.equations, outputs, keep_effects=True)
    return without_dead_code(Block(block.inputs, equations, outputs, constants=constants).jaxpr())


def _is_late(equation: JaxprEqn, facts: Facts) -> bool:
    """Whether `equation` runs after the loop. An effect with no results runs there, in order."""
    is_only_effect = bool(equation.effects) and not equation.outvars
    return is_only_effect or any(facts.of(var).state is State.LATE for var in equation.outvars)


def _mixing(late: Sequence[JaxprEqn], facts: Facts) -> str:
    """Says which op keeps a matmul on the examples out of the loop. Returns "" if none does."""
    for equation in (each for each in late if each.outvars and is_heavy(each)):
        origin = facts.of(equation.outvars[0]).origin
        reads_examples = any(facts.of(atom).cut for atom in equation.invars)
        if reads_examples and origin is not None and (origin is not equation or facts.nest(origin)):
            return f"{described(origin)} needs all of the examples at once"
    return ""


def _add_loop(
    out: Builder,
    block: Block,
    paths: dict[Var, str],
    facts: Facts,
    writer: TripWriter,
    wanted: Sequence[Var],
    run: Runner,
) -> Names:
    """Appends the loop to `out`, and returns the whole value of each `wanted` variable."""
    body = Builder(inlined=())
    writer.write(body, [*block.inputs, *block.constants])
    kept = [var for var in wanted if facts.of(var).state is State.SLICED]
    totals = [var for var in wanted if facts.of(var).state is State.SHARED]
    inputs = {inner: version for version, inner in writer.inputs.items()}
    given = (writer.read(body, var, facts.of(var).form) for var in (*kept, *totals))
    outputs = body.distinct(list(given), inputs)
    equations = needed(body.equations, outputs)
    read = set(free_variables(equations))
    shared = {inner: var for inner, (var, form) in inputs.items() if inner in read and not form}
    data = {inner: version for inner, version in inputs.items() if inner in read and version[1]}
    trip = Trip(
        [*shared, *data, writer.index],
        equations,
        outputs,
        names=[paths.get(var, "") for var in shared.values()],
        reductions=[facts.of(var).reduction for var in totals],
    )

    def loop(*arrays: Any) -> list[Any]:
        cuts: list[Any] = [cut for _, cut in data.values()]
        stacks = [stacked(x, cut, facts.count) for x, cut in zip(arrays[len(shared) :], cuts)]
        indices = jnp.arange(facts.count, dtype=jnp.int32)
        made, sums = run(trip, facts.count, arrays[: len(shared)], [*stacks, indices])
        wholes = [joined(stack, facts.of(var).cut) for stack, var in zip(made, kept)]  # type: ignore[arg-type]
        return [*wholes, *(total.astype(dtype(var)) for total, var in zip(sums, totals))]

    results = out.call(loop, *shared.values(), *(var for var, _ in data.values()))
    assert all(shape(new) == shape(old) for new, old in zip(results, (*kept, *totals)))
    return dict(zip((*kept, *totals), results))
