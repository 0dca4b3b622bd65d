"""Checks that a plan which was read from a file is consistent."""

from collections.abc import Iterator

from jaxshard._pipeline.layers.recompute import OPTIONS
from jaxshard._pipeline.schedules import SCHEDULES
from jaxshard._program.graph import Spec
from jaxshard._program.jaxprs import MOST_EQUATIONS
from jaxshard._program.notation import format_spec
from jaxshard._program.stablehlo.validate import divides

from .pipeline import Pipeline
from .record import PlanRecord


def check_plan(plan: PlanRecord) -> None:
    """Raises a `ValueError` that describes the first inconsistency."""
    if not plan.stages or (len(plan.stages) > 1) != (plan.pipeline is not None):
        raise ValueError(
            f"it has {len(plan.stages)} stages, and {'a' if plan.pipeline else 'no'} pipeline"
        )
    if plan.pipeline is None and plan.stages[0]._annotations is None:
        raise ValueError("its stage lacks 'annotations'")
    if unknown := {layer.recompute for layer in plan.layers} - {*OPTIONS}:
        raise ValueError(f"it has the recompute option {unknown.pop()!r}")
    if min(plan._rewrites.pieces, plan._rewrites.partial_sums) < 1:
        raise ValueError("its rewrites have no pieces, or no partial sums")
    _check_meshes(plan)
    _check_specs(plan)
    if plan.pipeline is not None:
        _check_pipeline(plan, plan.pipeline)


def _check_meshes(plan: PlanRecord) -> None:
    meshes = [stage._mesh for stage in plan.stages]
    names, sizes = meshes[0].names, meshes[0].sizes
    devices = [position for mesh in meshes for position in mesh.order]
    is_whole = all(
        (m.names, m.sizes, len(m.order)) == (names, sizes, m.device_count) for m in meshes
    )
    is_named = len(set(names)) == len(names) == len(sizes) and min(sizes, default=1) > 0
    if not (is_whole and is_named) or sorted(devices) != list(range(len(devices))):
        raise ValueError("its mesh does not list each device once")
    count = plan.hardware.device_count
    if count is not None and count < len(devices):
        raise ValueError(f"its mesh has {len(devices)} devices, and its hardware {count}")


def _check_specs(plan: PlanRecord) -> None:
    mesh = dict(zip(plan.stages[0]._mesh.names, plan.stages[0]._mesh.sizes))
    for spec in set(_specs(plan)):
        used = [name for axes in spec or () for name in axes]
        if unknown := set(used) - set(mesh):
            raise ValueError(f"it uses the axes {sorted(unknown)}, which its mesh lacks")
        if len(set(used)) < len(used):
            raise ValueError(
                f"it splits an array twice over one axis, as {format_spec(spec or ())}"
            )
    for stage in plan.stages:
        for array in stage.arguments + stage.results:
            if not divides(array.layout, array.shape, mesh):
                raise ValueError(f"{format_spec(array.layout)} does not divide {array.path}")
        if any(len(array.layout) != len(array.shape) for array in stage.largest_buffers):
            raise ValueError("the sharding of a buffer is not of its rank")
        if len(stage.parallelism) not in (0, len(mesh)):
            raise ValueError("its parallelism does not have an entry for each axis")


def _specs(plan: PlanRecord) -> Iterator[Spec | None]:
    for stage in plan.stages:
        yield from (a.layout for a in stage.arguments + stage.results + stage.largest_buffers)
        yield from (spec for c in stage.collectives for spec in (c.before, c.after, (c.axes,)))
    yield from (split.axes for split in plan._splits)
    for routine in plan.pipeline._routines if plan.pipeline else ():
        yield from routine.inputs + routine.outputs
    for annotations in plan._all_annotations():
        yield from (spec for chain in {c.chain for c in annotations.constraints} for spec in chain)
        yield from (spec for op in annotations.local_ops for spec in op.operands + op.results)
        yield from (order.spec for order in annotations.memory_orders)


def _check_pipeline(plan: PlanRecord, pipeline: Pipeline) -> None:
    name, count = pipeline.schedule, len(plan.stages)
    if name not in SCHEDULES or not 1 <= pipeline.microbatches <= MOST_EQUATIONS:
        raise ValueError(f"it has the schedule {name!r}, of {pipeline.microbatches} microbatches")
    itinerary = tuple(chunk.stage for chunk in pipeline.chunks)
    policy = SCHEDULES[name]
    is_regular = policy.takes_any_itinerary or itinerary == policy.itinerary(
        count, len(itinerary) // count
    )
    if set(itinerary) != set(range(count)) or not is_regular:
        raise ValueError(f"its chunks do not follow the {name} schedule over {count} stages")
    chunks = [layer.chunk for layer in plan.layers]
    is_placed = all(dict(enumerate(itinerary)).get(x.chunk) == x.stage for x in plan.layers)
    if len(chunks) < 2 or chunks != sorted(chunks) or not is_placed:
        raise ValueError("its layers do not follow its chunks")
