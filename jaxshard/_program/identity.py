"""A hash of a program that is the same in every process, and far quicker than printing it."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from .program import Program

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def hash_of_program(program: Program) -> str:
    """Covers the equations, and how the arguments and results are pinned, donated and carried.
    It leaves out source lines, and the values of arrays that the function closes over."""
    parts = program.name, program.arguments, program.results, program.carried, program.jaxpr
    return _digest(_Describer({}).text(parts))


class _Describer:
    """Describes the contents of one jaxpr, whose variables it numbers as it meets them."""

    def __init__(self, known: dict[Any, str]) -> None:
        """`known` has the text of each jaxpr and each type that has been met."""
        self._known = known
        self._numbers: dict[Var, int] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, Var):
            if value in self._numbers:
                return str(self._numbers[value])
            self._numbers[value] = len(self._numbers)
            return self._once(value.aval, repr)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.text, value))})"
        if isinstance(value, JaxprEqn):
            names = str(value.source_info.name_stack)
            marks = names if "jaxshard." in names else ""
            parts = self.text((value.invars, value.params, value.outvars))
            return f"{value.primitive.name}{marks}{parts}"
        if isinstance(value, Mapping):
            return self.text(list(value.items()))
        if isinstance(value, Literal):
            scalar = None if np.ndim(value.val) else np.asarray(value.val).item()
            return f"{self._once(value.aval, repr)}{scalar}"
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self._once(getattr(value, "jaxpr", value), self._hash_of_jaxpr)
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.text, value)))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.text([getattr(value, field.name) for field in dataclasses.fields(value)])
        text = repr(value)
        return _ADDRESS.sub("", text) if "0x" in text else text

    def _once(self, value: Any, describe: Callable[[Any], str]) -> str:
        if value not in self._known:
            self._known[value] = describe(value)
        return self._known[value]

    def _hash_of_jaxpr(self, jaxpr: Jaxpr) -> str:
        parts = jaxpr.constvars, jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        return _digest(_Describer(self._known).text(parts))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
