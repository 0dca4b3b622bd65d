"""Reads a StableHLO module, whose calls have been inlined, into the planner's `Graph`."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jaxshard._jaxpr.compat import (
    PLACEMENT,
    is_callback,
    is_differentiated,
    is_of_backward_pass,
    is_recomputed,
    places_on_host,
)
from jaxshard._jaxpr.scopes import Mark, located, op_name, source_line

from ..graph import (
    ASSUMED_TRIPS,
    Argument,
    CallWithRule,
    Graph,
    Kind,
    Op,
    Phase,
    Pin,
    Region,
    Rule,
    Tensor,
    Trait,
    WhileTrips,
)
from ..kernels.kernel import TARGET, Implementation, Kernel
from ..ops import HANDLERS, MlirOp, NoRule, handler_of
from ..ops.dot import multiplier_of
from ..ops.handler import Handler, decode_rule
from ..program import Leaf, Program
from ..specs import decode_type
from .normalize import callee_of
from .regions import as_kernel, exchange_of, stated_flops, trip_count, with_marked_flops
from .validate import fingerprint, structure

_KERNEL_OPS = ("stablehlo.custom_call", "chlo.ragged_dot")
_RAGGED_DOTS = ("ragged_dot", "chlo.ragged_dot")  # a placeholder, and the op itself


class Site(NamedTuple):
    """The MLIR op that an op of the `Graph` was read from. Operand `i` of the graph's op is operand
    `offset + i` of the MLIR op."""

    op: ir.Operation
    offset: int = 0


class _Origin(NamedTuple):
    """Where in the user's function an op comes from. See the same fields of `Op`."""

    source: str
    phase: Phase | None


def read(main: ir.Operation, program: Program) -> tuple[Graph, list[Site | None]]:
    """Returns two things: the graph of the function `main`, and the `Site` of each op in the
    module. The site is `None` for an op whose operands cannot be given sharding constraints."""
    reader = _Reader(mesh_of(main.parent), program.while_trips)
    return reader.read_main(main, program), reader.sites


