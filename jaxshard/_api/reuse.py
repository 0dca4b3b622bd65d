"""Applies an earlier plan to a program. `plan=` takes all of that plan, and `like=` takes part."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from jax.extend.core import Var

from jaxshard._errors import PlanError
from jaxshard._jaxpr.equations import dtype, shape
from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._plan.plan import Plan
from jaxshard._plan.stage import PlannedArray
from jaxshard._program.graph import Pin, format_spec, format_type
from jaxshard._program.program import Leaf, Program
from jaxshard._search.target import Target
from jaxshard._units import format_bytes

from .tracing import reconciled

_LISTED_DIFFERENCES = 6


def check_applies(plan: Plan, program: Program, target: Target) -> None:
    """Raises a `PlanError` if `plan` was made for other arrays or devices, or is over its budget.
    The plan's ops are compared with the program's later, when the program is lowered."""
    (stage,) = plan.stages
    differences = [
        *_mesh_differences(plan, target),
        *_array_differences(stage.arguments, program.arguments),
        *_array_differences(stage.results, program.results),
        *_budget_differences(plan),
    ]
    _refuse(plan, program.name, differences)


def check_mesh(plan: Plan, name: str, target: Target) -> None:
    _refuse(plan, name, _mesh_differences(plan, target))


def check_pipeline_applies(plan: Plan, program: Program, split: SplitStep, target: Target) -> None:
    pieces = sorted(_pieces(split).values(), key=lambda leaf: leaf.path)
    planned = sorted((a for stage in plan.stages for a in stage.arguments), key=lambda a: a.path)
    differences = _mesh_differences(plan, target) + _array_differences(planned, pieces)
    _refuse(plan, program.name, differences + _budget_differences(plan))


def _pieces(split: SplitStep) -> dict[Var, Leaf]:
    return {var: Leaf(path, shape(var), dtype(var)) for var, path in split.paths.items()}


def _refuse(plan: Plan, name: str, differences: list[str]) -> None:
    if differences:
        shown = differences[:_LISTED_DIFFERENCES]
        if rest := len(differences) - len(shown):
            shown.append(f"and {rest} more")
        raise PlanError(
            f"The plan, made for {plan.function}, does not apply to this call of {name}:\n"
            + "".join(f"  - {difference}\n" for difference in shown)
            + "Leave plan= out to plan afresh, or pass it as like= to keep what still matches."
        )


def _budget_differences(plan: Plan) -> list[str]:
    if plan.peak_bytes <= plan.memory_budget:
        return []
    needs, budget = map(format_bytes, (plan.peak_bytes, plan.memory_budget))
    return [f"it needs {needs}, over the budget of {budget}"]


def _mesh_differences(plan: Plan, target: Target) -> list[str]:
    mesh = plan.stages[0]._mesh
    if (count := sum(stage._mesh.device_count for stage in plan.stages)) != len(target.topology):
        return [f"it is for {count} devices, not {len(target.topology)}"]
    named = None if plan.pipeline else target.fixed_mesh()
    if named is not None and (named.names, named.sizes) != (mesh.names, mesh.sizes):
        return [f"it is for the mesh {mesh}, not {named}"]
    return []


def _array_differences(planned: Sequence[PlannedArray], leaves: Sequence[Leaf]) -> list[str]:
    if len(planned) != len(leaves):
        old, new = ({array.path for array in side} for side in (planned, leaves))
        return [
            f"it has {len(planned)} arrays where the call has {len(leaves)}",
            *(f"{path} is not in the plan" for path in sorted(new - old)),
            *(f"{path} is only in the plan" for path in sorted(old - new)),
        ]
    differences = []
    for array, leaf in zip(planned, leaves):
        old_type, new_type = (
            format_type(array.dtype, array.shape),
            format_type(leaf.dtype, leaf.shape),
        )
        if old_type != new_type:
            differences.append(f"{leaf.path} is {new_type}, but was {old_type}")
        elif any(pin not in (None, axes) for pin, axes in zip(leaf.pin or (), array.layout)):
            differences.append(
                f"{leaf.path} is pinned, but not to the plan's {format_spec(array.layout)}"
            )
    return differences


def adopt(plan: Plan, program: Program, target: Target) -> tuple[Program, Target]:
    """Applies `like=plan`, and returns the new program and target. The target gets the plan's mesh.

    An argument of `program` that matches an argument of `plan` is pinned to that argument's
    sharding. A result that matches an argument of `plan` is pinned too, since it will be passed to
    the function that `plan` was made for.
    """
    check_device_count(plan, target)
    arguments = tuple(map(_adopter(plan), program.arguments))
    logical = plan.stages[0]._mesh
    target = replace(target, named_mesh=target.mesh(logical), absent_order=logical.order)
    taken = _as_taken(plan)
    results = (x if i in program.carried else taken(x) for i, x in enumerate(program.results))
    return reconciled(replace(program, arguments=arguments, results=tuple(results))), target


def shared_shardings(plan: Plan, split: SplitStep) -> dict[Var, Pin]:
    """Applies `like=plan` to a pipeline. Maps each argument variable of `split` to the sharding of
    the matching array in `plan`, if there is one."""
    adopted = _adopter(plan)
    return {v: pin for v, leaf in _pieces(split).items() if (pin := adopted(leaf).pin) is not None}


def check_device_count(plan: Plan, target: Target) -> None:
    if differences := _mesh_differences(plan, target):
        raise PlanError(f"The plan given as like= does not apply: {differences[0]}. Leave it out.")


def _as_taken(plan: Plan) -> Callable[[Leaf], Leaf]:
    """Returns a function that pins a result to the sharding of the matching argument of `plan`.

    The two match if they have the same type and their paths end alike, as "result.1.k" and
    "cache.k" do. An argument that is a bare array has no path to compare, so it matches by type
    alone. But `plan` must then also return an array of that type and sharding, as a decoding step
    returns its cache.
    """
    (stage, *_), by_type = plan.stages, defaultdict(list)
    returned = {(array.shape, array.dtype, array.layout) for array in stage.results}
    for array in stage.arguments:
        if "." in array.path or (array.shape, array.dtype, array.layout) in returned:
            by_type[array.shape, array.dtype].append(array)

    def taken(leaf: Leaf) -> Leaf:
        layouts = {
            array.layout
            for array in by_type[leaf.shape, str(leaf.dtype)]
            if leaf.path.endswith("".join(array.path.partition(".")[1:]))
        }
        return replace(leaf, pin=layouts.pop()) if leaf.pin is None and len(layouts) == 1 else leaf

    return taken


def _adopter(plan: Plan) -> Callable[[Leaf], Leaf]:
    """Returns a function that pins a leaf to the sharding of the matching argument of `plan`.

    The two match if they have the same shape and path. The first part of the path may differ, since
    two functions may name one argument differently.
    """

    def inner_path(array: PlannedArray | Leaf) -> tuple[str, tuple[int, ...]]:
        return array.path.partition(".")[2], array.shape

    arrays = [array for stage in plan.stages for array in stage.arguments]
    by_path = {(array.path, array.shape): array for array in arrays}
    by_inner_path = {inner_path(array): array for array in reversed(arrays)}
    uses = Counter(map(inner_path, arrays))

    def adopted(leaf: Leaf) -> Leaf:
        match = by_path.get((leaf.path, leaf.shape))
        if match is None and ("." in leaf.path or uses[inner_path(leaf)] == 1):
            match = by_inner_path.get(inner_path(leaf))
        return leaf if match is None or leaf.pin is not None else replace(leaf, pin=match.layout)

    return adopted
