"""Reads collectives and memory off a compiled program."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax

from .._machine.network import CollectiveKind

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(
    r"(?:calls|body|to_apply|_computation|branch_computations)=(%[^\s,]+|\{[^}]*\})"
)
_KINDS = {kind.value for kind in CollectiveKind}


class _Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: str
    attributes: str


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    if memory is None:
        raise RuntimeError("This backend does not report the memory of a compiled program.")
    buffers = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return buffers + memory.temp_size_in_bytes


def collective_bytes(compiled: jax.stages.Compiled, assumed_trips: int) -> dict[str, float]:
    """For each kind, the larger of operands and results, summed over one call."""
    computations, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(compiled.as_text() or ""):
        computations[name] = {
            found[0]: _Instruction(*found[1:]) for found in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry
    totals: Counter[str] = Counter()
    for kind, size in _Walk(computations, assumed_trips).collectives(entry, 1):
        totals[kind] += size  # type: ignore[assignment]
    return dict(totals)


class _Walk:
    def __init__(
        self, computations: dict[str, dict[str, _Instruction]], assumed_trips: int
    ) -> None:
        self._computations, self._assumed_trips = computations, assumed_trips
        self._chains: set[str] = set()

    def collectives(self, name: str, repeats: float) -> Iterator[tuple[str, float]]:
        body = self._computations.get(name, {})
        for op in body.values():
            kind = op.opcode.removesuffix("-start")
            if kind in _KINDS and self._is_new(op):
                taken = sum(
                    sum(_sizes(body[o].shape)) for o in re.findall(r"%([^\s,]+)", op.operands)
                )
                # An asynchronous start lists its operands among its results.
                made = sum(_sizes(op.shape)) - taken * op.opcode.endswith("-start")
                fused = name.startswith("all-reduce-scatter")  # A TPU's form of reduce-scatter.
                size = made if kind == CollectiveKind.ALL_GATHER else taken
                yield CollectiveKind.REDUCE_SCATTER.value if fused else kind, size * repeats
            elif not op.opcode.endswith(("-done", "-update")):
                callees = re.findall(r"%([^\s,}]+)", " ".join(_CALLEES.findall(op.attributes)))
                share = self._trips(op) if op.opcode == "while" else 1 / max(len(callees), 1)
                for callee in callees:
                    yield from self.collectives(callee, repeats * share)

    def _is_new(self, op: _Instruction) -> bool:
        """A TPU prints an overlapped collective again in each fusion that carries it on."""
        chain = re.search(r'chain_id="(\d+)"', op.attributes)
        if chain is None:
            return True
        is_new = chain[1] not in self._chains
        self._chains.add(chain[1])
        return is_new

    def _trips(self, loop: _Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        condition = self._computations[re.findall(r"condition=%([^\s,]+)", loop.attributes)[0]]
        limits = [
            op.operands
            for op in condition.values()
            if op.opcode == "constant" and op.shape.startswith("s32[]")
        ]
        return int(limits[0]) if len(limits) == 1 else self._assumed_trips


def _sizes(shape: str) -> Iterator[float]:
    for bits, dims in _ARRAY.findall(shape):
        yield math.prod(int(size) for size in dims.split(",") if size) * int(bits or 8) / 8
