"""A `Stage`, which is the part of a plan that runs on one mesh, and the arrays that it holds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jax.sharding import AbstractMesh, PartitionSpec

from jaxshard._machine.topology import LogicalMesh
from jaxshard._program.annotations import Annotations
from jaxshard._program.graph import Spec, format_type
from jaxshard._program.specs import AnyMesh, partition_spec
from jaxshard._sharding.spans import Collective, Computation
from jaxshard._units import format_bytes


@dataclass(frozen=True, kw_only=True)
class PlannedArray:
    """An argument, a result or a temporary, with the sharding that the plan gives it.

    Attributes:
        path: The array's place in the arguments or results, such as "params.layers.wq". For a
            temporary, the op that makes it.
        layout: The sharding: for each dimension, the mesh axes that split it, major first.
        bytes_per_device: The size of one shard, with the padding that the device adds.
        is_on_host: Whether the array is kept in host memory.
        is_padded: Whether this is an argument or a result that `layout` does not divide, and so is
            a `PaddedArray`.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    layout: Spec
    bytes_per_device: int
    is_on_host: bool = False
    is_padded: bool = False

    @property
    def spec(self) -> PartitionSpec:
        """The array's sharding, as a `PartitionSpec`."""
        return partition_spec(self.layout)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """The part of a plan that runs on one mesh: the whole function, or a stage of a pipeline.

    Times are modelled, and bytes are per device.

    Attributes:
        arguments: The arrays of the arguments that this stage holds, in the order of
            `jax.tree.leaves`. One layer of a `StagedArray` has a path such as "params.w[3]".
        results: The arrays of the result that this stage holds, in the same form.
        collectives: The collectives that the stage runs, the costliest first.
        step_seconds: The compute time, plus the communication that compute does not hide.
        computations: `compute_seconds` by source line and phase, the longest first.
        matmul_flops: The FLOPs in one call, over all the stage's devices, recomputation included.
        host_bytes: The peak of host memory, for each device.
        memory_curve: The peak bytes in use during each of up to 120 intervals of one call.
        largest_buffers: The largest arrays that are live at the peak.
        parallelism: What each axis of the mesh does, such as "FSDP" or "tensor parallel".
        network_axes: The axes of the mesh that cross the slow network between nodes or slices.
        notes: What the planner had to assume, and what it had to replicate.
    """

    arguments: tuple[PlannedArray, ...]
    results: tuple[PlannedArray, ...]
    collectives: tuple[Collective, ...]
    step_seconds: float
    compute_seconds: float
    peak_bytes: int
    largest_buffers: tuple[PlannedArray, ...]
    notes: tuple[str, ...]
    computations: tuple[Computation, ...] = ()
    matmul_flops: float = 0.0
    host_bytes: int = 0
    memory_curve: tuple[int, ...] = ()
    parallelism: tuple[str, ...] = ()
    network_axes: tuple[str, ...] = ()
    _mesh: LogicalMesh = field(repr=False)
    _annotations: Annotations | None = field(default=None, repr=False)
    """The sharding constraints to insert. This is `None` in a pipeline, where each of the stage's
    programs has its own constraints."""
    _bound_mesh: AnyMesh | None = field(default=None, repr=False, compare=False)

    @property
    def _argument_bytes(self) -> int:
        return sum(array.bytes_per_device for array in self.arguments if not array.is_on_host)

    @property
    def _strategy(self) -> str:
        ways = defaultdict[str, int](lambda: 1)
        for words, size in zip(self.parallelism, self._mesh.sizes):
            ways[words] *= size
        parts = [f"{words} over {count}" for words, count in ways.items() if count > 1]
        return "one device" if self._mesh.device_count == 1 else ", ".join(parts)

    @property
    def mesh(self) -> AnyMesh:
        """The stage's mesh. It is an `AbstractMesh` if the machine is not present, or if the plan
        has just been loaded from a file."""
        return self._bound_mesh or AbstractMesh(self._mesh.sizes, self._mesh.names)


def indivisible(mesh: LogicalMesh, arrays: Sequence[PlannedArray], least: float) -> list[str]:
    """Returns a note for each argument that is replicated because the mesh does not divide its
    shape. Pass only arguments, since a temporary's size may be none that the user can change.

    Arrays that take fewer than `least` bytes on a device are ignored.
    """
    sizes = dict(zip(mesh.names, mesh.sizes))
    notes: dict[str, str] = {}
    for array in arrays:
        used = {name for axes in array.layout for name in axes}
        copies = math.prod(size for name, size in sizes.items() if name not in used)
        if copies == 1 or not array.shape or array.bytes_per_device < least:
            continue
        length = max(array.shape)
        ways = copies * math.prod(sizes[name] for name in array.layout[array.shape.index(length)])
        if length % ways and math.prod(array.shape) % mesh.device_count:
            notes.setdefault(
                array.path,
                f"{array.path}, {format_type(array.dtype, array.shape)}, is held in {copies} "
                f"copies: {format_bytes(array.bytes_per_device)} on each device, where a split "
                f"would take {format_bytes(array.bytes_per_device / copies)}. {length} does not "
                f"divide by {ways}; {math.ceil(length / ways) * ways} would.",
            )
    return list(notes.values())


def padded_note(arrays: Sequence[PlannedArray]) -> list[str]:
    """Returns a note that names the `PaddedArray`s among a plan's arguments, if there are any."""
    paths = [array.path for array in arrays if array.is_padded]
    if not paths:
        return []
    others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return [
        f"the devices do not divide {paths[0]}{others}, so each is held and returned as a "
        "PaddedArray. jaxshard.join_stages makes it whole, and pad_state=False prevents it"
    ]
