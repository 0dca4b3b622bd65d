"""Evaluates choices for a step that runs as one program: rewrites it, lowers it and shards it.

Attempts share the work that they have in common. In this table, the left column has fields of
`Choices`. Each result on the right is cached by the fields on its own line and the lines above:

    layers      ->  the traced `Program`
    rewrites    ->  the rewritten `Program`, and its `Residuals`
    remat       ->  the `Model` of its costs, whatever the mesh
    the rest    ->  the solver's `Decisions`
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jax.extend.core import ClosedJaxpr

from jaxshard._errors import PlanError
from jaxshard._jaxpr.blocks import Obstacle
from jaxshard._jaxpr.equations import described
from jaxshard._jaxpr.traversal import nested
from jaxshard._program.annotations import Remat, Rewrites
from jaxshard._program.program import Program
from jaxshard._program.stablehlo.lower import lower_unplanned, read_graph
from jaxshard._rewrites.checkpoints import without_checkpoints
from jaxshard._rewrites.chunking import in_chunks
from jaxshard._rewrites.experts.rewrite import sorted_in_parts, sorted_row_counts
from jaxshard._rewrites.microbatches.rewrite import Batch, batch_of, split_batch
from jaxshard._rewrites.offloaded_state import (
    obstacles_to_offloading,
    offloadable_state,
    with_state_on_host,
)
from jaxshard._rewrites.partial_sums import with_partial_sums
from jaxshard._rewrites.remat.candidates import Residuals, find_residuals, obstacles_to_recomputing
from jaxshard._rewrites.remat.ilp import MemoryAllowance, RematProblem, lowest_peak_remat, prices_of
from jaxshard._rewrites.remat.rewrite import with_remat
from jaxshard._rewrites.stacking import with_chains_stacked
from jaxshard._rewrites.unrolling import with_layers_unrolled
from jaxshard._rewrites.wide_products import with_wide_products
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.mesh_search import MeshSearch
from jaxshard._sharding.model import Model, build_model
from jaxshard._solver.limits import Limits

from .attempts import WORTH_A_CHANGE, Attempt, Choices
from .target import Target

CHUNK_COUNTS = 1, 4, 16
"""The numbers of chunks in which the largest temporary, usually the logits, may be computed."""


class ProgramVariants:
    """The programs that one step can be rewritten into, each made when it is first needed."""

    def __init__(
        self,
        trace: Callable[[tuple[str, ...]], Program],
        target: Target,
        is_propagated: bool = False,
        batch_axes: int | None = None,
    ) -> None:
        """`trace(layers)` traces the step, with its hidden layers recomputed as `Choices.layers`
        says. `is_propagated` and `batch_axes` restrict the shardings, as `Options` describes."""
        self.trace, self.target = trace, target
        self._is_propagated, self._batch_axes = is_propagated, batch_axes
        self._outcome = functools.cache(self._rewrite)
        self._residuals = functools.cache(self._find_residuals)
        self._models = functools.cache(self._build_model)
        # A mesh search holds the cost tables of every mesh, so only the latest is kept.
        self._mesh_search = functools.lru_cache(1)(self._new_mesh_search)
        self.lowest_peak_remat = functools.cache(self._lowest_peak_remat)
        self.remat_problem = functools.cache(self._remat_problem)
        self.fastest_remat = functools.cache(self._fastest_remat)
        self.batch: Callable[[], Batch | None] = functools.cache(lambda: batch_of(trace(())))
        self.sorted_parts = functools.cache(self._sorted_parts)
        self.offloadable_state = functools.cache(self._offloadable_state)

    def evaluate(
        self,
        choices: Choices,
        budget: int,
        host_budget: float,
        limits: Limits,
        report: Callable[[str], None],
    ) -> Attempt[Decisions]:
        report(f"lowering ({choices})")
        if self._rewritten(choices.layers, choices.rewrites) is None:
            return Attempt(choices)
        search = self._mesh_search(choices.layers, choices.rewrites, choices.remat)
        search = replace(
            search,
            fixed_mesh=choices.mesh or search.fixed_mesh,
            has_memory_limit=choices.has_memory_limit,
            has_overlap_options=choices.has_overlap_options,
            report=report,
        )
        is_short = True
        if choices.seeks_lowest_peak:
            solved = search.from_lowest_peak(budget, limits, math.inf)
        else:
            found = search.fitting(budget, limits)
            if found.best is None:
                return Attempt(choices, peak=search.least_bytes(), is_short_of_memory=True)
            solved, is_short = found.best, found.budget_binds
            if is_short and self._is_first_of_its_base(choices) and limits.seconds_left() > 0:
                cutoff = (1 - WORTH_A_CHANGE) * solved.solution.cost
                is_short = search.can_beat(solved, cutoff, replace(limits, has_fallback=False))
        decisions = Decisions(search.model, solved)
        uses_host = choices.remat.offloaded or choices.rewrites.offloaded_state
        overflows_host = bool(uses_host) and decisions.host_bytes > host_budget
        return Attempt(
            choices,
            decisions,
            decisions.step_seconds,
            solved.solution.peak,
            fits=solved.solution.peak <= budget and not overflows_host,
            overflows_host=overflows_host,
            is_short_of_memory=is_short,
        )

    def program(self, choices: Choices, is_numbered: bool = False) -> Program | None:
        """The step as `choices` rewrite it, or `None` if they do not apply to it.

        With `is_numbered`, each op's name records the jaxpr equation that it came from, so that the
        op's modelled cost can be charged to that equation.
        """
        program = self._rewritten(choices.layers, choices.rewrites)
        if program is None or choices.remat == Remat():
            return program
        if not (program.can_be_rewritten and self.residuals(choices).allows(choices.remat)):
            return None
        with program.tracing():
            jaxpr = with_remat(self.residuals(choices), choices.remat, is_numbered)
        return replace(program, jaxpr=jaxpr, is_numbered=is_numbered)

    def residuals(self, choices: Choices) -> Residuals:
        """The values that the backward pass of the rewritten step reads from its forward pass."""
        return self._residuals(choices.layers, choices.rewrites)

    def cheap_remat(self, base: Choices) -> Remat:
        """The choice to recompute, in the scans of the rewritten step, all that needs no matmul."""
        program = self._rewritten(base.layers, base.rewrites)
        if program is None or not any(
            e.primitive.name == "scan" for e in nested(*program.jaxpr.eqns)
        ):
            return Remat()
        return self.residuals(base).cheap_in_scans

    def _sorted_parts(self, layers: tuple[str, ...]) -> int | Obstacle:
        """The number of parts in which the step's layers of experts can sort their tokens, at most
        one for each device. It is 1 if the step has no such layer."""
        program = self.trace(layers)
        lengths = sorted_row_counts(program.jaxpr)
        parts = math.gcd(len(self.target.topology), *lengths)
        if not lengths or parts == 1 or program.is_explicit or not program.can_be_rewritten:
            return 1
        outcome = self._outcome(layers, Rewrites(sorted_parts=parts))
        return parts if isinstance(outcome, Program) else outcome or 1

    def obstacle_to_microbatches(self, count: int) -> Obstacle | None:
        """Says why the batch cannot be split into `count` microbatches, if it cannot."""
        outcome = self._outcome((), Rewrites(microbatches=count))
        return outcome if isinstance(outcome, Obstacle) else None

    def _is_first_of_its_base(self, choices: Choices) -> bool:
        if choices.mesh is not None:
            return False
        return choices.remat == Remat() or choices.remat == self.cheap_remat(choices)

    def model(self, choices: Choices) -> Model:
        return self._models(choices.layers, choices.rewrites, choices.remat)

    @property
    def can_offload(self) -> bool:
        """Whether the compiler can keep arrays on the host, and the host's bandwidth is known."""
        bandwidth = self.target.topology.hardware.host_bandwidth
        return self.target.backend.has_host_memory and bandwidth is not None

    def obstacles(self, layers: tuple[str, ...], may_offload_state: bool) -> list[Obstacle]:
        """Lists the things in the user's code that keep the rewrites from saving more memory."""
        with self.trace(layers).tracing():
            return list(self._obstacles(layers, may_offload_state))

    def _obstacles(self, layers: tuple[str, ...], may_offload_state: bool) -> Iterator[Obstacle]:
        program = self.trace(layers)
        everything = "nothing is recomputed, offloaded or computed in chunks, because"
        if program.has_partial_sums:
            yield Obstacle(f"{everything} some types are unreduced", math.inf)
        elif program.first_ref is not None:
            yield Obstacle(f"{everything} {described(program.first_ref)} makes a Ref", math.inf)
        else:
            if isinstance(unsorted := self.sorted_parts(layers), Obstacle):
                yield unsorted
            yield from obstacles_to_recomputing(self._residuals(layers, Rewrites()))
            if program.is_explicit:
                reason = "nothing is computed in chunks or kept on the host, on Explicit mesh axes"
                yield Obstacle(reason, math.inf)
                return
            if isinstance(outcome := in_chunks(program.jaxpr, CHUNK_COUNTS[1]), Obstacle):
                yield outcome
            if (batch := self.batch()) and (
                mixed := self.obstacle_to_microbatches(batch.counts[1])
            ):
                yield mixed
            if may_offload_state:
                yield from obstacles_to_offloading(program)

    def _rewritten(self, layers: tuple[str, ...], rewrites: Rewrites) -> Program | None:
        outcome = self._outcome(layers, rewrites)
        return outcome if isinstance(outcome, Program) else None

    def _rewrite(self, layers: tuple[str, ...], rewrites: Rewrites) -> Program | Obstacle | None:
        if rewrites.offloaded_state and not self.target.keeps_memory_kinds:
            raise PlanError(
                'offload="all" needs arguments in host memory, and these devices have none. If '
                'they are compile-only, name the machine instead, as in hardware="h100:1x8".'
            )
        return rewritten(self.trace(layers), rewrites)

    def _find_residuals(self, layers: tuple[str, ...], rewrites: Rewrites) -> Residuals:
        program = self._rewritten(layers, rewrites)
        assert program is not None
        return find_residuals(program.jaxpr)

    def _build_model(self, layers: tuple[str, ...], rewrites: Rewrites, remat: Remat) -> Model:
        program, target = self.program(Choices(rewrites, remat, layers), True), self.target
        assert program is not None
        lowered = lower_unplanned(program, target.any_mesh(), target.platform)
        graph = read_graph(lowered, program, len(target.topology), self._is_propagated)
        return build_model(graph, BACKENDS[target.topology.hardware.platform])

    def _new_mesh_search(
        self, layers: tuple[str, ...], rewrites: Rewrites, remat: Remat
    ) -> MeshSearch:
        model, target = self._models(layers, rewrites, remat), self.target
        return MeshSearch(
            model, target.topology, target.fixed_mesh(), lambda _: None, batch_axes=self._batch_axes
        )

    def _lowest_peak_remat(self, base: Choices, allowance: MemoryAllowance) -> Remat:
        return lowest_peak_remat(self.residuals(base), allowance)

    def _remat_problem(self, attempt: Attempt[Decisions]) -> RematProblem:
        """The ILP of what to recompute and offload, with costs from the shardings of `attempt`."""
        assert attempt.solved is not None
        residuals = self.residuals(attempt.choices)
        return RematProblem(residuals, prices_of(residuals, attempt.choices.remat, attempt.solved))

    def _fastest_remat(
        self, attempt: Attempt[Decisions], allowance: MemoryAllowance, limits: Limits
    ) -> Remat | None:
        return self.remat_problem(attempt).solve(allowance, limits.seconds_left())

    def _offloadable_state(self, layers: tuple[str, ...]) -> dict[tuple[int, ...], int]:
        return offloadable_state(self.trace(layers))


