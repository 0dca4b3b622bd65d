"""Lists of jaxpr equations: how to build one, follow its data flow, and run it as a function.

A `Builder` collects equations, from an existing jaxpr or by tracing a Python function. So a rewrite
writes its new ops in ordinary JAX, and never makes an equation by hand.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.sharding import AxisType, NamedSharding, use_abstract_mesh

from .compat import CALLS, is_computed_elsewhere, scan_parts
from .scopes import is_users, located, users_line
from .traversal import check_size, standard_promotion, types_of

Atom = Var | Literal


class Guard(NamedTuple):
    """The condition that a `cond` or `switch` takes one branch: `selector == branch`."""

    selector: Atom
    branch: int


class Builder:
    """Collects a list of equations, and inlines each call whose primitive is named in `inlined`.

    A `jit` that has shardings is inlined only if `inlines_pins` is true, and its shardings then
    become sharding constraints. Some methods take an existing equation, `site`. The new equations
    get the name scope of `site`. Those with no line in the user's code also get its source line.
    """

    def __init__(self, inlined: Container[str] = CALLS, inlines_pins: bool = False) -> None:
        self.equations: list[JaxprEqn] = []
        self.constants: dict[Var, Any] = {}
        self.guards: dict[JaxprEqn, tuple[Guard, ...]] = {}
        """For each equation inlined from a `cond`, the conditions under which it would have run."""
        self._inlined, self._inlines_pins = inlined, inlines_pins
        self._traced_once = functools.cache(_traced)

    def call(
        self, function: Callable[..., Any], *operands: Atom, site: JaxprEqn | None = None
    ) -> list[Atom]:
        """Traces `function` on `operands`, appends its equations, and returns its flat results."""
        return self.splice(_traced(function, *types_of(operands)), operands, site)

    def splice(
        self, closed: ClosedJaxpr | Jaxpr, operands: Sequence[Atom], site: JaxprEqn | None = None
    ) -> list[Atom]:
        """Appends the equations of a jaxpr, applied to `operands`, and returns its results."""
        jaxpr = _opened(closed)
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ())):
            names[var] = name = Var(var.aval)
            self.constants[name] = value
        for equation in jaxpr.eqns:
            equation = equation if site is None else _called_from(site, equation)
            names.update(zip(equation.outvars, self.add(equation, renamed(equation.invars, names))))
        return renamed(jaxpr.outvars, names)

    def add(self, equation: JaxprEqn, operands: Sequence[Atom]) -> list[Atom]:
        """Appends a copy of `equation` that reads `operands`, and returns the copy's results. The
        operands' types must not change. A call whose primitive is in `inlined` is inlined."""
        name = equation.primitive.name
        if name in self._inlined and not self._must_stay_a_call(equation):
            is_by_platform = equation.params.get("branches_platforms")
            if name == "cond" and not (equation.effects or is_by_platform):
                return self._all_branches(equation, operands)
            if name == "scan" and equation.params["length"] == 1:
                return self.single_trip(equation, operands)
            if name not in ("cond", "scan"):
                body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
                operands = self._pinned(operands, equation, "in_shardings")
                results = self.splice(body, operands, equation)
                return self._pinned(results, equation, "out_shardings")
        if name == "device_put" and len(operands) > 1:
            return self._one_by_one(equation, operands)
        return self.append(equation, operands, [var.aval for var in equation.outvars])

    def apply(self, site: JaxprEqn | None, function: Callable[..., Any], *operands: Atom) -> Atom:
        """Like `call`, for a `function` that has a single result."""
        (result,) = self.call(function, *operands, site=site)
        return result

    def apply_alike(
        self, site: JaxprEqn | None, function: Callable[..., Any], *operands: Atom
    ) -> Atom:
        """Like `apply`, but traces `function` only once for each list of operand types."""
        (result,) = self.splice(self._traced_once(function, *types_of(operands)), operands, site)
        return result

    def define(self, var: Var, function: Callable[..., Any], *operands: Atom) -> None:
        """Like `apply`, but the result is `var`, which other equations may read already. The
        result must be made by the last op of `function`."""
        self.apply_alike(None, function, *operands)
        self.equations[-1] = self.equations[-1].replace(outvars=[var])

    def barrier(self, atoms: Sequence[Atom], site: JaxprEqn) -> list[Atom]:
        """Passes `atoms` through one optimization barrier, and returns its results. XLA computes
        all of `atoms` before any op reads those results, and merges no ops across the barrier."""
        return self.call(lambda *arrays: jax.lax.optimization_barrier(arrays), *atoms, site=site)

    def append(
        self, equation: JaxprEqn, operands: Sequence[Atom], types: Sequence[Any], **params: Any
    ) -> list[Atom]:
        """Appends a copy of `equation` with new `operands`, result `types` and `params`, and
        returns the copy's results. A call is never inlined."""
        results = [Var(aval) for aval in types]
        params = equation.params | params if params else equation.params
        self.equations.append(equation.replace(list(operands), results, params=params))
        return list(results)

    def distinct(self, results: Sequence[Atom], taken: Iterable[Var] = ()) -> list[Var]:
        """Returns a distinct variable for each of `results`. A result is copied if it is a
        constant, repeats an earlier result, or is in `taken`."""
        seen, own = {*self.constants, *taken}, []
        for atom in results:
            is_new = isinstance(atom, Var) and atom not in seen
            own += variables([atom] if is_new else self.call(jnp.copy, atom))
            seen.add(own[-1])
        return own

    def _must_stay_a_call(self, call: JaxprEqn) -> bool:
        """Whether inlining `call` would lose its `compute_on` setting, its shardings, or a move of
        an operand or result to another memory space."""
        sides = (call.params.get(side, ()) for side in ("in_shardings", "out_shardings"))
        if not any(isinstance(each, NamedSharding) for side in sides for each in side):
            return is_computed_elsewhere(call)
        body = _opened(call.params["jaxpr"])
        outer, inner = (
            [getattr(atom.aval, "memory_space", None) for atom in (*own.invars, *own.outvars)]
            for own in (call, body)
        )
        return not self._inlines_pins or outer != inner or is_computed_elsewhere(call)

    def _pinned(self, atoms: Sequence[Atom], call: JaxprEqn, side: str) -> list[Atom]:
        """Constrains `atoms` to a `jit`'s "in_shardings" or "out_shardings", as `side` says."""
        pinned = list(atoms)
        for position, sharding in enumerate(call.params.get(side, ())):
            if isinstance(sharding, NamedSharding):
                pin = functools.partial(_constrained, sharding=sharding)
                pinned[position] = self.apply(call, pin, atoms[position])
        return pinned

    def _all_branches(self, cond: JaxprEqn, operands: Sequence[Atom]) -> list[Atom]:
        """Inlines every branch of `cond` and selects among their results, so that a branch's
        equations can go to different pipeline stages. `guards` records each equation's branch."""
        selector, *rest = operands
        outcomes = []
        for number, branch in enumerate(cond.params["branches"]):
            start = len(self.equations)
            outcomes.append(self.splice(branch, rest, cond))
            for equation in self.equations[start:]:
                self.guards[equation] = (Guard(selector, number), *self.guards.get(equation, ()))
        return [self.apply(cond, jax.lax.select_n, selector, *cases) for cases in zip(*outcomes)]

    def _one_by_one(self, put: JaxprEqn, operands: Sequence[Atom]) -> list[Atom]:
        """Splits a `device_put` of several arrays into one `device_put` for each, so that the
        arrays can lie on different pipeline stages."""
        results = []
        for i, (operand, result) in enumerate(zip(operands, put.outvars)):
            own = {key: each[i : i + 1] for key, each in put.params.items()}
            results += self.append(put, [operand], [result.aval], **own)
        return results

    def single_trip(self, scan: JaxprEqn, operands: Sequence[Atom]) -> list[Atom]:
        """Inlines the body of `scan` once. The stacks among `operands` have a length of 1."""
        parts = scan_parts(scan)
        rows = [self.apply_alike(scan, drop_leading_axis, x) for x in operands[parts.stacks]]
        results = self.splice(scan.params["jaxpr"], [*operands[: parts.stacks.start], *rows], scan)
        ys = [self.apply_alike(scan, add_leading_axis, y) for y in results[parts.carry_count :]]
        return [*results[: parts.carry_count], *ys]


