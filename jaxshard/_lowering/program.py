"""A traced function, and its lowering under given shardings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from .._graph.records import Pin, Spec
from .shardings import AnyMesh, auto_twin, mesh_context, partition_spec


@dataclass(frozen=True)
class Leaf:
    """An array among the arguments or the results."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    donated: bool = False
    pin: Pin | None = None
    memory_kind: str | None = None


@dataclass(frozen=True)
class Program:
    name: str
    jaxpr: ClosedJaxpr
    in_tree: PyTreeDef
    """The structure of `(args, kwargs)`, without the static ones."""
    out_tree: PyTreeDef
    arguments: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    carried: Mapping[int, int]
    """For each result that is an argument's next value, that argument."""
    mesh: AnyMesh | None
    """The mesh that the program's own shardings name."""
    is_explicit: bool
    """Whether its types carry shardings, so that its arguments and results cannot take others."""
    jit_options: Mapping[str, Any]

    def lower(
        self, mesh: AnyMesh, platform: str, in_specs: Sequence[Spec], out_specs: Sequence[Spec]
    ) -> jax.stages.Lowered:
        """A lowering that nothing else shares, so that its module may be edited."""
        mesh = mesh if self.is_explicit else auto_twin(mesh)
        in_shardings = shardings(mesh, self.arguments, in_specs)
        out_shardings = shardings(mesh, self.results, out_specs)

        # JAX caches lowerings by function: hence a new one each time.
        def function(*args: Any, **kwargs: Any) -> Any:
            leaves = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves((args, kwargs)))
            return self.out_tree.unflatten(leaves)

        function.__name__ = self.name
        args, kwargs = self.in_tree.unflatten(
            jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
            )
            for leaf, sharding in zip(self.arguments, in_shardings, strict=True)
        )
        jitted = jax.jit(
            function,
            out_shardings=self.out_tree.unflatten(out_shardings),
            keep_unused=True,
            **self._donation(),
            **self.jit_options,
        )
        # Devices know their own platform, and which kind of GPU they are.
        platforms = None if isinstance(mesh, Mesh) else ("cuda" if platform == "gpu" else platform,)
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


def shardings(mesh: AnyMesh, leaves: Sequence[Leaf], specs: Sequence[Spec]) -> list[NamedSharding]:
    return [
        NamedSharding(mesh, partition_spec(spec), memory_kind=leaf.memory_kind)
        for leaf, spec in zip(leaves, specs, strict=True)
    ]
