"""Plans for fewer of the devices, if a node has an awkward number of them.

Six GPUs can be slower than four, as when a kernel's heads divide only by four. So the function is
also planned for the machine that has four GPUs in each node, and the faster plan is kept. Every
node keeps some devices, so that every process can read the results.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxshard._errors import MemoryBudgetError
from jaxshard._machine.record import with_layout
from jaxshard._search.target import Target

from .executables.executable import Executable
from .jobs import Request
from .planner import Planner
from .target import find_target

_WORTH_IDLING = 0.02
"""Devices are left idle only if that saves this share of the step's time."""


def on_fastest_devices(request: Request, plan: Callable[[Request], Executable]) -> Executable:
    """Calls `plan` for all the devices, and for each smaller machine that may be faster. Returns
    the fastest executable."""
    options = request.options
    if options.plan or options.like:
        return plan(_as_planned_before(request))
    is_fixed = request.mesh or options.frame or options.pins or options.is_propagated
    if is_fixed or options.pipelining.stages:
        return plan(request)
    target = find_target(options, None, request.use_local_devices)
    counts = _fewer_counts(target)
    if not counts or Planner(request).target.named_mesh:  # The function may name its own mesh.
        return plan(request)
    request = request.with_options(time_limit=options.time_limit / (1 + len(counts)))
    fitting, refusals = list[Executable](), list[MemoryBudgetError]()
    for own in request, *(_narrowed(request, target, count) for count in counts):
        try:
            fitting.append(plan(own))
        except MemoryBudgetError as error:
            refusals.append(error)
    if not fitting:
        raise refusals[0]
    least = min(each.plan.step_seconds for each in fitting)
    return next(each for each in fitting if (1 - _WORTH_IDLING) * each.plan.step_seconds <= least)


def _fewer_counts(target: Target) -> list[int]:
    """The smaller numbers of devices per node to try: the next even one, and the next power of two.
    There are none for a TPU slice, or if the number is a power of two already."""
    sizes = set(np.unique(target.topology.coordinates[:, 0], return_counts=True)[1].tolist())
    if len(sizes) > 1 or target.topology.hardware.torus:
        return []
    (count,) = sizes
    power = 1 << (count.bit_length() - 1)
    return sorted({count - count % 2, power} - {count, 0}, reverse=True)


def _as_planned_before(request: Request) -> Request:
    """Leaves idle the devices that the request's `plan=` or `like=` does, if they are here."""
    options = request.options
    earlier = options.plan or options.like
    if earlier is None or not earlier.idle_devices or options.idle_devices or request.mesh:
        return request
    used = earlier.stages[0]._mesh.device_count
    whole = find_target(replace(options, plan=None, like=None), None, request.use_local_devices)
    if len(whole.topology) != used + earlier.idle_devices:
        return request
    return _narrowed(request, whole, used // whole.topology.hardware.nodes)


def _narrowed(request: Request, target: Target, count: int) -> Request:
    """Returns `request` for the first `count` devices of each of the nodes in `target`."""
    nodes, hardware = target.topology.coordinates[:, 0], request.options.hardware
    is_kept = np.arange(len(nodes)) - np.searchsorted(nodes, nodes) < count
    if hardware is not None and hardware.device_count is not None:
        unsized = replace(hardware, name=hardware.name.partition(":")[0])
        hardware = with_layout(unsized, hardware.nodes, (count,))
    devices = target.devices and tuple(d for d, kept in zip(target.devices, is_kept) if kept)
    idle = int((~is_kept).sum())
    return request.with_options(hardware=hardware, devices=devices, idle_devices=idle)
