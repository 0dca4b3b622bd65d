"""Tells which arrays are held in copies only because of their shapes."""

import math
from collections.abc import Sequence

from jaxshard._machine.meshes import LogicalMesh
from jaxshard._program.notation import format_type
from jaxshard._units import format_bytes

from .stage import PlannedArray


def indivisible(mesh: LogicalMesh, arrays: Sequence[PlannedArray], least: float) -> list[str]:
    """A note for each replicated array of `least` bytes whose longest dimension does not divide."""
    sizes = dict(zip(mesh.names, mesh.sizes))
    notes: dict[str, str] = {}
    for array in arrays:
        used = {name for axes in array.layout for name in axes}
        copies = math.prod(size for name, size in sizes.items() if name not in used)
        if copies == 1 or not array.shape or array.bytes_per_device < least:
            continue
        length = max(array.shape)
        ways = copies * math.prod(sizes[name] for name in array.layout[array.shape.index(length)])
        if length % ways:
            notes.setdefault(
                array.path,
                f"{array.path}, {format_type(array.dtype, array.shape)}, is held in {copies} "
                f"copies: {format_bytes(array.bytes_per_device)} on each device, where a split "
                f"would take {format_bytes(array.bytes_per_device / copies)}. {length} does not "
                f"divide by {ways}; {math.ceil(length / ways) * ways} would.",
            )
    return list(notes.values())
