"""Runs a plan that is a pipeline. Each stage runs many small programs on a mesh of its own."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard._errors import PlanError
from jaxshard._jaxpr.equations import dtype, has_dtype, nbytes, shape
from jaxshard._pipeline.routines.routine import Routine
from jaxshard._pipeline.routines.split import SplitStep
from jaxshard._pipeline.routines.unstack import LeafVariables
from jaxshard._pipeline.run.arrays import STAGE_AXIS, StagedArray, StagedSharding, send
from jaxshard._pipeline.run.executor import Executor
from jaxshard._pipeline.run.instructions import InstructionList, list_instructions, memory_timeline
from jaxshard._pipeline.shard_routines import RoutinePlan
from jaxshard._plan.hlo import CompiledMemory, temporary_bytes
from jaxshard._plan.plan import Plan
from jaxshard._program.annotations import Remat
from jaxshard._program.graph import Spec
from jaxshard._program.program import Program, memory_kind_of
from jaxshard._program.specs import ambient_mesh, partition_spec
from jaxshard._program.stablehlo.lower import another_program
from jaxshard._program.stablehlo.validate import divides
from jaxshard._search.target import Target

from ..agreement import finish_together
from ..calls import Call
from .arguments import MoveWatcher
from .executable import Annotated, Compiled, Executable

_SHARED_BYTES = 2**20
"""A result up to this size, such as the loss, is sent to every process."""


class PipelineExecutable(Executable):
    def __init__(
        self,
        program: Program,
        call: Call,
        target: Target,
        plan: Plan,
        split: SplitStep,
        is_saved: bool,
    ) -> None:
        assert plan.pipeline is not None
        super().__init__(program, target, plan, is_saved)
        self._split = split
        if (
            len(plan.layers) != len(split.layer_names)
            or plan.pipeline.microbatches != split.microbatches
        ):
            raise another_program(program.name)
        for number, layer in enumerate(plan.layers):
            if layer._values and not split.residuals(number).allows(Remat(layer._values)):
                raise another_program(program.name)
        chunks, recompute = zip(*((x.chunk, x._values or x.recompute) for x in plan.layers))
        self._schedule = plan.pipeline._schedule()
        self._listed = functools.cache(lambda own: list_instructions(split, own, chunks, recompute))
        self._listing = self._listed(self._schedule.outline)
        """The step's instructions, with fewer microbatches if it has very many."""
        self._sizes = [stage._mesh.device_count for stage in plan.stages]
        routines = self._listing.routines(self._sizes)
        self._routines = dict(zip(routines, plan.pipeline._routines))
        ports = [(len(r.inputs), len(r.outputs)) for r, _ in routines]
        if ports != [(len(r.inputs), len(r.outputs)) for r in plan.pipeline._routines]:
            raise another_program(program.name)
        self._runs = self._listing.runs(self._schedule)
        self._meshes = [target.mesh(stage._mesh) for stage in plan.stages]
        self._shardings = self._slot_shardings(self._listing)
        if is_saved:
            self._check_shardings(plan)
        self._lower = functools.cache(self._lower_routine)
        self._compile = functools.cache(self._compile_routine)
        self.in_shardings = _regrouped(
            split.arguments,
            [self._shardings[slot] for slot in self._listing.arguments],
            StagedSharding,
        )
        self._shared = self._shared_results()
        returned = [
            self._shared.get(i) or self._shardings[s] for i, s in enumerate(self._listing.results)
        ]
        out_shardings = _regrouped(split.results, returned, StagedSharding)
        self.plan = self._bind(plan, call, self._meshes, self.in_shardings, out_shardings)

    @property
    def lowered(self) -> jax.stages.Lowered:
        raise PlanError(
            f"{self.program.name} is a pipeline of {len(self._meshes)} stages, each with programs "
            "of its own. Use .lower_stages(*args)."
        )

    def check_program(self) -> None:
        """Checks that the stages' programs have the ops that the plan expects, by lowering them."""
        for routine, stage in {(r, self._sizes[s]): (r, s) for r, s in self._runs}.values():
            self._lower(routine, stage)

    def lowered_stages(self) -> tuple[dict[str, jax.stages.Lowered], ...]:
        stages: tuple[dict[str, jax.stages.Lowered], ...] = tuple({} for _ in self._meshes)
        for routine, stage in self._runs:
            names = (f"{routine.name} {number}".removesuffix(" 1") for number in itertools.count(1))
            stages[stage][next(n for n in names if n not in stages[stage])] = self._lower(
                routine, stage
            ).lowered
        return stages

    def compiled_runs(self) -> Iterator[tuple[int, Compiled, int]]:
        for (routine, stage), count in self._runs.items():
            if (compiled := self._local(routine, stage)) is not None:
                yield stage, compiled, count

    def compiled_memory(self) -> CompiledMemory:
        """The peak memory of the fullest stage: the arrays that are live between its programs, plus
        the compiler's figure for the temporaries of the program that is running."""
        working = {
            (routine, stage): temporary_bytes(analysis, self.target.backend)
            for routine, stage in self._runs
            if (compiled := self._local(routine, stage))
            and (analysis := compiled.memory_analysis())
        }
        sizes = {
            slot: math.prod(sharding.shard_shape(shape(slot.var))) * dtype(slot.var).itemsize
            for slot, sharding in dict(zip(self._listing.slots, self._shardings)).items()
        }
        totals = memory_timeline(
            self._listed(self._schedule), sizes.__getitem__, lambda *run: working.get(run, 0)
        ).totals
        fullest = totals.max(axis=1).argmax()
        arguments = (self._listing.slots[slot] for slot in self._listing.arguments)
        held = sum(sizes[slot] for slot in arguments if slot.stage == fullest)
        return CompiledMemory(held, int(totals.max()) - held)

    def runner(self, leaves: list[Any]) -> Callable[[list[Any]], Any]:
        executor, watcher = self._executor, MoveWatcher(self.program)

        def run(leaves: list[Any]) -> Any:
            with jax.set_mesh(None) if ambient_mesh() else contextlib.nullcontext():
                placed = watcher.placed(leaves, self.in_shardings)
                pieces = [
                    p for x in placed for p in (x.pieces if isinstance(x, StagedArray) else (x,))
                ]
                results = executor.run(pieces)
                for position, sharding in self._shared.items():
                    results[position] = self._share(results[position], sharding)
            return self.program.out_tree.unflatten(
                _regrouped(self._split.results, results, StagedArray)
            )

        return run

    @functools.cached_property
    def _executor(self) -> Executor:
        listing = self._listed(self._schedule)
        with jax.set_mesh(None):
            # A first transfer would time out while its other end was still compiling.
            finish_together(lambda: list(self.compiled_runs()), self.target.devices)
            is_outline = listing is self._listing
            shardings = self._shardings if is_outline else self._slot_shardings(listing)
            executor = Executor(listing, shardings, self._local)
        self._warn_if_over_budget()
        return executor

    def _plan_of(self, routine: Routine, stage: int) -> RoutinePlan:
        return self._routines[routine, self._sizes.index(self._sizes[stage])]

    def _local(self, routine: Routine, stage: int) -> Compiled | None:
        """Compiles `routine`, one of the programs of `stage`. Returns `None` if this process holds
        none of the stage's devices."""
        mesh = self._meshes[stage]
        # Compile-only devices belong to processes that do not exist.
        is_elsewhere = self.target.devices and jax.process_count() > 1 and not mesh.local_devices
        return None if is_elsewhere else self._compile(routine, stage)

    def _compile_routine(self, routine: Routine, stage: int) -> Compiled:
        return self._compile_on(self.plan.stages[stage]._mesh, self._lower(routine, stage))

    def _lower_routine(self, routine: Routine, stage: int) -> Annotated:
        program, own = routine.program(self.program), self._plan_of(routine, stage)
        with jax.set_mesh(None):
            specs = own.inputs, own.outputs
            return self._lower_with(program, self._meshes[stage], specs, own.annotations)

    def _slot_shardings(self, listing: InstructionList) -> list[NamedSharding]:
        """The sharding of each array in `InstructionList.slots`. An array keeps its spec when it is
        sent to a stage of the same size, and an array that no `Routine` reads is replicated."""
        specs = dict(self._ports(listing))
        for routine, stage, inputs, outputs, _ in listing.instructions:
            if (
                routine is None
                and self._sizes[listing.slots[inputs[0]].stage] == self._sizes[stage]
            ):
                for source, copy in zip(inputs, outputs):
                    specs[source] = specs[copy] = specs.get(source) or specs.get(copy, ())
        sharding = functools.cache(
            lambda stage, spec, kind: NamedSharding(
                self._meshes[stage], partition_spec(spec), memory_kind=kind
            )
        )
        return [
            sharding(stage, specs.get(i, ()), memory_kind_of(var.aval))
            for i, (var, stage) in enumerate(listing.slots)
        ]

    def _ports(self, listing: InstructionList) -> Iterator[tuple[int, Spec]]:
        """Yields each slot that a program reads or writes, with its sharding in that program."""
        for routine, stage, inputs, outputs, _ in listing.instructions:
            if routine is not None:
                own = self._plan_of(routine, stage)
                yield from zip((*inputs, *outputs), (*own.inputs, *own.outputs))

    def _check_shardings(self, plan: Plan) -> None:
        """Checks that a saved plan gives each array the same sharding in every `Routine` that uses
        it."""
        listing = self._listing
        stated = list(self._ports(listing))
        specs = {array.path: array.layout for stage in plan.stages for array in stage.arguments}
        paths = {slot: self._split.paths[listing.slots[slot].var] for slot in listing.arguments}
        # An argument may have been renamed since, which changes nothing in the program.
        stated += [(slot, specs[path]) for slot, path in paths.items() if path in specs]
        for slot, spec in stated:
            var, stage = listing.slots[slot]
            sizes = self._meshes[stage].shape
            if {*itertools.chain(*spec)} - {*sizes} or not divides(spec, shape(var), sizes):
                raise another_program(self.program.name)
        if any(partition_spec(spec) != self._shardings[slot].spec for slot, spec in stated):
            raise another_program(self.program.name)

    def _shared_results(self) -> dict[int, NamedSharding]:
        """The shardings of the small results, such as the loss, that are copied to every process.
        The keys are the results' positions."""
        if jax.process_count() == 1 or self.target.devices is None:
            return {}
        everywhere = NamedSharding(Mesh(self.target.devices, (STAGE_AXIS,)), PartitionSpec())
        pieces = [(var, each.axis) for each in self._split.results for var in each.vars]
        return {
            position: everywhere
            for position, (var, axis) in enumerate(pieces)
            if axis is None and var not in self._split.carried
            if nbytes(var) <= _SHARED_BYTES and not has_dtype(var, jax.dtypes.extended)
        }

    def _share(self, array: jax.Array, sharding: NamedSharding) -> jax.Array:
        copies = (send([array], [NamedSharding(mesh, sharding.spec)])[0] for mesh in self._meshes)
        shards = [shard.data for copy in copies for shard in copy.addressable_shards]
        return jax.make_array_from_single_device_arrays(
            array.shape, sharding, shards, dtype=array.dtype
        )


def _regrouped(
    leaves: Sequence[LeafVariables], flat: Sequence[Any], staged: Callable[..., Any]
) -> list[Any]:
    """Turns `flat` into a list with one item for each of the function's `leaves`. If a leaf is a
    stack of layers, `flat` has one item per layer, and `staged(items, axis)` joins those items."""
    items = iter(flat)
    return [
        next(items) if axis is None else staged(tuple(itertools.islice(items, len(own))), axis)
        for own, axis in leaves
    ]
