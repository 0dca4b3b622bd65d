"""Plans a step at other batch sizes, and finds the largest that fits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jaxshard._errors import MemoryBudgetError, PlanError
from jaxshard._plan.plan import Plan
from jaxshard._program.stablehlo.lower import lower_unplanned, read_graph
from jaxshard._sharding.analysis.batch import batch_dimensions, carried_arguments

from .drivers.driver import Job
from .drivers.ruled import RuledDriver
from .drivers.specialize import specialize
from .pipeline_options import parse_pipeline_options

_MOST_ROWS = 2**31 - 1


def batch_dimensions_of(job: Job) -> list[int | None]:
    """For each flat argument, the dimension that is the batch. It is found as for the costs."""
    whole = parse_pipeline_options(None, None, None, None, None)
    options = replace(job.options, pipelining=whole, plan=None, plans=(), like=None, pins={})
    driver = RuledDriver.quietly(replace(job, options=options))
    program, target = driver.outline(), driver.target
    graph = read_graph(lower_unplanned(program, target.any_mesh(), target.platform), program)
    dims, values = batch_dimensions(graph), [argument.value for argument in graph.arguments]
    is_fed = any(dims[value] is not None for value in set(values) - carried_arguments(graph))
    return [dims[value] if is_fed else None for value in values]


class Batch:
    """The dimensions of a call's arguments that grow with its batch."""

    def __init__(self, job: Job) -> None:
        self._dims = batch_dimensions_of(job)
        types = map(jax.typeof, job.call.leaves)
        sizes = {kind.shape[dim] for kind, dim in zip(types, self._dims) if dim is not None}
        self.size = min(sizes, default=1)
        if self.size < 2 or any(size % self.size for size in sizes):
            raise PlanError(
                f"No dimension of {job.convention.function_name}'s arguments can be told to be the "
                "batch. Give arguments that have a batch of 2 or more, in their first dimension."
            )

    def resized(self, job: Job, size: int) -> Job:
        def leaf_at(leaf: Any, dim: int | None) -> Any:
            if dim is None:
                return leaf
            shape = list((kind := jax.typeof(leaf)).shape)
            shape[dim] = shape[dim] // self.size * size
            return jax.ShapeDtypeStruct(shape, kind.dtype, weak_type=kind.weak_type)

        leaves = list(map(leaf_at, job.call.leaves, self._dims))
        return replace(job, call=job.call._replace(leaves=leaves))

    def plan(self, job: Job, size: int) -> Plan:
        if error := self._refusal(job, size):
            raise PlanError(
                f"{job.convention.function_name} cannot take a batch of {size} in place of "
                f"{self.size}: {error}"
            ) from error
        return specialize(self.resized(job, size)).plan

    def largest(self, job: Job) -> int:
        steps = (step for step in range(1, self.size + 1) if self.size % step == 0)
        step = next((s for s in steps if not self._refusal(job, self.size + s)), self.size)
        devices = len(RuledDriver.quietly(job).target.topology)
        stride = math.lcm(step, devices) // step
        return step * _most_that_fit(lambda n: self.plan(job, n * step), self.size // step, stride)

    def _refusal(self, job: Job, size: int) -> Exception | None:
        """The error from tracing at this size, as when microbatches or pins do not divide it."""
        try:
            RuledDriver.quietly(self.resized(job, size)).outline()
        except (TypeError, ValueError) as error:
            return error
        return None


def _most_that_fit(plan: Callable[[int], Plan], start: int, stride: int) -> int:
    """A count that fits, while the next does not.

    Memory grows nearly in a line, so the next try is where the line through the last two meets the
    budget. Multiples of `stride` split best, so those come first, and then the roundest between.
    """
    fits, overflows, budget = 0, math.inf, 0
    needs: dict[int, int] = {}
    count, lean, error = -(-start // stride) * stride, (0, 0), None
    while True:
        try:
            found = plan(count)
            fits, budget, lean = count, found.memory_budget, (count, found.peak_bytes)
        except MemoryBudgetError as caught:
            overflows, needs[count], error = count, caught.minimum_bytes, caught
        if overflows == fits + 1:
            break
        if fits >= _MOST_ROWS // 4:
            raise PlanError(f"A batch of {fits} still fits, so memory does not limit it.")
        count = _next_count(fits, overflows, stride, _crossing(needs, lean, budget))
    if not fits:
        assert error is not None
        raise error
    return fits


def _crossing(needs: dict[int, int], lean: tuple[int, int], budget: int) -> float:
    """`needs` has the least memory of each count that overflowed. `lean` is the largest count that
    fitted, with its peak, which may be far above its least."""
    if not needs:
        return max(2 * lean[0], 1.5 * lean[0] * budget / (lean[1] or 1))
    (near, low), (far, high) = [*sorted(needs.items()), lean][:2]
    if not budget or low == high:
        return near / 2
    return near + (budget - low) * (far - near) / (high - low)


def _next_count(fits: int, overflows: float, stride: int, guess: float) -> int:
    """The count between the two that is nearest below `guess`, among the roundest there are."""
    for step in (step for step in range(stride, 0, -1) if stride % step == 0):
        first = (fits // step + 1) * step
        if first < overflows:
            last = (min(overflows, _MOST_ROWS) - 1) // step * step
            return int(max(first, min(guess // step * step, last)))
    raise AssertionError("a step of 1 always has a count between")
