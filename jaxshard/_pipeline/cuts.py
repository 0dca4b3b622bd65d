"""Chooses where to cut a sequence of layers into chunks, and what each layer recomputes.

A *chunk* is a range of consecutive layers, and the schedule says which stage runs each chunk. This
file sees only each layer's seconds and bytes. `CutProblem` holds those, and evaluates a partition.
`_CutIlp` states the integer linear program (ILP) for the fastest partition that fits in memory.

The schedule fixes which task waits for which, so a step's time is the length of the longest path
through the tasks. Each path's length is linear in the ILP's variables, but there are too many paths
to list. `fastest_partition` therefore uses constraint generation: each round simulates the latest
answer and adds its critical path to the ILP, until the ILP's time equals the simulator's.

That is exact, but with many chunks it takes too many rounds. So the even splits are tried first,
the rounds are limited, and the best answer is then improved by moving one layer at a time.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxshard._machine.network import LinearCost
from jaxshard._solver.highs import Branching, open_gap, run_highs
from jaxshard._solver.limits import Limits

from .layers.recompute import Recompute
from .placement import Placement
from .tasks import Phase, Schedule, Simulation, Timing, critical_path

_TIE_BREAK = 1e-5
"""A small penalty on total work in the ILP, so that a stage with spare time recomputes least."""
_GRACE_SECONDS = 5.0
"""The time that the ILP gets even past the deadline, if no partition that fits is known yet."""
_EFFORT = 2**13
"""Limits the search of all partitions to `_EFFORT // chunks**3` ILP solves. More solves narrow the
optimality gap, but each takes longer the more chunks there are."""
_MOST_ROUNDS = 100
_POLISHING_EFFORT = 2**8
"""Limits the last ILP solves, which each move one layer, to `_POLISHING_EFFORT // chunks`."""


class RecomputeCost(NamedTuple):
    """A layer's cost under one choice of what to recompute, for one microbatch on one device."""

    recompute: Recompute
    seconds: tuple[float, ...]
    """The times of the forward pass, the backward pass and the weights' gradients."""
    held_bytes: float = 0.0
    """The activations that are kept from the forward pass until the backward pass."""
    stashed_bytes: float = 0.0
    """The arrays that are kept from the backward pass until the weights' gradients are computed."""
    working_bytes: float = 0.0
    """The temporaries that are needed only while the layer runs."""


class LayerCost(NamedTuple):
    """A layer's seconds and bytes on one device. `options` has an entry per way to recompute."""

    options: tuple[RecomputeCost, ...]
    resident_bytes: float = 0.0
    """The layer's parameters, gradients and optimizer state."""
    update_seconds: float = 0.0
    """The time of the layer's work that is done once in a step, such as the optimizer's."""
    sent_bytes: float = 0.0
    """The activations that would be sent to the next stage, if a cut came just after the layer."""
    stage: int | None = None
    """The layer's stage, if the user has placed it."""


class Partition(NamedTuple):
    """A way to cut the model into chunks of consecutive layers. `chunks` has each layer's chunk.
    `options` says what each layer recomputes, as an index into `LayerCost.options`."""

    chunks: tuple[int, ...]
    options: tuple[int, ...]


