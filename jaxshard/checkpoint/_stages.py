"""Converts between a pipeline's `StagedArray`s and ordinary arrays over all of its devices.

A `StagedArray` is a stack of layers, each of which lies on one stage. Both directions go through
*bundles*. A bundle is an ordinary array that holds one layer from each stage, and is sharded over
the stages along its axis of layers:

    stage 0 has layers 0 and 1, and stage 1 has layers 2 and 3:   the bundles are (0, 2) and (1, 3)

A device's shard of a bundle is therefore its shard of one layer, and bundles are built and taken
apart without moving data. XLA does all the moving, between the bundles and the whole stack.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxshard._pipeline.run.arrays import STAGE_AXIS, StagedArray, StagedSharding, send
from jaxshard._program.graph import Spec
from jaxshard._program.specs import partition_spec, pin_of

from ._boxes import Shape, along


class _Bundle(NamedTuple):
    """The layout of an array that holds one layer from each pipeline stage.

    Each layer stays on its own stage's devices. `layers` gives the index of each stage's layer, or
    `None` for a stage that has no layers left.
    """

    layers: tuple[int | None, ...]
    sharding: NamedSharding


class Stages:
    """Joins arrays that lie on the stages of a pipeline into ordinary arrays over all its devices.

    `shardings` are the shardings of the pipeline's arrays. Their meshes identify the stages.
    """

    def __init__(self, shardings: Iterable[Any]) -> None:
        pieces = (piece for each in shardings for piece in getattr(each, "pieces", [each]))
        meshes: Iterable[Any] = (x.mesh for x in pieces if isinstance(x, NamedSharding))
        devices = {mesh: set(mesh.devices.flat) for mesh in dict.fromkeys(meshes)}
        # A mesh that contains another is no stage. It belongs to an array outside the pipeline.
        stages = (m for m, own in devices.items() if not any(own > x for x in devices.values()))
        self._meshes = sorted(stages, key=lambda mesh: mesh.device_ids.min())

    @functools.cached_property
    def by_shape(self) -> list["AlikeStages"]:
        """The stages, grouped by the shape of their meshes."""
        if len(set(self._devices)) < len(self._devices):
            raise ValueError(
                "These arrays are on the stages of different plans. Take one plan's at a time."
            )
        shapes = dict.fromkeys(mesh.shape_tuple for mesh in self._meshes)
        return [AlikeStages([m for m in self._meshes if m.shape_tuple == own]) for own in shapes]

    @property
    def _devices(self) -> list[Any]:
        return [device for mesh in self._meshes for device in mesh.devices.flat]

    def joined(self, staged: StagedArray) -> jax.Array:
        """Joins the per-layer arrays of `staged` into one array, sharded over all the stages."""
        if len(self.by_shape) == 1:
            return self.by_shape[0].joined(staged)
        # No mesh can have unequal stages along an axis, so each layer is spread over all devices.
        ways = [math.gcd(size, len(self._devices)) for size in staged.pieces[0].shape]
        mesh = Mesh(np.reshape(self._devices, (-1, max(ways))), ("copies", "shards"))
        spread = _named(mesh, along(((),) * staged.ndim, ways.index(max(ways)), ("shards",)))
        return jnp.concatenate(send(staged.pieces, [spread] * len(staged.pieces)), staged.axis)

    def on_all_stages(self, array: Any) -> jax.Array:
        """Moves an array from one pipeline stage to the devices of all the stages."""
        sharding = _named(array.sharding.mesh, ((), *_spec(array.sharding, array.ndim)))
        held = {shard.device: shard.data[None] for shard in array.addressable_shards}
        layer = _from_shards((1, *array.shape), array.dtype, sharding, held)
        return self.joined(StagedArray((layer,))).squeeze(0)


class AlikeStages:
    """Converts between ordinary arrays and the layers of a stack that lie on some stages. The
    `meshes` of those stages have one shape."""

    def __init__(self, meshes: list[Any]) -> None:
        self._meshes = meshes
        grid = np.stack([mesh.devices for mesh in meshes])
        self._whole = Mesh(grid, (STAGE_AXIS, *meshes[0].axis_names))

    def layers(self, sharding: StagedSharding) -> dict[int, NamedSharding]:
        """The sharding of each layer of a stack that lies on one of these stages."""
        return {i: piece for i, piece in enumerate(sharding.pieces) if piece.mesh in self._meshes}

    def bundles(self, sharding: StagedSharding, rank: int) -> Iterator[_Bundle]:
        """Groups the layers of a stack, so that each group has at most one layer from each stage.

        The layers in a group have the same partition spec. `rank` is the stack's number of axes.
        """
        groups: dict[Spec, list[list[int]]] = defaultdict(lambda: [[] for _ in self._meshes])
        for layer, piece in self.layers(sharding).items():
            groups[_spec(piece, rank)][self._meshes.index(piece.mesh)].append(layer)
        for spec, by_stage in groups.items():
            over_stages = _named(self._whole, along(spec, sharding.axis, (STAGE_AXIS,)))
            for layers in itertools.zip_longest(*by_stage):
                yield _Bundle(layers, over_stages)

    def _stack_sharding(self, sharding: StagedSharding, shape: Shape) -> NamedSharding:
        """Returns a sharding for a whole stack of layers, over the devices of all these stages.

        The stack is sharded like its first layer. If some dimension divides evenly among the
        stages, that dimension is also split over them.
        """
        first, *_ = self.layers(sharding).values()
        spec, sizes = _spec(first, len(shape)), self._whole.shape
        dims = sorted(range(len(shape)), key=lambda dim: (dim == sharding.axis, bool(spec[dim])))
        for dim in dims:
            axes = (*spec[dim], STAGE_AXIS)
            if shape[dim] % math.prod(sizes[name] for name in axes) == 0:
                return _named(self._whole, along(spec, dim, axes))
        return _named(self._whole, spec)

    def bundled(self, stack: jax.Array, sharding: StagedSharding) -> list[jax.Array]:
        """Under `jit`, cuts a stack of layers into arrays that hold one layer from each stage."""
        axis = sharding.axis
        stack = jax.lax.with_sharding_constraint(stack, self._stack_sharding(sharding, stack.shape))
        return [
            jnp.concatenate([_slice(stack, layer or 0, axis) for layer in layers], axis)
            for layers, _ in self.bundles(sharding, stack.ndim)
        ]

    def unbundled(self, arrays: Sequence[jax.Array], sharding: StagedSharding) -> dict[int, Any]:
        """Returns each layer in `arrays`, by its number. Each array has a layer from each stage.

        No data moves, since every layer is already on its stage's devices.
        """
        pieces, shape = {}, along(arrays[0].shape, sharding.axis, 1)
        for array, bundle in zip(arrays, self.bundles(sharding, len(shape))):
            held = {shard.device: shard.data for shard in array.addressable_shards}
            for layer in bundle.layers:
                if layer is not None:
                    pieces[layer] = _from_shards(shape, array.dtype, sharding.pieces[layer], held)
        return pieces

    def joined(self, staged: StagedArray) -> jax.Array:
        """Joins the per-layer arrays of `staged` into one array, sharded over all the stages."""
        arrays: list[jax.Array] = []
        places = {}  # For each layer, the index of its bundle and its stage.
        shape = along(staged.shape, staged.axis, len(self._meshes))
        for layers, sharding in self.bundles(staged.sharding, staged.ndim):
            held: dict[Any, Any] = {}
            for stage, layer in enumerate(layers):
                if layer is not None:
                    places[layer] = len(arrays), stage
                    held |= {s.device: s.data for s in staged.pieces[layer].addressable_shards}
            filler = np.zeros(sharding.shard_shape(shape), staged.dtype)
            for device in sharding.addressable_devices - set(held):
                held[device] = jax.device_put(filler, device)
            arrays.append(_from_shards(shape, staged.dtype, sharding, held))
        order = tuple(places[layer] for layer in sorted(places))
        return _join(
            arrays, order, staged.axis, self._stack_sharding(staged.sharding, staged.shape)
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _join(
    bundles: list[jax.Array], order: tuple[tuple[int, int], ...], axis: int, sharding: NamedSharding
) -> jax.Array:
    layers_whole = _named(sharding.mesh, along(_spec(sharding, bundles[0].ndim), axis, ()))
    bundles = jax.lax.with_sharding_constraint(bundles, layers_whole)
    stack = jnp.concatenate([_slice(bundles[number], stage, axis) for number, stage in order], axis)
    return jax.lax.with_sharding_constraint(stack, sharding)


def _from_shards(shape: Shape, dtype: Any, sharding: NamedSharding, by_device: dict) -> jax.Array:
    shards = [by_device[device] for device in sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


def _slice(array: jax.Array, index: int, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(array, index, index + 1, axis=axis)


def _spec(sharding: Any, rank: int) -> Spec:
    return tuple(axes or () for axes in pin_of(sharding.spec, rank))


def _named(mesh: Any, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(spec))
