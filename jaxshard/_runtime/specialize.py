"""From a call to a `Specialization`: trace it, find its devices, plan it."""

from dataclasses import replace

import jax

from .._errors import warn
from .._lowering.program import Program
from .._lowering.shardings import AnyMesh
from .calls import Call, Convention
from .options import Options
from .specialization import Specialization
from .target import find_target
from .tracing import trace


def specialize(
    convention: Convention, call: Call, options: Options, mesh: AnyMesh | None, rehearse: bool
) -> Specialization:
    if mesh is None and options.like is not None and options.like._binding is not None:
        mesh = options.like.mesh
    program = trace(convention, call, options, mesh)
    target = find_target(options, program.mesh, rehearse)
    if len(target.topology) > 1 and _has_ordered_effects(program):
        warn(
            f"{program.name} runs unsharded, on one device, because JAX cannot order effects across "
            "devices. Drop ordered=True from its prints and callbacks to have it sharded."
        )
        with jax.set_mesh(None):
            program = trace(convention, call, options, None)
        target, options = target.first_device(), replace(options, like=None)
    return Specialization(program, call, options, target)


def _has_ordered_effects(program: Program) -> bool:
    """JAX's own registry of them is private, but it names them all alike."""
    return any(type(effect).__name__.startswith("Ordered") for effect in program.jaxpr.effects)
