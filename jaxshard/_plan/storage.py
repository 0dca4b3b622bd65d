"""Saves plans as JSON, and loads them. `docs/plans.md` describes the format.

A file may be damaged or edited by hand, so it is checked three times. `_records.py` checks each
value's type. This file checks that the parts of the plan agree with each other. When the plan is
applied, `_program/stablehlo/validate.py` checks its constraints against the program's ops.
"""

import dataclasses
import math
import os
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxshard._errors import PlanError
from jaxshard._files import write_text
from jaxshard._jaxpr.traversal import MOST_EQUATIONS
from jaxshard._pipeline.layers.recompute import OPTIONS
from jaxshard._pipeline.schedules import SCHEDULES
from jaxshard._program.annotations import Annotations, Chain, Constraint, LocalOp, MemoryOrder
from jaxshard._program.graph import NO_STRUCTURE, Spec, Structure, format_spec
from jaxshard._program.stablehlo.validate import divides
from jaxshard._records import Format
from jaxshard._sharding.backends import BACKENDS

from .record import Pipeline, PlanRecord

AnyPlan = typing.TypeVar("AnyPlan", bound=PlanRecord)


def dumps(plan: PlanRecord) -> str:
    return _PLAN.dumps(plan)


def save(plan: PlanRecord, path: str | os.PathLike[str]) -> None:
    write_text(path, dumps(plan))


def save_all(plans: Sequence[PlanRecord], path: str | os.PathLike[str]) -> None:
    """Writes several plans to one file: the first as `save` would, and the rest under "others"."""
    write_text(path, _PLAN.dumps(plans[0], others=tuple(plans[1:])))


def loads(kind: type[AnyPlan], content: str | bytes, name: str) -> AnyPlan:
    """Parses JSON that holds one plan, and returns an instance of `kind`. Error messages refer to
    the JSON by `name`."""
    first, *others = _loads_all(kind, content, name)
    if others:
        raise PlanError(
            f"{name} holds {1 + len(others)} plans. Read them with Plan.load_all, or give the "
            "file as plan=, and each call takes its own."
        )
    return first


def load(kind: type[AnyPlan], path: str | os.PathLike[str]) -> AnyPlan:
    return loads(kind, Path(path).read_bytes(), str(path))


def load_all(kind: type[AnyPlan], path: str | os.PathLike[str]) -> tuple[AnyPlan, ...]:
    return _loads_all(kind, Path(path).read_bytes(), str(path))


def _loads_all(kind: type[AnyPlan], content: str | bytes, name: str) -> tuple[AnyPlan, ...]:
    def build(document: dict) -> tuple[AnyPlan, ...]:
        plans = (
            _PLAN.decode(kind, {"reading": 1} | document, "plan"),  # The first release has no key.
            *_PLAN.decode(tuple[kind, ...], document.get("others", []), "others"),  # type: ignore[valid-type]
        )
        for plan in plans:
            _check_plan(plan)
        return plans

    return _PLAN.loads(content, name, build)


def _check_plan(plan: PlanRecord) -> None:
    """Raises a `ValueError` that describes the first way in which `plan` contradicts itself."""
    if not plan.stages or (len(plan.stages) > 1) != (plan.pipeline is not None):
        raise ValueError(
            f"it has {len(plan.stages)} stages, and {'a' if plan.pipeline else 'no'} pipeline"
        )
    if plan.pipeline is None and plan.stages[0]._annotations is None:
        raise ValueError("its stage lacks 'annotations'")
    if unknown := {layer.recompute for layer in plan.layers} - {*OPTIONS}:
        raise ValueError(f"it has the recompute option {unknown.pop()!r}")
    rewrites = plan._rewrites
    if (
        min(rewrites.chunks, rewrites.partial_sums, rewrites.sorted_parts, rewrites.microbatches)
        < 1
    ):
        raise ValueError("its rewrites have no chunks, partial sums, sorted parts or microbatches")
    if plan._overlap not in (None, *BACKENDS[plan.hardware.platform].overlap_options):
        raise ValueError(f"it has the overlap {plan._overlap!r}, which its hardware lacks")
    if plan._frame is not None and plan._frame.mesh != plan.stages[0]._mesh:
        raise ValueError("its job is on another mesh")
    _check_meshes(plan)
    _check_specs(plan)
    if plan.pipeline is not None:
        _check_pipeline(plan, plan.pipeline)


def _check_meshes(plan: PlanRecord) -> None:
    meshes = [stage._mesh for stage in plan.stages]
    devices = [position for mesh in meshes for position in mesh.order]
    shapes = {(mesh.names, mesh.sizes, len(mesh.order)) for mesh in meshes}
    has_one_mesh_of_a_size = len(shapes) == len({count for _, _, count in shapes})
    has_valid_axes = all(
        len(set(names)) == len(names) == len(sizes) and math.prod(sizes) == count > 0
        for names, sizes, count in shapes
    )
    lists_each_once = sorted(devices) == list(range(len(devices)))
    if not (has_one_mesh_of_a_size and has_valid_axes and lists_each_once):
        raise ValueError("its mesh does not list each device once")
    count = plan.hardware.device_count
    if count is not None and count < len(devices):
        raise ValueError(f"its mesh has {len(devices)} devices, and its hardware {count}")


