"""Checks that a saved plan applies to a call, and says how it differs if not."""

from collections.abc import Sequence

from jax.extend.core import Var

from jaxshard._errors import OtherOpsError, PlanError
from jaxshard._jaxpr.equations import dtype, shape
from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._plan.plan import Plan
from jaxshard._plan.stage import PlannedArray
from jaxshard._program.graph import format_spec, format_type
from jaxshard._program.program import Leaf, Program
from jaxshard._search.target import Target
from jaxshard._units import format_bytes

_LISTED_DIFFERENCES = 6


def check_applies(plan: Plan, program: Program, target: Target) -> None:
    """Raises a `PlanError` if `plan` was made for other arrays or devices, or is over its budget.
    The plan's ops are compared with the program's later, when the program is lowered."""
    (stage,) = plan.stages
    # Another release may have returned more of an NNX object's arrays, which counts as other ops.
    has_other_results = plan._may_have_other_ops() and len(stage.results) != len(program.results)
    differences = [
        *_mesh_differences(plan, target),
        *_array_differences(stage.arguments, program.arguments),
        *([] if has_other_results else _array_differences(stage.results, program.results)),
        *_budget_differences(plan),
    ]
    _refuse(plan, program.name, differences)
    if has_other_results:
        raise OtherOpsError(f"The plan for {plan.function} has other results than this call.")


def check_mesh(plan: Plan, name: str, target: Target) -> None:
    _refuse(plan, name, _mesh_differences(plan, target))


def check_pipeline_applies(plan: Plan, program: Program, split: SplitStep, target: Target) -> None:
    pieces = sorted(pieces_of(split).values(), key=lambda leaf: leaf.path)
    planned = sorted((a for stage in plan.stages for a in stage.arguments), key=lambda a: a.path)
    differences = _mesh_differences(plan, target) + _array_differences(planned, pieces)
    _refuse(plan, program.name, differences + _budget_differences(plan))


def pieces_of(split: SplitStep) -> dict[Var, Leaf]:
    """The arguments of a pipeline, with a leaf for each layer of a stack."""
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


def check_device_count(plan: Plan, target: Target) -> None:
    if differences := _mesh_differences(plan, target):
        raise PlanError(f"The plan given as like= does not apply: {differences[0]}. Leave it out.")