class _Reader:
    def __init__(self, mesh: dict[str, int], while_trips: WhileTrips) -> None:
        self.mesh, self.while_trips = mesh, while_trips
        self.ops: list[Op] = []
        self.sites: list[Site | None] = []
        self.tensors: list[Tensor] = []
        self.regions: list[Region] = []
        self.notes: dict[str, None] = {}
        self.values: dict[ir.Value, int] = {}
        self.details: dict[int, list[str]] = defaultdict(list)
        self.repeats = 1.0
        self.in_manual_region = False
        self.shards = 1
        self.has_guesses = False
        # MLIR interns types, attributes and locations, so each is decoded once.
        self._types: dict[ir.Type, Tensor] = {}
        self._origins: dict[tuple[ir.Attribute, ir.Attribute | None], _Origin] = {}
        self._decode_shardy = functools.cache(decode_rule)
        self._rules: dict[tuple, Rule] = {}

    def read_main(self, main: ir.Operation, program: Program) -> Graph:
        body = main.regions[0].blocks[0]
        parameters = list(body.arguments)
        # JAX puts tokens and hoisted constants before the function's own arguments and results.
        extra = len(parameters) - len(program.arguments)
        for parameter in parameters[:extra]:
            self._define_as(Kind.LITERAL, parameter, None)
        arguments = []
        for parameter, leaf in zip(parameters[extra:], program.arguments, strict=True):
            pin = _physical_pin(leaf, self._tensor(parameter), program)
            value = self._define_as(Kind.ARGUMENT, parameter, None, pin)
            arguments.append(Argument(leaf.path, value, leaf.donated))

        terminator = self._read_block(body)
        returned = self._operands(terminator)
        extra = len(returned) - len(program.results)
        first_result = len(self.ops)
        for position, (value, leaf) in enumerate(zip(returned[extra:], program.results)):
            site = Site(terminator, extra + position)
            carried = program.carried.get(position)
            if carried is not None and program.arguments[carried].unreduced == leaf.unreduced:
                self._add_structural(Kind.RESULT, (value, arguments[carried].value), site)
            else:
                pin = _physical_pin(leaf, self.tensors[value], program)
                self._add_structural(Kind.RESULT, (value,), site, pin)
        return Graph(
            tuple(self.ops),
            tuple(self.tensors),
            tuple(self.regions),
            tuple(arguments),
            tuple(range(first_result, len(self.ops))),
            tuple(self.notes),
            fingerprint(self.ops, self.tensors, self.details),
            has_guesses=self.has_guesses,
            structure=structure(self.ops, self.tensors, self.details),
        )

    def _read_block(self, block: ir.Block) -> ir.Operation:
        """Adds every op of `block` to the graph except its terminator. Returns the terminator."""
        *ops, terminator = (op.operation for op in block.operations)
        for op in ops:
            _STRUCTURAL_OPS.get(op.name, _Reader._read_op)(self, op)
        return terminator

    def _read_op(self, op: ir.Operation) -> None:
        name, handler = handler_of(op)
        operands = self._operands(op)
        results = tuple([self._define(result) for result in op.results])
        typed = MlirOp(op, self._types_of(operands), self._types_of(results), self._decode_shardy)
        is_table = name == "stablehlo.constant" and typed.results[0].shape and not _is_splat(op)
        for key in handler.attributes:
            self.details[len(self.ops)].append(str(op.attributes[key]))
        source, phase = self._origin(op)
        try:
            rule = self._restricted(handler.rule(typed), handler, typed)
        except NoRule:
            rule = Rule.replicated(typed.operands, typed.results)
            is_whole = self.in_manual_region or Mark.FLOPS.values(op_name(op.location))
            if not is_whole and any(tensor.shape for tensor in typed.operands + typed.results):
                unknown = located(name, source)
                self.notes[f"{unknown} has no sharding rule, and is replicated"] = None
        read = Op(
            name.removeprefix("stablehlo."),
            Kind.LITERAL if is_table else handler.kind,
            operands,
            results,
            rule,
            source,
            self.repeats,
            flops=handler.flops(typed, rule) if results else 0.0,
            traits=handler.traits,
            phase=phase,
        )
        if self.in_manual_region:
            read = read._replace(exchange=exchange_of(name, op, self.mesh, self.shards))
        if op.name in _KERNEL_OPS or read.kind is Kind.MATMUL:
            read = self._with_kernel_facts(read, handler, typed)
            read = read._replace(multiplier=multiplier_of(op, _multiplied(read, typed.operands)))
        if is_callback(name):
            callback = located("the callback", source)
            self.notes[f"the time and memory of {callback} are unknown, and not counted"] = None
        if name == PLACEMENT and places_on_host(op):
            read = read._replace(traits=Trait.TO_HOST)
        if Trait.SHIFTS in read.traits and Mark.PADDING.values(op_name(op.location)):
            read = read._replace(traits=read.traits | Trait.FILLS_SHARDS)
        self._add(read, Site(op))

    def _with_kernel_facts(self, read: Op, handler: Handler, typed: MlirOp) -> Op:
        """Returns a copy of the op `read` with its costs filled in. They come from its `Kernel`, or
        from the `Mark`s in its name stack. Adds a note to the graph if the costs are a guess."""
        op = typed.mlir
        name = op_name(op.location)
        is_guess = bool(Mark.GUESS.values(name))
        if read.name == TARGET:
            kernel = Kernel.read(op)
            costs = tuple(
                cost._replace(rule=self._restricted(cost.rule, handler, typed))
                for cost in map(Implementation.cost, kernel.implementations)
            )
            call = CallWithRule(kernel.key, costs[0].names) if kernel.key else None
            read = read._replace(
                name=kernel.name, call=call, advice=kernel.advice, implementations=costs
            )
            is_guess = kernel.is_guess
            # The fingerprint leaves out later implementations, so adding one voids no saved plan.
            self.details[len(self.ops)].append(str(kernel.implementations[0].signature))
        is_stated = bool(Mark.SCALE.values(name))
        read = with_marked_flops(read, name, op.name in _KERNEL_OPS)
        if read.name in _RAGGED_DOTS and read.call is None:
            read = read._replace(traits=read.traits | Trait.RAGGED)
        is_known = read.kind is Kind.MATMUL or Trait.KERNEL in read.traits or read.name in HANDLERS
        is_opaque = self.in_manual_region and not (is_known or read.exchange) and read.flops > 0
        if not is_stated and (is_opaque or (is_guess and Trait.KERNEL in read.traits)):
            self._guess(
                f"the FLOPs of {located(read.name, read.source)} are a guess. State them with "
                "sharding_rule(..., flops=), or a Pallas kernel's cost_estimate="
            )
        self.notes |= {located(note, read.source): None for note in Mark.NOTE.values(name)}
        return read

    def _guess(self, note: str) -> None:
        self.notes[note] = None
        self.has_guesses = True

    def _restricted(self, rule: Rule, handler: Handler, op: MlirOp) -> Rule:
        """Returns `rule` without the splits that `op` cannot use.

        Inside a `shard_map`, nothing may be split. A matmul or a kernel with a float8 or float4
        result may not split a contracted dimension. Ops with equal rules and types share one `Rule`
        object, because later stages cache by a rule's identity.
        """
        if not isinstance(rule, Rule):
            name = handler.rule.__name__
            raise TypeError(f"{name} returned {rule!r}. Return op.einsum(...) instead.")
        if self.in_manual_region:
            rule = rule.whole()
        elif handler.kind is Kind.MATMUL or Trait.KERNEL in handler.traits:
            # A product is rounded once. In float8, each device's share would be rounded alone.
            is_float8 = any(x.dtype.startswith(("float4", "float8")) for x in op.results)
            rule = rule.without_partial_sums() if is_float8 else rule
        return self._rules.setdefault((rule, op.operands, op.results), rule)

    def _read_constraint(self, op: ir.Operation) -> None:
        pin = None if self.in_manual_region else _pin(op.attributes["sharding"])
        self._define_as(Kind.PIN, op.result, Site(op), pin)

    def _read_barrier(self, op: ir.Operation) -> None:
        for position, result in enumerate(op.results):
            self._define_as(Kind.ALIAS, result, Site(op, position))
            self.ops[-1] = self.ops[-1]._replace(traits=Trait.BARRIER)
        if flops := stated_flops(op):
            self.ops[-1] = as_kernel(self.ops[-1], flops * self.shards)

    def _read_call(self, op: ir.Operation) -> None:
        """Reads a call that could not be inlined, such as one that runs on the host. The callee's
        ops can be sharded for this call alone, since `inline_calls` gave each call its own copy."""
        body = callee_of(op).regions[0].blocks[0]
        for position, parameter in enumerate(body.arguments):
            self._define_as(Kind.ALIAS, parameter, Site(op, position))
        terminator = self._read_block(body)
        for position, result in enumerate(op.results):
            self._define_as(Kind.ALIAS, result, Site(terminator, position))

    def _read_while(self, op: ir.Operation) -> None:
        condition, body = (region.blocks[0] for region in op.regions)
        carries = []
        for position, parameter in enumerate(body.arguments):
            carries.append(self._define_as(Kind.ENTER, parameter, Site(op, position)))
            self.values[condition.arguments[position]] = carries[-1]
        known = trip_count(op)
        trips = self.while_trips.at(self._source(op)) if known is None else known
        if trips is None:
            trips = ASSUMED_TRIPS
            loop = located("the loop", self._source(op))
            self.notes[f"{loop} is assumed to run {trips} times. Set while_trips= if not"] = None
            self.has_guesses |= self.in_manual_region
        self._read_region([condition, body], trips, carries)
        source = self._source(op)
        for carry, result in zip(carries, op.results):
            self._add_structural(
                Kind.ALIAS, (carry,), None, results=(self._define(result),), source=source
            )

    def _read_conditional(self, op: ir.Operation) -> None:
        slots = [self._define_as(Kind.SLOT, result, None) for result in op.results]
        for branch in op.regions:
            self._read_region([branch.blocks[0]], 1 / len(op.regions), slots)

    def _read_region(self, blocks: list[ir.Block], trips: float, targets: Sequence[int]) -> None:
        """Reads a loop or a branch that runs `trips` times. Then adds ops that store the results of
        the last of `blocks` into the values numbered `targets`."""
        start, outer_repeats = len(self.ops), self.repeats
        self.repeats *= trips
        for block in blocks:
            terminator = self._read_block(block)
        for position, (value, target) in enumerate(zip(self._operands(terminator), targets)):
            if value != target:
                self._add_structural(Kind.STORE, (value, target), Site(terminator, position))
        self.repeats = outer_repeats
        self.regions.append(Region(start, len(self.ops), trips))

    def _read_manual(self, op: ir.Operation) -> None:
        """Reads a `shard_map`. Its operands and results have fixed shardings. Each shares its
        memory with the matching shard inside the `shard_map`."""
        in_pins, out_pins = (
            [_pin(sharding, closed=True) for sharding in _shardings(op.attributes[side])]
            for side in ("in_shardings", "out_shardings")
        )
        body, source = op.regions[0].blocks[0], self._source(op)
        outside = self.in_manual_region, self.shards
        used = {name for pin in in_pins + out_pins for axes in pin for name in axes or ()}
        manual = {str(axis) for axis in sdy.ManualAxesAttr(op.attributes["manual_axes"])}
        has_auto_axes = any(self.mesh[name] > 1 for name in self.mesh.keys() - manual)
        if has_auto_axes and not self.in_manual_region:
            self._guess(
                f"{located('the shard_map', source)} leaves some axes to the compiler, and is "
                "costed as if they split nothing inside it"
            )
        inside = True, self.shards * math.prod(self.mesh[name] for name in used & manual)

        for position, (parameter, pin) in enumerate(zip(body.arguments, in_pins)):
            self.in_manual_region, self.shards = inside
            shard = self._define(parameter)
            self.in_manual_region, self.shards = outside
            whole = self.values[op.operands[position]]
            self._add_boundary((whole,), (shard,), pin, source, Site(op, position))
        self.in_manual_region, self.shards = inside
        returned = self._operands(self._read_block(body))
        self.in_manual_region, self.shards = outside
        for shard, result, pin in zip(returned, op.results, out_pins):
            self._add_boundary((shard,), (self._define(result),), pin, source, None)

    def _add_boundary(
        self, operand: tuple[int], result: tuple[int], pin: Pin, source: str, site: Site | None
    ) -> None:
        """Adds an op at the edge of a `shard_map`. On the way in, the op turns a whole array into a
        shard. On the way out, it turns a shard into a whole array."""
        sides = self._types_of(operand), self._types_of(result)
        op = Op(
            "shard_map", Kind.ALIAS, operand, result, Rule.replicated(*sides), source, self.repeats
        )
        if not self.in_manual_region:  # One `shard_map` inside another has nothing left to pin.
            whole = Rule.elementwise((), tuple(t for side in sides for t in side if not t.is_shard))
            if site:
                rule = whole._replace(operands=whole.results, results=op.rule.results)
            else:
                rule = whole._replace(operands=op.rule.operands)
            op = op._replace(rule=rule, pin=pin)
        self._add(op._replace(traits=Trait.SHARDS), site)

    def _define_as(
        self, kind: Kind, result: ir.Value, site: Site | None, pin: Pin | None = None
    ) -> int:
        """Adds an op of `kind` that defines `result` without computing anything. Returns the new
        value's number. The op takes the operand at `site`, unless `site` is `None`."""
        operands = (self.values[site.op.operands[site.offset]],) if site else ()
        value = self._define(result)
        self._add_structural(kind, operands, site, pin, (value,))
        return value

    def _add_structural(
        self,
        kind: Kind,
        operands: tuple[int, ...],
        site: Site | None,
        pin: Pin | None = None,
        results: tuple[int, ...] = (),
        source: str = "",
    ) -> None:
        """Adds an op that computes nothing, such as a sharding constraint or a store to a carry."""
        rule = Rule.elementwise(self._types_of(operands), self._types_of(results))
        rule = rule.whole() if self.in_manual_region else rule
        source, phase = self._origin(site.op) if site else (source, None)
        op = Op(kind.name.lower(), kind, operands, results, rule, source, self.repeats, pin)
        self._add(op._replace(phase=phase), site)

    def _add(self, op: Op, site: Site | None) -> None:
        if self.in_manual_region:
            op = op._replace(flops=op.flops * self.shards, shards=self.shards)
        self.ops.append(op)
        self.sites.append(None if self.in_manual_region else site)

    def _define(self, value: ir.Value) -> int:
        number = self.values[value] = len(self.tensors)
        self.tensors.append(self._tensor(value))
        return number

    def _operands(self, op: ir.Operation) -> tuple[int, ...]:
        return tuple([self.values[operand] for operand in op.operands])

    def _types_of(self, values: tuple[int, ...]) -> tuple[Tensor, ...]:
        return tuple([self.tensors[value] for value in values])

    def _tensor(self, value: ir.Value) -> Tensor:
        mlir_type = value.type
        tensor = self._types.get(mlir_type)
        if tensor is None:
            tensor = self._types[mlir_type] = decode_type(mlir_type)
        return tensor._replace(is_shard=True) if self.in_manual_region else tensor

    def _source(self, op: ir.Operation) -> str:
        return self._origin(op).source

    def _origin(self, op: ir.Operation) -> _Origin:
        # The traceback and the name of an op in a `shard_map` leave out those of the `shard_map`.
        parent = op.parent if self.in_manual_region else None
        key = op.location.attr, parent and parent.location.attr
        origin = self._origins.get(key)
        if origin is None:
            source = source_line(op.location, parent and parent.location)
            origin = self._origins[key] = _Origin(source, _phase(op_name(op.location)))
        if parent and not all(origin):
            outer = self._origin(parent)
            return _Origin(origin.source or outer.source, origin.phase or outer.phase)
        return origin


