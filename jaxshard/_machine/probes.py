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
        arrays, program = (
            list(map(self._random, types)),
            self._on_each(functools.partial(_repeated, probe), len(types)),
        )

        def run(trips: int) -> float:
            return self._timed(lambda: program(np.int32(trips), *arrays))

        run(1)
        trips, once = 1, min(run(1) for _ in range(_REPEATS))
        while (longer := run(1 + trips)) - once < least and trips < _MOST_TRIPS:
            trips *= 4
        longer = statistics.median([longer, *(run(1 + trips) for _ in range(_REPEATS - 1))])
        return max(longer - once, longer / 100) / trips

    def seconds_alone(self, probe: Probe, types: Sequence[Any]) -> float:
        """The same with no loop, for an op that compiles to other code inside one."""

        def call(probe: Probe) -> float:
            program = self._on_each(functools.partial(_once, probe), len(types))
            times = [
                self._timed(lambda: program(np.int32(1), *arrays)) for _ in range(2 * _REPEATS)
            ]
            return statistics.median(times[1:])

        arrays = list(map(self._random, types))
        return max(call(probe) - call(lambda *_: jnp.zeros(1)), 0)

    def _on_each(self, function: Callable[..., Any], count: int) -> Callable[..., Any]:
        """`function` takes a number, and one device's shards of `count` arrays."""
        specs = (PartitionSpec(), *[self._spec] * count)
        return jax.jit(
            jax.shard_map(
                function, mesh=self._mesh, in_specs=specs, out_specs=self._spec, check_vma=False
            )
        )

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


def _once(probe: Probe, _: jax.Array, *shards: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[None], probe(*(shard[0] for shard in shards)))


def _repeated(probe: Probe, trips: jax.Array, *shards: jax.Array) -> Any:
    arrays = [shard[0] for shard in shards]

    def trip(number: jax.Array, _: Any) -> Any:
        # Tied to the trip's number, the probe cannot be moved out of the loop.
        return probe(*lax.optimization_barrier((arrays, number))[0])

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe, *arrays))
    return jax.tree.map(lambda x: x[None], lax.fori_loop(0, trips, trip, blank))


def _ring(count: int) -> list[tuple[int, int]]:
    return [(source, (source + 1) % count) for source in range(count)]
