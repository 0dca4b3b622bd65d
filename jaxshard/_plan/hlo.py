"""Reads the collectives and the memory of a compiled program, to compare them with a plan's.

XLA gives a compiled program only as HLO text, with one instruction to a line:

    %all-gather.1 = f32[64,32]{1,0} all-gather(%param.0), replica_groups=[2,4]<=[8], ...

`HloModule` parses that text. `read_collectives` then finds each collective's size, its mesh axes
and the source line that needs it, and `fullest_buffers` finds the arrays that are live at the peak.
"""

import functools
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshard._jaxpr.compat import is_of_backward_pass
from jaxshard._jaxpr.scopes import users_line
from jaxshard._machine.network import CollectiveKind, Network
from jaxshard._program.graph import ASSUMED_TRIPS, WhileTrips, format_type
from jaxshard._sharding.backends import Backend

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(
    r"(?:calls|body|condition|to_apply|_computation|branch_computations)=(%[^\s,]+|\{[^}]*\})"
)
_MOST_NEIGHBOURS = 30
"""An op with no source line borrows the line of a nearby op. At most this many ops are searched,
since the lines of more distant ops are unrelated."""
_NAME = re.compile(r"%([^\s,}]+)")


_UNSAID = WhileTrips()


class HloArray(NamedTuple):
    """The dtype and shape of an array in a compiled program, which is one device's shard."""

    dtype: str
    bits: int
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


class HloInstruction(NamedTuple):
    """One line of HLO text, in its parts: `%name = type opcode(operand_text) attributes`."""

    name: str
    type: str
    opcode: str
    operand_text: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.operand_text)

    @property
    def callees(self) -> list[str]:
        """The names of the computations that the instruction calls, such as a loop's body."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def arrays(self) -> list[HloArray]:
        """The arrays that the instruction returns. There are several if it returns a tuple."""
        return [
            HloArray(dtype, int(bits or 8), tuple(int(size) for size in dims.split(",") if size))
            for dtype, bits, dims in _ARRAY.findall(self.type)
        ]

    @property
    def operation(self) -> str:
        """JAX's name for the instruction, such as "jit(step)/transpose(jvp())/dot_general"."""
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"') or ""

    def find(self, pattern: str) -> str | None:
        """Searches the attributes for the regex `pattern`. Returns its first group, or `None`."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


Computation = dict[str, HloInstruction]


class HloModule:
    """A compiled program's HLO text, parsed into computations, which are HLO's functions."""

    def __init__(self, compiled: jax.stages.Compiled, while_trips: WhileTrips = _UNSAID) -> None:
        text, self._while_trips = compiled.as_text() or "", while_trips
        self.computations: dict[str, Computation] = {}
        self.entry = ""
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = {x[0]: HloInstruction(*x) for x in _INSTRUCTION.findall(body)}
            self.entry = name if is_entry else self.entry
        self._files = _rows(text, "FileNames", r'"(.*)"')
        self._places = _rows(text, "FileLocations", r"\{file_name_id=(\d+) \S+ line=(\d+).*")
        self._frames = _rows(
            text, "StackFrames", r"\{file_location_id=(\d+) parent_frame_id=(\d+).*"
        )
        self._line = functools.cache(lambda frame: users_line(self._traceback(frame)))

    def source(self, ops: Iterable[HloInstruction], body: Computation) -> str:
        """Returns the user's source line for the first of `ops` that has a line, or else "".

        An op that the compiler added has no line, so the search spreads to the ops next to it in
        `body`.
        """
        queue, seen = deque(ops), set[str]()
        while queue and len(seen) < _MOST_NEIGHBOURS:
            if (op := queue.popleft()).name in seen:
                continue
            seen.add(op.name)
            fused = self.computations[op.callees[0]].values() if op.opcode == "fusion" else ()
            for each in (op, *list(fused)[::-1]):
                if line := self._line(each.find(r"stack_frame_id=(\d+)")):
                    return line
            readers = (other for other in body.values() if op.name in other.operand_text)
            queue += (other for other in readers if op.name in other.operands)
            queue += (body[name] for name in op.operands)
        return ""

    def trips(self, loop: HloInstruction) -> float:
        """Returns a loop's trip count. If XLA has not recorded it, this takes the user's figure, or
        the constant in the loop's condition. Failing those, it guesses."""
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        if given := self._while_trips.at(self._line(loop.find(r"stack_frame_id=(\d+)"))):
            return given
        condition = self.computations[loop.find(r"condition=%([^\s,]+)") or ""].values()
        constants = (op for op in condition if op.opcode == "constant")
        limits = [op.operand_text for op in constants if op.type.startswith("s32[]")]
        return int(limits[0]) if len(limits) == 1 else ASSUMED_TRIPS

    def _traceback(self, frame: str | None) -> Iterator[tuple[str, int]]:
        # XLA prints parent ids with an offset. The first frame has no parent, so it shows the
        # offset.
        offset = int(self._frames.get("1", ("", "0"))[1])
        while frame in self._frames:
            place, parent = self._frames[frame]
            file, line = self._places[place]
            yield self._files[file][0], int(line)
            frame = str(int(parent) - offset)


