"""The common shortcut: shard each argument's largest dimension, and let XLA do the rest."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .base import Workload


def largest_dimension(work: Workload, devices: np.ndarray) -> Any:
    mesh = Mesh(devices.ravel(), ("all",))

    def sharding(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        dims = [dim for dim, size in enumerate(leaf.shape) if size % mesh.size == 0]
        split = max(dims, key=leaf.shape.__getitem__, default=None)
        return NamedSharding(
            mesh, PartitionSpec(*("all" if d == split else None for d in range(leaf.ndim)))
        )

    inputs, donated = jax.tree.map(sharding, jax.eval_shape(work.make_args)), work.donate_argnums
    outputs = (*(inputs[argnum] for argnum in donated), NamedSharding(mesh, PartitionSpec()))
    return jax.jit(work.step, in_shardings=inputs, out_shardings=outputs, donate_argnums=donated)
