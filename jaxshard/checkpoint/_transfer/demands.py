"""What this process needs of a checkpoint: which boxes of each leaf, and where they come from."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding, SingleDeviceSharding

from ..._executor.staged import StagedArray
from .._formats.detect import open_store
from .._formats.store import Store
from .._mapping.boxes import Box, box_of, whole
from .._mapping.resolve import Resolution, forwards
from .._mapping.tensors import Part, Tensor
from .._problems import Problems
from .._rules.parse import Rules, parse_rules
from .trees import check_is_present, flatten, stored_types


class Block(NamedTuple):
    """A box of a leaf, and the local devices that hold it."""

    box: Box
    devices: list[Any]
    parts: list[Part]


class Demand(NamedTuple):
    """For one array: a leaf, or a piece of a `StagedArray`."""

    key: str
    template: Any
    tensor: Tensor
    sharding: Sharding | None
    """`None` for what stays on the host."""
    blocks: list[Block]


class Reading(NamedTuple):
    store: Store
    resolution: Resolution
    demands: list[Demand]


def plan_reading(
    path: str | os.PathLike[str], target: Any, rules: Rules, problems: Problems
) -> Reading:
    keys, leaves, _ = flatten(target)
    types, statements = stored_types(keys, leaves), parse_rules(rules, problems)
    store = open_store(path, problems)
    # Orbax cannot store an array with no elements.
    empty = {key: kind for key, kind in types.items() if 0 in kind.shape}
    resolution = forwards(statements, {**empty, **store.types}, types, problems)
    demands = [
        demand
        for key, leaf in zip(keys, leaves)
        if key in resolution.tensors
        for demand in _demands(key, leaf, resolution.tensors[key])
    ]
    return Reading(store, resolution, demands)


def _demands(key: str, leaf: Any, tensor: Tensor) -> Iterator[Demand]:
    if isinstance(leaf, StagedArray):
        for row, piece in enumerate(leaf.pieces):
            yield from _demands(key, piece, tensor.sliced(leaf.axis, row, 1))
        return
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        box = whole(tensor.shape)
        yield Demand(key, leaf, tensor, None, [Block(box, [], list(tensor.parts(box)))])
        return
    sharding = leaf.sharding or SingleDeviceSharding(jax.local_devices()[0])
    check_is_present(sharding, key)
    holders = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(tensor.shape).items():
        holders[box_of(index, tensor.shape)].append(device)
    blocks = [Block(box, devices, list(tensor.parts(box))) for box, devices in holders.items()]
    yield Demand(key, leaf, tensor, sharding, blocks)
