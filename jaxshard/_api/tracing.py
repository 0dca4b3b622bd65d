"""Traces a call into a `Program`. It also finds three things: the mesh, the shardings that the user
has fixed (*pins*), and which results are new values of arguments (*carried* state)."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxshard._errors import PlanError
from jaxshard._jaxpr.equations import source_of
from jaxshard._jaxpr.traversal import (
    check_size,
    has_checkpoint,
    has_partial_sums,
    has_users_shard_map,
    named_meshes,
    nested,
    without_dead_code,
)
from jaxshard._pipeline.layers.forward import ignores_remat
from jaxshard._pipeline.layers.microbatches import PIPELINED, tracing_for
from jaxshard._pipeline.routines.step import has_loop
from jaxshard._pipeline.run.arrays import abstract
from jaxshard._program.carried import infer_carried, stated_carried
from jaxshard._program.grouped.methods import Method
from jaxshard._program.kernels.kernel import has_placeholder
from jaxshard._program.pins import (
    common_mesh,
    given_shardings,
    matching,
    pinned,
    spread,
    without_pins,
)
from jaxshard._program.program import Leaf, Program, memory_kind_of, reconciled
from jaxshard._program.sharding_rules.calls import setting
from jaxshard._program.specs import AnyMesh, auto_twin, mesh_context, pin_of
from jaxshard._program.stablehlo.validate import divides
from jaxshard._rewrites.checkpoints import without_checkpoints

from .calls import Call, Convention
from .frameworks import PackedResult, result_of
from .options import Options


class UsesRefError(PlanError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"The function {how} a Ref, which cannot be resharded. Pass the array, donate it and "
            "return its new value."
        )


def trace(convention: Convention, call: Call, options: Options, mesh: AnyMesh | None) -> Program:
    """Traces the call, and finds its mesh, the shardings that the user has pinned, and the results
    that are new values of arguments (`carried=`).

    `mesh` is the mesh that the user has set, if any. Bare `PartitionSpec`s refer to its axes.
    """
    with ignores_remat(options.ignore_remat):
        traced, explicit_mesh = trace_as_jit(convention, call, mesh)
    jaxpr = traced.jaxpr
    check_size(jaxpr.jaxpr, convention.function_name)
    if options.ignore_pins and explicit_mesh is None:
        if mesh is None and has_placeholder(jaxpr.jaxpr.eqns):
            # Calls with a sharding rule are traced again beside the pins, on the same mesh.
            mesh = common_mesh(list(named_meshes(jaxpr.jaxpr)))
        jaxpr = without_pins(jaxpr, keeps_mesh=mesh is not None)
    static = {where for where, _, _ in call.statics}
    count = len(call.tree.children()[0].children()) + sum(isinstance(key, int) for key in static)
    argnums = [position for position in range(count) if position not in static]
    arguments = _arguments(convention, call, argnums, traced)
    outcome = traced.out_tree.unflatten(jaxpr.out_avals)
    results = _results(outcome)
    own_tree: Any = jax.tree.structure(
        outcome.result if isinstance(outcome, PackedResult) else outcome
    )

    in_pins = spread(
        _as_tuple(options.jit.get("in_shardings")), call.tree.children()[0], "in_shardings"
    )
    out_pins = spread(options.jit.get("out_shardings"), own_tree, "out_shardings")
    if convention.is_jitted:
        in_pins, out_pins = _with_own_pins(jaxpr, in_pins, out_pins)
    if explicit_mesh is not None:
        in_pins = [aval.sharding.spec for aval in jaxpr.in_avals]
        out_pins = [aval.sharding.spec for aval in jaxpr.out_avals]
    pin_meshes = [pin.mesh for pin in in_pins + out_pins if isinstance(pin, NamedSharding)]
    given = [m for m in (mesh, explicit_mesh) if m is not None]
    mesh = common_mesh([*given, *pin_meshes, *named_meshes(jaxpr.jaxpr)])
    arguments_mesh = _devices_of_arguments(mesh, call) if options.devices is None else None
    mesh = arguments_mesh or mesh
    earlier = options.plan or options.like
    arguments, results = _pinned(arguments, in_pins, mesh), _pinned(results, out_pins, mesh)
    if earlier is None or earlier._reading > 1:  # Plans of the first release lack these pins.
        results = tuple(map(_as_last_given, results, given_shardings(jaxpr.jaxpr)))
    frame = earlier.stages[0].mesh if mesh is None and earlier is not None else mesh
    arguments = _by_pattern(arguments, options.pins, frame)

    own_results = results[: own_tree.num_leaves]
    if options.carried is None:
        carried = infer_carried(call.tree, arguments, own_tree, own_results, jaxpr.jaxpr)
    else:
        carried = stated_carried(
            options.carried, argnums, call.tree, arguments, own_tree, own_results
        )
    if isinstance(outcome, PackedResult):
        updates = {
            position: source
            for position, source in enumerate(outcome.sources, own_tree.num_leaves)
            if source is not None and arguments[source].shape == results[position].shape
        }
        replaced = set(updates.values())
        carried = {r: a for r, a in carried.items() if a not in replaced} | updates
    program = Program(
        name=convention.function_name,
        jaxpr=without_dead_code(jaxpr),
        in_tree=call.tree,
        out_tree=traced.out_tree,
        arguments=arguments,
        results=results,
        carried=carried,
        mesh=mesh,
        is_explicit=explicit_mesh is not None,
        compiler_options=dict(options.jit.get("compiler_options", {})),
        has_partial_sums=explicit_mesh is not None and has_partial_sums(jaxpr.jaxpr),
        is_on_arguments_devices=arguments_mesh is not None,
        grouped_method=_grouped_method(),
        while_trips=options.while_trips,
    )
    _check_loops_named(program)
    # A loop that is split into layers has lost its checkpoints already, before its gradient.
    if options.ignore_remat and tracing_for.value in (None, PIPELINED) and not has_loop(program):
        program = _without_checkpoints(program)
    return reconciled(program)


def _check_loops_named(program: Program) -> None:
    """Raises a `ValueError` if `while_trips=` names a line that has no `while_loop`."""
    if not (named := {source for source, _ in program.while_trips.by_source if source}):
        return
    loops = (each for each in nested(*program.jaxpr.eqns) if each.primitive.name == "while")
    if missing := named - (sources := set(map(source_of, loops))):
        found = f"Its loops are at {', '.join(sorted(sources))}." if sources else "It has none."
        raise ValueError(
            f"while_trips= names {min(missing)!r}, where {program.name} has no while_loop. {found}"
        )


def _grouped_method() -> Method:
    planned = setting.value
    return Method.on(planned.platform, planned.cuda_capability) if planned else Method.DENSE


def _without_checkpoints(program: Program) -> Program:
    if not has_checkpoint(program.jaxpr.jaxpr):
        return program
    if not program.can_be_rewritten:
        raise PlanError(
            f"ignore_remat=True must rewrite {program.name}, which makes a Ref or has unreduced "
            "types, and so cannot be rewritten. Leave ignore_remat out."
        )
    with program.tracing():
        return replace(program, jaxpr=without_checkpoints(program.jaxpr))


def explicit_mesh_of(call: Call) -> AnyMesh | None:
    """The mesh with Explicit axes that the arguments are sharded on, if there is one."""
    held = (getattr(leaf, "sharding", None) for leaf in call.leaves)
    return common_mesh(
        [s.mesh for s in held if isinstance(s, NamedSharding) and s.mesh.explicit_axes]
    )


def _devices_of_arguments(mesh: AnyMesh | None, call: Call) -> Mesh | None:
    """Finds real devices for an abstract `mesh` from the arguments' shardings, as `jax.jit` does.
    Returns `None` if they name no such devices, or if `mesh` is concrete or spans all the
    devices."""
    if not isinstance(mesh, AbstractMesh) or mesh.size == jax.device_count():
        return None
    held = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in call.leaves)
    return next(
        (m for m in held if isinstance(m, Mesh) and m.shape_tuple == mesh.shape_tuple), None
    )


def _as_last_given(result: Leaf, sharding: NamedSharding | None) -> Leaf:
    """Pins `result` to `sharding`, the last constraint that the function put on it.

    A constraint inside a function may split an array unevenly, but JAX needs a result to be split
    evenly. So an uneven constraint leaves `result` unpinned.
    """
    if sharding is None or result.pin is not None:
        return result
    pin = pin_of(sharding.spec, len(result.shape))
    is_even = divides(tuple(axes or () for axes in pin), result.shape, sharding.mesh.shape)
    return replace(result, pin=pin) if is_even else result


def trace_as_jit(
    convention: Convention, call: Call, mesh: AnyMesh | None
) -> tuple[Any, AnyMesh | None]:
    """Returns two things: JAX's trace of the call, and the Explicit mesh that the trace depends on.

    Usually the arguments' types are traced without shardings, so that the planner can choose those,
    and the returned mesh is `None`. The shardings are kept only if the function may depend on them.
    """

    def trace_with(leaves: Iterable[Any], context: AnyMesh | None) -> Any:
        args, kwargs = call.with_statics(leaves)
        try:
            with mesh_context(context):
                return convention.jitted(args, kwargs).trace(*args, **kwargs)
        except ValueError as error:
            if "`compiler_options` can only be passed to top-level" in str(error):
                error.add_note("Give compiler_options= to autoshard, and not to the jax.jit in it.")
            raise

    def trace_unsharded(context: AnyMesh | None) -> Any:
        """Traces with host arguments left on the host, if the function allows that.

        If it mixes them with device arrays, which `jax.jit` refuses, they are traced as device
        arrays, and are moved before each call.
        """
        if any(memory_kind_of(jax.typeof(leaf)) for leaf in call.leaves):
            with contextlib.suppress(ValueError):
                return trace_with(map(_in_its_memory, call.leaves), context)
        return trace_with(map(abstract, call.leaves), context)

    if any(isinstance(leaf, jax.Ref) for leaf in call.leaves):
        raise UsesRefError("takes")
    typed_mesh = explicit_mesh_of(call)
    explicit = [m for m in (typed_mesh, mesh) if m is not None and m.explicit_axes]
    specs = (getattr(getattr(leaf, "sharding", None), "spec", None) for leaf in call.leaves)
    if any(spec.unreduced or spec.reduced for spec in specs if spec is not None):
        return trace_with(call.leaves, typed_mesh), typed_mesh
    try:
        traced = trace_unsharded(mesh and auto_twin(mesh))
    except Exception:  # An op with `out_sharding=`, for one, needs the Explicit mesh.
        if not explicit:
            raise
    else:
        if any(isinstance(const, jax.Ref) for const in traced.jaxpr.consts):
            raise UsesRefError("closes over")
        avals = [*traced.jaxpr.out_avals, *(var.aval for var in traced.jaxpr.jaxpr.constvars)]
        meshes = [aval.sharding.mesh for aval in avals if hasattr(aval, "sharding")]
        leaked = [m for m in meshes if m.explicit_axes]
        # A `shard_map` may have taken its specs from the types of its arguments.
        if not leaked and not (typed_mesh and has_users_shard_map(traced.jaxpr.jaxpr)):
            return traced, None
        explicit += leaked
    mesh = common_mesh([*([mesh] if mesh else []), *explicit])
    return trace_with(call.leaves, mesh), mesh


def _in_its_memory(leaf: Any) -> Any:
    kind = jax.typeof(leaf)
    return jax.core.ShapedArray(
        kind.shape, kind.dtype, kind.weak_type, memory_space=kind.memory_space
    )


def _arguments(
    convention: Convention, call: Call, argnums: list[int], traced: Any
) -> tuple[Leaf, ...]:
    def path(keys: tuple[Any, ...]) -> str:
        side, argument, *rest = keys
        return _path(argument.key if side.idx else convention.name(argnums[argument.idx]), rest)

    infos = jax.tree.leaves_with_path(traced.args_info)
    return tuple(
        Leaf.of(path(keys), aval, info.donated)
        for (keys, info), aval in zip(infos, traced.jaxpr.in_avals, strict=True)
    )


def _results(outcome: Any) -> tuple[Leaf, ...]:
    return tuple(
        Leaf.of(_path("" if isinstance(outcome, PackedResult) else "result", keys), aval)
        for keys, aval in jax.tree.leaves_with_path(outcome)
    )


def _path(root: str, keys: Sequence[Any]) -> str:
    parts = (root, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
    return ".".join(part for part in parts if part)


def _as_tuple(shardings: Any) -> Any:
    return tuple(shardings) if isinstance(shardings, list) else shardings


def _with_own_pins(
    jaxpr: ClosedJaxpr, in_pins: list[Any], out_pins: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Returns `in_pins` and `out_pins`, with their gaps filled from the `in_shardings` and
    `out_shardings` of the user's own `jax.jit`."""
    own = {
        id(var): sharding
        for equation in jaxpr.jaxpr.eqns
        for variables, side in (
            (equation.invars, "in_shardings"),
            (equation.outvars, "out_shardings"),
        )
        for var, sharding in zip(variables, equation.params.get(side, ()))
        if isinstance(sharding, NamedSharding)
    }

    def merged(pins: list[Any], variables: Sequence[Any]) -> list[Any]:
        given = dict(enumerate(pins))
        return [
            own.get(id(var)) if given.get(i) is None else given[i]
            for i, var in enumerate(variables)
        ]

    return merged(in_pins, jaxpr.jaxpr.invars), merged(out_pins, jaxpr.jaxpr.outvars)


