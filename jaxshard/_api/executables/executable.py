"""`Executable`: a function with its plan for one signature. It is lowered and compiled on
demand."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxshard._errors import warn
from jaxshard._jaxpr.compat import is_out_of_memory
from jaxshard._machine.topology import LogicalMesh
from jaxshard._plan.hlo import CompiledMemory, HloModule, communicates_in_open_loop
from jaxshard._plan.plan import Plan
from jaxshard._plan.record import Binding
from jaxshard._program.annotations import Annotations
from jaxshard._program.graph import Spec
from jaxshard._program.program import Program
from jaxshard._program.specs import AnyMesh
from jaxshard._program.stablehlo.lower import compile_annotated, write_annotations
from jaxshard._search.target import Target
from jaxshard._units import format_bytes

from .. import frameworks
from ..absent import compile_elsewhere
from ..agreement import agree_on_largest
from ..calls import Call
from ..compiler_options import compiler_options
from ..options import Options

_REFUSED = 2**60
"""The peak that a process sends to the others if its compiler ran out of memory. It stands for
infinity, since processes exchange only integers."""

Compiled = Any
"""A `jax.stages.Compiled`, or for an absent machine a `CompiledElsewhere`."""


class Annotated(NamedTuple):
    """A lowered program, with the plan's sharding constraints inserted."""

    lowered: jax.stages.Lowered
    options: Mapping[str, Any]
    """The compiler options that the program was lowered with. A `Lowered` does not expose them."""


