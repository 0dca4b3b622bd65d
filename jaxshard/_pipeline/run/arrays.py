"""Arrays in a pipeline: `StagedArray`, and the moving of arrays between stages and processes.

Each stage has its own mesh, and a `jax.Array` lives on only one. So an array that stacks all layers
becomes a `StagedArray`, with a piece for each layer. `jax.device_put` cannot place such an array,
and cannot always reach another process's devices. `place_all` and `send` fill those gaps.

Every process must make the same calls, even a process that holds no part of the array.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxshard._program.padded_arrays import PaddedArray, PaddedSharding, Shaped, resized


@dataclass(frozen=True)
class StagedSharding:
    """The sharding of a `StagedArray`: one `NamedSharding` for each layer.

    Attributes:
        pieces: The sharding of each layer's piece, on the mesh of that layer's stage.
        axis: The array axis that runs over the layers.
    """

    pieces: tuple[NamedSharding, ...]
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class StagedArray(Shaped):
    """An array that stacks a model's layers, with each layer held by its own pipeline stage.

    A `jax.Array` has only one set of devices, so this class holds one array for each layer. It is a
    pytree leaf, so a tree of weights keeps its structure. A function under `autoshard` accepts it
    in place of the whole array. Use `jaxshard.join_stages` or `np.asarray` to make it whole.

    Attributes:
        pieces: For each layer, an array with a length of 1 along `axis`.
        axis: The axis that runs over the layers.
    """

    pieces: tuple[Any, ...]
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.pieces[0].shape
        return (*shape[: self.axis], len(self.pieces), *shape[self.axis + 1 :])

    @property
    def dtype(self) -> Any:
        return self.pieces[0].dtype

    @property
    def sharding(self) -> StagedSharding:
        return StagedSharding(tuple(piece.sharding for piece in self.pieces), self.axis)

    @property
    def aval(self) -> Any:
        """The type that `jax.typeof` would give for the whole array."""
        return jax.core.ShapedArray(self.shape, self.dtype)

    def block_until_ready(self) -> "StagedArray":
        jax.block_until_ready(self.pieces)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.asarray(piece, dtype) for piece in self.pieces], self.axis)


OwnArray = StagedArray | PaddedArray
"""The pytree leaves that jaxshard returns where a `jax.Array` cannot hold the plan's sharding."""


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that `jax.jit` would see for `leaf`, with no sharding."""
    kind = leaf.aval if isinstance(leaf, OwnArray) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


STAGE_AXIS = "stage_"
"""The name of the mesh axis that runs over stages, when the stages' meshes are stacked into one."""
_TINY_BYTES = 1024


def join_stages(tree: Any) -> Any:
    """Copies every array of a pytree to the host, whole, from whichever devices hold it.

    Arrays become NumPy arrays, except for PRNG keys. With several processes, all must call this.

    >>> import jax, jax.numpy as jnp, jaxshard
    >>> def loss(stack, x):
    ...     return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0].mean()
    >>> step = jaxshard.autoshard(jaxshard.value_and_grad(loss, microbatches=2), stages=2)
    >>> _, grads = step(jnp.ones((2, 8, 8)), jnp.ones((16, 8)))
    >>> grads
    StagedArray(float32[2,8,8], which jaxshard.join_stages makes whole)
    >>> whole = jaxshard.join_stages(grads)
    >>> type(whole).__name__, whole.shape
    ('ndarray', (2, 8, 8))
    """
    return jax.tree.map(lambda x: on_host(x) if isinstance(x, OwnArray | jax.Array) else x, tree)


