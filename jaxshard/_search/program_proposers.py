"""The proposers for a step that runs as one program.

What to recompute depends on the shardings, which set each value's size, and the best shardings
depend on the memory that recomputation leaves. So the two are solved for in turn:

1. The first attempt is sharded on every mesh, which fixes the mesh. It recomputes only what an
   expert always would: the cheap ops in a scan. If memory is short, `recompute_most` keeps the
   fewest residuals instead, and every mesh is tried again.
2. `recompute_less` solves an ILP for what to recompute: the fastest choice that fits, given those
   shardings.
3. The new program is sharded, and step 2 is repeated for as long as the step gets faster.

The other proposers each change one choice of the best attempt, and start again from step 1. That is
coordinate descent, with the three steps above inside it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jaxshard._jaxpr.traversal import has_checkpoint
from jaxshard._program.annotations import Remat
from jaxshard._program.graph import Kind
from jaxshard._rewrites.partial_sums import outermost_trips, repeated_sums
from jaxshard._rewrites.remat.ilp import MemoryAllowance
from jaxshard._rewrites.unrolling import seconds_in_nested_stacks
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.mesh_search import WORTH_SAVING

from .attempts import NEARLY_FULL, WORTH_A_CHANGE, WORTH_UNROLLING, Attempt, Attempts, Choices
from .job import Job
from .programs import CHUNK_COUNTS

Tried = Attempts[Decisions]

_MOST_REMATS = 8
"""For one rewritten program, at most this many choices of what to recompute are tried. Each choice
costs a lowering."""
_ALLOWANCE_STEP = 0.02
"""A new attempt must change the memory allowed for residuals by at least this share of the
budget."""
_MOST_OF_THE_STATE = 0.99
"""`offload_state` first tries to move this share of the state's bytes to the host. The remaining
bytes are in many small arrays, which are not worth moving."""
_CLEAR_GAIN = 0.02
"""If the overlap options save more than this share of the step, the step is not solved again
without them. Other shardings would win back only a part of the loss."""
_LEAST_PADDED = 2**20
"""An argument of fewer bytes than this never becomes a `PaddedArray`."""
_LAYER_TRIES = 3
"""How many sets of layers `recompute_layers` tries, each larger than the last. If none of them
fits, every layer is recomputed."""


def first_program(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes the user's program, with the overlap options if they suit it. Its only rewrite is
    one without which a large step seldom fits: each device sorts its own tokens for the experts."""
    if job.programs is not None:
        is_plain = job.may_rewrite and job.first.rewrites.microbatches == 1
        parts = job.programs.sorted_parts(job.first.layers) if is_plain else 1
        first = job.first.with_rewrites(sorted_parts=parts) if isinstance(parts, int) else job.first
        yield _start_in_new_loops(job, first)


def recompute_most(job: Job, tried: Tried) -> Iterator[Choices]:
    """If memory is short, proposes to keep the fewest residuals: first by recomputing, and then by
    offloading too."""
    related = _with_latest_base(tried)
    if not related or _with_remat_that_fits(Attempts(related.made[1:])):
        return
    assert job.programs is not None
    base = related.made[0]
    allowance = remat_allowance(job, base.choices)
    if not base.is_short_of_memory:
        return
    # The compiler's limit changes too little to be worth solving for every mesh again.
    best = tried.programs.best
    is_limit_optional = base.choices.has_memory_limit and best.fits
    mesh = best.solved.solved.mesh if is_limit_optional and best.solved else None
    for host in 0, allowance.host * len(job.programs.target.topology):
        least = MemoryAllowance(0, host, allowance.may_recompute)
        if least.has_choice:
            remat = job.programs.lowest_peak_remat(base.choices.base, least)
            if remat != Remat():
                yield replace(base.choices, remat=remat, mesh=mesh)


