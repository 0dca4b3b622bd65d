"""Finds which of a plan's compiler options to pass on."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxshard._machine.detect import Device
from jaxshard._plan.plan import Plan
from jaxshard._program.program import Program

from ..target import Target

_FLAG_VARIABLES = "XLA_FLAGS", "LIBTPU_INIT_ARGS"


class CompilerOptions(NamedTuple):
    passed: dict[str, int]
    notes: tuple[str, ...]
    """On those that the compiler lacks."""


def compiler_options(plan: Plan, program: Program, target: Target) -> CompilerOptions:
    """Leaves out what the user has set, and all if another platform's devices stand in."""
    if plan.hardware.platform != target.platform:
        return CompilerOptions({}, ())
    flags = re.findall(r"--(?:no)?(\w+)", " ".join(os.getenv(name, "") for name in _FLAG_VARIABLES))
    given = {*flags, *program.compiler_options}
    own = {name: value for name, value in plan.compiler_options.items() if name not in given}
    lacking = [
        name for name in own if target.devices and _lacks(_own(target.devices), name, own[name])
    ]
    return CompilerOptions(
        {name: value for name, value in own.items() if name not in lacking},
        tuple(
            f"the costs assume the compiler option {name}={own[name]}, which this compiler lacks"
            for name in lacking
        ),
    )


def _own(devices: tuple[Device, ...]) -> Device:
    """One that this process can compile for."""
    return next((d for d in devices if d.process_index == jax.process_index()), devices[0])


@functools.cache
def _lacks(device: Device, name: str, value: Any) -> bool:
    """XLA lists its options nowhere, so this compiles a tiny program with one."""
    scalar = jax.ShapeDtypeStruct((), jnp.int32, sharding=jax.sharding.SingleDeviceSharding(device))
    try:
        with jax.set_mesh(None):
            jax.jit(lambda x: x).lower(scalar).compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        if name not in str(error):
            raise
        return True
    return False
