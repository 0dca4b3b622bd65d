"""Works out from the user's options which pipelines the search may try. Raises an error if the step
cannot run as a pipeline."""

import itertools
from dataclasses import replace

from jax.extend.core import Var
from jax.sharding import AbstractMesh, Mesh

from jaxshard._errors import PlanError
from jaxshard._jaxpr.compat import ordered_effects
from jaxshard._jaxpr.equations import as_jaxpr
from jaxshard._jaxpr.traversal import named_meshes
from jaxshard._machine.topology import LogicalMesh, Submeshes
from jaxshard._pipeline.layers.defaults import CLOSES_OVER_BATCH
from jaxshard._pipeline.layers.recompute import options_by_layer
from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._pipeline.routines.step import Step, has_loop
from jaxshard._pipeline.schedules import DEFAULT_SCHEDULE
from jaxshard._program.graph import Pin
from jaxshard._program.program import Program
from jaxshard._program.specs import AnyMesh
from jaxshard._search.pipelines import AllowedPipelines
from jaxshard._search.target import Target

from . import reuse
from .like import shared_shardings
from .options import Options


def stage_mesh_of(mesh: AnyMesh | None) -> AbstractMesh | None:
    """The mesh of one stage: the user's mesh without its first axis, which runs over the stages."""
    if mesh is None or len(mesh.axis_names) == 1:
        return None
    return AbstractMesh(mesh.axis_sizes[1:], mesh.axis_names[1:])


def check_can_be_cut(program: Program, step: Step, stage_mesh: AnyMesh | None) -> None:
    """Raises a `PlanError` that names the cause, if the step cannot run as a pipeline."""
    everything = as_jaxpr([*step.before, *step.body, *step.after], [], [])
    meshes = itertools.chain(named_meshes(everything.jaxpr), filter(None, [program.mesh]))
    if program.is_explicit or any(stage_mesh is None or isinstance(m, Mesh) for m in meshes):
        raise PlanError(
            f"{program.name} names a mesh, in its shardings or in its arguments' types, but each "
            "stage of a pipeline has its own. Give mesh= with the stages along its first axis, and "
            "pin with bare PartitionSpecs over the other axes; or drop the pins."
        )
    if has_loop(program) and not step.sources:
        raise PlanError(
            f"The loss in {program.name} is given no batch, so there is nothing to pass from "
            f"stage to stage. {CLOSES_OVER_BATCH}"
        )
    if ordered_effects(everything):
        raise PlanError(
            f"{program.name} has ordered effects, which JAX cannot order across stages. Drop "
            "ordered=True from its prints and callbacks."
        )


def allowed_pipelines(
    options: Options, target: Target, program: Program, split: SplitStep
) -> AllowedPipelines:
    pipelining, like, count = options.pipelining, options.like, len(split.layer_names)
    default = None if split.is_training else "none"
    recompute: tuple[str | None, ...] = (default,) * split.hidden_count
    if pipelining.recompute is not None:
        recompute = options_by_layer(pipelining.recompute, split.hidden_count)
    layer_stages, pins = pipelining.layer_stages, _own_pins(program, split)
    if like is None:
        divisions, meshes = _submeshes(options, target, program, split)
    else:
        reuse.check_device_count(like, target)
        layer_stages = tuple(layer.stage for layer in like.layers)
        pins = shared_shardings(like, split) | pins
        divisions, meshes = _fixed([stage._mesh for stage in like.stages])
    if layer_stages is not None and len(layer_stages) != count:
        raise PlanError(
            f"The placement has {len(layer_stages) - 2} hidden layers, and {program.name} has "
            f"{_hidden_layers(split)}."
        )
    return AllowedPipelines(
        submeshes={len(division): division for division in divisions},
        schedules=pipelining.schedules,
        chunks_per_stage=pipelining.chunks_per_stage,
        recompute=("none", *recompute, "none"),
        layer_stages=layer_stages or (None,) * count,
        meshes=meshes,
        pins=pins,
    )