def _check_specs(plan: PlanRecord) -> None:
    names = {name for stage in plan.stages for name in stage._mesh.names}
    for spec in filter(None, set(_specs(plan))):
        used = [name for axes in spec for name in axes]
        if unknown := set(used) - names:
            raise ValueError(f"it uses the axes {sorted(unknown)}, which its mesh lacks")
        if len(set(used)) < len(used):
            raise ValueError(f"it splits an array twice over one axis, as {format_spec(spec)}")
    for stage in plan.stages:
        mesh = dict(zip(stage._mesh.names, stage._mesh.sizes))
        for array in stage.arguments + stage.results:
            is_on_mesh = all(name in mesh for axes in array.layout for name in axes)
            is_even = is_on_mesh and divides(array.layout, array.shape, mesh)
            if len(array.layout) != len(array.shape) or not (is_even or array.is_padded):
                raise ValueError(f"{format_spec(array.layout)} does not divide {array.path}")
        if any(len(array.layout) != len(array.shape) for array in stage.largest_buffers):
            raise ValueError("the sharding of a buffer is not of its rank")
        if len(stage.parallelism) not in (0, len(mesh)):
            raise ValueError("its parallelism does not have an entry for each axis")


def _specs(plan: PlanRecord) -> Iterator[Spec | None]:
    """Yields every sharding that the plan mentions. It also yields `None` for optimization
    barriers, since a `Chain` stores them among its shardings."""
    for stage in plan.stages:
        yield from (a.layout for a in stage.arguments + stage.results + stage.largest_buffers)
        yield from (spec for c in stage.collectives for spec in (c.before, c.after, (c.axes,)))
    yield from (split.axes for split in plan._splits)
    if frame := plan._frame:
        yield from (each.layout for each in frame.arguments + frame.results)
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
    chunk_stages = tuple(chunk.stage for chunk in pipeline.chunks)
    policy = SCHEDULES[name]
    is_regular = policy.takes_any_stage_order or chunk_stages == policy.chunk_stages(
        count, len(chunk_stages) // count
    )
    if set(chunk_stages) != set(range(count)) or not is_regular:
        raise ValueError(f"its chunks do not follow the {name} schedule over {count} stages")
    chunks = [layer.chunk for layer in plan.layers]
    is_placed = all(dict(enumerate(chunk_stages)).get(x.chunk) == x.stage for x in plan.layers)
    if len(chunks) < 2 or chunks != sorted(chunks) or not is_placed:
        raise ValueError("its layers do not follow its chunks")


@dataclasses.dataclass(frozen=True)
class _StoredAnnotations:
    """A plan's sharding constraints, in the compact form in which a file holds them.

    Each constraint applies a sequence of shardings, its `Chain`, to one operand. Thousands of
    constraints repeat a few chains, so each chain is written only once.
    """

    fingerprint: str
    chains: tuple[Chain, ...]
    constraints: tuple[int, ...]
    """Three numbers for each constraint: its op, its operand, and an index into `chains`."""
    local_ops: tuple[LocalOp, ...]
    memory_orders: tuple[MemoryOrder, ...]
    is_squeezed: bool
    """The value of `Annotations.has_memory_limit`, under the key that saved plans use for it."""
    is_stand_in: bool = False
    structure: Structure = NO_STRUCTURE

    @classmethod
    def pack(cls, annotations: Annotations) -> "_StoredAnnotations":
        chains: dict[Chain, int] = {}
        numbers: list[int] = []
        for op, operand, chain in annotations.constraints:
            numbers += op, operand, chains.setdefault(chain, len(chains))
        return cls(
            annotations.fingerprint,
            tuple(chains),
            tuple(numbers),
            annotations.local_ops,
            annotations.memory_orders,
            annotations.has_memory_limit,
            annotations.is_stand_in,
            annotations.structure,
        )

    def unpack(self) -> Annotations:
        ops, operands, chains = (self.constraints[i::3] for i in range(3))
        if len(self.constraints) % 3 or not set(chains) <= set(range(len(self.chains))):
            raise ValueError("its constraints do not match its chains")
        constraints = map(Constraint, ops, operands, (self.chains[chain] for chain in chains))
        extras = self.local_ops, self.memory_orders, self.is_squeezed, self.is_stand_in
        return Annotations(self.fingerprint, tuple(constraints), *extras, self.structure)


_PLAN = Format(
    noun="plan",
    version=1,
    writer="Plan.save",
    remedy="plan again and save it",
    error=PlanError,
    packed={Annotations: _StoredAnnotations},
)
