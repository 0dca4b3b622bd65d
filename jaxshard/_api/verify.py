"""Compiles or runs an executable, to compare it with its plan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxshard._machine.topology import LogicalMesh, Topology
from jaxshard._pipeline.run.arrays import join_stages
from jaxshard._plan.hlo import CompiledCollective, HloModule, read_collectives
from jaxshard._plan.reports.verify import (
    ResultDifference,
    Verification,
    result_difference,
    unplanned_seconds,
    verification,
)
from jaxshard._program.sharding_rules.calls import WITHOUT_RULES, setting
from jaxshard._sharding.spans import Collective, merged

from .calls import Call, Convention
from .executables.executable import Executable


def verify(executable: Executable) -> Verification:
    """Compares compiled collectives and memory with the plan's.

    On a pipeline, collectives are summed over this process's stages.
    """
    predicted, compiled = _collectives(executable)
    return verification(executable.plan, predicted, compiled, executable.compiled_memory())


def modelled_seconds(executable: Executable) -> float:
    """The plan's modelled step time, plus the time of any collectives that the compiler added.
    Those are left out if the program was compiled for another kind of chip than the plan models."""
    plan = executable.plan
    if not executable.is_native:
        return plan.step_seconds
    predicted, compiled = _collectives(executable)
    stages = len({stage for stage, _, _ in executable.compiled_runs()})
    return plan.step_seconds + max(unplanned_seconds(predicted, compiled), 0) / stages


def _collectives(executable: Executable) -> tuple[list[Collective], tuple[CompiledCollective, ...]]:
    plan, runs = executable.plan, list(executable.compiled_runs())
    compiled = merged(
        replace(collective, count=collective.count * count)
        for stage, program, count in runs
        for collective in collectives_of(
            HloModule(program, executable.program.while_trips),
            executable.target.topology,
            plan.stages[stage]._mesh,
        )
    )
    stages = dict.fromkeys(stage for stage, _, _ in runs)
    return [each for stage in stages for each in plan.stages[stage].collectives], compiled


def collectives_of(
    module: HloModule, topology: Topology, mesh: LogicalMesh
) -> Iterator[CompiledCollective]:
    sizes = dict(zip(mesh.names, mesh.sizes))
    return read_collectives(module, sizes, topology.network(mesh, mesh.names))


def compare_results(
    executable: Executable, convention: Convention, call: Call
) -> tuple[ResultDifference, ...]:
    """Runs the function with the plan and under plain `jax.jit`, and compares the results.

    Both run on copies of the arguments, so nothing is donated and no object is updated.
    """
    program = executable.program
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves):
        raise TypeError(
            "compare_results=True runs the function: give arrays, not ShapeDtypeStructs."
        )

    def copies() -> list[Any]:
        # Where shardings are part of the types, the function may depend on them.
        return list(map(jnp.copy, call.leaves)) if program.is_explicit else join_stages(call.leaves)

    got = executable.runner(leaves := copies())(leaves)
    args, kwargs = call.with_statics(copies())
    with program.tracing(), setting(WITHOUT_RULES):
        want = convention.jitted(args, kwargs)(*args, **kwargs)
    paths = (leaf.path for leaf in program.results)
    return tuple(
        map(result_difference, paths, *(jax.tree.leaves(join_stages(x)) for x in (got, want)))
    )
