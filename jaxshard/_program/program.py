"""`Program`: a traced function, which can be lowered with any shardings for its inputs and
outputs."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef
from jaxlib.mlir import ir

from jaxshard._jaxpr.compat import NEW_REFS, has_callback
from jaxshard._jaxpr.fingerprint import stable_hash
from jaxshard._jaxpr.traversal import nested

from .graph import Pin, Spec, WhileTrips
from .grouped.methods import Method
from .kernels.extract import extract_kernels
from .padded_arrays import PaddedSharding, padded_if_uneven, resized
from .specs import AnyMesh, auto_twin, mesh_context, partition_spec

ON_HOST = "pinned_host"
"""The memory kind of an array in host memory."""
STAND_IN = "jaxshard.stand_in"
"""The name of an attribute that marks a module as lowered for the local machine. That happens if
the target machine is not attached and JAX cannot lower the program without it."""


@dataclass(frozen=True)
class Leaf:
    """Describes one array among a function's flattened arguments or results."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    donated: bool = False
    pin: Pin | None = None
    memory_kind: str | None = None
    unreduced: frozenset[str] = frozenset()
    """The mesh axes over which the array is a partial sum that has not been added up."""
    reduced: frozenset[str] = frozenset()
    """The mesh axes over which the array's cotangent is a partial sum."""
    is_paddable: bool = False
    """Whether the planner may split this argument unevenly, which makes it a `PaddedArray`."""

    @property
    def is_on_host(self) -> bool:
        return self.memory_kind not in (None, "device")

    @classmethod
    def of(cls, path: str, aval: Any, donated: bool = False) -> "Leaf":
        return cls(
            path, aval.shape, aval.dtype, aval.weak_type, donated, None, memory_kind_of(aval)
        )


@dataclass(frozen=True)
class Program:
    """A function's jaxpr, with everything else that `jax.jit` needs in order to lower it."""

    name: str
    jaxpr: ClosedJaxpr
    in_tree: PyTreeDef
    """The pytree structure of `(args, kwargs)`, without the static arguments."""
    out_tree: PyTreeDef
    arguments: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    carried: Mapping[int, int]
    """Maps a result to the argument that it replaces in the next call, as new weights replace old
    ones. Results and arguments are given by their positions among the flattened leaves."""
    mesh: AnyMesh | None
    """The mesh that the function's own shardings refer to, or `None` if it has none."""
    is_explicit: bool
    """Whether the jaxpr's types include shardings, as on a mesh with Explicit axes. The shardings
    of its arguments and results are then fixed."""
    compiler_options: dict[str, Any]
    has_partial_sums: bool = False
    """Whether any array in the jaxpr has an `unreduced` sharding. No constraints can be inserted
    then, since a constraint would add up the partial sums."""
    is_on_arguments_devices: bool = False
    """Whether the devices of `mesh` were taken from the call's arguments."""
    is_numbered: bool = False
    """Whether each equation's name stack includes the equation's number. When the planner chooses
    what to recompute, it uses the numbers to find which equation each op came from."""
    grouped_method: Method = Method.DENSE
    """What computes a `lax.ragged_dot` on the target machine."""
    while_trips: WhileTrips = WhileTrips()  # noqa: RUF009  It is immutable.

    @functools.cached_property
    def first_ref(self) -> JaxprEqn | None:
        """The first equation that creates a mutable `jax.Ref`, or `None` if there is none."""
        equations = nested(*self.jaxpr.jaxpr.eqns)
        return next((each for each in equations if each.primitive.name in NEW_REFS), None)

    @property
    def can_be_rewritten(self) -> bool:
        """Whether the jaxpr's equations may be copied and rearranged. Unreduced arrays rule that
        out. So does a `jax.Ref`, because its effects refer to one particular variable."""
        return self.first_ref is None and not self.has_partial_sums

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the mesh context in which to trace new equations for this program's jaxpr."""
        return mesh_context(self.mesh if self.is_explicit else self.mesh and auto_twin(self.mesh))

    def with_jaxpr(self, name: str, jaxpr: ClosedJaxpr, in_place: Mapping[int, int]) -> "Program":
        """Returns a program that runs `jaxpr` on flat arguments, with this program's mesh and
        options. `in_place` maps a result's position to the donated argument that it overwrites."""

        def leaves(avals: Sequence[Any], donated: Collection[int]) -> tuple[Leaf, ...]:
            return tuple(Leaf.of(f"{i}", aval, i in donated) for i, aval in enumerate(avals))

        return replace(
            self,
            name=name,
            jaxpr=jaxpr,
            in_tree=jax.tree.structure(((0,) * len(jaxpr.in_avals), {})),
            out_tree=jax.tree.structure((0,) * len(jaxpr.out_avals)),
            arguments=leaves(jaxpr.in_avals, in_place.values()),
            results=leaves(jaxpr.out_avals, ()),
            carried=in_place,
        )

    def lower(
        self, mesh: AnyMesh, platform: str, in_specs: Sequence[Spec], out_specs: Sequence[Spec]
    ) -> jax.stages.Lowered:
        """Lowers the function for `platform`, with these shardings for its arguments and results.
        The lowering is not shared with JAX's cache, so the caller may edit its module."""
        mesh = mesh if self.is_explicit else auto_twin(mesh)
        platforms = lowering_platforms(platform)
        if isinstance(mesh, Mesh):
            is_foreign = mesh.devices.flat[0].platform == "cpu" != platform
            return self._lower(mesh, platforms if is_foreign else None, in_specs, out_specs)
        with contextlib.suppress(ValueError):  # An error with another cause is raised again below.
            return self._lower(mesh, platforms, in_specs, out_specs)
        # Custom partitioning refuses an abstract mesh, but only counts the devices of a real one.
        devices = np.full(mesh.axis_sizes, jax.local_devices()[0])
        stand_in = Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
        try:
            return self._lower(stand_in, platforms, in_specs, out_specs)
        except ValueError:
            # A callback can be lowered only for this machine. It may be hidden inside a library's
            # primitive, so lower for this machine and look for one in the module.
            lowered = None
            with contextlib.suppress(ValueError, NotImplementedError):
                lowered = self._lower(stand_in, None, in_specs, out_specs)
            if lowered is None or not has_callback(lowered):
                raise
        module: Any = lowered.compiler_ir()
        module.operation.attributes[STAND_IN] = ir.UnitAttr.get(module.context)
        return lowered

    def _lower(
        self,
        mesh: AnyMesh,
        platforms: tuple[str, ...] | None,
        in_specs: Sequence[Spec],
        out_specs: Sequence[Spec],
    ) -> jax.stages.Lowered:
        jaxpr, _ = extract_kernels(self.jaxpr, mesh.abstract_mesh, self.grouped_method)

        taken = shardings(mesh, self.arguments, in_specs)
        returned = shardings(mesh, self.results, out_specs)

        # JAX caches lowerings by function, so define a new function each time.
        def function(*args: Any, **kwargs: Any) -> Any:
            shapes = (leaf.shape for leaf in self.arguments)
            results = jaxpr_as_fun(jaxpr)(*map(resized, jax.tree.leaves((args, kwargs)), shapes))
            padded = map(_padded_shape, self.results, returned)
            return self.out_tree.unflatten(map(resized, results, padded))

        function.__name__ = self.name
        args, kwargs = self.in_tree.unflatten(
            jax.ShapeDtypeStruct(
                _padded_shape(leaf, placed), leaf.dtype, sharding=placed, weak_type=leaf.weak_type
            )
            for leaf, placed in zip(self.arguments, taken)
        )
        jitted = jax.jit(
            function,
            out_shardings=self.out_tree.unflatten(returned),
            keep_unused=True,
            **self._donation(),
            compiler_options=self.compiler_options,
        )
        with mesh_context(mesh):
            return jitted.trace(*args, **kwargs).lower(lowering_platforms=platforms)

    def _donation(self) -> dict[str, Any]:
        positional, keywords = self.in_tree.unflatten(self.arguments)

        def is_donated(argument: Any) -> bool:
            return any(leaf.donated for leaf in jax.tree.leaves(argument))

        return {
            "donate_argnums": [i for i, argument in enumerate(positional) if is_donated(argument)],
            "donate_argnames": [
                name for name, argument in keywords.items() if is_donated(argument)
            ],
        }


