"""Walks the list of instructions. Every process walks all of it, and runs its own stages' part.

Nothing here waits: JAX dispatches runs and transfers asynchronously, and an array is freed when
its slot is cleared and its last reader has finished.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from .._blocks.instructions import Instruction, Listing
from .._blocks.records import Routine
from .transfers import absent, place_all, send

Action = Callable[..., Sequence[Any]]


class Executor:
    def __init__(
        self,
        listing: Listing,
        shardings: Sequence[NamedSharding],
        constants: Sequence[Any],
        compiled: Callable[[Routine, int], Action | None],
    ) -> None:
        """`shardings` has one for each slot, and `compiled` gives a routine for a local stage."""
        self._listing, self._shardings, self._compiled = listing, shardings, compiled
        self._absent = functools.cache(absent)
        self._blank: list[Any] = [None] * len(listing.slots)
        placed = place_all(constants, [shardings[slot] for slot in listing.constants])
        for slot, array in zip(listing.constants, placed):
            self._blank[slot] = array
        self._steps = [
            (action, each.inputs, each.outputs, each.freed)
            for each in listing.instructions
            if (action := self._action(each))
        ]
        for slot in {*listing.results, *(slot for step in self._steps for slot in step[1])}:
            if not _is_local(shardings[slot].mesh):
                self._blank[slot] = self._absent(listing.slots[slot].var.aval, shardings[slot])

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Takes and returns pieces, each in its slot's sharding."""
        values = self._blank.copy()
        for slot, array in zip(self._listing.arguments, arguments):
            values[slot] = array
        for action, inputs, outputs, freed in self._steps:
            for slot, array in zip(outputs, action(*[values[slot] for slot in inputs])):
                values[slot] = array
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._listing.results]

    def _action(self, instruction: Instruction) -> Action | None:
        """`None` if this process has no part in it."""
        routine, stage, inputs, outputs, _ = instruction
        targets = [self._shardings[slot] for slot in outputs]
        if routine is not None:
            return self._compiled(routine, stage)
        source, target = self._shardings[inputs[0]].mesh, targets[0].mesh
        if _processes(source) != _processes(target):
            return lambda *arrays: send(arrays, targets)
        return (
            (lambda *arrays: jax.device_put(list(arrays), targets)) if _is_local(source) else None
        )


@functools.cache
def _processes(mesh: Mesh) -> frozenset[int]:
    return frozenset(device.process_index for device in mesh.devices.flat)


def _is_local(mesh: Mesh) -> bool:
    return jax.process_index() in _processes(mesh)
