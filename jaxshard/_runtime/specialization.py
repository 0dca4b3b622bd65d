"""A function specialised to one signature: its plan, its lowering and its executable."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from .._lowering.passes import compile_annotated, lower_unplanned, read_graph, write_annotations
from .._lowering.program import Program, shardings
from .._lowering.shardings import AnyMesh
from .._plan import storage
from .._plan.plan import Binding, Plan
from .._planner.listing import list_strategies
from .._planner.planner import plan_graph
from . import frameworks, reuse
from .calls import Call
from .debug import Debugger
from .executable import Executable
from .hosts import agree_on_plan
from .options import Options
from .progress import progress
from .target import Target


class Specialization:
    """Plans when it is made. The rest happens when it is first needed."""

    def __init__(self, program: Program, call: Call, options: Options, target: Target) -> None:
        self._debugger = Debugger(program.name)
        if options.plan is not None:
            reuse.check_applies(options.plan, program, target, options.memory_budget)
        elif options.like is not None:
            program = reuse.adopt_shardings(options.like, program, target)
        self._program, self._options, self.target = program, options, target
        self.is_explicit = program.is_explicit
        plan = options.plan or agree_on_plan(self._make_plan, target.devices)
        self.mesh = target.mesh(plan.stages[0]._mesh)
        self.plan = replace(plan, _binding=self._bind(plan, call, self.mesh))
        self._debugger.show("plan.txt", self.plan.explain)
        self._debugger.dump("plan.json", lambda: storage.dumps(self.plan))
        if self._debugger.dumps or options.plan is not None:  # Lowering checks a given plan's ops.
            self._debugger.dump(
                "after.mlir", functools.partial(self.lowered.as_text, debug_info=True)
            )

    def _make_plan(self) -> Plan:
        program, options, target = self._program, self._options, self.target
        with progress(program.name) as report:
            report("lowering")
            lowered = lower_unplanned(program, target.any_mesh(), target.platform)
            self._debugger.dump("before.mlir", lambda: lowered.as_text(debug_info=True))
            graph = read_graph(lowered, program)
            mesh = target.fixed_layout() or (options.like and options.like.stages[0]._mesh)
            plan, decisions = plan_graph(
                graph,
                program,
                target.topology,
                mesh,
                options.memory_budget,
                options.time_limit,
                report,
            )
        self._debugger.show("strategies.txt", lambda: list_strategies(decisions))
        return plan

    def _bind(self, plan: Plan, call: Call, mesh: AnyMesh) -> Binding:
        program, (stage,) = self._program, plan.stages
        self._in_specs = [array.axes for array in stage.arguments]
        self._out_specs = [array.axes for array in stage.results]
        blank = call._replace(statics=tuple((where, None, kind) for where, _, kind in call.statics))
        positional, keywords = blank.with_statics(
            shardings(mesh, program.arguments, self._in_specs)
        )
        result = program.out_tree.unflatten(shardings(mesh, program.results, self._out_specs))
        return Binding(mesh, *map(frameworks.as_given, (positional, keywords, result)))

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        program = self._program
        lowered = program.lower(self.mesh, self.target.platform, self._in_specs, self._out_specs)
        write_annotations(lowered, program, self.plan.stages[0]._annotations, self.mesh)
        return lowered

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return compile_annotated(self.lowered)

    @functools.cached_property
    def executable(self) -> Callable[[list[Any]], Any]:
        return Executable(self.compiled, self._program, self.mesh, self._in_specs, self._out_specs)
