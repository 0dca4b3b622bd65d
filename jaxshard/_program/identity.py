"""A hash of a program that is the same in every process, and far quicker than printing it."""

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from .program import Program

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def hash_of_program(program: Program) -> str:
    """Covers the equations, and how the arguments and results are pinned, donated and carried.
    It leaves out source lines, and the values of arrays that the function closes over."""
    leaves = [[vars(leaf) for leaf in side] for side in (program.arguments, program.results)]
    return _digest(_Describer().text((program.name, leaves, program.carried, program.jaxpr)))


class _Describer:
    def __init__(self) -> None:
        self._jaxpr = functools.cache(self._hash_of_jaxpr)
        self._type = functools.cache(repr)

    def text(self, value: Any) -> str:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self._jaxpr(getattr(value, "jaxpr", value))
        if isinstance(value, Mapping):
            return self.text(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.text, value)))
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.text, value))})"
        text = repr(value)
        return _ADDRESS.sub("", text) if "0x" in text else text

    def _hash_of_jaxpr(self, jaxpr: Jaxpr) -> str:
        numbers: dict[Any, int] = {}

        def defined(var: Any) -> str:
            numbers[var] = len(numbers)
            return self._type(var.aval)

        def used(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self._type(atom.aval), None if np.ndim(atom.val) else np.asarray(
                    atom.val
                ).item()
            return numbers[atom]

        rows: list[Any] = [list(map(defined, (*jaxpr.constvars, *jaxpr.invars)))]
        for each in jaxpr.eqns:
            names = str(each.source_info.name_stack)
            marks = names if "jaxshard." in names else ""
            operands, params = list(map(used, each.invars)), self.text(each.params)
            rows.append((each.primitive.name, marks, params, operands, *map(defined, each.outvars)))
        return _digest(repr((rows, list(map(used, jaxpr.outvars)))))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
