"""The records of the search: what was chosen, what came of it, and which attempt is best."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from jaxshard._machine.topology import LogicalMesh
from jaxshard._program.annotations import Remat, Rewrites

WORTH_A_CHANGE = 0.005
"""Each change to the user's program must save at least this share of the step's time. A smaller
gain is within the cost model's error, so the unchanged program is preferred."""

NEARLY_FULL = 0.8
"""An attempt whose peak is above this share of the budget may have been slowed to make it fit."""

WORTH_UNROLLING = 0.04
"""A scan over layers is unrolled only to save this share of the step's time. Each layer is then
compiled by itself, so a smaller gain would not repay the wait."""

_WORTH_PADDING = 0.1
"""A plan may turn arguments into `PaddedArray`s only to fit, or to save this share of the step's
time. Most of JAX does not accept such arrays, so the user must convert them."""

Solved = TypeVar("Solved", covariant=True)


@dataclass(frozen=True)
class Staging:
    """The choices that only a pipeline has."""

    stages: int
    schedule: str
    chunks_per_stage: int
    allowance: float
    """The memory limit under which the layers' shardings are chosen, in bytes per device. It
    applies to an average stage. The fullest stage takes more, so the limit may have to be below the
    budget."""
    recomputes_by_value: bool = False
    """Whether the search may pick individual values for a layer to recompute. If not, it chooses
    only among "none", "selective" and "full"."""
    has_optimal_cuts: bool = False
    """Whether an ILP assigns layers to stages. If not, the layers are split evenly, which saves
    search time."""


@dataclass(frozen=True)
class Choices:
    """The decisions, such as what to recompute, that are made before the shardings are solved for.
    The defaults leave the user's program unchanged."""

    rewrites: Rewrites = Rewrites()  # noqa: RUF009  It is immutable.
    remat: Remat = Remat()  # noqa: RUF009
    layers: tuple[str, ...] = ()
    """What each hidden layer recomputes: "none", "selective" or "full". It is empty for a pipeline,
    and for a step that is not split into layers."""
    mesh: LogicalMesh | None = None
    """The only mesh to solve for. With `None`, every mesh that the user allows is tried."""
    has_memory_limit: bool = False
    """Whether the compiler is told the budget, and so trades some speed for memory."""
    has_overlap_options: bool = False
    """Whether the compiler is given the options that hide more communication behind compute."""
    seeks_lowest_peak: bool = False
    """Whether the solver minimises peak memory instead of time."""
    staging: Staging | None = None
    """The pipeline's stages and schedule, or `None` if the step runs as one program."""

    @property
    def base(self) -> "Choices":
        """These choices with `remat`, `mesh` and `seeks_lowest_peak` reset to their defaults."""
        return replace(self, remat=Remat(), mesh=None, seeks_lowest_peak=False)

    @property
    def change_count(self) -> int:
        """The number of ways in which these choices change the user's program."""
        changes = (
            self.rewrites.drops_checkpoints,
            self.rewrites.stacks_chains,
            self.rewrites.sorted_parts > 1,
            self.rewrites.microbatches > 1 and self.staging is None,
            self.rewrites.chunks > 1,
            self.rewrites.chunks > 4,
            self.rewrites.partial_sums > 1 or self.rewrites.widens_products,
            bool(self.rewrites.offloaded_state),
            self.remat != Remat(),
            self.has_memory_limit,
            self.has_overlap_options,
            self.staging is not None and self.staging.recomputes_by_value,
        )
        return sum(changes)

    def with_rewrites(self, **changes: int | tuple[int, ...]) -> "Choices":
        return replace(self, rewrites=replace(self.rewrites, **changes))  # type: ignore[arg-type]

    def with_staging(self, **changes: object) -> "Choices":
        assert self.staging is not None
        return replace(self, staging=replace(self.staging, **changes))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return ", ".join(self._phrases()) or "as written"

    def _phrases(self) -> Iterator[str]:
        if staging := self.staging:
            yield f"{staging.stages} stages, {staging.schedule} x{staging.chunks_per_stage}"
            yield "optimal cuts" if staging.has_optimal_cuts else "quick cuts"
            if staging.recomputes_by_value:
                yield "recomputing by value"
        for count, noun, fate in (
            (len(self.layers) - self.layers.count("none"), "layer", "recomputed"),
            (len(self.remat.recomputed), "value", "recomputed"),
            (len(self.remat.offloaded), "value", "offloaded"),
            (len(self.rewrites.offloaded_state), "argument", "on the host"),
        ):
            if count:
                yield f"{count} {noun}{'s' if count > 1 else ''} {fate}"
        if self.rewrites.drops_checkpoints:
            yield "without its checkpoints"
        if self.rewrites.stacks_chains:
            yield "alike chains stacked"
        if self.rewrites.sorted_parts > 1:
            yield f"tokens sorted in {self.rewrites.sorted_parts} parts"
        if self.rewrites.microbatches > 1:
            yield f"{self.rewrites.microbatches} microbatches"
        if self.rewrites.unrolls_layers:
            yield "layers unrolled"
        if self.rewrites.widens_products:
            yield "wide products"
        if self.rewrites.paddable:
            yield "arguments padded"
        if self.rewrites.chunks > 1:
            yield f"largest temporary in {self.rewrites.chunks} chunks"
        if self.rewrites.partial_sums > 1:
            yield f"{self.rewrites.partial_sums} partial sums"
        if self.mesh is not None:
            yield f"mesh {self.mesh}"
        if self.has_memory_limit:
            yield "with the compiler's memory limit"
        if self.has_overlap_options:
            yield "with overlap options"
        if self.seeks_lowest_peak:
            yield "lowest peak"