class Executable(abc.ABC):
    plan: Plan
    in_shardings: Sequence[Any]
    """The sharding of each flat argument."""
    options: Options
    """The `autoshard` options that the plan was made with, including any that jaxshard added."""
    may_be_stale = False
    """Whether the plan may have come from the disk cache without yet being checked against the
    program."""
    is_known_to_fit = False
    """Whether the compiled program's peak memory has been found to be within the budget."""

    def __init__(self, program: Program, target: Target, plan: Plan, is_saved: bool) -> None:
        """`is_saved` is true if the user gave `plan`. Such a plan is checked against `program`."""
        self.program, self.target, self.is_saved = program, target, is_saved
        self._compiler_options = compiler_options(plan, program, target)

    @property
    @abc.abstractmethod
    def lowered(self) -> jax.stages.Lowered: ...

    @abc.abstractmethod
    def lowered_stages(self) -> tuple[dict[str, jax.stages.Lowered], ...]:
        """For each stage, its lowered programs by name."""

    @abc.abstractmethod
    def check_program(self) -> None:
        """Raises an `OtherOpsError` if the plan was made for a program with different ops."""

    @abc.abstractmethod
    def compiled_runs(self) -> Iterator[tuple[int, Compiled, int]]:
        """Yields `(stage, program, runs per call)` for each compiled program in this process."""

    @abc.abstractmethod
    def compiled_memory(self) -> CompiledMemory: ...

    @abc.abstractmethod
    def runner(self, leaves: list[Any]) -> Callable[[list[Any]], Any]:
        """Returns a function that runs the plan on flat arguments of the same types as `leaves`."""

    @functools.cached_property
    def compiled_peak(self) -> float:
        """The compiler's figure for peak memory, on the fullest device of any process. It is
        infinite if the compiler refuses the program for lack of memory, as a TPU's does. It is also
        infinite if XLA fails under `Backend.overlap_options`, which run passes that have bugs."""

        def own_peak() -> int:
            try:
                return self.compiled_memory().peak
            except RuntimeError as error:
                if is_out_of_memory(error):
                    return _REFUSED
                if self.plan._overlap is None or "INTERNAL" not in str(error):
                    raise
                warn(
                    f"XLA cannot compile {self.plan.function} with the options that overlap its "
                    f"collectives, so that plan is not used. XLA says: {str(error).splitlines()[0]}"
                )
                return _REFUSED

        peak = agree_on_largest(own_peak, self.target.devices)
        return math.inf if peak == _REFUSED else peak

    @property
    def is_native(self) -> bool:
        """Whether the program is compiled for the platform whose costs the plan models. This is
        false when CPU devices stand in for TPUs or GPUs."""
        return self.plan.hardware.platform in (None, self.target.platform)

    def has_placed(self, call: Call) -> bool:
        """Whether `call` is the planned call at other sizes, with arguments that should stay in
        this plan's shardings. Examples are a short last batch, and a new length in serving."""
        return False

    def _lower_with(
        self,
        program: Program,
        mesh: AnyMesh,
        specs: tuple[Sequence[Spec], Sequence[Spec]],
        annotations: Annotations,
    ) -> Annotated:
        """Lowers `program`, and inserts the sharding constraints in `annotations`. `specs` is a
        pair: the arguments' shardings, and the results' shardings."""
        backend, mesh = self.target.backend, self.target.with_chip(mesh)
        options: dict[str, Any] = dict(self._compiler_options.passed)
        if any(None in constraint.chain for constraint in annotations.constraints):
            options |= backend.barrier_options
        program = replace(program, compiler_options=options | program.compiler_options)
        lowered = program.lower(mesh, self.target.platform, *specs)
        named = replace(program, name=self.program.name)  # Errors name the user's function.
        platform, drops_nan = self.target.platform, backend.all_reduce_drops_nan
        write_annotations(lowered, named, annotations, mesh, platform, drops_nan, self.is_saved)
        others = tuple(local for local in annotations.local_ops if not local.stops_loops)
        if others != annotations.local_ops and self.target.devices and _may_deadlock(lowered, mesh):
            return self._lower_with(program, mesh, specs, replace(annotations, local_ops=others))
        return Annotated(lowered, program.compiler_options)

    def _compile_on(self, mesh: LogicalMesh, annotated: Annotated) -> Compiled:
        if self.target.devices is None:
            return compile_elsewhere(
                annotated.lowered, self.target.topology, mesh.order, annotated.options
            )
        return compile_annotated(annotated.lowered)

    def _bind(
        self,
        plan: Plan,
        call: Call,
        meshes: Sequence[AnyMesh],
        in_shardings: Sequence[Any],
        out_shardings: Sequence[Any],
    ) -> Plan:
        """Returns `plan` with `meshes` attached. Its shardings are also arranged into pytrees that
        match the user's arguments and result."""
        blank = call._replace(statics=tuple((where, None, kind) for where, _, kind in call.statics))
        packed = *blank.with_statics(in_shardings), self.program.out_tree.unflatten(out_shardings)
        positional, keywords, result = map(frameworks.as_given, packed)
        notes = self._compiler_options.notes
        stages = tuple(
            replace(stage, notes=tuple(dict.fromkeys(stage.notes + notes)), _bound_mesh=mesh)
            for stage, mesh in zip(plan.stages, meshes)
        )
        binding = Binding(positional, keywords, result, frameworks.place)
        return replace(plan, stages=stages, _binding=binding)

    def _warn_if_over_budget(self) -> None:
        """Warns if the compiled program, which is about to run, exceeds the plan's memory
        budget."""
        plan, peak = self.plan, self.compiled_memory().peak
        if peak > plan.memory_budget:
            warn(
                f"{plan.function} compiled to {format_bytes(peak)} per device, over its "
                f"budget of {format_bytes(plan.memory_budget)}; the plan expected "
                f"{format_bytes(plan.peak_bytes)}. It runs as it is, because it is a saved plan, "
                "or is for another kind of chip, or check_memory=False. Plan it afresh with "
                "check_memory=True to hold it to this compiler's figure."
            )


def _may_deadlock(lowered: jax.stages.Lowered, mesh: AnyMesh) -> bool:
    """Whether devices that leave a loop at different times could wait for each other inside it.

    Only the compiled program can rule that out, since XLA may add collectives of its own.
    """
    if not isinstance(mesh, Mesh) or (jax.process_count() > 1 and not mesh.local_devices):
        return False  # It will not run from here.
    try:
        return communicates_in_open_loop(HloModule(lowered.compile()))
    except jax.errors.JaxRuntimeError:  # It is raised again when the caller compiles.
        return True