def _phase(name_stack: str) -> Phase | None:
    if is_recomputed(name_stack):
        return Phase.RECOMPUTATION
    if is_of_backward_pass(name_stack):
        return Phase.BACKWARD
    return Phase.FORWARD if is_differentiated(name_stack) else None


_STRUCTURAL_OPS = {
    "func.call": _Reader._read_call,
    "sdy.sharding_constraint": _Reader._read_constraint,
    "sdy.manual_computation": _Reader._read_manual,
    "stablehlo.optimization_barrier": _Reader._read_barrier,
    "stablehlo.while": _Reader._read_while,
    "stablehlo.case": _Reader._read_conditional,
    "stablehlo.if": _Reader._read_conditional,
}


def _is_splat(constant: ir.Operation) -> bool:
    # The bindings cannot read an attribute of complex numbers.
    is_complex = isinstance(constant.result.type.element_type, ir.ComplexType)
    return not is_complex and getattr(constant.attributes["value"], "is_splat", False)


def mesh_of(module: ir.Operation) -> dict[str, int]:
    """Returns the size of each axis of the module's mesh, or an empty dictionary if it has no
    mesh."""
    meshes = (
        op for op in module.regions[0].blocks[0].operations if op.operation.name == "sdy.mesh"
    )
    axes = (sdy.MeshAttr(mesh.attributes["mesh"]).axes for mesh in meshes)
    return {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, next(filter(None, axes), ()))}