@dataclass(frozen=True)
class CutProblem:
    """What is needed to divide a model among stages: its layers' costs, and the schedule."""

    layers: tuple[LayerCost, ...]
    """The input layer, the hidden ones, and the output layer, on a stage of the fewest devices."""
    schedule: Schedule
    links: tuple[LinearCost, ...]
    """The cost of a transfer from each chunk of layers to the next."""
    forced_cuts: tuple[int, ...] = ()
    """The indices of the layers that must not share a stage with the layer before them."""
    on_larger_stages: Mapping[int, tuple[LayerCost, ...]] = field(default_factory=dict)
    """Replaces `layers` for each stage that has more devices."""

    @property
    def by_chunk(self) -> list[tuple[LayerCost, ...]]:
        """For each chunk, what every layer would cost there."""
        stages = self.schedule.chunk_stages
        return [self.on_larger_stages.get(stage, self.layers) for stage in stages]

    def placed(self, partition: Partition) -> list[LayerCost]:
        """Returns each layer's costs on the stage that `partition` gives it."""
        by_chunk = self.by_chunk
        return [by_chunk[chunk][layer] for layer, chunk in enumerate(partition.chunks)]

    def chosen(self, partition: Partition) -> list[RecomputeCost]:
        """Returns each layer's cost when it recomputes what `partition` says."""
        layers = self.placed(partition)
        return [layer.options[index] for layer, index in zip(layers, partition.options)]

    def timing(self, partition: Partition) -> Timing:
        """Returns the seconds of each task and transfer under `partition`, for `Simulation`."""
        work = np.zeros((len(self.schedule.chunk_stages), len(Phase)))
        np.add.at(work, list(partition.chunks), [o.seconds for o in self.chosen(partition)])
        ends = np.searchsorted(partition.chunks, range(len(self.links)), side="right") - 1
        sent = (self.layers[end].sent_bytes if end >= 0 else 0 for end in ends)
        return Timing(work, np.array(list(map(LinearCost.seconds, self.links, sent))))

    def update_seconds(self, partition: Partition) -> np.ndarray:
        """Returns each stage's time for work done once in a step, such as the optimizer's."""
        return self._by_stage(partition, [x.update_seconds for x in self.placed(partition)])

    def step_seconds(self, partition: Partition) -> float:
        """Returns the simulated time of the schedule, plus the largest of the `update_seconds`."""
        timing = self.timing(partition)
        pipelined = self.schedule.extrapolated(lambda sample: Simulation(sample, timing).seconds)
        return pipelined + float(self.update_seconds(partition).max())

    def peak_bytes(self, partition: Partition) -> np.ndarray:
        """Returns each stage's peak memory on one device, not counting arrays in transit."""
        schedule, options = self.schedule, self.chosen(partition)
        peaks = self._by_stage(partition, [x.resident_bytes for x in self.placed(partition)])
        held, stashed = (
            np.bincount(partition.chunks, sizes, len(schedule.chunk_stages))
            for sizes in ([o.held_bytes for o in options], [o.stashed_bytes for o in options])
        )
        for stage in range(schedule.stage_count):
            own = [
                o for o, c in zip(options, partition.chunks) if schedule.chunk_stages[c] == stage
            ]
            peaks[stage] += max((option.working_bytes for option in own), default=0)
            peaks[stage] += max(held @ a + stashed @ b for a, b in schedule.peaks[stage])
        return peaks

    def _by_stage(self, partition: Partition, figures: list[float]) -> np.ndarray:
        stages = np.take(self.schedule.chunk_stages, partition.chunks)
        return np.bincount(stages, figures, self.schedule.stage_count)


