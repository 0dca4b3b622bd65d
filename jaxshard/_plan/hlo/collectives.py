"""The collectives of a compiled program."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from jaxshard._machine.network import CollectiveKind, Network
from jaxshard._program.compat import is_of_backward_pass
from jaxshard._program.notation import format_type

from .module import HloInstruction, HloModule
from .replica_groups import axes_of

_KINDS = {kind.value for kind in CollectiveKind}


@dataclass(frozen=True, kw_only=True)
class CompiledCollective:
    """A collective that the compiler emitted. A combined one is listed once for each operand.

    Attributes:
        kind: Such as "all-reduce", as in `Collective`.
        axes: The mesh axes that it runs over.
        bytes: The larger of its operand and its result, on one device.
        count: How often it runs in one call.
        seconds: The modelled time of one run, whether or not compute hides it.
        source: The file and line that need it.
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
    """Yields the collectives that `module` runs. `network` spans all axes of `mesh`, in order."""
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
        # An asynchronous start lists its operands among its results.
        made = sum(array.bytes for array in op.arrays) - taken * op.opcode.endswith("-start")
        scale = made / taken if kind is CollectiveKind.ALL_GATHER else 1
        if kind is CollectiveKind.ALL_TO_ALL:  # On a CPU, it has an operand for each peer.
            scale, operands = len(operands), operands[:1]
        for operand in operands:
            array, own = operand.arrays[0], (op, operand) if len(operands) == 1 else (operand, op)
            share = array.bytes * (scale if kind is CollectiveKind.ALL_TO_ALL else 1) / taken
            yield CompiledCollective(
                kind=kind.value,
                axes=tuple(names[axis] for axis in axes),
                bytes=round(array.bytes * scale),
                count=count,
                seconds=network.seconds(kind, axes, taken) * share,
                source=module.source(own, body),
                array=format_type(array.dtype, array.shape),
                is_backward=is_of_backward_pass(own[0].operation or own[1].operation),
            )


def communicates_in_open_loop(module: HloModule) -> bool:
    """Whether there is a collective in any loop whose trip count XLA does not know."""
    ops = (op for body in module.computations.values() for op in body.values())
    loops = (op for op in ops if op.opcode == "while" and "known_trip_count" not in op.attributes)
    parts = (name for loop in loops for name in loop.callees)
    inside = (op for name in parts for op, _, _ in _executed(module, name, 1))
    return any(op.opcode.removesuffix("-start") in _KINDS for op in inside)


def _executed(
    module: HloModule, name: str, count: float
) -> Iterator[tuple[HloInstruction, str, float]]:
    """Each instruction, with its computation and how often it runs."""
    for op in module.computations.get(name, {}).values():
        yield op, name, count
        if not op.opcode.endswith(("-done", "-update")) and (callees := op.callees):
            share = module.trips(op) if op.opcode == "while" else 1 / len(callees)
            for callee in callees:
                yield from _executed(module, callee, count * share)
