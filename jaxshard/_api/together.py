"""`plan_together`: plans several functions on one set of weights, for the least total time."""

import math
import numbers
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxshard._collector import collector_paused
from jaxshard._errors import PlanError
from jaxshard._plan.budget import default_budget
from jaxshard._plan.job_plan import JobPlan
from jaxshard._program.pins import common_mesh
from jaxshard._program.program import Leaf, Program
from jaxshard._records import Format
from jaxshard._search.frames import Frame
from jaxshard._search.together import Member, frames_of

from .agreement import agree_on_text
from .autoshard import ShardedFunction, unbound
from .debug import status_line
from .executables.copies import Copies
from .jobs import Request
from .like import common_ending, takers
from .planner import Planner
from .specialize import specialize

_MESSAGE = Format("frames", 1, "plan_together", "use one jaxshard in all processes", PlanError)


class _Frames(NamedTuple):
    """What the first process sends to the others."""

    frames: tuple[Frame, ...]


def plan_together(
    calls: Iterable[Sequence[Any]],
    runs: Sequence[float] | None = None,
    *,
    plan: JobPlan | str | os.PathLike[str] | None = None,
) -> JobPlan:
    """Plans several functions that share arrays, for the least total time.

    The functions get one mesh, and each shared array one sharding, unless moving it pays for many
    runs. State that waits for one function counts against the memory of the others. Later calls of
    each function use its plan, and keep its shardings at other batch sizes.

    Args:
        calls: A pair `(function, args)` for each function, or a triple that ends in a dict of
            keywords. Each function is under `autoshard`. An array or a `ShapeDtypeStruct` is shared
            if it is the same object in two calls.
        runs: How often each function runs, in proportion to the others. Default: once each.
        plan: A saved `JobPlan`, or its path, to use without solving.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxshard
        >>> def loss(w, x):
        ...     return jnp.tanh(x @ w).mean()
        >>> train = jaxshard.autoshard(lambda w, x: w - jax.grad(loss)(w, x), donate_argnums=0)
        >>> evaluate = jaxshard.autoshard(loss)
        >>> w, x = jnp.ones((16, 16)), jnp.ones((64, 16))
        >>> job = jaxshard.plan_together([(train, (w, x)), (evaluate, (w, x[:8]))], runs=[100, 1])
        >>> job[0].out_shardings == job[1].in_shardings[0]
        True
    """
    entries = [_entry(number, entry) for number, entry in enumerate(calls)]
    if not entries:
        raise ValueError("plan_together needs at least one (function, args).")
    functions = [function for function, _, _ in entries]
    requests = [function._request_for(args, kwargs) for function, args, kwargs in entries]
    for request in requests:
        _check_options(request)
    if plan is None:
        frames = _frames(requests, _checked_runs(runs, len(entries)))
        own = [request.with_options(frame=frame) for request, frame in zip(requests, frames)]
    else:
        saved = plan if isinstance(plan, JobPlan) else JobPlan.load(plan)
        if len(saved) != len(entries):
            raise PlanError(
                f"The plan is for {len(saved)} calls, of {', '.join(x.function for x in saved)}, "
                f"and not {len(entries)}. List the same calls in the same order."
            )
        own = [x.with_options(plan=each, frame=None) for x, each in zip(requests, saved)]
    executables, copies = list(map(specialize, own)), Copies()
    for function in functions:  # Only now, so that an error leaves every function as it was.
        function._start_job(copies)
    for function, request, executable in zip(functions, requests, executables):
        function._add_to_job(request.call, executable)
    return JobPlan(tuple(executable.plan for executable in executables))


def _entry(number: int, entry: Any) -> tuple[ShardedFunction, tuple[Any, ...], Mapping[str, Any]]:
    match entry:
        case (function, tuple() | list() as args, *rest) if rest == [] or (
            len(rest) == 1 and isinstance(rest[0], Mapping)
        ):
            function, bound = unbound(function)
            if isinstance(function, ShardedFunction):
                return function, (*bound, *args), rest[0] if rest else {}
            raise TypeError(
                f"calls[{number}] has {function!r}, which is not under autoshard. Pass "
                "jaxshard.autoshard(function), and call that afterwards."
            )
    raise TypeError(
        f"calls[{number}] is not (function, args) or (function, args, keywords). The arguments go "
        "in a tuple, as in (step, (params, batch))."
    )