def _shardings(attribute: ir.Attribute) -> list[ir.Attribute]:
    return sdy.TensorShardingPerValueAttr(attribute).shardings


def _pin(sharding: ir.Attribute, closed: bool = False) -> Pin:
    """Returns the mesh axes of each dimension of a Shardy `sharding`. An unconstrained dimension
    gives `None`, which leaves it to the planner. With `closed`, it gives `()` and stays whole."""
    dims = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(sharding).dimension_shardings)
    return tuple(
        tuple(sdy.AxisRefAttr(axis).name for axis in dim.axes)
        if closed or dim.is_closed or dim.axes
        else None
        for dim in dims
    )


def _physical_pin(leaf: Leaf, tensor: Tensor, program: Program) -> Pin | None:
    """Returns the fixed sharding of an argument or a result, or `None` if the planner may choose.

    The sharding is adjusted to the array's shape in StableHLO. There a typed PRNG key has an extra
    last dimension, which JAX cannot shard. Newer versions of JAX give a partial sum an extra first
    dimension for each unreduced axis. An empty array is always replicated, because XLA replicates
    it whatever its sharding says.
    """
    if leaf.pin is None and 0 in tensor.shape:
        return ((),) * len(tensor.shape)
    hidden = len(tensor.shape) - len(leaf.shape)
    if hidden and leaf.unreduced and leaf.pin is not None and program.mesh is not None:
        return (*((name,) for name in program.mesh.axis_names if name in leaf.unreduced), *leaf.pin)
    if leaf.pin is None and not hidden:
        return None
    return (leaf.pin or (None,) * len(leaf.shape)) + ((),) * hidden


def _multiplied(op: Op, operands: tuple[Tensor, ...]) -> Sequence[Tensor]:
    """Returns the operands whose dtypes set the speed of a matmul or a kernel. A kernel also takes
    masks and statistics, so only its narrowest floating-point operand is assumed to matter."""
    if op.kind is Kind.MATMUL:
        return operands[:2]
    floats = (tensor for tensor in operands if "float" in tensor.dtype)
    return sorted(floats, key=lambda tensor: tensor.element_bytes)[:1]