def rewritten(program: Program, rewrites: Rewrites) -> Program | Obstacle | None:
    """Applies `rewrites` in a fixed order. Returns `None` if one finds nothing to change, or the
    `Obstacle` that prevents it."""
    if rewrites != Rewrites() and not program.can_be_rewritten:
        return None
    if rewrites.paddable:
        leaves = enumerate(program.arguments)
        marked = (replace(leaf, is_paddable=i in rewrites.paddable) for i, leaf in leaves)
        program = replace(program, arguments=tuple(marked))
    chunks, sums, parts = rewrites.chunks, rewrites.partial_sums, rewrites.sorted_parts
    steps: list[tuple[bool, Callable[[Program], ClosedJaxpr | Obstacle | None]]] = [
        (rewrites.drops_checkpoints, lambda own: without_checkpoints(own.jaxpr)),
        (parts > 1, lambda own: sorted_in_parts(own.jaxpr, parts)),
        (rewrites.stacks_chains, lambda own: with_chains_stacked(own.jaxpr)),
        (chunks > 1, lambda own: in_chunks(own.jaxpr, chunks)),
        (rewrites.microbatches > 1, lambda own: split_batch(own, rewrites.microbatches)),
        (rewrites.unrolls_layers, lambda own: with_layers_unrolled(own.jaxpr)),
        (sums > 1, lambda own: with_partial_sums(own.jaxpr, sums)),
        (rewrites.widens_products, lambda own: with_wide_products(own.jaxpr)),
    ]
    with program.tracing():
        for rewrite in (rewrite for is_chosen, rewrite in steps if is_chosen):
            jaxpr = rewrite(program)
            if jaxpr is None or isinstance(jaxpr, Obstacle):
                return jaxpr
            program = replace(program, jaxpr=jaxpr)
        if rewrites.offloaded_state:
            return with_state_on_host(program, rewrites.offloaded_state)
    return program