class _CutIlp:
    """The ILP that assigns layers to chunks, and chooses what each layer recomputes.

    A *run* `r` is a range of consecutive layers with equal costs. A *variant* `v` pairs a run with
    one way to recompute. Counting layers by variant keeps the ILP small however deep the model is.

        n[v, c]       integer   the layers of variant v in chunk c
        so_far[r, c]            the layers of run r in chunks 0 to c, which is a sum of n
        begun[r, c]   binary    whether so_far[r, c] > 0

    `fastest` minimises the step's time with `peak <= budget`, and `lowest_peak` minimises `peak`.
    `_order`, `_forced_cuts` and `_memory` state the constraints that the two share.
    """

    def __init__(self, problem: CutProblem, budget: float) -> None:
        import cvxpy  # It takes a second to import, and a saved plan never needs it.

        self._cvxpy, self._problem, self._budget = cvxpy, problem, budget
        layers, schedule = problem.layers, problem.schedule
        edges = {0, 1, len(layers) - 1, *problem.forced_cuts}
        costs = list(zip(layers, *problem.on_larger_stages.values()))
        self._firsts = [i for i in range(len(layers)) if i in edges or costs[i] != costs[i - 1]]
        self._sizes = np.diff([*self._firsts, len(layers)])
        self._variants = [
            (run, first, index)
            for run, first in enumerate(self._firsts)
            for index in range(len(layers[first].options))
        ]
        # These 0-1 matrices sum over chunks into stages, and over variants into runs.
        self._stages = np.eye(schedule.stage_count)[list(schedule.chunk_stages)]
        self._runs = np.eye(len(self._firsts))[:, [run for run, _, _ in self._variants]]

        most = self._runs.T @ (self._sizes[:, None] * self._allowed())
        self._counts = cvxpy.Variable(most.shape, integer=True, bounds=[0 * most, most])
        self._so_far = self._runs @ self._counts @ np.tri(len(schedule.chunk_stages)).T
        self._begun = cvxpy.Variable(self._so_far.shape, boolean=True)
        self._peak = cvxpy.Variable()

        # HiGHS's tolerances are absolute, so seconds and bytes are scaled to about 1000.
        work = sum(sum(layer.options[0].seconds) + layer.update_seconds for layer in layers)
        self._second = work * schedule.microbatches / schedule.stage_count / 1e3 or 1.0
        size = sum(layer.resident_bytes + max(layer.options[0][2:]) for layer in layers)
        self._byte = size / schedule.stage_count / 1e3 or 1.0
        self._constraints = [*self._order(), *self._forced_cuts(), *self._memory()]

    def fastest(
        self, paths: np.ndarray, near: tuple[int, ...] | None, moves: int, limits: Limits
    ) -> tuple[Partition | None, float]:
        """Returns the partition whose longest path is shortest, and a lower bound on its time.

        Each row of `paths` counts the tasks and transfers on one path through the schedule.

            work[c, phase] = sum_v n[v, c] * seconds[v, c, phase]
            minimise    max_p paths[p] . (work, transfers)  +  max_stage (the stage's updates)
            subject to  peak <= budget
                        sum_c |layers in c - layers in c under near| <= 2 * moves

        `near` has a chunk for each layer. If it is `None`, the last constraint is left out.
        """
        cvxpy, problem = self._cvxpy, self._problem
        seconds = self._table(lambda _, option: option.seconds) / self._second
        by_phase = [self._summed(seconds[..., phase]) for phase in Phase]
        work = cvxpy.vec(cvxpy.vstack(by_phase), order="F")
        lengths = paths[:, : work.size] @ work
        if problem.links:
            lengths += paths[:, work.size :] @ self._transfers()
        updates = self._summed(self._table(lambda layer, _: layer.update_seconds) / self._second)
        time = cvxpy.max(lengths) + cvxpy.max(updates @ self._stages)
        extra = [self._peak <= self._budget / self._byte] if self._budget < math.inf else []
        if near is not None:
            sizes = np.bincount(near, minlength=len(self._stages))
            extra.append(cvxpy.norm1(cvxpy.sum(self._counts, axis=0) - sizes) <= 2 * moves)
        cost = time + _TIE_BREAK * cvxpy.sum(work)
        partition, gap = self._solve(cost, extra, limits, _GRACE_SECONDS)
        if partition is None:
            return None, math.inf
        # The solver's tolerance may let an answer exceed the budget slightly.
        if (excess := problem.peak_bytes(partition).max() - self._budget) > 0:
            self._budget -= excess + 1e-5 * self._byte
            return self.fastest(paths, near, moves, limits)
        return partition, (time.value - gap) * self._second

    def lowest_peak(self, limits: Limits) -> Partition | None:
        return self._solve(self._peak, [], limits, math.inf)[0]

    def _table(self, figure: Callable[[LayerCost, RecomputeCost], Any]) -> np.ndarray:
        """Returns a `figure` of one layer, indexed by the layer's variant and then by its chunk."""
        by_chunk = self._problem.by_chunk
        return np.array(
            [
                [figure(layers[first], layers[first].options[index]) for layers in by_chunk]
                for _, first, index in self._variants
            ]
        )

    def _summed(self, table: np.ndarray) -> Any:
        """Returns, for each chunk, the sum of a `_table` over the chunk's layers."""
        return self._cvxpy.sum(self._cvxpy.multiply(table, self._counts), axis=0)

    def _allowed(self) -> np.ndarray:
        """Returns a mask of the chunks that each run of equal layers may be in.

        The input layer is in the first chunk, and the output layer in the last. If the user has
        placed the layers, each layer goes instead to the earliest chunk on its stage that keeps
        them in order. If the next chunk is on that stage too, as in ZB-V, either will do.
        """
        chunk_stages = np.array(self._problem.schedule.chunk_stages)
        allowed = np.ones((len(self._firsts), len(chunk_stages)), bool)
        if self._problem.layers[0].stage is None:
            allowed[0, 1:] = allowed[-1, :-1] = False
            return allowed
        visit, visits = 0, np.cumsum(np.diff(chunk_stages, prepend=chunk_stages[0]) != 0)
        for run, first in enumerate(self._firsts):
            later = visits[(chunk_stages == self._problem.layers[first].stage) & (visits >= visit)]
            visit = later.min(initial=len(chunk_stages))
            allowed[run] = visits == visit
        return allowed

    def _order(self) -> Iterator[Any]:
        """Yields the constraints that place every layer, in order. `r` is a run of equal layers.

        so_far[r, last chunk] == size[r]
        begun[r, c] <= so_far[r, c] <= size[r] * begun[r, c]
        so_far[r, c] >= size[r] * begun[r + 1, c]       a run ends before the next begins
        hidden layers on each stage >= 1                unless the user has placed the layers
        """
        so_far, begun, sizes = self._so_far, self._begun, np.diag(self._sizes)
        yield so_far[:, -1] == self._sizes
        yield begun <= so_far
        yield so_far <= sizes @ begun
        yield so_far[:-1] >= sizes[:-1, :-1] @ begun[1:]
        if self._problem.layers[0].stage is None:
            yield self._runs[1:-1].sum(axis=0) @ self._counts @ self._stages >= 1

    def _forced_cuts(self) -> Iterator[Any]:
        """Yields the constraints that put the two sides of a `stage_boundary` on two stages.

        For a boundary between the runs `r - 1` and `r`, the binary `finished[c]` says whether
        `so_far[r - 1, c] == size[r - 1]`. It rises from 0 to 1 at the chunk of the layer before the
        boundary, and `begun[r]` rises at the chunk of the layer after. For each stage:

            sum over the stage's chunks of (rise of finished + rise of begun[r]) <= 1
        """
        chunks, stages = self._stages.shape
        rise = np.eye(chunks) - np.eye(chunks, k=1)
        for layer in self._problem.forced_cuts:
            run = self._firsts.index(layer)
            finished = self._cvxpy.Variable(chunks, boolean=True)
            yield self._sizes[run - 1] * finished <= self._so_far[run - 1]
            yield self._so_far[run - 1] <= self._sizes[run - 1] - 1 + finished
            yield (finished + self._begun[run]) @ rise @ self._stages <= np.ones(stages)

    def _memory(self) -> Iterator[Any]:
        """Yields the constraints that make `peak` at least the memory of every stage at all times.

        Take a moment when a stage could be fullest. In its chunk `c`, `a[c]` microbatches wait for
        the backward pass, and `b[c]` wait for the weights' gradients. Over the stage's chunks:

            sum_vc n[v, c] * (resident[v] + a[c] * held[v] + b[c] * stashed[v])
                + max_v (working[v], if the stage has a layer of variant v)  <=  peak
        """
        cvxpy, schedule = self._cvxpy, self._problem.schedule
        resident = self._summed(self._table(lambda layer, _: layer.resident_bytes) / self._byte)
        sizes = self._table(lambda _, option: option[2:]) / self._byte
        held, stashed = self._summed(sizes[..., 0]), self._summed(sizes[..., 1])
        working = sizes[:, self._stages.argmax(axis=0), 2]
        on_stage = self._counts @ self._stages
        is_used = cvxpy.Variable(on_stage.shape, boolean=True)
        yield on_stage <= np.diag(self._runs.T @ self._sizes) @ is_used
        fixed = resident @ self._stages + cvxpy.max(cvxpy.multiply(working, is_used), axis=0)
        moments = [(s, *peak) for s in range(schedule.stage_count) for peak in schedule.peaks[s]]
        stages, for_backward, for_weight = map(np.array, zip(*moments))
        in_flight = for_backward @ held + for_weight @ stashed
        yield fixed[stages] + in_flight <= self._peak

    def _transfers(self) -> Any:
        """Returns the seconds to send the activations of each chunk's last layer to the next chunk.

        transfer[c] = latency[c] + rate[c] * sum_r (sent[r] - sent[r - 1]) * begun[r, c]
        """
        cvxpy, sent = self._cvxpy, [self._problem.layers[i].sent_bytes for i in self._firsts]
        latencies, rates = np.array(self._problem.links).T / self._second
        growth = np.outer(np.diff([0, *sent]), rates)
        return latencies + cvxpy.sum(cvxpy.multiply(growth, self._begun[:, :-1]), axis=0)

    def _solve(
        self, cost: Any, extra: list[Any], limits: Limits, grace: float
    ) -> tuple[Partition | None, float]:
        """Minimises `cost`. Returns the partition, if any, and how far above the optimum it may be.

        The solver stops after a fixed number of branch-and-bound nodes, so the answer is repeatable
        unless time runs out. If the caller has no other answer, the solver gets `grace` seconds
        even past the deadline.
        """
        seconds = max(limits.seconds_left(), 1e-3 if limits.has_fallback else grace)
        program = self._cvxpy.Problem(self._cvxpy.Minimize(cost), self._constraints + extra)
        if (
            not run_highs(program, seconds, Branching(limits.tolerance / 2, limits.branches, 1e-7))
            or not math.isfinite(program.solver_stats.extra_stats.objective_function_value)
            or self._counts.value is None
        ):
            return None, math.inf
        counts = np.rint(self._counts.value).astype(int)
        if (self._runs @ counts.sum(axis=1) != self._sizes).any():  # The solver stopped early.
            return None, math.inf
        # Within a chunk, the earlier layers of a run are the ones that recompute most.
        places = sorted(
            (run, chunk, -index)
            for (run, _, index), row in zip(self._variants, counts)
            for chunk, count in enumerate(row)
            for _ in range(count)
        )
        partition = Partition(tuple(p[1] for p in places), tuple(-p[2] for p in places))
        return partition, open_gap(program)


