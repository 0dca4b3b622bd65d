"""The graph that the planner works on: a flat list of ops over numbered values.

Each op has a *rule*, an einsum such as `i j, j k -> i k`. Its letters, called *factors*, are the
ways in which the op can be split across devices.

Control flow is flattened. A loop is an `ENTER` op for each carry, then its condition and body, then
a `STORE` back into each carry that changes, then an `ALIAS` for each result. The branches of a
conditional follow one another, and each ends by storing into the conditional's results.
"""

import enum
import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SHORT_NAMES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


def format_ranges(numbers: Iterable[int]) -> str:
    """Returns `numbers` as text, with consecutive numbers written as ranges: "0-3, 8"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def format_spec(spec: Sequence[Sequence[str]]) -> str:
    """Returns a sharding as text. "[x+y, -]" means that the first dimension is split over the mesh
    axes x and y, and that the second dimension is not split."""
    return f"[{', '.join('+'.join(axes) or '-' for axes in spec)}]"


def format_type(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def short_type(text: str) -> str:
    """Abbreviates the dtype in an array's type, so that "float32[8]" becomes "f32[8]"."""
    return re.sub(r"^[a-z]+(?=\d)", lambda name: _SHORT_NAMES.get(name[0], name[0]), text)


ASSUMED_TRIPS = 10
"""The number of iterations assumed for a loop whose length is not known until it runs."""


class WhileTrips(NamedTuple):
    """How often the user expects loops to run, if their lengths are not known until they do."""

    by_source: tuple[tuple[str, float], ...] = ()
    """Pairs of a loop's "file:line" and its trips. The source "" stands for every other loop."""

    def at(self, source: str) -> float | None:
        """The trips of the loop at `source`, or `None` if the user has not said."""
        given = dict(self.by_source)
        return given.get(source, given.get(""))


Spec = tuple[tuple[str, ...], ...]
"""An array's sharding: for each dimension, the mesh axes that split it, outermost first."""

Pin = tuple[tuple[str, ...] | None, ...]
"""A sharding that the user has fixed, with `None` for each dimension left to the planner."""

Dims = tuple[tuple[int, ...], ...]
"""One array's part of an einsum. Each dimension has a tuple of its letters, as indices into
`Rule.factors`. A dimension has several letters, outermost first, if the op reshapes it."""


class Tensor(NamedTuple):
    """The shape and dtype of a value. The shape is the global one, unless `is_shard` is set."""

    shape: tuple[int, ...]
    dtype: str
    element_bytes: float
    uneven: tuple[int, ...] | None = None
    """The `extents`, if they allow splits into shards of unequal sizes. See `uneven.py`."""
    is_shard: bool = False
    """Whether this is one device's array inside a `shard_map`. It cannot be split further."""
    is_on_host: bool = False
    scratch_of: int | None = None
    """If this array is a kernel's scratch memory, the implementation that needs it, as an index
    into `Op.implementations`. The array takes no memory when another implementation is chosen."""

    @property
    def extents(self) -> tuple[int, ...]:
        """A number for each dimension, usually its size, that the number of shards must divide."""
        return (1,) * len(self.shape) if self.is_shard else self.uneven or self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.element_bytes

    def __str__(self) -> str:
        return format_type(self.dtype, self.shape)


class Role(enum.IntEnum):
    """What happens when one letter of an op's einsum is split across devices."""

    PARALLEL = enum.auto()  # each device computes its own part of the result
    REDUCED = enum.auto()  # each device computes a partial sum of the result
    WHOLE = enum.auto()  # splitting is not allowed


class Factor(NamedTuple):
    """One letter of an op's einsum, such as the `j` of `i j, j k -> i k`."""

    size: int
    role: Role
    halo: int = 0
    """How many rows of the op's first operand each shard must fetch from its neighbours. If
    `is_manual` is set, as for a cumulative sum, it fetches that many from all the other shards."""
    extent: int = 0
    """If this is not 0, the number of shards must divide it, and need not divide `size`. The shards
    may then have unequal sizes. See `uneven.py`."""
    is_manual: bool = False
    """Whether the op must run inside a `shard_map` if this letter of its einsum is split."""