def place_all(arrays: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
    """Moves each array to its target sharding, like `jax.device_put`. Here an array may also be a
    `StagedArray` or a `PaddedArray`, or live in other processes. A target may also be a
    `StagedSharding` or a `PaddedSharding`."""
    if all(map(_is_plain_move, arrays, targets)):
        return list(jax.device_put(list(arrays), list(targets)))
    return list(map(_place, arrays, targets))


def absent(kind: Any, sharding: NamedSharding) -> jax.Array:
    """Returns an array with no local shards, to stand for one that lives wholly in other processes.

    `kind` gives the array's shape and dtype.
    """
    if is_key(kind):
        keys = jax.ShapeDtypeStruct(kind.shape, kind.dtype)
        data = absent(jax.eval_shape(jax.random.key_data, keys), sharding)
        return as_keys(data, kind.dtype)
    return jax.make_array_from_single_device_arrays(kind.shape, sharding, [], dtype=kind.dtype)


def as_keys(data: jax.Array, dtype: Any) -> jax.Array:
    """Wraps raw key data as PRNG keys of the given key `dtype`."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), dtype)))


def send(arrays: Sequence[Any], targets: Sequence[NamedSharding]) -> list[Any]:
    """Transfers `arrays` to another stage's mesh."""
    return [_on_data(partial(_send, target=to), x) for x, to in zip(arrays, targets)]


def in_order(program: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `program`, wrapped to block until it ends if JAX is running on several CPU processes.

    A CPU runs whichever queued program has its inputs. Without blocking, two processes could pick
    different programs. Each would then wait for ever in a collective that the other never reaches.
    """
    if jax.process_count() == 1 or jax.default_backend() != "cpu":
        return program
    return lambda *args: jax.block_until_ready(program(*args))


def _send(array: Any, target: NamedSharding) -> jax.Array:
    source: Any = array.sharding
    senders, receivers = processes_of(source.mesh), processes_of(target.mesh)
    is_alike = source.mesh.shape == target.mesh.shape and source.is_equivalent_to(
        source.update(spec=target.spec), array.ndim
    )
    if is_alike and source.mesh == target.mesh:
        return array
    if is_alike and senders.isdisjoint(receivers) and _can_put_across_hosts(array):
        return jax.device_put(array, target)
    if jax.process_index() not in senders | receivers:
        return absent(array, target)
    if not is_alike:
        return _resharded(array, target)
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    grid = np.stack([source.mesh.devices, target.mesh.devices])
    if all(a.process_index == b.process_index for a, b in zip(*grid.reshape(2, -1))):
        arrived = {b: shards[a] for a, b in zip(*grid.reshape(2, -1)) if a in shards}
    else:
        arrived = _permuted(array, shards, Mesh(grid, (STAGE_AXIS, *source.mesh.axis_names)))
    return _assembled(array.shape, array.dtype, target, arrived)


def _resharded(array: Any, target: NamedSharding) -> jax.Array:
    """Moves `array` to a mesh of another shape, or to another spec. The array is gathered on its
    own devices and broadcast, and each target device keeps its shard."""
    source, shape = array.sharding.mesh, array.shape
    copies = {}
    if jax.process_index() in processes_of(source):
        gathered = in_order(_replicated)(array, NamedSharding(source, PartitionSpec()))
        copies = {shard.device: shard.data for shard in gathered.addressable_shards}
    both = Mesh(list(dict.fromkeys([*source.devices.flat, *target.mesh.devices.flat])), STAGE_AXIS)
    stacked, zeros = NamedSharding(both, PartitionSpec(STAGE_AXIS)), np.zeros(shape, array.dtype)
    rows = {device: copies.get(device, zeros)[None] for device in stacked.addressable_devices}
    stack = _assembled((both.size, *shape), array.dtype, stacked, rows)
    spread = in_order(_first_row)(stack, NamedSharding(both, PartitionSpec()))
    indices = target.devices_indices_map(shape)
    kept = (shard for shard in spread.addressable_shards if shard.device in indices)
    return _assembled(
        shape, array.dtype, target, {s.device: s.data[indices[s.device]] for s in kept}
    )


@partial(jax.jit, static_argnums=1)
def _replicated(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array, sharding)


@partial(jax.jit, static_argnums=1)
def _first_row(stack: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(stack[0], sharding)


def _can_put_across_hosts(array: Any) -> bool:
    """Whether `jax.device_put` can be trusted to bring `array` to other processes."""
    match jax.default_backend():
        case "cpu":  # A transfer needs a free thread, and the next collective may take them all.
            return False
        case "tpu":  # JAX's own tests find that tiny transfers fail.
            shard = array.sharding.shard_shape(array.shape)
            return math.prod(shard) * array.dtype.itemsize >= _TINY_BYTES
    return True


def _permuted(array: Any, shards: dict[Any, Any], both: Mesh) -> dict[Any, Any]:
    """Moves the `shards` of `array` to another stage with a `ppermute`, and returns them keyed by
    their new devices. The mesh `both` stacks the sender's mesh and the receiver's on its first
    axis."""
    stacked = NamedSharding(both, PartitionSpec(STAGE_AXIS, *array.sharding.spec))
    zeros = np.zeros(array.sharding.shard_shape(array.shape), array.dtype)
    rows = {device: shards.get(device, zeros)[None] for device in stacked.addressable_devices}
    moved = in_order(_forward)(_assembled((2, *array.shape), array.dtype, stacked, rows), stacked)
    return {shard.device: shard.data[0] for shard in moved.addressable_shards}


@partial(jax.jit, static_argnums=1)
def _forward(stack: jax.Array, sharding: NamedSharding) -> jax.Array:
    permute, spec = partial(jax.lax.ppermute, axis_name=STAGE_AXIS, perm=[(0, 1)]), sharding.spec
    return jax.shard_map(permute, mesh=sharding.mesh, in_specs=spec, out_specs=spec)(stack)


def _assembled(shape: Any, dtype: Any, sharding: NamedSharding, shards: dict[Any, Any]) -> Any:
    placed = [
        jax.device_put(shards[d], make_single_device_sharding(d, memory_kind=sharding.memory_kind))
        for d in sharding.addressable_devices
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed, dtype=dtype)


@cache
def processes_of(mesh: Any) -> frozenset[int]:
    return frozenset(device.process_index for device in mesh.devices.flat)


def on_host(array: Any) -> Any:
    """Returns all of `array` in every process, as a NumPy array unless it holds PRNG keys."""
    if isinstance(array, StagedArray):
        join = jnp.concatenate if is_key(array) else np.concatenate
        return join(list(map(on_host, array.pieces)), array.axis)
    if isinstance(array, PaddedArray):
        return resized(on_host(array.padded), array.shape)
    return _on_data(_data_on_host, array)


def _data_on_host(array: Any) -> np.ndarray:
    if jax.process_count() == 1 or not _is_global(array):
        return np.asarray(array)
    owners = {device.process_index for device in array.sharding.device_set}
    local = np.zeros(array.shape, array.dtype)
    if jax.process_index() in owners:
        whole = NamedSharding(array.sharding.mesh, PartitionSpec())
        local = np.asarray(_replicated(array, whole).addressable_data(0))
    # If every process owns the array, it is on all of them, or each made its own on local devices.
    if len(owners) == jax.process_count() or (
        len(owners) == 1 and multihost_utils.process_allgather(jax.process_index() in owners).all()
    ):
        return local
    raw = multihost_utils.broadcast_one_to_all(
        np.frombuffer(local.tobytes(), np.uint8), is_source=jax.process_index() == min(owners)
    )
    return np.asarray(raw, np.uint8).view(array.dtype).reshape(array.shape)


def _place(array: Any, target: Any) -> Any:
    if isinstance(target, StagedSharding):
        rows = _rows(array, target)
        return StagedArray(tuple(place_all(rows, target.pieces)), target.axis)
    if isinstance(target, PaddedSharding):
        return PaddedArray(_place(_padded_for(array, target), target.padded), np.shape(array))
    if _is_plain_move(array, target):
        return jax.device_put(array, target)
    if not isinstance(array, jax.Array | OwnArray):
        array = np.asarray(array)
    if _is_global(array):
        owners = processes_of(array.sharding.mesh) | processes_of(target.mesh)
        if owners == {jax.process_index()}:
            return jax.device_put(array, target)
        if len(owners) == 1:
            return absent(array, target)

    def spread(data: Any) -> jax.Array:
        # `jax.device_put` would gather all processes' values to compare them.
        local = np.asarray(data, jax.dtypes.canonicalize_dtype(data.dtype))
        return jax.make_array_from_callback(local.shape, target, local.__getitem__, local.dtype)

    return _on_data(spread, on_host(array))


def _padded_for(array: Any, target: PaddedSharding) -> Any:
    shape = target.padded_shape(np.shape(array))
    if isinstance(array, PaddedArray) and array.padded.shape == shape:
        return array.padded
    return resized(on_host(array) if isinstance(array, OwnArray) else array, shape)


def _rows(array: Any, target: StagedSharding) -> Sequence[Any]:
    if isinstance(array, StagedArray) and array.axis == target.axis:
        return array.pieces
    if isinstance(array, OwnArray) or (jax.process_count() > 1 and _is_global(array)):
        array = on_host(array)
    split = np.split if isinstance(array, np.ndarray) else jnp.split
    return split(array, len(target.pieces), target.axis)


def _is_plain_move(array: Any, target: Any) -> bool:
    """Whether `jax.device_put` alone can move `array` to the sharding `target`."""
    if isinstance(array, OwnArray) or isinstance(target, StagedSharding | PaddedSharding):
        return False
    if jax.process_count() == 1:
        return True
    return _is_global(array) and array.sharding.device_set == target.device_set


def _is_global(array: Any) -> bool:
    """Whether `array` is on a mesh. Any other array is assumed to be the same in all processes."""
    return isinstance(getattr(array, "sharding", None), NamedSharding)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _on_data(move: Callable[[Any], Any], array: Any) -> Any:
    if not is_key(array):
        return move(array)
    data = move(jax.random.key_data(array))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
