"""The memory of a compiled program."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard._program.notation import format_type
from jaxshard._sharding.backends import Backend

from .module import Computation, HloArray, HloInstruction, HloModule

_RENAMES = {"bitcast", "tuple", "get-tuple-element", "while", "opt-barrier", "add-dependency"}
_REGIONS = {"while", "call", "conditional"}


class CompiledMemory(NamedTuple):
    """The compiler's own figures, for one device."""

    arguments: int
    others: int
    """Temporaries, and the results that do not reuse a donated argument's memory."""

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


def compiled_memory(compiled: jax.stages.Compiled, backend: Backend) -> CompiledMemory:
    memory = compiled.memory_analysis()
    if memory is None:
        raise RuntimeError("This backend does not report the memory of a compiled program.")
    others = _fresh_results(memory) + temporary_bytes(memory, backend)
    return CompiledMemory(memory.argument_size_in_bytes, others)


def temporary_bytes(memory: Any, backend: Backend) -> int:
    """What a program takes beyond its arguments and results, by its `memory_analysis()`."""
    if not backend.goes_by_peak:
        return memory.temp_size_in_bytes
    # Where offloaded buffers outweigh those on the chip, the peak is the host's.
    beyond = memory.peak_memory_in_bytes - memory.argument_size_in_bytes - _fresh_results(memory)
    return min(memory.temp_size_in_bytes, beyond)


def _fresh_results(memory: Any) -> int:
    return memory.output_size_in_bytes - memory.alias_size_in_bytes


def fullest_buffers(module: HloModule) -> list[CompiledBuffer]:
    """The buffers, other than arguments, that are live at the peak of the program's schedule.

    The HLO text does not show which share memory, so their sum may exceed the compiler's figure.
    """
    return [
        CompiledBuffer(
            name=op.operation.rpartition("/")[2].rstrip(")") or op.opcode,
            array=format_type(array.dtype, array.shape),
            bytes=array.bytes,
            source=module.source([op], body),
        )
        for op, body in _fullest(module, module.entry)
        for array in _made(op)
    ]


def _fullest(module: HloModule, name: str) -> list[tuple[HloInstruction, Computation]]:
    """The instructions whose results are live at the peak of a computation, callees included."""
    body = module.computations[name]
    ops = list(body.values())
    owners: dict[str, set[int]] = {}  # the positions of the ops whose buffers a name refers to
    last_reads = np.arange(len(body))
    for time, op in enumerate(ops):
        read = set().union(*(owners[operand] for operand in op.operands))
        last_reads[list(read)] = time
        owners[op.name] = read if _is_rename(op) else {time}
    inner = [
        max((_fullest(module, callee) for callee in op.callees), key=_total)
        if op.opcode in _REGIONS
        else []
        for op in ops
    ]
    sizes = [_total([(op, body)]) for op in ops]
    live = np.cumsum(sizes) - np.bincount(last_reads + 1, sizes, len(ops) + 1).cumsum()[:-1]
    peak = int((live + list(map(_total, inner))).argmax())
    return [(ops[t], body) for t in range(peak + 1) if last_reads[t] >= peak] + inner[peak]


def _is_rename(op: HloInstruction) -> bool:
    """Whether `op` only passes on its operands' buffers, and so allocates nothing."""
    return op.opcode in _RENAMES or op.opcode.endswith(("-done", "-update"))


def _made(op: HloInstruction) -> list[HloArray]:
    return [] if _is_rename(op) or op.opcode in ("parameter", "constant") else op.arrays


def _total(held: list[tuple[HloInstruction, Computation]]) -> int:
    return sum(array.bytes for op, _ in held for array in _made(op))