IDLE = -1
"""Stands in for an index into `Rule.factors`, when a mesh axis splits no dimension of an op. The
devices along that axis repeat the same work."""


class Rule(NamedTuple):
    """An einsum that says how an op can be split across devices.

    A matmul's rule is `i j, j k -> i k`. Each letter is a *factor*, which a mesh axis may split.
    """

    factors: tuple[Factor, ...]
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    manual: bool = False
    """Whether the op must run in a `shard_map` when split, since XLA would gather its operands."""
    conflicts: tuple[tuple[int, int], ...] = ()
    """Pairs of indices into `factors`. XLA computes a wrong result if both factors of a pair are
    split. The pair `(i, IDLE)` means that factor `i` may be split only if the op is split over
    every mesh axis."""

    def dot_roles(self, position: int) -> tuple[str, ...]:
        """Returns a label for each dimension of the matmul's operand at `position`. The labels are
        "summed" (contracted), "batch" and "free"."""
        other = self.operands[1 - position]
        return tuple(
            "free" if dim not in other else "batch" if dim in self.results[0] else "summed"
            for dim in self.operands[position]
        )

    def is_manual_under(self, specs: Iterable[Spec]) -> bool:
        """Whether the op must run inside a `shard_map` if its operands and results have `specs`."""
        return any(
            self.manual or any(self.factors[factor].is_manual for factor in dim)
            for dims, spec in zip(self.operands + self.results, specs)
            for dim, axes in zip(dims, spec)
            if axes
        )

    def whole(self) -> "Rule":
        """Returns a copy of this rule in which no dimension may be split."""
        return Rule(tuple(Factor(f.size, Role.WHOLE) for f in self.factors), *self[1:3])

    def without_partial_sums(self) -> "Rule":
        """Returns a copy of this rule in which contracted dimensions may not be split."""
        factors = (
            f._replace(role=Role.WHOLE) if f.role is Role.REDUCED else f for f in self.factors
        )
        return self._replace(factors=tuple(factors))

    def __str__(self) -> str:
        """Returns the einsum as text. A dimension that cannot be split is written `_`, and one that
        is made of two factors is written `(i j)`."""
        names: dict[int, str] = {}

        def name(factor: int) -> str:
            if self.factors[factor].role is Role.WHOLE:
                return "_"
            count = len(names)
            return names.setdefault(factor, "ijklmnopqrstuvwxyz"[count : count + 1] or f"z{count}")

        def dimension(factors: tuple[int, ...]) -> str:
            text = " ".join(map(name, factors))
            return f"({text})" if len(factors) > 1 else text or "_"

        sides = self.operands, self.results
        arrays = (", ".join(" ".join(map(dimension, dims)) for dims in side) for side in sides)
        return " -> ".join(arrays).strip()

    @classmethod
    @functools.lru_cache(maxsize=4096)  # Most ops are elementwise, and of few types.
    def elementwise(cls, operands: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> "Rule":
        shape = (*results, *operands)[0].shape
        dims = tuple((factor,) for factor in range(len(shape)))
        return cls(
            tuple(Factor(size, Role.PARALLEL) for size in shape),
            tuple(dims if tensor.shape else () for tensor in operands),
            (dims,) * len(results),
        )

    @classmethod
    def replicated(cls, operands: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> "Rule":
        return cls(
            (),
            tuple(((),) * len(tensor.shape) for tensor in operands),
            tuple(((),) * len(tensor.shape) for tensor in results),
        )


class Kind(enum.IntEnum):
    """A family of ops that behave alike in how they fuse, and in the time and memory they take."""

    ARGUMENT = enum.auto()  # has the sharding of its operand, if it has one
    CONSTANT = enum.auto()  # can be made in any sharding at no cost: a splat, an iota
    LITERAL = enum.auto()  # a table stored in the program
    ELEMENTWISE = enum.auto()
    BROADCAST = enum.auto()
    VIEW = enum.auto()  # reindexes its operand: reshape, transpose, slice
    COPY = enum.auto()  # moves elements about: concatenate, pad, gather
    UPDATE = enum.auto()  # writes into its first operand: update slice, scatter
    REDUCE = enum.auto()
    MATMUL = enum.auto()  # dot and convolution
    UNFUSED = enum.auto()  # fuses with nothing: sort, FFT, custom calls
    PIN = enum.auto()  # the user's sharding constraint
    ALIAS = enum.auto()  # a new name for a stored value: a barrier, a loop's result, a shard
    ENTER = enum.auto()  # starts a loop's carry from its operand
    SLOT = enum.auto()  # an empty buffer for later stores
    STORE = enum.auto()  # copies its first operand into its second
    RESULT = enum.auto()  # returns its first operand, sharded as its second if it has one


class Trait(enum.Flag):
    """A property of an op that affects its cost. The cost model tests traits, not ops' names."""

    NONE = 0
    DOT = enum.auto()  # a matmul that is no convolution, so `Rule.dot_roles` applies
    FFT = enum.auto()
    SORT = enum.auto()  # sorts its operands, of which the first is a key
    TOP_K = enum.auto()  # returns the largest elements of each row, and their indices
    CAST = enum.auto()  # changes only the dtype
    RESHAPE = enum.auto()  # keeps the elements in their order
    TRANSPOSE = enum.auto()  # permutes the dimensions
    KEEPS_MEMORY_ORDER = enum.auto()  # its result has its operand's layout in memory
    PICKS = enum.auto()  # reads only the elements that it returns
    INDEXED = enum.auto()  # a gather or a scatter: after its arrays comes an index for each window
    READS_SLICE = enum.auto()  # reads at a run-time offset, as a scan reads one layer of a stack
    WRITES_SLICE = enum.auto()  # writes its second operand at a run-time offset
    SHIFTS = enum.auto()  # adds or drops rows at the ends of a dimension
    STENCIL = enum.auto()  # shifts by so few rows that the dimension can stay split
    JOINS = enum.auto()  # concatenates its operands
    ALLOWS_UNEVEN = enum.auto()  # it runs in place on shards of unequal sizes
    FILLS_SHARDS = enum.auto()  # pads uneven shards to equal sizes for a kernel, or undoes that
    EPILOGUE = enum.auto()  # a reduction that can run inside the fusion that makes its operand
    SHARDS = enum.auto()  # leads into a `shard_map`, or out of one
    KERNEL = enum.auto()  # opaque, and its FLOPs run on the matrix unit
    RAGGED = enum.auto()  # a kernel that is a `ragged_dot`: its third operand has the groups' sizes
    BARRIER = enum.auto()  # waits for the other operands of its `optimization_barrier`
    TO_HOST = enum.auto()  # sends its operand to host memory

    def __contains__(self, other: "Trait") -> bool:
        # This is asked of every op many times, and `enum.Flag`'s version is several times as slow.
        return self._value_ & other._value_ == other._value_


class Exchange(NamedTuple):
    """Describes a collective inside a `shard_map`: its kind, and the mesh axes it runs over."""

    kind: str
    axes: tuple[str, ...]
    hiding_flops: float = 0
    """The FLOPs, over all devices, that are known to run while the collective is under way."""


class CallWithRule(NamedTuple):
    """Identifies a call of a function that has a `sharding_rule`. Equal calls are split alike."""

    key: str
    """A string made of the function's name, its arguments' types and its sharding rule."""
    names: tuple[str, ...]
    """The dimension names in the sharding rule, and then a name for each enclosing `vmap`."""


class Transfer(NamedTuple):
    """A collective that a kernel's implementation runs on one of its operands or results."""

    kind: str
    """The collective's name, such as "all-to-all". Here "collective-permute" means a full turn of a
    ring: a series of `ppermute`s that takes each shard to every other device."""
    along: str
    """A dimension's name in the kernel's `Signature`. The collective runs over the mesh axes that
    split this dimension. It costs nothing if the dimension is not split."""
    array: int
    """The array that is sent, as an index into the kernel's `[*operands, *results]`."""
    slowdown: float = 1
    """The collective's time, as a multiple of the network's time for the array's shard."""
    rows: int = 0
    """If this is not 0, a "collective-permute" is no ring. Each device sends only this many rows,
    to its neighbours."""
    hiding_flops: float = 0
    """The FLOPs, over all devices, that the kernel runs while the collective is under way."""


class Padding(NamedTuple):
    """Says that a kernel's implementation may split a dimension that the devices do not divide. The
    operands are then padded with zeros at the end, and the results are cut back."""

    along: str
    """The dimension's name in the kernel's `Signature`."""
    multiple: int = 1
    """If the dimension is split, each shard is padded to a multiple of this many rows."""
    least: int = 0
    """The least that a shard may have of the dimension's entry in `Implementation.extents`."""
    overlap: int = 0
    """If the dimension is split, each shard works on this much more, in the same units."""


class ImplementationCost(NamedTuple):
    """All that the planner needs in order to price one implementation of a kernel."""

    rule: Rule
    names: tuple[str, ...]
    """For each entry of `rule.factors`, its name in the kernel's `Signature`."""
    flops: float
    scratch_bytes: int
    transfers: tuple[Transfer, ...]
    paddings: tuple[Padding, ...] = ()


class Multiplier(NamedTuple):
    """How the hardware runs a matmul: as `passes` matmuls in the number format `format`. For
    example, a complex matmul takes four real ones."""

    format: str = "bfloat16"
    passes: int = 1


class Phase(enum.StrEnum):
    """The part of a step that an op belongs to."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    RECOMPUTATION = enum.auto()  # forward ops that the backward pass runs again
    UPDATE = enum.auto()  # what follows a gradient and is not differentiated, such as an optimizer


class Op(NamedTuple):
    """One operation of a graph. Its operands and results are indices into `Graph.tensors`."""

    name: str
    kind: Kind
    operands: tuple[int, ...]
    results: tuple[int, ...]
    rule: Rule
    source: str
    """The file and line of the user's code that the op comes from."""
    repeats: float
    """How many times the op runs in one call of the function. For an op in a branch of a
    conditional, this is the expected number."""
    pin: Pin | None = None
    flops: float = 0.0
    """The FLOPs of one run, summed over all devices."""
    traits: Trait = Trait.NONE
    shards: int = 1
    """For an op inside a `shard_map`, the number of different shards that it runs on."""
    exchange: Exchange | None = None
    call: CallWithRule | None = None
    advice: str = ""
    """What to tell the user if several devices repeat the op's work."""
    multiplier: Multiplier = Multiplier()
    """The number format that a matmul or a kernel multiplies in."""
    implementations: tuple[ImplementationCost, ...] = ()
    """If the op stands for a `Kernel`, the implementations that the planner chooses among. The op's
    own `rule` and `flops` are those of the first implementation."""
    phase: Phase | None = None
    """The op's phase, or `None` if the op is outside any derivative. See `Graph.phases`."""

    @property
    def flops_by_implementation(self) -> tuple[float, ...]:
        """The FLOPs of each of `implementations`, or just `(flops,)` if the op has none."""
        return self.flops, *(each.flops for each in self.implementations[1:])

    @property
    def uses_matrix_unit(self) -> bool:
        return self.kind is Kind.MATMUL or Trait.KERNEL in self.traits

    @property
    def matrix_flops(self) -> float:
        return self.flops if self.uses_matrix_unit else 0.0

    @property
    def reads(self) -> tuple[int, ...]:
        """The operands whose data the op reads. An operand is left out if the op only writes into
        it, or only copies its sharding."""
        if self.kind is Kind.ARGUMENT:
            return ()
        return self.operands[:1] if self.kind in (Kind.STORE, Kind.RESULT) else self.operands


class Region(NamedTuple):
    """A loop or a branch, made of the ops `start:stop`. They run `trips` times whenever the region
    is reached. If a conditional has n branches, each has `trips` of 1/n."""

    start: int
    stop: int
    trips: float


class Argument(NamedTuple):
    path: str
    value: int
    donated: bool
    copies: float = 1
    """How many arrays of this argument's size are in memory at once. Under pipeline parallelism,
    one argument stands for the arrays of many layers or microbatches."""


class Structure(NamedTuple):
    """A hash of a graph that stays the same when only the values of its constants change."""

    digest: str
    twins: tuple[int, ...]
    """A flat list of pairs of op indices. The two ops of a pair differ only in the values of
    constants. The second is the earliest op in the graph that is like the first in this way."""


NO_STRUCTURE = Structure("", ())
"""The `Structure` of a graph that was not read from StableHLO, or of a plan saved without one."""


@dataclass(frozen=True)
class Graph:
    """A function as a flat list of ops, in the order in which they run."""

    ops: tuple[Op, ...]
    tensors: tuple[Tensor, ...]
    """The type of each value."""
    regions: tuple[Region, ...]
    arguments: tuple[Argument, ...]
    results: tuple[int, ...]
    """For each array that the function returns, the index of its `RESULT` op."""
    notes: tuple[str, ...]
    """Remarks for the user about anything that could not be modelled exactly."""
    fingerprint: str
    """A hash of the ops and their types. A plan stores this hash to recognize its own graph."""
    is_stand_in: bool = False
    """Whether the function was lowered for the local machine instead of the target machine. That
    happens if the target is not attached and JAX cannot lower the function without it."""
    has_guesses: bool = False
    """Whether the cost of some kernel or `shard_map` is a guess. `notes` says which."""
    equations: tuple[tuple[int, ...], ...] = ()
    """For each op, the numbers of the jaxpr equation that it comes from and of the equations around
    that one, outermost first. This is empty unless `Program.is_numbered` is set."""
    structure: Structure = NO_STRUCTURE

    def users(self) -> list[list[int]]:
        """Returns, for each value, the indices of the ops that have it as an operand. An op that
        uses the value twice is listed twice."""
        users: list[list[int]] = [[] for _ in self.tensors]
        for index, op in enumerate(self.ops):
            for value in op.operands:
                users[value].append(index)
        return users

    def innermost_regions(self) -> list[int]:
        """Returns, for each op, a number that identifies the innermost loop or branch around it.
        The number is 0 for an op at the top level."""
        numbers = [0] * len(self.ops)
        for number, region in enumerate(reversed(self.regions), 1):  # outer ones first
            numbers[region.start : region.stop] = [number] * (region.stop - region.start)
        return numbers

    def phases(self) -> list[Phase]:
        """Returns the phase of each op. An op outside any derivative is in the forward pass if it
        runs before the first backward op, and otherwise in the update."""
        phases, outside = [], Phase.FORWARD
        for op in self.ops:
            outside = Phase.UPDATE if op.phase is Phase.BACKWARD else outside
            phases.append(op.phase or outside)
        return phases

    def overwritten(self) -> set[int]:
        """Returns the values that `Kind.STORE` ops write: loop carries and branch results."""
        return {op.operands[1] for op in self.ops if op.kind is Kind.STORE}

    @property
    def has_placeholders(self) -> bool:
        """Whether placeholders stand for the calls that have a `sharding_rule`."""
        return any(op.call for op in self.ops)

    def producers(self) -> list[int]:
        """Returns, for each value, the index of the op that defines it."""
        return [index for index, op in enumerate(self.ops) for _ in op.results]
