"""Keeps the copies of shared arrays that a job moves to another sharding for a series of calls."""

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from jaxshard._pipeline.run.arrays import place_all


class Copies:
    """The moved arrays of one job. A copy is dropped when its source is, or when the job calls a
    function that does not want it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held: dict[tuple[int, Any], tuple[weakref.ref, Any]] = {}

    def substituted(self, leaves: list[Any], targets: Mapping[int, Any]) -> list[Any]:
        """Returns `leaves`, with each that `targets` lists by position moved to that sharding."""
        if not (targets or self._held):
            return leaves
        # A NumPy array may change between calls, so only the runner may move one.
        keys = {
            position: (id(leaf), target)
            for position, target in targets.items()
            if isinstance(leaf := leaves[position], jax.Array) and not leaf.is_deleted()
            if leaf.sharding != target
        }
        with self._lock:
            held = self._held = {key: self._held[key] for key in keys.values() if key in self._held}
            new = {key: leaves[position] for position, key in keys.items() if key not in held}
            copies = place_all([*new.values()], [target for _, target in new]) if new else []
            for (key, source), copy in zip(new.items(), copies):
                held[key] = weakref.ref(source, functools.partial(self._drop, key)), copy
            return [held[keys[i]][1] if i in keys else leaf for i, leaf in enumerate(leaves)]

    def _drop(self, key: tuple[int, Any], _: weakref.ref) -> None:
        self._held.pop(key, None)