def _traced(function: Callable[..., Any], *types: Any) -> ClosedJaxpr:
    with standard_promotion():
        closed = jax.make_jaxpr(function)(*types)
    check_size(closed.jaxpr, "The function")
    return closed


def drop_leading_axis(row: jax.Array) -> jax.Array:
    return row.squeeze(0)


def add_leading_axis(row: jax.Array) -> jax.Array:
    return row[None]


def shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def rank(atom: Atom) -> int:
    return len(shape(atom))


def size(atom: Atom) -> int:
    return getattr(atom.aval, "size", 0)


def dtype(atom: Atom) -> Any:
    return getattr(atom.aval, "dtype", None)


def nbytes(atom: Atom) -> int:
    return size(atom) and size(atom) * dtype(atom).itemsize


def has_dtype(atom: Atom, kind: Any) -> bool:
    return dtype(atom) is not None and jax.dtypes.issubdtype(dtype(atom), kind)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Returns `atoms` without the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Any]) -> list[Any]:
    """Returns `atoms` with each variable `v` replaced by `names[v]`, if `names` has it."""
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def operands_of(equations: Iterable[JaxprEqn]) -> list[Var]:
    """Returns the variables that `equations` read, in order and with repeats."""
    return variables(atom for equation in equations for atom in equation.invars)


