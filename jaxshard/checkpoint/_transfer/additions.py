"""Makes the leaves that a checkpoint lacks, such as adapters, from a model's init function."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxshard._pipeline.run.arrays import StagedArray

from .._problems import Problems
from .initialize import initialize
from .trees import flatten, is_array, present, stored_types


class Additions:
    """The values that `init` gives to some leaves of a target: checked first, and made later.

    `init` is traced once, with only those leaves as results, so the compiler drops all the others.
    """

    def __init__(
        self, init: Callable[[], Any], templates: Mapping[str, Any], problems: Problems
    ) -> None:
        # A model is callable too, and is told from a function by the arrays that it holds.
        is_tree = any(map(is_array, jax.tree.leaves(init)))
        if not callable(init) or (is_tree and not isinstance(init, functools.partial)):
            raise TypeError(
                f"init= is a {type(init).__name__}, and must be a function of no arguments that "
                "makes the tree, such as lambda: make(key)."
            )
        self._templates = templates
        self._given: dict[str, Any] = {}
        """The values that `init` makes without JAX. Tracing would cut their 64 bits to 32."""
        self._traced: list[str] = []

        def picked() -> list[Any]:
            made = dict(zip(*flatten(init())[:2]))
            for key in templates:
                if not _fits(key, templates[key], made, problems):
                    continue
                if isinstance(made[key], jax.Array) or _is_on_device(templates[key]):
                    self._traced.append(key)
                else:
                    self._given[key] = made[key]
            return [made[key] for key in self._traced]

        self._make = jaxpr_as_fun(jax.make_jaxpr(picked)()) if templates else list

    def values(self) -> dict[str, Any]:
        """The value of each leaf, of its template's kind and in its sharding."""
        shardings = {key: _sharding(key, self._templates[key]) for key in self._traced}
        placed = {key: sharding for key, sharding in shardings.items() if sharding is not None}

        def only(is_placed: bool) -> dict[str, Any]:
            pairs = zip(self._traced, self._make())
            return {key: array for key, array in pairs if (key in placed) == is_placed}

        values = dict(self._given)
        if placed:
            values |= initialize(lambda: only(True), placed)
        if len(placed) < len(shardings):
            values |= jax.jit(lambda: only(False))()
        return {key: _like(self._templates[key], value) for key, value in values.items()}


def _fits(key: str, template: Any, made: Mapping[str, Any], problems: Problems) -> bool:
    """Whether `init` made a leaf `key` like `template`. If not, it adds to `problems`."""
    if not (is_array(leaf := made.get(key)) or isinstance(leaf, int | float | complex)):
        nearest = problems.nearest(key, made)
        problems.add(f"{key} has no source, and init does not make it.{nearest}")
        return False
    wanted, found = (stored_types([key], [each])[key] for each in (template, leaf))
    if _is_on_device(template):
        found = found._replace(dtype=jax.dtypes.canonicalize_dtype(found.dtype))
    is_number = not is_array(template) and found.dtype.kind == wanted.dtype.kind
    if found.shape != wanted.shape or (found.dtype != wanted.dtype and not is_number):
        problems.add(
            f"{key} must be {wanted}, but init makes it {found}. Take the target's shapes from "
            "jax.eval_shape(init)."
        )
        return False
    return True


def _is_on_device(template: Any) -> bool:
    return isinstance(template, jax.Array | jax.ShapeDtypeStruct | StagedArray)


def _sharding(key: str, template: Any) -> Any:
    """`None` for a value that stays on the host, or is not committed to a device."""
    is_placed = _is_on_device(template) and getattr(template, "committed", True)
    return present(template.sharding, key) if is_placed else None


def _like(template: Any, value: Any) -> Any:
    if _is_on_device(template):
        return value
    return np.array(value) if isinstance(template, np.ndarray) else type(template)(value)