def recompute_less(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes the fastest choice of what to recompute and offload that fits the budget, given the
    shardings of the best attempt so far."""
    related = _with_latest_base(tried)
    fitting = _with_remat_that_fits(related)
    if not fitting or len(related) > _MOST_REMATS:
        return
    start, programs = fitting.best, job.programs
    assert programs is not None and start.solved is not None
    if _has_placeholders(start):
        return  # Only the mesh and the splits of the calls are taken from such a trace.
    problem, allowance = programs.remat_problem(start), remat_allowance(job, start.choices)
    cutoff = problem.seconds(start.choices.remat) - WORTH_A_CHANGE * start.seconds
    peaks = {attempt.choices.remat: attempt.peak for attempt in related}

    def faster_remat(device_bytes: float) -> Remat | None:
        own = allowance._replace(device=device_bytes)
        remat = programs.fastest_remat(start, own, job.limits(has_fallback=True))
        return remat if remat is not None and problem.seconds(remat) < cutoff else None

    allowances = [allowance.device]
    # The shardings may spend spare memory that the residuals would use better.
    spare = float(start.peak - start.solved.solved.problem.least_peak()) / 2
    if spare > _ALLOWANCE_STEP * job.budget:
        allowances.append(job.budget + spare)
    # If the ILP's first answer has been tried already and filled the memory, the ILP was too
    # hopeful, so it is asked for answers that keep less.
    first = faster_remat(job.budget)
    if first is not None and peaks.get(first, 0) > NEARLY_FULL * job.budget:
        taken = min(peaks[first], job.budget)
        allowances += [(1 - steps * _ALLOWANCE_STEP) * taken for steps in (1, 4)]
    for remat in map(faster_remat, allowances):
        if remat is not None and remat not in peaks:
            yield replace(start.choices.base, remat=remat, mesh=start.solved.solved.mesh)


def keep_all_residuals(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to recompute nothing, if the best attempt seems to gain little by recomputing."""
    if job.programs is None or not tried.programs:
        return
    best = _open(tried).best
    if (
        not best.fits
        or best.choices.remat == Remat()
        or best.choices.base in tried
        or _has_placeholders(best)
    ):
        return
    assert best.solved is not None
    problem = job.programs.remat_problem(best)
    gain = problem.seconds(Remat()) - problem.seconds(best.choices.remat)
    if gain <= WORTH_A_CHANGE * best.seconds:
        yield replace(best.choices.base, mesh=best.solved.solved.mesh)


def recompute_layers(job: Job, tried: Tried) -> Iterator[Choices]:
    """If a step under `stages=1` does not fit, proposes to recompute whole layers. It tries every
    layer first, and then only as many layers as are needed."""
    if job.one_stage is None or not tried.programs:
        return
    plain = tried.programs.made[0]
    if plain.fits:
        return
    every_layer = replace(plain.choices, layers=("full",) * len(plain.choices.layers))
    yield every_layer
    full = tried[every_layer]
    if not full.fits or plain.peak <= full.peak:
        return
    share = max(plain.peak - job.budget, 0) / (plain.peak - full.peak)
    limits = job.limits(has_fallback=True)
    for _ in range(_LAYER_TRIES):
        fewer = replace(
            plain.choices, layers=job.one_stage.layers_to_recompute(share, job.budget, limits)
        )
        yield fewer
        if tried[fewer].fits:
            return
        share += (1 - share) / _LAYER_TRIES


def drop_checkpoints(job: Job, tried: Tried) -> Iterator[Choices]:
    """If nothing fits, proposes to undo the function's own `jax.checkpoint`s, so that what their
    policies keep can be recomputed or offloaded too."""
    if job.programs is None or not tried.programs or tried.programs.any_fits:
        return
    base = _open(tried).best.choices.base
    is_own = set(base.layers) <= {"none"}  # Otherwise some of the checkpoints are jaxshard's.
    has_any = has_checkpoint(job.programs.trace(base.layers).jaxpr.jaxpr)
    if is_own and has_any and remat_allowance(job, base).may_recompute:
        yield _start(job, base.with_rewrites(drops_checkpoints=True))


def offload_state(job: Job, tried: Tried) -> Iterator[Choices]:
    """Under `offload="all"`, proposes to keep state, such as the optimizer's, on the host.

    Copying the state cannot overlap with compute, so this bisects for the least state to offload.
    """
    if job.offload != "all" or (best := _best_to_rewrite(job, tried)) is None:
        return
    assert job.programs is not None
    base = best.choices.base.with_rewrites(offloaded_state=())
    if _with_base(tried, base) and not _is_short_of_memory(tried, base):
        return
    sizes, share = job.programs.offloadable_state(base.layers), _MOST_OF_THE_STATE
    for step in 1 / 2, 1 / 4, 1 / 8:
        choices = base.with_rewrites(offloaded_state=_largest_arrays(sizes, share))
        yield _start(job, choices)
        is_enough = any(each.fits or each.overflows_host for each in _with_base(tried, choices))
        share += -step if is_enough else step
        if share > 1:
            return


def chunk_largest_temporary(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to change the number of chunks in which the largest temporary, usually the logits,
    is computed. It tries more chunks if the best attempt is short of memory, and fewer if that
    attempt fits."""
    if (best := _best_to_rewrite(job, tried)) is None:
        return
    base = best.choices.base
    place = CHUNK_COUNTS.index(base.rewrites.chunks)
    if not best.fits:
        counts = CHUNK_COUNTS[place + 1 :]
    elif _has_placeholders(best):
        return  # The search of the real calls will choose the chunks, and on one mesh only.
    else:
        most = place + 1 if _is_short_of_memory(tried, base) else place
        counts = CHUNK_COUNTS[max(place - 1, 0) : most + 1]
    yield from (_start(job, base.with_rewrites(chunks=count)) for count in counts)


def split_batch(job: Job, tried: Tried) -> Iterator[Choices]:
    """If nothing fits, proposes to split the batch into as many microbatches as seem to be needed.
    Once some number fits, proposes more for as long as the step is short of memory and gets faster.
    """
    if not job.may_split_batch or (best := _best_to_rewrite(job, tried)) is None:
        return
    assert job.programs is not None
    if best.fits:
        is_split = best.choices.rewrites.microbatches > 1
        if not (is_split and _is_short_of_memory(tried, best.choices.base)):
            return
    else:  # The largest temporary shrinks with the batch, so its chunks are left out.
        whole = _open(tried).where(lambda each: each.choices.rewrites.chunks == 1)
        best = min(whole, key=lambda each: (-each.choices.rewrites.microbatches, each.peak))
    base, devices = best.choices.base, len(job.programs.target.topology)
    arguments = job.programs.trace(base.layers).arguments
    fixed = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arguments) / devices
    if fixed >= job.budget or best.peak == math.inf or (batch := job.programs.batch()) is None:
        return
    needed = base.rewrites.microbatches * max((best.peak - fixed) / (job.budget - fixed), 2)
    count = next((count for count in batch.counts if count >= needed), batch.size)
    if count > base.rewrites.microbatches:
        yield _start_in_new_loops(job, base.with_rewrites(microbatches=count))


def partial_sums(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to sum gradients across devices once, after the loop that accumulates them.

    One proposal moves the slowest all-reduce out of the best plan's loop. Another has each node
    accumulate its own partial sum. The second is tried even if the best plan has no all-reduce
    between nodes, since the plan may be using slower shardings to avoid one.
    """
    best = _best_to_rewrite(job, tried)
    if best is None or best.solved is None or not best.fits:
        return
    assert job.programs is not None
    trips = list(outermost_trips(best.solved.model.graph))
    sums = repeated_sums(best.solved, trips)
    if sums and sums.seconds > WORTH_A_CHANGE * best.seconds and sums.bytes < job.budget:
        yield _start(job, best.choices.base.with_rewrites(partial_sums=sums.ways))
    nodes = job.programs.target.topology.hardware.nodes
    if trips and nodes > 1:
        yield _start(job, best.choices.base.with_rewrites(partial_sums=nodes))


def unroll_layers(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to unroll the scan over layers inside a loop over microbatches, if copying rows of
    its stacks takes much of the step. An unrolled program is slow to plan, so it is tried last, on
    one mesh, and only if there is memory to spare."""
    best = _best_to_rewrite(job, tried)
    if best is None or best.solved is None or not best.fits or _has_placeholders(best):
        return
    base, solved = best.choices.base, best.solved
    backend = solved.mesh_costs.compute.backend
    if not backend.sums_in_matmuls or _is_short_of_memory(tried, base):
        return
    if seconds_in_nested_stacks(solved) < WORTH_UNROLLING * best.seconds:
        return
    unrolled = replace(
        base.with_rewrites(unrolls_layers=True),
        mesh=solved.solved.mesh,
        has_overlap_options=job.first.has_overlap_options,  # No loop is left inside another.
    )
    sums = repeated_sums(solved, outermost_trips(solved.model.graph))
    if sums is None or sums.seconds < WORTH_A_CHANGE * best.seconds:
        yield unrolled.with_rewrites(widens_products=True)
        return
    in_parts = unrolled.with_rewrites(partial_sums=sums.ways, widens_products=True)
    if sums.bytes < job.budget:
        yield in_parts
    if in_parts not in tried or tried[in_parts] is not tried.programs.best:
        yield unrolled


def stack_chains(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to stack alike chains of ops, if the step multiplies or factorizes matrices outside
    its derivatives, as an optimizer such as Muon does."""
    best = _best_to_rewrite(job, tried)
    if best is None or best.solved is None or best.solved.solved.mesh.device_count == 1:
        return
    heavy = (op for op in best.solved.model.graph.ops if op.kind in (Kind.MATMUL, Kind.UNFUSED))
    if sum(op.phase is None for op in heavy) > 1:
        yield _start(job, best.choices.base.with_rewrites(stacks_chains=True))


def sort_all_tokens(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to sort the experts' tokens all together, as the user wrote, if the best attempt
    gathers them anyway. A device then reads each of its experts' weights only once."""
    best = _best_to_rewrite(job, tried)
    if best is None or best.choices.rewrites.sorted_parts == 1:
        return
    if best.solved is None or not best.fits or _splits_weights_of_experts(best.solved):
        yield _start(job, best.choices.base.with_rewrites(sorted_parts=1))


def pad_arguments(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to split unevenly the large arguments that no even split can spread over all the
    devices."""
    if not job.may_pad or (best := _best_to_rewrite(job, tried)) is None:
        return
    assert job.programs is not None
    devices = len(job.programs.target.topology)
    paddable = tuple(
        position
        for position, leaf in enumerate(job.programs.trace(best.choices.layers).arguments)
        if leaf.pin is None and not leaf.is_on_host
        if position not in best.choices.rewrites.offloaded_state
        if (size := math.prod(leaf.shape)) % devices and size * leaf.dtype.itemsize >= _LEAST_PADDED
    )
    if paddable:
        yield _start(job, best.choices.base.with_rewrites(paddable=paddable))


def limit_compiler_memory(job: Job, tried: Tried) -> Iterator[Choices]:
    """If memory is short, proposes to pass the budget to XLA, on backends that take a limit."""
    if job.programs is None or not tried.programs:
        return
    base = _open(tried).best.choices.base
    backend = BACKENDS[job.programs.target.topology.hardware.platform]
    if backend.limited_slack and _is_short_of_memory(tried, base):
        yield _start(job, replace(base, has_memory_limit=True))


def drop_overlap_options(job: Job, tried: Tried) -> Iterator[Choices]:
    """Proposes to do without the compiler options that hide more communication, if they gain little
    or if the step does not fit. The options cost memory and copies, and slow the compiler."""
    if not (job.may_rewrite and tried.programs):
        return
    best = tried.programs.best
    if not best.choices.has_overlap_options:
        return
    if not best.fits:
        yield _start(job, replace(best.choices.base, has_overlap_options=False))
        return
    assert best.solved is not None
    is_clear = best.solved.seconds_saved_by_overlap_options() > _CLEAR_GAIN * best.seconds
    if not (is_clear or _has_placeholders(best)):
        yield replace(best.choices, has_overlap_options=False, mesh=best.solved.solved.mesh)


def lowest_peak(job: Job, tried: Tried) -> Iterator[Choices]:
    """If nothing fits, proposes to solve earlier attempts again, minimising peak memory, if the
    lower bound on their peak is within the budget. The result may fit after all."""
    return _for_lowest_peak(tried, job.budget)


def least_budget(job: Job, tried: Tried) -> Iterator[Choices]:
    """If nothing fits, proposes to find the lowest peak of each attempt that might be much below
    the lowest so far. `MemoryBudgetError` suggests a budget from it."""
    usable = (each for each in tried if each.solved is not None and not each.overflows_host)
    lowest = min((attempt.peak for attempt in usable), default=math.inf)
    return _for_lowest_peak(tried, (1 - WORTH_SAVING) * lowest)


def _for_lowest_peak(tried: Tried, most: float) -> Iterator[Choices]:
    unsolved = tried.programs.where(lambda each: each.solved is None and each.peak < math.inf)
    for attempt in () if tried.any_fits else unsolved.ranked():
        if attempt.peak <= most:
            yield replace(attempt.choices, seeks_lowest_peak=True)


def remat_allowance(job: Job, choices: Choices) -> MemoryAllowance:
    """Returns the limits on the choice of what to recompute and offload. They are the device
    memory, the host memory, and whether individual values may be recomputed at all."""
    assert job.programs is not None
    program = job.programs.trace(choices.layers)
    if not (job.may_rewrite and program.can_be_rewritten) or job.one_stage is not None:
        return MemoryAllowance(job.budget, 0, may_recompute=False)
    may_offload = job.programs.can_offload and job.offload != "none"
    return MemoryAllowance(job.budget, job.host_budget if may_offload else 0, job.may_recompute)


def _start(job: Job, base: Choices) -> Choices:
    """Returns the first choices to try for the program that `base` describes.

    A scan saves its residuals from every iteration. For a cheap op, writing those out and reading
    them back takes longer than recomputing them, and their bulk would mislead the choice of mesh.
    """
    assert job.programs is not None
    # CPU devices serve to try a program out, so they get it as it was written.
    if job.programs.target.topology.hardware.platform == "cpu":
        return base
    may_recompute = remat_allowance(job, base).may_recompute
    return replace(base, remat=job.programs.cheap_remat(base)) if may_recompute else base


def _start_in_new_loops(job: Job, base: Choices) -> Choices:
    """Like `_start`, and drops the overlap options if they do not suit the program's loops."""
    assert job.programs is not None
    first = _start(job, base)
    if not first.has_overlap_options or job.programs.program(first) is None:
        return first
    return replace(first, has_overlap_options=job.programs.model(first).suits_overlap_options)


def _with_base(tried: Tried, base: Choices) -> Tried:
    return tried.programs.where(lambda attempt: attempt.choices.base == base)


def _is_short_of_memory(tried: Tried, base: Choices) -> bool:
    """Whether more memory would have helped the first attempt that has this `Choices.base`."""
    return _with_base(tried, base).made[0].is_short_of_memory


def _with_latest_base(tried: Tried) -> Tried:
    programs = tried.programs
    return _with_base(_open(tried), programs.latest.choices.base) if programs else programs


def _open(tried: Tried) -> Tried:
    """The attempts with no pipeline that may be built on. That leaves out the final check that
    `drop_overlap_options` makes, on one mesh only."""
    started = {each.choices.base for each in tried.programs if each.choices.mesh is None}
    return tried.programs.where(lambda each: each.choices.base in started)


def _with_remat_that_fits(tried: Tried) -> Tried:
    return tried.where(lambda attempt: attempt.fits and attempt.choices.remat != Remat())


def _best_to_rewrite(job: Job, tried: Tried) -> Attempt[Decisions] | None:
    """The best attempt with no pipeline, or `None` if `Rewrites` cannot be applied to the step."""
    if job.programs is None or not (job.may_rewrite and tried.programs):
        return None
    best = _open(tried).best
    program = job.programs.trace(best.choices.layers)
    return best if program.can_be_rewritten and not program.is_explicit else None


def _has_placeholders(attempt: Attempt[Decisions]) -> bool:
    """Whether placeholders stand for the calls that have a `sharding_rule`. The step is traced and
    planned again once the splits of those calls are known."""
    return attempt.solved is not None and attempt.solved.model.graph.has_placeholders


def _splits_weights_of_experts(solved: Decisions) -> bool:
    """Whether some kernel runs on a stack of matrices that is split across devices."""
    graph = solved.model.graph
    return any(
        any(solved.spec(member.operand(graph, op, 1)))
        for op, member in zip(graph.ops, solved.model.grouping.members)
        if op.name in ("ragged_dot", "grouped_matmul")
        if len(graph.tensors[op.results[0]].shape) == 3
        if graph.tensors[op.operands[0]].shape[:2] == graph.tensors[op.results[0]].shape[:2]
    )


def _largest_arrays(sizes: Mapping[tuple[int, ...], int], share: float) -> tuple[int, ...]:
    """The positions of the fewest arguments that make up `share` of the state's bytes.

    `sizes` has the bytes of each group of arguments that must be offloaded together.
    """
    ranked = sorted(sizes, key=lambda positions: -sizes[positions])
    before = itertools.accumulate(map(sizes.__getitem__, ranked), initial=0)
    wanted = share * sum(sizes.values())
    chosen = (positions for positions, total in zip(ranked, before) if total < wanted)
    return tuple(sorted(itertools.chain(*chosen)))
