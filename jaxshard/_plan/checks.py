"""Whether the parts of a plan that was read from a file agree with one another."""

from .._graph.records import Spec
from .._layers.recompute import OPTIONS
from .._schedule.tasks import SCHEDULES, route_of
from .pipeline import Pipeline
from .plan import Plan


def check_plan(plan: Plan) -> None:
    """Raises a `ValueError` that says what does not."""
    if not plan.stages or (len(plan.stages) > 1) != (plan.pipeline is not None):
        raise ValueError(
            f"it has {len(plan.stages)} stages, and {'a' if plan.pipeline else 'no'} pipeline"
        )
    if plan.pipeline is None and plan.stages[0]._annotations is None:
        raise ValueError("its stage lacks 'annotations'")
    if unknown := {layer.recompute for layer in plan.layers} - {*OPTIONS}:
        raise ValueError(f"it has the recompute option {unknown.pop()!r}")
    _check_meshes(plan)
    if plan.pipeline is not None:
        _check_pipeline(plan, plan.pipeline)


def _check_meshes(plan: Plan) -> None:
    meshes = [stage._mesh for stage in plan.stages]
    names, sizes, devices = meshes[0].names, meshes[0].sizes, [i for m in meshes for i in m.order]
    is_whole = all(
        (m.names, m.sizes, len(m.order)) == (names, sizes, m.device_count) for m in meshes
    )
    if not is_whole or len(names) != len(sizes) or sorted(devices) != list(range(len(devices))):
        raise ValueError("its mesh does not list each device once")
    routines = plan.pipeline._routines if plan.pipeline else ()
    specs: list[Spec | None] = [a.layout for s in plan.stages for a in s.arguments + s.results]
    specs += [spec for routine in routines for spec in routine.inputs + routine.outputs]
    for annotations in [plan.stages[0]._annotations, *(r.annotations for r in routines)]:
        chains = {constraint.chain for constraint in annotations.constraints} if annotations else ()
        specs += [spec for chain in chains for spec in chain]
    if unknown := {name for spec in specs for axes in spec or () for name in axes} - {*names}:
        raise ValueError(f"it uses the axes {sorted(unknown)}, which its mesh lacks")


def _check_pipeline(plan: Plan, pipeline: Pipeline) -> None:
    name, count = pipeline.schedule, len(plan.stages)
    if name not in SCHEDULES or pipeline.microbatches < 1:
        raise ValueError(f"it has the schedule {name!r}, of {pipeline.microbatches} microbatches")
    route = tuple(chunk.stage for chunk in pipeline.chunks)
    is_regular = name in ("gpipe", "1f1b") or route == route_of(name, count, len(route) // count)
    if set(route) != set(range(count)) or not is_regular:
        raise ValueError(f"its chunks do not follow the {name} schedule over {count} stages")
    chunks = [layer.chunk for layer in plan.layers]
    is_placed = all(dict(enumerate(route)).get(x.chunk) == x.stage for x in plan.layers)
    if len(chunks) < 2 or chunks != sorted(chunks) or not is_placed:
        raise ValueError("its layers do not follow its chunks")