def reconciled(program: Program) -> Program:
    """Makes pins agree between each argument and the result that is its new value (`carried=`).

    If only one of the two is pinned, both get that pin. If they are pinned differently, the pair no
    longer counts as carried.
    """
    arguments, results, carried = list(program.arguments), list(program.results), {}
    for position, source in program.carried.items():
        argument, result = arguments[source], results[position]
        if argument.pin is None or result.pin is None or argument.pin == result.pin:
            carried[position] = source
            leader = result if argument.pin is None else argument
            arguments[source] = replace(argument, pin=leader.pin)
            results[position] = replace(result, pin=leader.pin)
    return replace(program, arguments=tuple(arguments), results=tuple(results), carried=carried)


def shardings(mesh: AnyMesh, leaves: Sequence[Leaf], specs: Sequence[Spec]) -> list[NamedSharding]:
    return [
        NamedSharding(
            mesh,
            partition_spec(spec).update(unreduced=leaf.unreduced, reduced=leaf.reduced),
            memory_kind=leaf.memory_kind,
        )
        for leaf, spec in zip(leaves, specs, strict=True)
    ]


def public_shardings(mesh: AnyMesh, leaves: Sequence[Leaf], specs: Sequence[Spec]) -> list[Any]:
    """Like `shardings`, but with a `PaddedSharding` for each array that is split unevenly."""
    own = shardings(mesh, leaves, specs)
    return [padded_if_uneven(sharding, leaf.shape) for sharding, leaf in zip(own, leaves)]


def _padded_shape(leaf: Leaf, sharding: NamedSharding) -> tuple[int, ...]:
    return PaddedSharding(sharding).padded_shape(leaf.shape)


def lowering_platforms(platform: str) -> tuple[str]:
    return ("cuda" if platform == "gpu" else platform,)


def memory_kind_of(aval: Any) -> str | None:
    """Returns "pinned_host" if `aval` is in host memory, and otherwise `None`."""
    return ON_HOST if getattr(aval, "memory_space", None) == jax.memory.Space.Host else None


def hash_of_program(program: Program) -> str:
    """Returns a hash of the program's equations, its fixed shardings, its donated arguments and
    `Program.carried`. Source lines and the values of closed-over arrays are left out."""
    return stable_hash(
        (program.name, program.arguments, program.results, program.carried, program.jaxpr)
    )