def producers(equations: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    """Maps each result of `equations` to the equation that defines it. The keys are in order."""
    return {var: equation for equation in equations for var in equation.outvars}


def free_variables(equations: Sequence[JaxprEqn], outputs: Sequence[Atom] = ()) -> list[Var]:
    """Returns the variables that come from outside `equations`, in order of first use. A variable
    is used if an equation reads it, or if it is in `outputs`."""
    defined, used = producers(equations), [*operands_of(equations), *variables(outputs)]
    return [var for var in dict.fromkeys(used) if var not in defined]


def needed(
    equations: Sequence[JaxprEqn],
    wanted: Iterable[Atom],
    known: Container[Var] = (),
    keep_effects: bool = False,
) -> list[JaxprEqn]:
    """Returns the equations that are needed to compute `wanted` from the `known` variables, in
    order. With `keep_effects`, every equation that has a side effect is needed too."""
    missing, kept = {var for var in variables(wanted) if var not in known}, []
    for equation in reversed(equations):
        if not missing.isdisjoint(equation.outvars) or (keep_effects and equation.effects):
            missing.update(var for var in variables(equation.invars) if var not in known)
            kept.append(equation)
    return kept[::-1]


def downstream(equations: Iterable[JaxprEqn], seeds: Iterable[Var]) -> set[Var]:
    """Returns `seeds`, and every variable that `equations` compute from them."""
    reached = set(seeds)
    for equation in equations:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def live_bytes(equations: Sequence[JaxprEqn]) -> np.ndarray:
    """Returns the live bytes before each equation, with one more entry for the end. A value is live
    from its definition to its last use. Inputs are not counted."""
    made = {var: index for index, each in enumerate(equations) for var in each.outvars}
    last = {var: index for index, each in enumerate(equations) for var in variables(each.invars)}
    changes = np.zeros(len(equations) + 1)
    for var in made.keys() & last.keys():
        changes[made[var] + 1] += nbytes(var)
        changes[last[var] + 1] -= nbytes(var)
    return changes.cumsum()


def source_of(equation: JaxprEqn) -> str:
    """Returns the "file:line" of the user's code that made `equation`, or "" if there is none."""
    traceback = equation.source_info.traceback
    frames: Iterable[Any] = traceback.frames if traceback is not None else ()
    return users_line((frame.file_name, frame.line_num) for frame in frames)


def described(equation: JaxprEqn) -> str:
    """Returns the equation's primitive and source line, such as "dot_general at model.py:12"."""
    return located(equation.primitive.name, source_of(equation))


def as_function(
    equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Atom]
) -> Callable[..., list[Any]]:
    """Returns a function that evaluates `equations` on one array for each of `inputs`."""
    return jaxpr_as_fun(as_jaxpr(equations, inputs, outputs))


def as_jaxpr(
    equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Atom]
) -> ClosedJaxpr:
    effects = {effect for equation in equations for effect in equation.effects}
    info = DebugInfo("jaxshard", "layer", None, None)
    return ClosedJaxpr(Jaxpr([], list(inputs), list(outputs), list(equations), effects, info), [])


def _opened(closed: ClosedJaxpr | Jaxpr) -> Jaxpr:
    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


def _constrained(array: Any, sharding: NamedSharding) -> Any:
    """Constrains `array` to the partition spec of `sharding`, but not to its memory kind."""
    if jax.typeof(array).sharding.mesh.explicit_axes:
        return jax.reshard(array, NamedSharding(sharding.mesh, sharding.spec))
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    with use_abstract_mesh(mesh.abstract_mesh):  # The caller may have set one with Explicit axes.
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, sharding.spec))


def _called_from(site: JaxprEqn, equation: JaxprEqn) -> JaxprEqn:
    """Returns `equation` inside the name scope of `site`. If `equation` has no source line in the
    user's code, it gets the source line of `site`."""
    info = (equation if _has_users_line(equation) else site).source_info
    names = site.source_info.name_stack + equation.source_info.name_stack
    return equation.replace(source_info=info.replace(name_stack=names))


def _has_users_line(equation: JaxprEqn) -> bool:
    traceback = equation.source_info.traceback
    codes: Iterable[Any] = traceback.raw_frames()[0] if traceback is not None else ()
    return is_users(code.co_filename for code in codes)