def _checked_runs(runs: Any, count: int) -> list[float]:
    given = [1] * count if runs is None else list(runs) if isinstance(runs, Iterable) else []
    are_positive = all(isinstance(n, numbers.Real) and 0 < float(n) < math.inf for n in given)
    if len(given) != count or not are_positive:
        raise ValueError(f"runs={runs!r} is not a list of {count} positive numbers, one a call.")
    return list(map(float, given))


def _check_options(request: Request) -> None:
    options, name = request.options, request.convention.function_name
    if options.plan or options.plans:
        raise ValueError(f"{name} has plan=. Leave it out, and give plan= to plan_together.")
    if options.pipelining.stages not in (None, 1) or (options.like and options.like.pipeline):
        raise ValueError(
            f"{name} may be a pipeline, and plan_together puts every function on one mesh. Leave "
            "stages= out, or plan it first, and give its plan to the others as like=."
        )
    if options.pins and request.mesh is None and options.like is None:
        raise ValueError(f"The pins= of {name} name mesh axes, so give it a mesh= too.")


def _frames(requests: Sequence[Request], runs: Sequence[float]) -> tuple[Frame, ...]:
    traces = [Planner(request).with_placeholders for request in requests]
    targets, names = [x.target for x in traces], [x.convention.function_name for x in requests]
    for name, target in zip(names, targets):
        machines = [(x.topology.hardware, x.devices) for x in (targets[0], target)]
        if machines[0] != machines[1]:
            first, own = (
                f"{len(x.topology)} of {x.topology.hardware.name}" for x in (targets[0], target)
            )
            raise ValueError(
                f"{names[0]} is for {first}, and {name} for other devices: {own}. Give every "
                "function the same hardware= or devices=."
            )
    common_mesh([target.named_mesh for target in targets if target.named_mesh is not None])

    def solve() -> str:
        numbers = _numbered([x.call.leaves for x in requests], [x.program() for x in traces])
        deadline = time.monotonic() + min(request.options.time_limit for request in requests)
        default = default_budget(targets[0].topology.hardware)
        with traces[0].tracing(), collector_paused(), status_line(", ".join(names)) as report:
            jobs = (x.job(own.options.memory_budget or default) for x, own in zip(traces, requests))
            timed = (replace(job, deadline=deadline, report=report) for job in jobs)
            members = [Member(job, n, *arrays) for job, n, arrays in zip(timed, runs, numbers)]
            return _MESSAGE.dumps(_Frames(frames_of(members)))

    text = agree_on_text(solve, targets[0].devices)
    return _MESSAGE.loads(text, "The job", lambda x: _MESSAGE.decode(_Frames, x, "job")).frames


def _numbered(
    values: Sequence[Sequence[Any]], programs: Sequence[Program]
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Numbers the arguments and the results of each call, so that one array has one number.

    `values` has each call's flat arguments. An argument is an earlier call's if it is the same
    object. A result is the argument that it updates, or else one that another function takes it as.
    """
    leaves: list[Leaf] = []
    by_object = defaultdict[int, list[int]](list)

    def new(leaf: Leaf) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    inputs = []
    for own, program in zip(values, programs):
        numbers: dict[int, None] = {}
        for value, leaf in zip(own, program.arguments):
            # One `ShapeDtypeStruct` may stand for many arrays, which their paths tell apart.
            free = [n for n in by_object[id(value)] if n not in numbers] if leaf.shape else []
            if not free:
                by_object[id(value)].append(new(leaf))
                free = [len(leaves) - 1]
            numbers[max(free, key=lambda n: common_ending(leaves[n].path, leaf.path))] = None
        inputs.append(tuple(numbers))

    def of_result(call: int, position: int) -> int:
        program = programs[call]
        if position in program.carried:
            return inputs[call][program.carried[position]]
        result, found = program.results[position], set[int]()
        for other, numbers in zip(programs, inputs):
            takes = set(takers(result, other.arguments, other.results))
            found |= {n for n, leaf in zip(numbers, other.arguments) if leaf in takes}
        found -= {*inputs[call]}
        return found.pop() if len(found) == 1 and result.shape else new(result)

    return [
        (numbers, tuple(of_result(call, i) for i in range(len(programs[call].results))))
        for call, numbers in enumerate(inputs)
    ]
