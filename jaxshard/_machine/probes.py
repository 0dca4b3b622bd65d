"""Times small programs on every device at once, as a step would load them.

Each probe runs in a loop inside one program, so that Python's dispatch is no part of its time.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .network import CollectiveKind

Probe = Callable[..., Any]
"""Takes one device's arrays, and returns any. It may use collectives over `GROUP`."""

GROUP = "group"
_MOST_TRIPS = 4096
_REPEATS = 3

COLLECTIVES: dict[CollectiveKind, Probe] = {
    CollectiveKind.ALL_GATHER: lambda x: lax.all_gather(x, GROUP, tiled=True),
    CollectiveKind.REDUCE_SCATTER: lambda x: lax.psum_scatter(x, GROUP, tiled=True),
    CollectiveKind.ALL_REDUCE: lambda x: lax.psum(x, GROUP),
    CollectiveKind.ALL_TO_ALL: lambda x: lax.all_to_all(x, GROUP, 0, 0, tiled=True),
    CollectiveKind.PERMUTE: lambda x: lax.ppermute(x, GROUP, _ring(lax.axis_size(GROUP))),
}


class Bench:
    def __init__(self, groups: np.ndarray) -> None:
        """`groups` has a row of devices for each group that shares collectives."""
        self._mesh = Mesh(groups, ("groups", GROUP))
        self._spec = PartitionSpec(self._mesh.axis_names)
        self._spans_processes = len({device.process_index for device in groups.flat}) > 1

    def seconds(self, probe: Probe, types: Sequence[Any], least: float = 0.02) -> float:
        """One run of `probe` on random arrays of `types`. Each timing lasts `least` seconds."""
        arrays = [self._random(each) for each in types]
        own = (PartitionSpec(), *[self._spec] * len(arrays))
        loop = functools.partial(_repeated, probe)
        program = jax.jit(
            jax.shard_map(
                loop, mesh=self._mesh, in_specs=own, out_specs=self._spec, check_vma=False
            )
        )

        def run(trips: int) -> float:
            return self._timed(lambda: program(np.int32(trips), *arrays))

        run(1)
        trips, once = 1, min(run(1) for _ in range(_REPEATS))
        while (longer := run(1 + trips)) - once < least and trips < _MOST_TRIPS:
            trips *= 4
        longer = statistics.median([longer, *(run(1 + trips) for _ in range(_REPEATS - 1))])
        return max(longer - once, longer / 100) / trips

    def host_bandwidth(self, size: int) -> float:
        """Bytes/s to each device, while all are fed."""
        data, own = np.ones(size, np.uint8), self._mesh.local_devices

        def feed() -> list[jax.Array]:
            return [jax.device_put(data, device, may_alias=False) for device in own]

        return size / min(self._timed(feed) for _ in range(_REPEATS))

    def _random(self, kind: Any) -> jax.Array:
        """A chip draws less power, and so runs faster, on zeros than on real data."""
        values = np.random.default_rng(0).uniform(-1, 1, 2**16 + 1)
        if jnp.issubdtype(kind.dtype, jnp.integer):
            values = np.abs(values) * min(jnp.iinfo(kind.dtype).max, 2**12)
        shard = np.resize(values.astype(kind.dtype), (1, *kind.shape))
        sharding = NamedSharding(self._mesh, self._spec)
        return jax.make_array_from_callback(
            (self._mesh.size, *kind.shape), sharding, lambda _: shard
        )

    def _timed(self, work: Callable[[], Any]) -> float:
        """The slowest process's time. All must get one figure, since it decides what runs next."""
        start = time.perf_counter()
        jax.block_until_ready(work())
        seconds = time.perf_counter() - start
        if self._spans_processes:
            return float(multihost_utils.process_allgather(np.float32(seconds)).max())
        return seconds


def _repeated(probe: Probe, trips: jax.Array, *shards: jax.Array) -> Any:
    """Each trip writes one element of its outcome into its first array, so that none is skipped."""
    first, *others = (shard[0] for shard in shards)

    def trip(_: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        array, outcome = carry
        mark = lax.slice(part := jax.tree.leaves(outcome)[0], [0] * part.ndim, [1] * part.ndim)
        mark = jnp.sign(mark.real).astype(array.dtype).reshape([1] * array.ndim)
        array = lax.dynamic_update_slice(array, mark, [0] * array.ndim)
        return array, probe(array, *others)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe, first, *others))
    return jax.tree.map(lambda x: x[None], lax.fori_loop(0, trips, trip, (first, blank))[1])


def _ring(count: int) -> list[tuple[int, int]]:
    return [(source, (source + 1) % count) for source in range(count)]
