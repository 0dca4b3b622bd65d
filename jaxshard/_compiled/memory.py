"""The memory of a compiled program."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from .._plan.notation import format_type
from .module import Instruction, Module

_RENAMES = {"bitcast", "tuple", "get-tuple-element", "while", "opt-barrier", "add-dependency"}
_REGIONS = {"while", "call", "conditional"}


class Footprint(NamedTuple):
    """The compiler's own figures, for one device."""

    arguments: int
    others: int
    """Temporaries, and the results that take no argument's place."""

    @property
    def peak(self) -> int:
        return self.arguments + self.others


@dataclass(frozen=True, kw_only=True)
class CompiledBuffer:
    """An array of a compiled program.

    Attributes:
        name: The argument, or the op that makes it.
        array: Its type on one device.
        bytes: Its size there, with no padding.
        source: The file and line that make it. Empty for an argument.
    """

    name: str
    array: str
    bytes: int
    source: str


def footprint(compiled: jax.stages.Compiled) -> Footprint:
    memory = compiled.memory_analysis()
    if memory is None:
        raise RuntimeError("This backend does not report the memory of a compiled program.")
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Footprint(memory.argument_size_in_bytes, results + memory.temp_size_in_bytes)


def fullest_buffers(module: Module, name: str) -> list[CompiledBuffer]:
    """What a computation makes and still holds at the fullest point of its schedule.

    The text does not show which buffers share memory, so their sum may pass the compiler's figure.
    """
    ops = list(module.computations[name].values())
    owners: dict[str, set[int]] = {}
    last_reads = np.arange(len(ops))
    for time, op in enumerate(ops):
        read = set().union(*(owners[operand] for operand in op.operands))
        last_reads[list(read)] = time
        owners[op.name] = read if _is_rename(op) else {time}
    made = [list(_made(module, op)) for op in ops]
    inner = [
        max((fullest_buffers(module, callee) for callee in op.callees), key=_total)
        if op.opcode in _REGIONS
        else []
        for op in ops
    ]
    sizes = list(map(_total, made))
    live = np.cumsum(sizes) - np.bincount(last_reads + 1, sizes, len(ops) + 1).cumsum()[:-1]
    peak = int((live + list(map(_total, inner))).argmax())
    held = (made[time] for time in range(peak + 1) if last_reads[time] >= peak)
    return [buffer for own in (*held, inner[peak]) for buffer in own]


def _is_rename(op: Instruction) -> bool:
    return op.opcode in _RENAMES or op.opcode.endswith(("-done", "-update"))


def _made(module: Module, op: Instruction) -> Iterator[CompiledBuffer]:
    if _is_rename(op) or op.opcode in ("parameter", "constant"):
        return
    name, source = op.operation.rpartition("/")[2] or op.opcode, module.source(op)
    for array in op.arrays:
        kind = format_type(array.dtype, array.shape)
        yield CompiledBuffer(name=name, array=kind, bytes=array.bytes, source=source)


def _total(buffers: list[CompiledBuffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)