def as_one_stage(target: Target, program: Program, split: SplitStep) -> AllowedPipelines:
    """A pipeline of one stage on all the devices, in which any hidden layer may be recomputed."""
    return AllowedPipelines(
        submeshes={1: (tuple(range(len(target.topology))),)},
        schedules=(DEFAULT_SCHEDULE,),
        chunks_per_stage=None,
        recompute=("none", *[None] * split.hidden_count, "none"),
        layer_stages=(None,) * len(split.layer_names),
        meshes={len(target.topology): mesh} if (mesh := target.fixed_mesh()) else {},
        pins=_own_pins(program, split),
    )


def _submeshes(
    options: Options, target: Target, program: Program, split: SplitStep
) -> tuple[tuple[Submeshes, ...], dict[int, LogicalMesh]]:
    """Returns two things: the ways to divide the devices into stages, and the meshes that the user
    has fixed for them, as `AllowedPipelines.meshes` holds them."""
    pipelining = options.pipelining
    devices = len(target.topology)
    named = target.fixed_mesh()
    if pipelining.device_groups is not None and target.devices is not None:
        positions = (map(target.devices.index, group) for group in pipelining.device_groups)
        return (tuple(tuple(sorted(group)) for group in positions),), {}
    counts = [count for count in range(2, split.hidden_count + 1) if devices % count == 0]
    if isinstance(pipelining.stages, int):
        counts = [pipelining.stages]
        _check_count(
            counts[0], devices, program, split, is_placed=pipelining.layer_stages is not None
        )
    if named is None:
        return tuple(map(target.topology.submeshes, counts)), {}
    if named.sizes[0] not in counts:
        if pipelining.stages == "auto":
            return (), {}
        raise PlanError(
            f"The first axis of a pipeline's mesh runs over its stages, but the mesh is {named} "
            f"and stages={pipelining.stages}. Reshape the mesh, or give devices= in its place."
        )
    size = devices // named.sizes[0]
    names, sizes = named.names[1:] or ("x",), named.sizes[1:] or (1,)
    groups = (named.order[start : start + size] for start in range(0, devices, size))
    return _fixed([LogicalMesh(names, sizes, group) for group in groups])


def _fixed(stages: list[LogicalMesh]) -> tuple[tuple[Submeshes, ...], dict[int, LogicalMesh]]:
    """Builds the result of `_submeshes` from the mesh of each stage."""
    meshes = {m.device_count: replace(m, order=tuple(range(m.device_count))) for m in stages}
    return (tuple(mesh.order for mesh in stages),), meshes


def _check_count(
    stages: int, devices: int, program: Program, split: SplitStep, is_placed: bool
) -> None:
    if stages > devices:
        raise PlanError(
            f"Each of {stages} stages needs a device, and there are {devices}. Use fewer stages, "
            "or choose other devices with devices=."
        )
    if stages > split.hidden_count and not is_placed:
        raise PlanError(
            f"Each of {stages} stages needs a hidden layer, and {program.name} has "
            f"{_hidden_layers(split)}. Use fewer stages, or mark cuts with "
            "jaxshard.stage_boundary. Layers are not found inside fori_loop, while_loop, or one "
            "jax.checkpoint around all, nor if the loss closes over its batch."
        )


def _hidden_layers(split: SplitStep) -> str:
    names = split.layer_names[1:-1]
    return f"{len(names)}" + (f" ({names[0]} to {names[-1]})" if len(names) > 1 else "")


def _own_pins(program: Program, split: SplitStep) -> dict[Var, Pin]:
    """Maps variables of `split` to the shardings that the user pinned them to. An array of stacked
    layers has one variable per layer. Each gets the array's pin, with the layer dimension
    unsharded."""
    pins: dict[Var, Pin] = {}
    for leaf, (pieces, axis) in zip(
        (*program.arguments, *program.results), (*split.arguments, *split.results)
    ):
        if leaf.pin is not None:
            pin = tuple(() if dim == axis else axes for dim, axes in enumerate(leaf.pin))
            pins |= dict.fromkeys(pieces, pin)
    return pins
