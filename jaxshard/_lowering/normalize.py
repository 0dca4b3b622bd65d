"""Brings a module into the form that is planned and annotated.

Both the module that is planned and the one that is compiled pass through here, and must come out
with the same ops in the same order.
"""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo
from jaxlib.mlir.passmanager import PassManager

from . import sources

_USER_CONSTRAINTS = ("sharding_constraint", "reshard")
_PLAIN_CALL_ATTRIBUTES = {"callee"}


def normalize(module: ir.Operation) -> ir.Operation:
    """Rewrites `module` in place and returns its `main`."""
    functions = {
        ir.StringAttr(op.attributes["sym_name"]).value: op.operation
        for op in module.regions[0].blocks[0].operations
        if op.operation.name == "func.func"
    }
    main = functions["main"]
    _drop_implicit_constraints(module)
    _Inliner(functions).flatten("main")
    run_passes(module, "symbol-dce", "cse")
    _unshare_broadcasts(main)
    _fold_transposed_products(main)
    return main


def run_passes(module: ir.Operation, *passes: str) -> None:
    manager = PassManager.parse(f"builtin.module({','.join(passes)})", module.context)
    manager.enable_verifier(False)
    manager.run(module)


def find_ops(root: ir.Operation, *names: str) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def _drop_implicit_constraints(module: ir.Operation) -> None:
    """JAX adds constraints of its own, which depend on the arguments' shardings."""
    for op in find_ops(module, "sdy.sharding_constraint"):
        if not sources.op_name(op.location).endswith(_USER_CONSTRAINTS):
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def _unshare_broadcasts(main: ir.Operation) -> None:
    """Gives each use its own broadcast, so that what moves between layouts is the small operand."""
    for op in reversed(find_ops(main, "stablehlo.broadcast_in_dim")):
        if op.operands[0].type.rank == 0:
            continue  # Shardy does the same for these.
        uses = [(use.owner, use.operand_number) for use in op.result.uses]
        for user, position in uses[1:]:
            user.operands[position] = op.clone(ir.InsertionPoint(op)).result


def _fold_transposed_products(main: ir.Operation) -> None:
    """Turns `(a @ b).T` into `b.T @ a.T`, as XLA would if no constraint came between the two.

    JAX writes weight gradients this way. Left alone, the transpose becomes a column-major array,
    and the weights and the optimizer's state are copied to match. In a loop it meets neither.
    """
    for transpose in find_ops(main, "stablehlo.transpose"):
        product = transpose.operands[0]
        dot = product.owner
        if not isinstance(dot, stablehlo.DotGeneralOp) or transpose.parent != main:
            continue
        numbers = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers)
        batch = len(numbers.lhs_batching_dimensions)
        is_swap = list(transpose.attributes["permutation"]) == [*range(batch), batch + 1, batch]
        is_matrix = dot.lhs.type.rank == dot.rhs.type.rank
        if not (is_swap and is_matrix) or dot.algorithm or len(list(product.uses)) > 1:
            continue
        dot.operands[0], dot.operands[1] = dot.rhs, dot.lhs
        dot.dot_dimension_numbers = stablehlo.DotDimensionNumbers.get(
            lhs_batching_dimensions=numbers.rhs_batching_dimensions,
            rhs_batching_dimensions=numbers.lhs_batching_dimensions,
            lhs_contracting_dimensions=numbers.rhs_contracting_dimensions,
            rhs_contracting_dimensions=numbers.lhs_contracting_dimensions,
        )
        if dot.precision_config:
            dot.precision_config = ir.ArrayAttr.get(list(dot.precision_config)[::-1])
        product.set_type(transpose.result.type)
        transpose.result.replace_all_uses_with(product)
        transpose.erase()


class _Inliner:
    """Each call site needs its own shardings, and MLIR's inliner leaves `func.call` alone."""

    def __init__(self, functions: dict[str, ir.Operation]) -> None:
        self._functions = functions
        self._flat: set[str] = set()

    def flatten(self, name: str) -> ir.Operation:
        function = self._functions[name]
        if name not in self._flat:
            self._flat.add(name)
            for call in find_ops(function, "func.call"):
                # Other attributes ask for something, such as host offload, that needs the call.
                if set(call.attributes) <= _PLAIN_CALL_ATTRIBUTES:
                    callee = ir.FlatSymbolRefAttr(call.attributes["callee"]).value
                    _inline(call, self.flatten(callee))
        return function


def _inline(call: ir.Operation, callee: ir.Operation) -> None:
    copy = callee.clone(ir.InsertionPoint(call)).operation
    body = copy.regions[0].blocks[0]
    for parameter, operand in zip(body.arguments, _pinned(call, call.operands, copy, "arg_attrs")):
        parameter.replace_all_uses_with(operand)
    *ops, terminator = body.operations
    site = call.location
    for op in ops:
        _relocate(op.operation, site)
        op.move_before(call)
    for result, value in zip(call.results, _pinned(call, terminator.operands, copy, "res_attrs")):
        result.replace_all_uses_with(value)
    copy.erase()
    call.erase()


def _pinned(
    call: ir.Operation, values: ir.OpOperandList, callee: ir.Operation, side: str
) -> list[ir.Value]:
    """`values`, with the shardings that an inner `jit` names as constraints."""
    if side not in callee.attributes:
        return list(values)
    with ir.InsertionPoint(call), call.location:
        return [
            sdy.sharding_constraint(value, attributes["sdy.sharding"])
            if "sdy.sharding" in attributes
            else value
            for value, attributes in zip(values, callee.attributes[side])
        ]


def _relocate(op: ir.Operation, site: ir.Location) -> None:
    """Continues an inlined op's name and traceback with those of its call site."""
    location = op.location
    inner = sources.traceback(location)
    if inner is None:
        op.location = site
    else:
        outer = sources.traceback(site)
        name = f"{sources.op_name(site)}/{sources.op_name(location)}"
        op.location = ir.Location.name(
            name, ir.Location.callsite(inner, [outer]) if outer else inner
        )
    for region in op.regions:
        for nested in region.blocks[0].operations:
            _relocate(nested.operation, site)
