"""`autoshard`, and the `ShardedFunction` that it returns."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxshard._errors import MemoryBudgetError, PlanError, warn
from jaxshard._jaxpr.compat import is_under_transformation, tracing_context
from jaxshard._machine.hardware import Hardware
from jaxshard._machine.topology import Device
from jaxshard._pipeline.placement import Placement
from jaxshard._pipeline.run.arrays import OwnArray, abstract
from jaxshard._plan import storage
from jaxshard._plan.plan import Plan
from jaxshard._plan.reports.tuning import Tuning
from jaxshard._plan.reports.verify import Verification
from jaxshard._plan.reports.what_if import Explanation, Sweep, explain_argument, sweep
from jaxshard._program.pins import matching
from jaxshard._program.program import memory_kind_of
from jaxshard._program.specs import AnyMesh, ambient_mesh

from . import frameworks
from .absent import obstacle
from .calls import Call, Convention
from .executables.copies import Copies
from .executables.executable import Executable
from .jobs import Request
from .options import OWN_OPTIONS, Options, parse_options, parse_seconds
from .sizing import Batch
from .specialize import fitted, lowerable, specialize
from .tracing import Traced, UsesRefError, explicit_mesh_of, trace_as_jit
from .tune import tune
from .verify import compare_results as compared
from .verify import verify

PlanSource = Plan | str | os.PathLike[str]
HardwareSource = Hardware | str | os.PathLike[str]

_TAKE_ARGUMENTS = (
    "plan",
    "trace",
    "eval_shape",
    "lower",
    "lower_stages",
    "verify",
    "sweep",
    "largest_batch",
    "tune",
)

_TRANSFORMED = (
    "It is called inside jit, grad, vmap or another transformation. "
    "Apply autoshard to the outermost function."
)


class ShardedFunction:
    """A function under `autoshard`. It is planned and compiled once for each signature."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any] | Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options if isinstance(options, Options) else parse_options(options)
        self._convention = Convention(function, self._options.convention)
        self._lock = threading.RLock()
        self._executables: dict[Hashable, Executable] = {}
        # By signature: an executable for each plan, and a runner for each way it is called.
        self._runners: dict[Hashable, Callable[[list[Any]], Any]] = {}
        self._warned: set[str] = set()
        # Set by `plan_together`: the job's moved arrays, and this function's first plan in the job.
        self._copies: Copies | None = None
        self._in_job: Plan | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._convention.function(*args, **kwargs)
        call = self._convention.parse(args, kwargs)
        if is_under_transformation():
            return self._call_plain_jit(call, _TRANSFORMED)
        types = [getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in call.leaves]
        key = _key(call, types), _first_mesh(call)
        runner = _lookup(self._runners, key)
        if runner is None:
            try:
                with self._lock:
                    executable = self._fitted(call, self._needs_stand_ins(call, to_run=True))
                    runner = self._runners[key] = self._runner(executable, call)
            except UsesRefError as error:
                return self._call_plain_jit(call, str(error))
        return frameworks.finish(runner(call.leaves), call.objects)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Returns the plan for these arrays or `ShapeDtypeStruct`s. Allocates and runs nothing."""
        return self._executable_for(self._convention.parse(args, kwargs)).plan

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers the function with the plan's shardings and constraints in it."""
        with self._lock:
            return self._lowerable(self._convention.parse(args, kwargs)).lowered

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """Traces the function as `jax.jit` does. Nothing is planned until the trace is lowered."""
        call = _unstaged(self._convention.parse(args, kwargs))
        traced, _ = trace_as_jit(self._convention, call, _named_mesh(call, self._options))
        return Traced(traced, lambda: self.lower(*args, **kwargs))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the result's `ShapeDtypeStruct`s. Plans nothing, and changes no NNX object."""
        return self.trace(*args, **kwargs).out_info

    def lower_stages(
        self, /, *args: Any, **kwargs: Any
    ) -> tuple[dict[str, jax.stages.Lowered], ...]:
        """Returns one dict for each pipeline stage, which maps names to that stage's lowered
        programs. Identical layers share a program. A plan with no pipeline has one stage."""
        with self._lock:
            return self._lowerable(self._convention.parse(args, kwargs)).lowered_stages()

    def verify(self, /, *args: Any, compare_results: bool = False, **kwargs: Any) -> Verification:
        """Compiles the function, and compares its collectives and memory with the plan's.

        With `compare_results`, it also runs the function twice: with the plan, and under plain
        `jax.jit`. It then compares the two results. Both runs use copies of the arguments.
        """
        call = self._convention.parse(args, kwargs)
        with self._lock:
            executable = self._fitted(call, self._needs_stand_ins(call, to_run=compare_results))
            results = compared(executable, self._convention, call) if compare_results else None
            return replace(verify(executable), results=results)

    def why(self, path: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Explains the sharding of the arguments that match `path`, such as "params.*.w".

        It tries similar shardings, such as one with a mesh axis moved to another dimension. For
        each, it plans again with those arguments fixed to that sharding, and reports the modelled
        step time.
        """
        call = self._convention.parse(args, kwargs)
        chosen = self._executable_for(call)
        options = self._options.with_mesh_and_stages_of(chosen.plan)
        arguments = chosen.program.arguments
        others = {pattern: spec for pattern, spec in options.pins.items() if pattern != path}

        def replan(pins: Mapping[str, PartitionSpec]) -> Plan:
            return self._planned(call, replace(options, pins={**others, **pins})).plan

        leaves = [arguments[i] for i in matching(path, [leaf.path for leaf in arguments])]
        return explain_argument(path, leaves, chosen.plan, replan)

    def sweep(
        self,
        /,
        *args: Any,
        memory_budget: Sequence[float | str] | None = None,
        hardware: Sequence[HardwareSource] | None = None,
        **kwargs: Any,
    ) -> Sweep:
        """Makes a plan for every combination of `hardware`, `memory_budget` and `batch`. The
        keyword `batch=` is a list of batch sizes.

        The function may have its own parameter named `batch`. If `args` do not fill that parameter,
        `batch=` is passed to the function instead, and the batch size is not varied.
        """
        is_own = self._convention.expects("batch", len(args))
        sizes = None if is_own else _batch_sizes(kwargs.pop("batch", None))
        call = self._convention.parse(args, kwargs)

        def request(**changes: Any) -> Request:
            return self._request(
                call, parse_options({**self._options.given, "plan": None, **changes})
            )

        dimensions = functools.cache(lambda: Batch(request()))

        def replan(batch: int | None = None, **changes: Any) -> Plan:
            own = request(**changes)
            return specialize(own).plan if batch is None else dimensions().plan(own, batch)

        lists = {"hardware": hardware, "memory_budget": memory_budget, "batch": sizes}
        return sweep(self._convention.function_name, replan, lists)

    def largest_batch(self, /, *args: Any, **kwargs: Any) -> int:
        """Returns the largest batch size at which the function fits its memory budget. The batch
        dimensions of the arguments are found from how the function uses them. The batch is split
        only into as many microbatches as `microbatches=` says."""
        options = replace(self._options, plan=None, plans=(), splits_only_if_asked=True)
        request = self._request(self._convention.parse(args, kwargs), options)
        return Batch(request).largest(request)

    def tune(
        self, /, *args: Any, candidates: int = 8, time_limit: float = 600, **kwargs: Any
    ) -> Tuning:
        """Compiles up to `candidates` different plans, and times them if their devices are present.

        The arguments are never donated or changed. A `ShapeDtypeStruct` is given made-up values. To
        run the fastest plan, pass the result's `best` to `with_options(plan=...)`.
        """
        if isinstance(candidates, bool) or not isinstance(candidates, Integral) or candidates < 1:
            raise ValueError(f"candidates={candidates!r} is not a positive integer.")
        call, seconds = self._convention.parse(args, kwargs), parse_seconds(time_limit)
        with self._lock:
            use_local_devices = self._needs_stand_ins(call, to_run=False)
            planned = self._lowerable(call, use_local_devices)
            request = self._request(call, self._options, use_local_devices)
            return tune(request, planned, call.leaves, int(candidates), seconds)

    def save_plans(self, path: str | os.PathLike[str]) -> None:
        """Writes every plan made so far to one file, which `autoshard(plan=path)` can load."""
        with self._lock:
            plans = {storage.dumps(each.plan): each.plan for each in self._executables.values()}
        if not plans:
            raise PlanError("Nothing has been planned yet. Call .plan(*args) for each shape first.")
        storage.save_all(list(plans.values()), path)

    def with_options(self, **changes: Any) -> "ShardedFunction":
        """Returns the same function with some options of `autoshard` changed."""
        return ShardedFunction(self._convention.function, {**self._options.given, **changes})

    def clear_cache(self) -> None:
        """Forgets every trace, plan and executable, and any job that the function is part of."""
        with self._lock:
            self._convention = Convention(self._convention.function, self._options.convention)
            self._executables, self._runners = {}, {}
            self._copies = self._in_job = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<autoshard of {self._convention.function!r}>"

    def _request_for(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Request:
        return self._request(self._convention.parse(args, dict(kwargs)), self._options)

    def _start_job(self, copies: Copies) -> None:
        """Forgets the function's plans, which the job's are to replace."""
        with self._lock:
            self._executables, self._runners, self._copies, self._in_job = {}, {}, copies, None

    def _add_to_job(self, call: Call, executable: Executable) -> None:
        with self._lock:
            self._remember(_Signature.of(call, use_local_devices=False), executable)
            self._in_job = self._in_job or executable.plan

    def _runner(self, executable: Executable, call: Call) -> Callable[[list[Any]], Any]:
        """Returns the function that runs `executable` on flat arguments. In a job, it passes the
        job's copies of the arguments that are moved."""
        copies, frame = self._copies, executable.plan._frame
        if copies is None or frame is None:
            return executable.runner(call.leaves)
        moved = {each.path for each in frame.arguments if each.is_moved}
        leaves = enumerate(executable.program.arguments)
        targets = {i: executable.in_shardings[i] for i, leaf in leaves if leaf.path in moved}
        run = executable.runner(copies.substituted(call.leaves, targets))
        return lambda leaves: run(copies.substituted(leaves, targets))

    def _executable_for(self, call: Call, use_local_devices: bool = False) -> Executable:
        """Returns the cached executable for the call's signature, planning it if there is none."""
        call = _unstaged(call)
        signature = _Signature.of(call, use_local_devices)
        with self._lock:
            found = _lookup(self._executables, signature.with_shardings)
            found = found or self._executables.get(signature.without_shardings)
            if found is None:
                found = self._planned_in_place(call, use_local_devices)
                self._remember(signature, found)
            return found

    def _remember(self, signature: "_Signature", executable: Executable) -> None:
        """Caches `executable`. The arguments' current shardings are in the key only if the plan
        depends on them."""
        program = executable.program
        if program.is_explicit or program.is_on_arguments_devices:
            self._executables[signature.with_shardings] = executable
            return
        self._executables[signature.without_shardings] = executable
        # The next call passes back, in host memory, the state that the plan put there.
        homes = tuple(leaf.memory_kind for leaf in program.arguments)
        next_call = signature._replace(memory_kinds=homes)
        self._executables.setdefault(next_call.without_shardings, executable)

    def _lowerable(self, call: Call, use_local_devices: bool = False) -> Executable:
        """Returns the call's executable. If its plan came from the disk cache and does not match
        the program, the call is planned again first."""
        return self._revised(lowerable, call, use_local_devices)

    def _fitted(self, call: Call, use_local_devices: bool = False) -> Executable:
        """Returns the call's executable, compiled. If the compiled program is over its memory
        budget, the call is planned again."""
        self._lowerable(call, use_local_devices)
        try:
            return self._revised(fitted, call, use_local_devices)
        except MemoryBudgetError:
            if self._plan_that_placed(call) is None:
                raise

        def with_free_shardings(_: Executable, request: Request) -> Executable:
            return fitted(lowerable(specialize(request), request), request)

        return self._revised(with_free_shardings, call, use_local_devices)

    def _revised(
        self,
        revise: Callable[[Executable, Request], Executable],
        call: Call,
        use_local_devices: bool,
    ) -> Executable:
        """Passes the call's executable through `revise`, and caches the result in its place."""
        with self._lock:
            old = self._executable_for(call, use_local_devices)
            new = revise(old, self._request(call, self._options, use_local_devices))
            self._executables |= {key: new for key, own in self._executables.items() if own is old}
            self._remember(_Signature.of(_unstaged(call), use_local_devices), new)
            return new

    def _planned_in_place(self, call: Call, use_local_devices: bool) -> Executable:
        """Plans a new signature, and reuses an earlier plan's shardings if the arguments have them.

        For example, when an epoch ends with a short batch, the weights are already sharded by the
        plan for the full batch. They keep those shardings, unless the step would then not fit.
        """
        if (plan := self._in_job) is not None:
            return self._planned(call, replace(self._options, frame=plan._frame), use_local_devices)
        if earlier := self._plan_that_placed(call):
            with contextlib.suppress(MemoryBudgetError):
                return self._planned(call, replace(self._options, like=earlier), use_local_devices)
        return self._planned(call, self._options, use_local_devices)

    def _plan_that_placed(self, call: Call) -> Plan | None:
        """The plan for an earlier call, whose shardings some arguments of `call` already have. It
        is `None` if the user has chosen a plan to follow."""
        if self._options.plan or self._options.plans or self._options.like or self._in_job:
            return None
        return next((own.plan for own in self._executables.values() if own.has_placed(call)), None)

    def _planned(self, call: Call, options: Options, use_local_devices: bool = False) -> Executable:
        return specialize(self._request(call, options, use_local_devices))

    def _request(self, call: Call, options: Options, use_local_devices: bool = False) -> Request:
        mesh = _named_mesh(call, options)
        return Request(self._convention, _unstaged(call), options, mesh, use_local_devices)

    def _needs_stand_ins(self, call: Call, to_run: bool) -> bool:
        """Whether the local devices must be used in place of the absent machine that the call is
        planned for.

        To run the plan (`to_run`), they always must. To compile it, they are needed only if no
        compiler for the absent machine is installed.
        """
        executable = self._executable_for(call)
        target, plan = executable.target, executable.plan
        if target.devices is not None:
            return False
        advice = ""
        if not to_run:
            if (why := obstacle(target.topology)) is None:
                return False
            advice = f" {why}"
        absent = f"{plan.function} is planned for {plan.hardware.name}, which is not present"
        if (wanted := len(target.topology) + plan.idle_devices) != jax.device_count():
            raise PlanError(
                f"{absent}: it has {wanted} devices, and there are {jax.device_count()} here. "
                "It can be planned and lowered, but to run here, choose as many with devices=, or "
                f"plan without hardware=, plan= and like=.{advice}"
            )
        self._warn_once(
            f"{absent}. It runs on this machine's {wanted} devices in its place.{advice}"
        )
        return True

    def _call_plain_jit(self, call: Call, reason: str) -> Any:
        name = self._convention.function_name
        self._warn_once(f"{name} runs under plain jax.jit, with no plan. {reason}")
        args, kwargs = call.with_statics(call.leaves)
        pins = {
            k: v for k, v in self._options.jit.items() if k in ("in_shardings", "out_shardings")
        }
        return frameworks.finish(
            self._convention.jitted(args, kwargs, is_inner=True, **pins)(*args, **kwargs),
            call.objects,
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            warn(message)
            self._warned.add(message)


class _Method:
    """A `ShardedFunction` bound to an instance, as a method is."""

    def __init__(self, function: ShardedFunction, instance: Any) -> None:
        self._function, self._instance = function, instance
        for name in _TAKE_ARGUMENTS:
            setattr(self, name, functools.partial(getattr(function, name), instance))
        self.why = lambda path, /, *args, **kwargs: function.why(path, instance, *args, **kwargs)
        self.clear_cache, self.save_plans = function.clear_cache, function.save_plans
        self.with_options = lambda **changes: _Method(function.with_options(**changes), instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)


def unbound(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns the function behind a method, and the arguments that the method passes first."""
    if isinstance(function, _Method):
        return function._function, (function._instance,)
    return function, ()


class _Signature(NamedTuple):
    """The keys under which a call's executable may be cached."""

    with_shardings: Hashable
    shapes: Hashable
    memory_kinds: tuple[str | None, ...]

    @classmethod
    def of(cls, call: Call, use_local_devices: bool) -> "_Signature":
        types = list(map(jax.typeof, call.leaves))
        return cls(
            with_shardings=(_key(call, types), _first_mesh(call), use_local_devices),
            shapes=(_key(call, list(map(abstract, call.leaves))), use_local_devices),
            memory_kinds=tuple(map(memory_kind_of, types)),
        )

    @property
    def without_shardings(self) -> Hashable:
        return self.shapes, self.memory_kinds


def _batch_sizes(given: Any) -> list[int] | None:
    if given is None:
        return None
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(f"batch={given!r} is not a list of positive integers, such as [32, 64].")
    return list(map(int, sizes))


def _named_mesh(call: Call, options: Options) -> AnyMesh | None:
    """The mesh that the user has set: by `mesh=`, by `jax.set_mesh`, or in the arguments' types."""
    ambient = None if options.ignore_pins and options.devices else ambient_mesh()
    return options.mesh or ambient or explicit_mesh_of(call)


def _unstaged(call: Call) -> Call:
    """Replaces each `StagedArray` and `PaddedArray` with its type, since JAX cannot trace them."""
    leaves = [abstract(leaf) if isinstance(leaf, OwnArray) else leaf for leaf in call.leaves]
    return call._replace(leaves=leaves)


def _key(call: Call, types: list[Any]) -> Hashable:
    """The cache key of a call's signature: everything whose change makes `jax.jit` retrace."""
    return call.statics, call.tree, tracing_context(), ambient_mesh(), *types


def _first_mesh(call: Call) -> AnyMesh | None:
    """The mesh of the first argument that has a `NamedSharding`. The key of the cache of
    executables includes this mesh, because an array's type does not say which devices it is on."""
    shardings = (getattr(leaf, "sharding", None) for leaf in call.leaves)
    return next(
        (sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)), None
    )


def _lookup(cache: Mapping[Hashable, Any], key: Hashable) -> Any:
    try:
        return cache.get(key)
    except TypeError as error:
        raise ValueError(
            f"Static arguments, and arguments that are not arrays, must be hashable: {error}."
        ) from None


@overload
def autoshard(function: Callable[..., Any], /, **options: Any) -> ShardedFunction: ...
@overload
def autoshard(
    function: None = None, /, **options: Any
) -> Callable[[Callable[..., Any]], ShardedFunction]: ...
def autoshard(
    function: Callable[..., Any] | None = None,
    /,
    *,
    mesh: AnyMesh | None = None,
    devices: Sequence[Device] | None = None,
    hardware: HardwareSource | None = None,
    memory_budget: float | str | None = None,
    host_memory_budget: float | str | None = None,
    offload: str | None = None,
    check_memory: bool | None = None,
    time_limit: float | None = None,
    plan: PlanSource | Sequence[PlanSource] | None = None,
    like: PlanSource | None = None,
    carried: Mapping[int, int] | None = None,
    pins: Mapping[str, PartitionSpec] | None = None,
    ignore_pins: bool = False,
    ignore_remat: bool = False,
    pad_state: bool = True,
    microbatches: int | None = None,
    while_trips: float | Mapping[str, float] | None = None,
    stages: int | str | None = None,
    schedule: str | None = None,
    chunks_per_stage: int | None = None,
    recompute: Sequence[tuple[int, int | None, str]] | str | None = None,
    placement: Placement | None = None,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, but chooses how to shard the function over many devices.

    Args:
        function: The function, jitted or not. Leave it out to get a decorator.
        mesh: Plan on this mesh. Default: the one that `jax.set_mesh` or the function's own
            shardings name; else the planner chooses.
        devices: The devices to choose a mesh from. Default: `jax.devices()`.
        hardware: A name such as "tpu-v5e:4x8" or "h100:4x8", a `Hardware`, or the path of a
            saved one. It need not be present for `.plan` to work. Default: read from the devices.
        memory_budget: Per device: bytes, or text such as "12GiB". Default: 95% of the device.
        host_memory_budget: Host memory per device, in the same form. Default: as much as the device
            holds, and on a GPU at most XLA's pool of pinned memory.
        offload: What may be moved to the host to fit: "activations", the default; "all",
            which adds state such as an optimizer's; or "none".
        check_memory: Whether to plan again if the compiler reports a peak over the budget. By
            default a call and `.verify` check this. With `True`, `.plan` compiles and checks too.
            With `False`, nothing checks.
        time_limit: Seconds for the whole search. Default: 120.
        plan: A saved `Plan`, or its path, to run without solving. If several are given, each
            call uses the plan that was made for its signature.
        like: Another function's `Plan`, or its path. This function gets that plan's mesh. The
            arguments that both functions take get that plan's shardings, and so do the results
            that will be passed to the other function.
        carried: `{position in the returned tuple: argnum}` for state, such as the weights, that
            must be returned with the sharding it came in with. Default: each result that has the
            structure, shapes and dtypes of an argument, and is an update of it.
        pins: Fixes arguments' shardings. Maps a path such as "params.*.w", in which `*` is any
            text, to a `PartitionSpec`. If you give no mesh, take the axis names from the plan that
            the function gets without `pins`.
        ignore_pins: Drop the function's own sharding constraints, and the shardings on its `jit`.
            With `devices`, the planner also ignores the mesh of `jax.set_mesh`.
        ignore_remat: Drop the function's own `jax.checkpoint`s, so that the planner chooses what to
            recompute. By default they are dropped only if the step does not fit with them.
        pad_state: Whether a large argument that the devices do not divide may be split anyway, if
            that is needed to fit or saves 10% of the time. It then comes back as a `PaddedArray`.
        microbatches: Into how many parts to split the batch. The results are those of the whole
            batch. 1 forbids splitting. Default: enough to fit, or to fill the stages.
        while_trips: How many times a `while_loop` runs on average, such as the tokens that one
            call generates. A dict gives a number for each loop's "file.py:line". Default: 10.
        stages: How many pipeline stages to cut the function into, or "auto". With 1 there is no
            pipeline, but whole layers of a `jaxshard.value_and_grad` may be recomputed.
        schedule: "gpipe", "1f1b", "interleaved", "zero_bubble_v" or "auto". Default: "1f1b", or
            "auto" under `stages="auto"`.
        chunks_per_stage: How many runs of consecutive layers each stage holds, under the
            interleaved schedule. Default: 2.
        recompute: What each hidden layer recomputes in the backward pass: "none", "selective" (all
            but its matmuls with weights) or "full". Give one for all layers, or a list of ranges
            `(first, count, option)`. Default: the planner recomputes what it must to fit.
        placement: A `Placement`, which gives each layer's stage. Default: the planner chooses.
        **jit_options: As for `jax.jit`. `in_shardings` and `out_shardings` pin what they name.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxshard
        >>> @jaxshard.autoshard
        ... def layer(w, x):
        ...     return jnp.tanh(x @ w)
        >>> layer(jnp.ones((16, 16)), jnp.ones((64, 16))).shape
        (64, 16)

        Pin what you care about, and the rest is planned around it:

        >>> import jax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> pinned = layer.with_options(mesh=mesh, pins={"x": jax.P("data")})
        >>> plan = pinned.plan(jnp.ones((16, 16)), jnp.ones((64, 16)))
        >>> plan.in_shardings[1].spec[0]
        'data'
    """
    options = {name: value for name, value in locals().items() if name in OWN_OPTIONS}
    options |= jit_options
    if function is None:
        return functools.partial(ShardedFunction, options=parse_options(options))
    return ShardedFunction(function, options)