@dataclass(frozen=True, eq=False)
class Attempt(Generic[Solved]):
    """One set of choices, and the modelled time and memory of the best shardings for it."""

    choices: Choices
    solved: Solved | None = None
    """The solver's answer. `None` if nothing was found to fit, or the choices do not apply."""
    seconds: float = math.inf
    peak: float = math.inf
    """The peak bytes of the fullest device. If `solved` is `None`, this is only a lower bound. It
    is infinite if the choices do not apply to the program."""
    fits: bool = False
    """Whether the solved step is within the memory budgets of both the device and the host."""
    overflows_host: bool = False
    is_short_of_memory: bool = False
    """Whether more memory would help these choices, by making the step fit or by making it
    faster."""

    @property
    def rank(self) -> tuple[float, ...]:
        """A sort key. Attempts that fit come first, ordered by time. The others follow, ordered by
        peak memory."""
        handicap = (1 + WORTH_A_CHANGE) ** self.choices.change_count
        handicap *= 1 + _WORTH_PADDING * bool(self.choices.rewrites.paddable)
        handicap *= 1 + WORTH_UNROLLING * self.choices.rewrites.unrolls_layers
        if not self.fits:
            is_usable = self.solved is not None and not self.overflows_host
            return 1, self.overflows_host, not is_usable, self.peak * handicap, self.seconds
        # Of two equal pipelines, the one whose cuts were solved for has the better lower bound.
        staging = self.choices.staging
        return 0, self.seconds * handicap, staging is not None and not staging.has_optimal_cuts


@dataclass(frozen=True)
class Attempts(Generic[Solved]):
    """Attempts, in the order in which they were made."""

    made: tuple[Attempt[Solved], ...] = ()

    def __iter__(self) -> Iterator[Attempt[Solved]]:
        return iter(self.made)

    def __len__(self) -> int:
        return len(self.made)

    def __contains__(self, choices: Choices) -> bool:
        return any(attempt.choices == choices for attempt in self.made)

    def __getitem__(self, choices: Choices) -> Attempt[Solved]:
        return next(attempt for attempt in self.made if attempt.choices == choices)

    @property
    def best(self) -> Attempt[Solved]:
        """The fastest attempt that fits. If none fits, the one with the lowest peak memory."""
        return min(self.made, key=lambda attempt: attempt.rank)

    @property
    def latest(self) -> Attempt[Solved]:
        return self.made[-1]

    @property
    def any_fits(self) -> bool:
        return any(attempt.fits for attempt in self.made)

    @property
    def programs(self) -> "Attempts[Solved]":
        """The attempts that run the step as one program."""
        return self.where(lambda attempt: attempt.choices.staging is None)

    @property
    def pipelines(self) -> "Attempts[Solved]":
        return self.where(lambda attempt: attempt.choices.staging is not None)

    def where(self, is_wanted: Callable[[Attempt[Solved]], object]) -> "Attempts[Solved]":
        return Attempts(tuple(filter(is_wanted, self.made)))

    def ranked(self) -> list[Attempt[Solved]]:
        return sorted(self.made, key=lambda attempt: attempt.rank)

    def outcome(self, attempt: Attempt[Solved]) -> str:
        """Says in a few words why `attempt` won or lost."""
        best = self.best
        if attempt.peak == math.inf:
            return "does not apply"
        if attempt.overflows_host:
            return "over the host's budget"
        if not attempt.fits:
            return "over the budget, by the least" if attempt is best else "over the budget"
        if attempt is best:
            return "chosen"
        if attempt.seconds > best.seconds:
            return f"{attempt.seconds / (best.seconds or math.inf) - 1:.1%} slower"
        return "gains too little"