def _pinned(leaves: tuple[Leaf, ...], pins: list[Any], mesh: AnyMesh | None) -> tuple[Leaf, ...]:
    return (*(pinned(leaf, pin, mesh) for leaf, pin in zip(leaves, pins)), *leaves[len(pins) :])


def _by_pattern(
    arguments: tuple[Leaf, ...], pins: Mapping[str, PartitionSpec], mesh: AnyMesh | None
) -> tuple[Leaf, ...]:
    """Pins the arguments whose paths match a pattern of `pins`. A later pattern wins."""
    paths = [leaf.path for leaf in arguments]
    specs = {index: spec for pattern, spec in pins.items() for index in matching(pattern, paths)}
    return _pinned(arguments, list(map(specs.get, range(len(arguments)))), mesh)


class Traced:
    """What `ShardedFunction.trace` returns. It acts as a `jax.stages.Traced`, except that `lower`
    plans the function first."""

    def __init__(self, plain: jax.stages.Traced, lower: Callable[[], jax.stages.Lowered]) -> None:
        self._plain, self._lower = plain, lower

    @property
    def out_info(self) -> Any:
        return result_of(self._plain.out_info)

    def lower(self, **options: Any) -> jax.stages.Lowered:
        if any(value is not None for value in options.values()):
            raise ValueError(
                "A function under autoshard is lowered for its hardware=, so it takes no "
                "lowering_platforms, and jax.export cannot take it. Export the jax.jit that "
                "plan.to_python() gives."
            )
        return self._lower()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)
