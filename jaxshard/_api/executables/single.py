"""Runs a plan that is one program on one mesh."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax

from jaxshard._plan.hlo import CompiledMemory, compiled_memory
from jaxshard._plan.plan import Plan
from jaxshard._program.program import Program, public_shardings
from jaxshard._search.target import Target

from ..calls import Call
from .arguments import MoveWatcher, Runner
from .executable import Annotated, Compiled, Executable


class SingleExecutable(Executable):
    def __init__(
        self, program: Program, call: Call, target: Target, plan: Plan, is_saved: bool
    ) -> None:
        super().__init__(program, target, plan, is_saved)
        (stage,) = plan.stages
        self.mesh = target.mesh(stage._mesh)
        self._in_specs = [array.layout for array in stage.arguments]
        self._out_specs = [array.layout for array in stage.results]
        self.in_shardings = public_shardings(self.mesh, program.arguments, self._in_specs)
        out_shardings = public_shardings(self.mesh, program.results, self._out_specs)
        self.plan = self._bind(plan, call, [self.mesh], self.in_shardings, out_shardings)

    @property
    def lowered(self) -> jax.stages.Lowered:
        return self._annotated.lowered

    @functools.cached_property
    def _annotated(self) -> Annotated:
        program, (stage,) = self.program, self.plan.stages
        assert stage._annotations is not None
        if self.plan.recomputed or any(layer.recompute != "none" for layer in self.plan.layers):
            options = {**self.target.backend.barrier_options, **program.compiler_options}
            program = replace(program, compiler_options=options)
        specs = self._in_specs, self._out_specs
        return self._lower_with(program, self.mesh, specs, stage._annotations)

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self._compile_on(self.plan.stages[0]._mesh, self._annotated)

    def check_program(self) -> None:
        self.lowered  # noqa: B018  Lowering is what compares the ops.

    def lowered_stages(self) -> tuple[dict[str, jax.stages.Lowered], ...]:
        return ({self.program.name: self.lowered},)

    def compiled_runs(self) -> Iterator[tuple[int, Compiled, int]]:
        yield 0, self.compiled, 1

    def compiled_memory(self) -> CompiledMemory:
        memory = compiled_memory(self.compiled, self.target.backend)
        memory = memory._replace(arguments=memory.arguments + self.plan.waiting_bytes)
        if self.target.backend.has_host_memory:
            return memory
        # This compiler has one memory, and counts the arguments that are on the host in it.
        on_host = sum(a.bytes_per_device for a in self.plan.stages[0].arguments if a.is_on_host)
        return memory._replace(arguments=memory.arguments - on_host)

    def has_placed(self, call: Call) -> bool:
        planned = self.program.arguments
        if self.program.is_explicit or len(call.leaves) != len(planned):
            return False
        updated, stays = set(self.program.carried.values()), set[int]()
        has_grown = has_shrunk = False
        for position, (leaf, old) in enumerate(zip(call.leaves, planned)):
            shape = jax.typeof(leaf).shape
            if len(shape) != len(old.shape):
                return False
            has_grown |= any(map(operator.gt, shape, old.shape))
            has_shrunk |= any(map(operator.lt, shape, old.shape))
            is_placed = getattr(leaf, "sharding", None) == self.in_shardings[position]
            stays |= {position} if is_placed and shape == old.shape != () else set()
        # State that the call returns is moved only once, so a larger call may shard it afresh.
        sizes = [(math.prod(planned[i].shape), i in updated) for i in stays]
        is_mostly_read = sum(-size if is_updated else size for size, is_updated in sizes) > 0
        return is_mostly_read if has_grown else has_shrunk and bool(stays)

    def runner(self, leaves: list[Any]) -> Callable[[list[Any]], Any]:
        return self._runner.for_arguments(leaves)

    @functools.cached_property
    def _runner(self) -> Runner:
        self._warn_if_over_budget()
        frame, specs = self.plan._frame, (self._in_specs, self._out_specs)
        watcher = MoveWatcher(self.program, frame and {each.path for each in frame.arguments})
        return Runner(self.compiled, self.program, self.mesh, *specs, watcher)