def lowest_peak_partition(problem: CutProblem, limits: Limits) -> Partition | None:
    """Returns the partition with the lowest peak memory, or `None` if no partition is valid. That
    happens if the user's placement or `stage_boundary` calls contradict the schedule."""
    return _CutIlp(problem, math.inf).lowest_peak(limits)


def fastest_partition(
    problem: CutProblem,
    budget: float,
    limits: Limits,
    cutoff: float = math.inf,
    is_rough: bool = False,
) -> tuple[Partition | None, float]:
    """Returns the fastest partition found within `budget` bytes, and a lower bound on its seconds.

    The partition is `None` if none fits. The search stops early once no partition can beat `cutoff`
    seconds. With `is_rough`, it tries only two even splits of the layers, unless neither fits.
    """
    ilp, chunks = _CutIlp(problem, budget), len(problem.schedule.chunk_stages)
    paths = np.unique(list(_likely_paths(problem)), axis=0)
    best: Partition | None = None
    best_seconds, bound = math.inf, _least_seconds(problem, paths)

    def improve(rounds: int, near: tuple[int, ...] | None = None, moves: int = 0) -> None:
        """Solves the ILP up to `rounds` times. Each answer's critical path is added to the ILP.

        If `near` gives a chunk for each layer, at most `moves` layers may change chunks. With
        `moves > 0`, each better partition that is found becomes the new `near`.
        """
        nonlocal paths, best, best_seconds, bound
        for _ in range(rounds):
            is_done = bound >= cutoff or limits.is_closed(best_seconds, bound, 0)
            if best is not None and (is_done or limits.seconds_left() <= 0):
                return
            partition, lower = ilp.fastest(paths, near, moves, limits)
            if near is None:
                bound = max(bound, lower)
            if partition is None or limits.is_closed(best_seconds, lower, 0):
                return
            path = critical_path(problem.schedule, problem.timing(partition))
            is_known = (paths == path).all(axis=1).any()
            paths = np.vstack([paths, path])
            if (seconds := problem.step_seconds(partition)) < best_seconds:
                best, best_seconds = partition, seconds
            if moves and best is not None and best.chunks != near:
                near = best.chunks
            elif is_known:
                return

    for split in dict.fromkeys(_even_splits(problem)):
        improve(2, near=split)
    rounds = 0 if is_rough else min(_EFFORT // chunks**3, _MOST_ROUNDS)
    improve(max(rounds, 1) if best is None else rounds)
    if best is not None and not is_rough:
        improve(_POLISHING_EFFORT // chunks, near=best.chunks, moves=1)
    return best, min(bound, best_seconds)


def _even_splits(problem: CutProblem) -> Iterator[tuple[int, ...]]:
    """Yields two ways to cut the layers into chunks, each as the chunk of every layer. In the
    first, the chunks have equally many layers. In the second, they take equally long."""
    count = len(problem.schedule.chunk_stages)
    yield 0, *Placement.even(range(count), len(problem.layers) - 2).hidden, count - 1
    work = np.array([[sum(x.options[0].seconds) for x in layers] for layers in problem.by_chunk])
    speeds = 1 / np.maximum(work.sum(axis=1), np.finfo(float).eps)
    middles = (work[0].cumsum() - work[0] / 2)[1:-1] * speeds[0]
    yield 0, *np.searchsorted(speeds.cumsum()[:-1] / speeds.sum(), middles).tolist(), count - 1


def _likely_paths(problem: CutProblem) -> Iterator[np.ndarray]:
    """Yields paths through the schedule that are likely to be critical.

    Each stage in turn is made 10% slower, and the critical path is yielded. If stages have several
    chunks, each chunk in turn is then made twice as slow.
    """
    schedule, chunk_stages = problem.schedule, np.array(problem.schedule.chunk_stages)
    shape = np.mean([layer.options[0].seconds for layer in problem.layers], axis=0)
    slowness = [1 + 0.1 * (chunk_stages == stage) for stage in range(schedule.stage_count)]
    if len(chunk_stages) > schedule.stage_count:
        slowness += list(1 + np.eye(len(chunk_stages)))
    for factors in slowness:
        timing = Timing(np.outer(factors, shape), np.full(len(problem.links), shape.sum() / 100))
        yield critical_path(schedule, timing)


def _least_seconds(problem: CutProblem, paths: np.ndarray) -> float:
    """Returns a lower bound on a step's time: the least possible mean length of these `paths`
    through the schedule. Each layer is counted in the chunk where it adds least to that mean."""
    chunks = len(problem.schedule.chunk_stages)
    counts = paths.mean(axis=0)[: -len(problem.links) or None].reshape(chunks, -1)
    work = updates = 0.0
    for costs in zip(*problem.by_chunk):
        work += min(own @ o.seconds for own, layer in zip(counts, costs) for o in layer.options)
        updates += min(layer.update_seconds for layer in costs)
    return float(work + updates / problem.schedule.stage_count)
