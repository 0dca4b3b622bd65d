"""Scores a function that the user has sharded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxshard._errors import PlanError
from jaxshard._machine.hardware import Hardware
from jaxshard._plan.hlo.memory import CompiledBuffer, compiled_memory, fullest_buffers
from jaxshard._plan.hlo.module import HloModule
from jaxshard._plan.reports.mismatches import unplanned_seconds
from jaxshard._plan.reports.score import Contender, Score
from jaxshard._program.notation import format_type, short_type
from jaxshard._program.pins.resolve import ByLeaf
from jaxshard._program.specs import ambient_mesh
from jaxshard._sharding.collectives import merged

from .calls import Convention
from .drivers.driver import Job
from .drivers.specialize import specialize
from .executables.single import SingleExecutable
from .options import parse_options
from .tracing import explicit_mesh_of
from .verify import collectives_of

_UNLIMITED_BUDGET = 2**62


def score(
    function: Any,
    /,
    *args: Any,
    hardware: str | Hardware | None = None,
    memory_budget: float | str | None = None,
    time_limit: float | None = None,
    **kwargs: Any,
) -> Score:
    """Compiles a hand-sharded function, and compares it with jaxshard's plan. Runs nothing.

    Args:
        function: A `jax.jit` with your shardings, or one that takes them from its arguments.
        *args: Arrays, or `ShapeDtypeStruct`s.
        hardware: The machine to model costs for. Default: that of the function's devices.
        memory_budget: For jaxshard's plan, as for `autoshard`.
        time_limit: For the solver, as for `autoshard`.
        **kwargs: The function's keyword arguments.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxshard
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        >>> columns, rows = (jax.NamedSharding(mesh, p) for p in (jax.P(None, "x"), jax.P("x")))
        >>> matmul = jax.jit(lambda x, w: x @ w, in_shardings=(columns, rows))
        >>> square = jax.ShapeDtypeStruct((64, 64), jnp.float32)
        >>> report = jaxshard.score(matmul, square, square)
        >>> [collective.kind for collective in report.given.collectives]
        ['all-reduce']
        >>> print(report)
        Score of <lambda> on ...
    """
    convention = Convention(function, {})
    if not convention.is_jitted:
        raise TypeError(
            f"score takes a function under jax.jit itself, not {function!r}. For one under "
            "autoshard, use its .verify. Split NNX and Equinox modules into arrays and the rest."
        )
    compiled = function.lower(*args, **kwargs).compile()
    # An argument that is never read has the sharding `None`.
    inputs = compiled.in_tree.flatten_up_to(compiled.input_shardings)
    outputs = compiled.out_tree.flatten_up_to(compiled.output_shardings)
    mesh = _mesh_of([*inputs, *outputs])
    pins = [ByLeaf([_pin(sharding, mesh) for sharding in side]) for side in (inputs, outputs)]
    common = {"hardware": hardware, "time_limit": time_limit}
    pinned = parse_options(
        common
        | {
            "mesh": mesh,
            "in_shardings": pins[0],
            "out_shardings": pins[1],
            "memory_budget": _UNLIMITED_BUDGET,
        }
    )
    free = parse_options(
        common | {"ignore_pins": True, "devices": mesh.devices, "memory_budget": memory_budget}
    )
    call = convention.parse(args, kwargs)
    theirs = specialize(Job(convention, call, replace(pinned, is_propagated=True), mesh))
    ours = specialize(Job(convention, call, free, ambient_mesh() or explicit_mesh_of(call)))
    assert isinstance(theirs, SingleExecutable) and isinstance(ours, SingleExecutable)
    own = _contender(theirs, compiled)
    own = replace(own, plan=replace(own.plan, memory_budget=ours.plan.memory_budget))
    return Score(own, _contender(ours, ours.compiled), _notes(ours))


def _mesh_of(shardings: Sequence[Any]) -> Mesh:
    meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    if mesh is None:
        raise PlanError(
            "The function is not sharded: neither it nor its arguments name a mesh. Give it "
            "in_shardings, or pass sharded arguments."
        )
    return mesh


def _pin(sharding: Any, mesh: Mesh) -> NamedSharding | None:
    is_on_mesh = isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape
    return NamedSharding(mesh, sharding.spec) if is_on_mesh else None


def _contender(executable: SingleExecutable, compiled: jax.stages.Compiled) -> Contender:
    module, plan = HloModule(compiled), executable.plan
    (stage,) = plan.stages
    buffers = fullest_buffers(module)
    for array in stage.arguments:
        shard = NamedSharding(stage.mesh, array.spec).shard_shape(array.shape)
        kind = short_type(format_type(array.dtype, shard))
        buffers.append(
            CompiledBuffer(name=array.path, array=kind, bytes=array.bytes_per_device, source="")
        )
    collectives = merged(collectives_of(module, executable.target.topology, stage._mesh))
    extra = unplanned_seconds(plan.collectives, collectives) * _is_native(executable)
    return Contender(
        plan=plan,
        step_seconds=plan.step_seconds + max(extra, 0),
        collectives=collectives,
        peak_bytes=compiled_memory(compiled, executable.target.backend).peak,
        buffers=tuple(sorted(buffers, key=lambda buffer: -buffer.bytes)),
    )


def _is_native(executable: SingleExecutable) -> bool:
    """Whether it was compiled for the platform whose costs the plan models."""
    return executable.plan.hardware.platform in (None, executable.target.platform)


def _notes(planned: SingleExecutable) -> tuple[str, ...]:
    notes = [
        "Both step times come from jaxshard's model, yours with your shardings as the compiler "
        "propagates them. The model favours its own plans, so time both before you rely on it."
    ]
    if planned.target.platform == "cpu":
        notes.append(
            "Both were compiled for CPU devices, which widen 16-bit collectives to 32 bits, emit a "
            "reduce-scatter as an all-reduce, and schedule with little regard to memory."
        )
    if planned.program.mesh is not None:
        notes.append("The plan keeps your mesh, which jax.set_mesh, a shard_map or a type names.")
    return tuple(notes)
