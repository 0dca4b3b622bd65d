"""Applies an earlier plan to a program: whole with `plan=`, or in part with `like=`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .._errors import PlanError
from .._lowering.program import Leaf, Program
from .._machine.meshes import MeshLayout
from .._plan.plan import Plan
from .._plan.records import PlannedArray
from .._plan.text import format_spec, format_type
from .._units import format_bytes
from .target import Target
from .tracing import reconciled

_LISTED_DIFFERENCES = 6


def check_applies(plan: Plan, program: Program, target: Target, budget: int | None) -> None:
    """Refuses a plan for other arrays or devices. The ops are compared when it is lowered."""
    (stage,) = plan.stages
    differences = [
        *_mesh_differences(stage._mesh, target),
        *_array_differences(stage.arguments, program.arguments),
        *_array_differences(stage.results, program.results),
    ]
    if budget is not None and plan.peak_bytes > budget:
        differences.append(
            f"it needs {format_bytes(plan.peak_bytes)}, over the budget of {format_bytes(budget)}"
        )
    if differences:
        shown = differences[:_LISTED_DIFFERENCES]
        if rest := len(differences) - len(shown):
            shown.append(f"and {rest} more")
        raise PlanError(
            f"The plan, made for {plan.function}, does not apply to this call of {program.name}:\n"
            + "".join(f"  - {difference}\n" for difference in shown)
            + "Leave plan= out to plan afresh, or pass it as like= to keep what still matches."
        )


def _mesh_differences(mesh: MeshLayout, target: Target) -> list[str]:
    if mesh.device_count != len(target.topology):
        return [f"it is for {mesh.device_count} devices, not {len(target.topology)}"]
    named = target.fixed_layout()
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
    """Takes the mesh of `plan`, and pins the arguments that it has too: those of the same shape and
    path. The two functions may call the argument itself by different names."""
    (stage,) = plan.stages
    if differences := _mesh_differences(stage._mesh, target):
        raise PlanError(f"The plan given as like= does not apply: {differences[0]}. Leave it out.")

    def inner_path(array: PlannedArray | Leaf) -> tuple[str, tuple[int, ...]]:
        return array.path.partition(".")[2], array.shape

    by_path = {(array.path, array.shape): array for array in stage.arguments}
    by_inner_path = {inner_path(array): array for array in reversed(stage.arguments)}
    uses = Counter(map(inner_path, stage.arguments))

    def adopted(leaf: Leaf) -> Leaf:
        match = by_path.get((leaf.path, leaf.shape))
        if match is None and ("." in leaf.path or uses[inner_path(leaf)] == 1):
            match = by_inner_path.get(inner_path(leaf))
        return leaf if match is None or leaf.pin is not None else replace(leaf, pin=match.layout)

    program = reconciled(replace(program, arguments=tuple(map(adopted, program.arguments))))
    return program, replace(target, named_mesh=target.mesh(stage._mesh))
