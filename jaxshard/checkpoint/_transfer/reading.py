"""Fills host arrays from a store.

Reads follow the source's own layout: each cell of a tensor is read once, as far as it is needed,
and dealt out to every array that wants a part of it.
"""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .._formats.store import Store
from .._mapping.boxes import Box, cells, extents, hull, overlap, view, volume
from .._mapping.pieces import Cast, Permute, Reshape
from .._mapping.tensors import Part

_MOST_THREADS = 16
_BYTES_IN_FLIGHT = 2**25
_ALIGNMENT = 64
"""A CPU device then takes the array as it is, with no copy."""


class Delivery(NamedTuple):
    key: str
    box: Box
    into: np.ndarray
    """A view of the destination, shaped like `box`."""
    casts: tuple[np.dtype, ...] = ()
    """Those on the way. The last is that of `into`."""
    finish: Callable[[], object] | None = None


def blank(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Zeros, which take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def delivery(part: Part, array: np.ndarray, origin: Box) -> Delivery:
    """Undoes the steps of `part` on a view of `array`, which holds `origin` of the destination."""
    assert part.key is not None
    shapes, moves = [extents(part.source)], [s for s in part.steps if not isinstance(s, Cast)]
    for move in moves:
        shapes.append(
            move.shape if isinstance(move, Reshape) else tuple(shapes[-1][a] for a in move.axes)
        )
    casts = tuple(step.dtype for step in part.steps if isinstance(step, Cast))[:-1]
    into = target = view(array, part.target, origin)
    for move, shape in zip(moves[::-1], shapes[-2::-1]):
        into = (
            into.transpose(np.argsort(move.axes))
            if isinstance(move, Permute)
            else into.reshape(shape)
        )
    if np.may_share_memory(into, target):
        return Delivery(part.key, part.source, into, casts)

    # A reshape had to copy. The copy is filled, and then moved forwards.
    def finish() -> None:
        target[...] = functools.reduce(lambda data, move: move(data), moves, into)

    return Delivery(part.key, part.source, into, casts, finish)


def deliver(store: Store, deliveries: Sequence[Delivery], advance: Callable[[int], object]) -> None:
    """`advance` is told of the bytes that have been filled."""
    jobs: dict[tuple[str, Box], list[Delivery]] = defaultdict(list)
    for each in deliveries:
        for cell in cells(each.box, store.cell(each.key)):
            box = overlap(each.box, cell)
            jobs[each.key, cell].append(each._replace(box=box, into=view(each.into, box, each.box)))
    largest = max((volume(cell) * store.types[key].dtype.itemsize for key, cell in jobs), default=1)
    threads = min(_MOST_THREADS, 2 * (os.cpu_count() or 1), _BYTES_IN_FLIGHT // largest or 1)
    pool = ThreadPoolExecutor(threads, "jaxshard-reader")
    try:
        for filled in pool.map(functools.partial(_serve, store), jobs.values()):
            advance(filled)
    finally:
        pool.shutdown(cancel_futures=True)
    for finish in filter(None, (each.finish for each in deliveries)):
        finish()


def _serve(store: Store, wanted: list[Delivery]) -> int:
    """All are of one cell. What lies between them is read too only if that is little."""
    key, boxes = wanted[0].key, {each.box for each in wanted}
    is_dense = volume(hull(boxes)) <= 1.1 * sum(map(volume, boxes))
    for group in [wanted] if is_dense or store.reads_whole_cells else _by_box(wanted):
        box, first = hull(each.box for each in group), group[0]
        is_direct = first.box == box and first.into.flags.c_contiguous and not first.casts
        is_direct = is_direct and first.into.dtype == store.types[key].dtype
        data = store.read(key, box, first.into if is_direct else None)
        for each in group:
            if each.into is not data:
                each.into[...] = functools.reduce(
                    np.ndarray.astype, each.casts, view(data, each.box, box)
                )
    return sum(each.into.nbytes for each in wanted)


def _by_box(wanted: list[Delivery]) -> Iterable[list[Delivery]]:
    groups = defaultdict(list)
    for each in wanted:
        groups[each.box].append(each)
    return groups.values()
