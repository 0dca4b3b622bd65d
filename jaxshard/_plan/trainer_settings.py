"""States a plan in the terms of a trainer's own settings: logical axis rules, and degrees.

A trainer such as MaxText names each array's dimensions, and a list of *rules* maps those names to
mesh axes. Flax goes through the rules in order. It applies one to an array if the named dimension
is still free, and the array does not use those mesh axes yet:

    rules ("mlp", "x"), ("embed", "x")      ("embed", "mlp")    -> P(None, "x")
                                            ("embed", "heads")  -> P("x", None)

So the order of the rules lets one name be split in some arrays and not in others.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxshard._errors import PlanError, warn
from jaxshard._program.graph import Spec, format_spec
from jaxshard._sharding.descriptions import kind_of

from .record import PlanRecord
from .stage import PlannedArray

Rule = tuple[str, tuple[str, ...]]
_LISTED_ARRAYS = 4


class Degree(NamedTuple):
    """How many ways one kind of parallelism splits the work. The product of the two is the whole.

    Attributes:
        within_nodes: Among the GPUs of one NVLink domain, or the chips of one TPU slice.
        between_nodes: Across the slower network.
    """

    within_nodes: int = 1
    between_nodes: int = 1


def degrees_of(plan: PlanRecord) -> dict[str, Degree]:
    """Returns the `Degree` of each kind of parallelism in `plan`. A pipeline's other kinds are
    those of its first stage."""
    per_node = math.ceil(sum(stage.mesh.size for stage in plan.stages) / plan.hardware.nodes)
    degrees: dict[str, Degree] = {}

    def add(kind: str, devices: np.ndarray) -> None:
        nodes, (within, between) = len(np.unique(devices // per_node)), degrees.get(kind, Degree())
        if devices.size > 1:
            degrees[kind] = Degree(within * math.ceil(devices.size / nodes), between * nodes)

    add("pipeline", np.array([stage._mesh.order[0] for stage in plan.stages]))
    mesh = plan.stages[0]._mesh
    grid = np.reshape(mesh.order, mesh.sizes)
    for axis, words in enumerate(plan.stages[0].parallelism):
        add(kind_of(words), np.moveaxis(grid, axis, 0).reshape(mesh.sizes[axis], -1)[:, 0])
    return degrees


class _Named(NamedTuple):
    """An argument of a plan, with a logical name or `None` for each of its dimensions."""

    array: PlannedArray
    names: tuple[str | None, ...]
    wanted: Spec
    """The array's sharding in the plan, without the mesh axes of size 1."""

    def under(self, rules: Sequence[Rule]) -> Spec:
        """The sharding that Flax gives the array under `rules`."""
        spec: list[tuple[str, ...]] = [()] * len(self.names)
        for name, axes in rules:
            is_unused = not any(set(axes) & set(own) for own in spec)
            if name in self.names and is_unused and not spec[dim := self.names.index(name)]:
                spec[dim] = axes
        return tuple(spec)


def logical_rules_of(plan: PlanRecord, trees: Sequence[Any]) -> list[tuple[str, Any]]:
    """Returns the rules that give most bytes of the leading arguments their shardings in `plan`.
    `trees` has a pytree of logical names for each of those arguments."""
    arrays, rules = _named_arrays(plan, trees), list[Rule]()
    pairs = (pair for each in arrays for pair in zip(each.names, each.wanted))
    candidates = list(dict.fromkeys((name, axes) for name, axes in pairs if name and axes))

    def merit(own: list[Rule]) -> tuple[float, int]:
        """The bytes that `own` splits as planned, less those that it splits otherwise."""
        total = sum(
            each.array.bytes_per_device * (1 if got == wanted else -1)
            for each in arrays
            for got, wanted in zip(each.under(own), each.wanted)
            if got
        )
        return total, -len(own)

    # Each round puts one rule in the place where it gains most, until none gains.
    while True:
        others = ([own for own in rules if own != rule] for rule in candidates)
        lists = (
            [*rest[:place], rule, *rest[place:]]
            for rule, rest in zip(candidates, others)
            for place in reversed(range(len(rest) + 1))
        )
        if merit(best := max(lists, key=merit, default=rules)) <= merit(rules):
            break
        rules = best
    _warn_of_misses([each for each in arrays if each.under(rules) != each.wanted], rules)
    return [(name, axes[0] if len(axes) == 1 else axes) for name, axes in rules]


def _named_arrays(plan: PlanRecord, trees: Sequence[Any]) -> list[_Named]:
    sizes, found = plan.mesh.shape, list[_Named]()
    if len(trees) > len(plan.in_shardings):
        raise TypeError(f"The plan has {len(plan.in_shardings)} arguments, not {len(trees)}.")
    arrays = iter(plan.stages[0].arguments)
    for position, (tree, shardings) in enumerate(zip(trees, plan.in_shardings)):
        own = [next(arrays) for _ in jax.tree.leaves(shardings)]
        if tree is None:
            continue
        try:
            structure: Any = jax.tree.structure(shardings)
            entries = structure.flatten_up_to(tree)
        except ValueError as error:
            raise PlanError(
                f"The names for argument {position} are not a pytree like that argument: {error}"
            ) from None
        for array, names in zip(own, entries):
            wanted = tuple(tuple(a for a in axes if sizes[a] > 1) for axes in array.layout)
            found.append(_Named(array, _checked_names(names, array), wanted))
    return found


def _checked_names(names: Any, array: PlannedArray) -> tuple[str | None, ...]:
    is_list = isinstance(names, PartitionSpec | tuple | list)
    own = tuple(names) if is_list else ()
    are_names = all(name is None or isinstance(name, str) for name in own)
    if not ((is_list or names is None) and are_names) or len(own) > len(array.shape):
        raise PlanError(
            f"{array.path} has {len(array.shape)} dimensions, and is named {names!r}. Give a "
            'name or None for each, as in P("embed", "mlp").'
        )
    return own + (None,) * (len(array.shape) - len(own))


def _warn_of_misses(missed: list[_Named], rules: Sequence[Rule]) -> None:
    missed.sort(key=lambda each: -each.array.bytes_per_device)
    listed = [
        f"{each.array.path} gets {format_spec(each.under(rules))}, not {format_spec(each.wanted)}"
        for each in missed[:_LISTED_ARRAYS]
    ]
    if rest := len(missed) - len(listed):
        listed.append(f"and {rest} more differ")
    if missed:
        warn(
            f"No list of rules that was found expresses the whole plan: {'; '.join(listed)}. Give "
            "the dimensions that are split differently names of their own."
        )