def _rows(text: str, title: str, row: str) -> dict[str, tuple[str, ...]]:
    """Parses the numbered table `title` in the HLO's header. Maps each row's number to the groups
    that the regex `row` captures in it."""
    section = re.search(rf"^{title}\n((?:\d+ .*\n)*)", text, re.MULTILINE)
    rows = re.findall(rf"^(\d+) {row}$", section[1], re.MULTILINE) if section else []
    return {found[0]: found[1:] for found in rows}


_LISTS = re.compile(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]+\},? ?)+)\}")
_RESHAPED = re.compile(r"replica_groups=\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
_BY_AXES = re.compile(r"replica_groups=mesh\[(.*?)\](?:, ?device_ids=\((\S+)\))? \{(.*?)\}")


def axes_of(op: HloInstruction, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the indices of the mesh axes that the collective `op` runs over.

    `sizes` is the mesh's shape. An axis counts if two devices of one replica group differ along it.
    """
    differs = np.zeros(len(sizes), dtype=bool)
    for group in _groups(op.attributes, math.prod(sizes)):
        differs |= np.ptp(np.unravel_index(group, sizes), axis=1) > 0
    return tuple(np.flatnonzero(differs).tolist())


def _groups(text: str, count: int) -> list[np.ndarray]:
    """Parses a collective's replica groups into arrays of device indices. There are `count`
    devices.

    If `text` uses one of XLA's compact notations, only the first group is returned. The other
    groups span the same mesh axes.
    """
    if match := _LISTS.search(text):
        return [np.array(_integers(group)) for group in re.findall(r"\{.*?\}", match[1])]
    if match := _RESHAPED.search(text):
        return [_device_order(match[2])[: int(match[1])]]
    if match := _BY_AXES.search(text):
        sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", match[1])}
        places = np.zeros(1, dtype=int)
        # "'x':(2)4" is the part of x of size 4, inside a part of size 2.
        for name, outer, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", match[3]):
            length, major = int(part or sizes[name]), [*sizes.values()][: [*sizes].index(name)]
            stride = count // (math.prod(major) * int(outer or 1) * length)
            places = np.add.outer(places, stride * np.arange(length)).ravel()
        return [_device_order(match[2])[places] if match[2] else places]
    return [np.arange(count)]


def _device_order(text: str) -> np.ndarray:
    """Parses device indices: a plain list, or "[2,4]T(1,0)" for `arange(8).reshape(2, 4).T`."""
    if not text.startswith("["):
        return np.array(_integers(text))
    shape, _, order = map(_integers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or None).ravel()


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


_RENAMES = {"bitcast", "tuple", "get-tuple-element", "while", "opt-barrier", "add-dependency"}
_REGIONS = {"while", "call", "conditional"}


class CompiledMemory(NamedTuple):
    """The peak memory of one device in bytes, as the compiler reports it."""

    arguments: int
    others: int
    """The bytes of temporaries, and of results that do not reuse a donated argument's memory."""

    @property
    def peak(self) -> int:
        return self.arguments + self.others


@dataclass(frozen=True, kw_only=True)
class CompiledBuffer:
    """An array that is live at the peak of a compiled program's memory.

    Attributes:
        name: The argument's path, or the op that makes the array.
        array: The type of one device's shard, such as "f32[8,16]".
        bytes: The size of that shard, with no padding.
        source: The file and line that make the array. Empty for an argument.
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
    """Returns the bytes that a compiled program needs beyond its arguments and results. `memory` is
    the program's `memory_analysis()`."""
    if not backend.goes_by_peak:
        return memory.temp_size_in_bytes
    # Where offloaded buffers outweigh those on the chip, the peak is the host's.
    beyond = memory.peak_memory_in_bytes - memory.argument_size_in_bytes - _fresh_results(memory)
    return min(memory.temp_size_in_bytes, beyond)


def _fresh_results(memory: Any) -> int:
    return memory.output_size_in_bytes - memory.alias_size_in_bytes


def fullest_buffers(module: HloModule) -> list[CompiledBuffer]:
    """Returns the arrays, other than arguments, that are live when the program uses most memory.

    The HLO text does not show which arrays share memory, so their sum may exceed the compiler's
    peak.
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
    """Returns the instructions whose results are live at the peak of the computation `name`.

    Each instruction comes with its computation, which may be one that `name` calls.
    """
    body = module.computations[name]
    ops = list(body.values())
    owners: dict[str, set[int]] = {}  # the positions of the ops whose buffers a name refers to
    last_reads = np.arange(len(body))
    inner = []  # for each op, what is live at the peak of its fullest callee
    for time, op in enumerate(ops):
        read = set().union(*(owners[operand] for operand in op.operands))
        last_reads[list(read)] = time
        owners[op.name] = read if _is_rename(op) else {time}
        callees = op.callees if op.opcode in _REGIONS else []
        inner.append(max((_fullest(module, x) for x in callees), key=_total_bytes, default=[]))
    sizes = [_total_bytes([(op, body)]) for op in ops]
    live = np.cumsum(sizes) - np.bincount(last_reads + 1, sizes, len(ops) + 1).cumsum()[:-1]
    peak = int((live + list(map(_total_bytes, inner))).argmax())
    return [(ops[t], body) for t in range(peak + 1) if last_reads[t] >= peak] + inner[peak]


def _is_rename(op: HloInstruction) -> bool:
    """Whether `op` only passes on its operands' buffers, and so allocates nothing."""
    return op.opcode in _RENAMES or op.opcode.endswith(("-done", "-update"))


def _made(op: HloInstruction) -> list[HloArray]:
    """Returns the arrays for which `op` allocates memory."""
    return [] if _is_rename(op) or op.opcode in ("parameter", "constant") else op.arrays


def _total_bytes(live: list[tuple[HloInstruction, Computation]]) -> int:
    return sum(array.bytes for op, _ in live for array in _made(op))


_KINDS = {kind.value for kind in CollectiveKind}


@dataclass(frozen=True, kw_only=True)
class CompiledCollective:
    """A collective in a compiled program. If XLA merged several, each keeps its own record.

    Attributes:
        kind: "all-gather", "reduce-scatter", "all-reduce", "all-to-all" or "collective-permute".
        axes: The mesh axes that the collective runs over.
        bytes: The larger of its operand and its result, on one device.
        count: How often it runs in one call.
        seconds: The modelled time of one run, whether or not compute hides it.
        source: The file and line that need the collective.
        array: The type of its operand on one device.
        is_backward: Whether it belongs to the backward pass of a gradient.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: float
    seconds: float
    source: str
    array: str
    is_backward: bool


def read_collectives(
    module: HloModule, mesh: Mapping[str, int], network: Network
) -> Iterator[CompiledCollective]:
    """Yields the collectives that `module` runs, with their times as `network` models them.

    `mesh` maps each axis name to its size. `network` must have the same axes, in the same order.
    """
    names, sizes = list(mesh), tuple(mesh.values())
    chains = set()
    for op, scope, count in _executed(module, module.entry, 1):
        if (opcode := op.opcode.removesuffix("-start")) not in _KINDS:
            continue
        # XLA's TPU backend prints an overlapped collective again in each fusion that continues it.
        if (chain := op.find(r'chain_id="(\d+)"')) and chain in chains:
            continue
        chains.add(chain)
        body, axes = module.computations[scope], axes_of(op, sizes)
        is_fused = scope.startswith("all-reduce-scatter")  # A TPU's form of reduce-scatter.
        kind = CollectiveKind.REDUCE_SCATTER if is_fused else CollectiveKind(opcode)
        operands = [body[name] for name in op.operands if body[name].arrays]
        taken = sum(operand.arrays[0].bytes for operand in operands) or 1
        growth, pieces = 1.0, 1
        if kind is CollectiveKind.ALL_GATHER:
            growth = sum(array.bytes for array in op.arrays) / taken
            if op.opcode.endswith("-start"):  # It lists its operands among its results.
                growth -= 1
        elif kind is CollectiveKind.ALL_TO_ALL:  # On a CPU, it has an operand for each peer.
            pieces, operands = len(operands), operands[:1]
        for operand in operands:
            array, own = operand.arrays[0], (op, operand) if len(operands) == 1 else (operand, op)
            share = array.bytes * pieces / taken
            yield CompiledCollective(
                kind=kind.value,
                axes=tuple(names[axis] for axis in axes),
                bytes=round(array.bytes * pieces * growth),
                count=count,
                seconds=network.seconds(kind, axes, taken) * share,
                source=module.source(own, body),
                array=format_type(array.dtype, array.shape),
                is_backward=is_of_backward_pass(own[0].operation or own[1].operation),
            )


def communicates_in_open_loop(module: HloModule) -> bool:
    """Whether a collective runs inside a loop whose trip count XLA does not know."""
    ops = (op for body in module.computations.values() for op in body.values())
    loops = (op for op in ops if op.opcode == "while" and "known_trip_count" not in op.attributes)
    parts = (name for loop in loops for name in loop.callees)
    inside = (op for name in parts for op, _, _ in _executed(module, name, 1))
    return any(op.opcode.removesuffix("-start") in _KINDS for op in inside)


def _executed(
    module: HloModule, name: str, count: float
) -> Iterator[tuple[HloInstruction, str, float]]:
    """Yields every instruction that runs when the computation `name` runs `count` times.

    Each item is `(instruction, its computation's name, runs)`. The branches of a conditional are
    taken to be equally likely.
    """
    for op in module.computations.get(name, {}).values():
        yield op, name, count
        if not op.opcode.endswith(("-done", "-update")) and (callees := op.callees):
            share = module.trips(op) if op.opcode == "while" else 1 / len(callees)
            for callee in callees:
                yield from _executed(module, callee, count * share)
