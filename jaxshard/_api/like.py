"""Applies `like=plan`: finds the arrays that a function shares with another function's plan.

Two functions seldom hold their weights in the same pytree. So arrays are matched by their shapes,
and by how many parts at the end of their paths agree:

    this function      the plan                 parts
    params.wq          state.params.wq          2         the match
                       state.opt.mu.wq          1
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Var
from jax.sharding import NamedSharding

from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._plan.plan import Plan
from jaxshard._plan.stage import PlannedArray
from jaxshard._program.graph import Pin
from jaxshard._program.program import Leaf, Program
from jaxshard._search.frames import Fixed, Frame
from jaxshard._search.target import Target

from .reuse import check_device_count, pieces_of


def adopt(
    plan: Plan, program: Program, target: Target, leaves: Sequence[Any]
) -> tuple[Program, Target]:
    """Returns `program` with the arrays that it shares with `plan` pinned, and `target` with the
    plan's mesh. `leaves` are the arguments of the call."""
    check_device_count(plan, target)
    return frame_like(plan, program, leaves).applied(program, target)


def frame_like(plan: Plan, program: Program, leaves: Sequence[Any]) -> Frame:
    """The mesh of `plan`, and its shardings for the arrays that `program` shares with it. A result
    counts too if it will be passed to the function that `plan` was made for."""
    stage, held = plan.stages[0], [getattr(leaf, "sharding", None) for leaf in leaves]
    arguments = _matches(plan, program.arguments, held)
    results = (
        Fixed(leaf.path, layouts.pop())
        for position, leaf in enumerate(program.results)
        if position not in program.carried
        if len(layouts := {a.layout for a in takers(leaf, stage.arguments, stage.results)}) == 1
    )
    taken = (
        Fixed(program.arguments[i].path, array.layout, is_padded=array.is_padded)
        for i, array in arguments.items()
    )
    return Frame(stage._mesh, tuple(taken), tuple(results))


def shared_shardings(plan: Plan, split: SplitStep) -> dict[Var, Pin]:
    """Maps each argument variable of a pipeline to the sharding of its match in `plan`."""
    pieces = pieces_of(split)
    found, variables = _matches(plan, [*pieces.values()], [None] * len(pieces)), list(pieces)
    return {variables[position]: array.layout for position, array in found.items()}


def takers(result: Leaf, arguments: Iterable[Any], returned: Sequence[Any]) -> Iterable[Any]:
    """Yields those of another function's `arguments` that `result` may be passed as.

    They have its type, and their paths end alike, as "result.1.k" and "cache.k" do. An argument
    that is a bare array has no path to compare. It counts only if its type is also `returned` by
    that function, as a decoding step returns its cache.
    """

    def has_type(array: Any) -> bool:
        return (array.shape, str(array.dtype)) == (result.shape, str(result.dtype))

    for argument in filter(has_type, arguments):
        _, dot, inner = argument.path.partition(".")
        if result.path.endswith(dot + inner) if dot else any(map(has_type, returned)):
            yield argument


def common_ending(first: str, second: str) -> int:
    """The number of parts at the end of two paths that are equal."""
    pairs = zip(reversed(first.split(".")), reversed(second.split(".")))
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _matches(plan: Plan, leaves: Sequence[Leaf], held: Sequence[Any]) -> dict[int, PlannedArray]:
    """Maps the position of each of `leaves` that `plan` has too, to the plan's array. `held` has
    the sharding in which each leaf arrives, if any."""
    by_ending = defaultdict[tuple, list[PlannedArray]](list)
    bare = defaultdict[tuple[int, ...], list[PlannedArray]](list)
    for array in (array for stage in plan.stages for array in stage.arguments):
        by_ending[array.shape, array.path.rpartition(".")[2]].append(array)
        bare[array.shape] += [] if "." in array.path else [array]

    def merit(leaf: Leaf, sharding: Any, array: PlannedArray) -> tuple[Any, ...]:
        # An optimizer's state may be split further than its weights, but never less.
        is_there = isinstance(sharding, NamedSharding) and sharding.spec == array.spec
        has_dtype, ways = array.dtype == str(leaf.dtype), sum(map(len, array.layout))
        ending = common_ending(leaf.path, array.path)
        return array.path == leaf.path, is_there, ending, has_dtype, -ways

    found, longest = {}, Counter[str]()
    for position, (leaf, sharding) in enumerate(zip(leaves, held)):
        arrays = by_ending[leaf.shape, leaf.path.rpartition(".")[2]]
        if not arrays and "." not in leaf.path and len(bare[leaf.shape]) == 1:
            arrays = bare[leaf.shape]  # Two functions may name one argument differently.
        if arrays:
            best = found[position] = max(arrays, key=lambda array: merit(leaf, sharding, array))
            longest[best.path] = max(longest[best.path], common_ending(leaf.path, best.path))
    # If a train state follows a plan that has only weights, its optimizer's state stays free.
    return {
        position: array
        for position, array in found.items()
        if (path := leaves[position].path).partition(".")[2] == array.path.partition(".")[2]
        or common_ending(path, array.path) == longest[array.path]
    }
