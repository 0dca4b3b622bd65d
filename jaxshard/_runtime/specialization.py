"""A function with its plan for one signature, and the lowering and executable that follow."""

import functools
from dataclasses import replace

import jax

from .._errors import warn
from .._lowering.passes import compile_annotated, write_annotations
from .._lowering.program import Program, shardings
from .._machine.compilers import tpu_memory_options
from .._plan.plan import Binding, Plan
from .._units import format_bytes
from . import frameworks
from .calls import Call
from .compiled import peak_bytes
from .executable import Executable
from .target import Target


class Specialization:
    def __init__(self, program: Program, call: Call, target: Target, plan: Plan) -> None:
        self.program, self.target = program, target
        (stage,) = plan.stages
        self.mesh = target.mesh(stage._mesh)
        self._in_specs = [array.layout for array in stage.arguments]
        self._out_specs = [array.layout for array in stage.results]
        self.plan = replace(plan, _binding=self._bind(call))

    def _bind(self, call: Call) -> Binding:
        program = self.program
        blank = call._replace(statics=tuple((where, None, kind) for where, _, kind in call.statics))
        positional, keywords = blank.with_statics(
            shardings(self.mesh, program.arguments, self._in_specs)
        )
        result = program.out_tree.unflatten(shardings(self.mesh, program.results, self._out_specs))
        trees = map(frameworks.as_given, (positional, keywords, result))
        return Binding(self.mesh, *trees, place=frameworks.place)  # type: ignore[misc]

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        program, (stage,) = self.program, self.plan.stages
        if stage._annotations.is_squeezed and self.target.platform == "tpu":
            fixed = sum(array.bytes_per_device for array in stage.arguments)
            options = tpu_memory_options(self.plan.memory_budget, fixed)
            program = replace(program, compiler_options=options | program.compiler_options)
        lowered = program.lower(self.mesh, self.target.platform, self._in_specs, self._out_specs)
        write_annotations(lowered, program, stage._annotations, self.mesh)
        return lowered

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return compile_annotated(self.lowered)

    @functools.cached_property
    def executable(self) -> Executable:
        plan, compiled = self.plan, self.compiled
        if compiled.memory_analysis() and (peak := peak_bytes(compiled)) > plan.memory_budget:
            warn(
                f"{plan.function} compiled to {format_bytes(peak)} per device, over its budget of "
                f"{format_bytes(plan.memory_budget)}; the plan expected "
                f"{format_bytes(plan.peak_bytes)}. Pass check_memory=True to have it planned "
                "again until the compiler's figure fits."
            )
        return Executable(compiled, self.program, self.mesh, self._in_specs, self._out_specs)
