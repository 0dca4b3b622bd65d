"""Takes a call apart into its static arguments and its arrays."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxshard._jaxpr.compat import is_jitted
from jaxshard._pipeline.run.arrays import OwnArray, abstract

from . import frameworks


class Call(NamedTuple):
    """The arguments of one call, split into static values and a flat list of arrays."""

    statics: tuple[tuple[int | str, Any, type], ...]
    """A tuple `(position or name, value, type)` for each static argument."""
    leaves: list[Any]
    tree: PyTreeDef
    """The structure of the dynamic `(args, kwargs)`, after `frameworks.pack`."""
    objects: list[Any]
    """The Flax NNX objects among the arguments, which the call updates in place."""

    def with_statics(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Rebuilds `(args, kwargs)` from `leaves` and the static arguments."""
        positional, keywords = self.tree.unflatten(leaves)
        args = list(positional)
        for where, value, _ in self.statics:
            if isinstance(where, int):
                args.insert(where, value)
            else:
                keywords[where] = value
        return tuple(args), keywords


class Convention:
    """A function's calling convention: which of its arguments are static, and which are donated."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        jax.jit(function, **options)  # Raises if the options are invalid.
        self.function, self._options = function, options
        self.function_name = getattr(function, "__name__", type(function).__name__)
        self.is_jitted = is_jitted(function)
        self.parameters = _positional_parameters(function)
        self._static = self._resolve("static")
        self._donated = self._resolve("donate")
        self._learned: dict[Hashable, tuple[set[int | str], set[int | str]]] = {}
        self._traceables: dict[Hashable, Callable[..., Any]] = {}

    def _resolve(self, option: str) -> set[int | str]:
        """The positions and names in `{option}_argnums` and `{option}_argnames`, where `option` is
        "static" or "donate".

        As in `jax.jit`, names imply positions and positions imply names, unless both are given.
        """
        numbers, names = (self._options.get(f"{option}_arg{kind}") for kind in ("nums", "names"))
        given: set[int | str] = {*([names] if isinstance(names, str) else names or ())}
        given |= {
            *(numbers if isinstance(numbers, Iterable) else () if numbers is None else [numbers])
        }
        if numbers is None or names is None:
            given |= {key for pair in enumerate(self.parameters) if given & {*pair} for key in pair}
        return given

    def _form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A cache key for finding which of a call's arguments are static or donated. It is equal
        for calls with the same number of positional arguments and the same keywords."""
        # A trace does not show whether an empty argument is donated.
        given = (*args, *kwargs.values()) if self.is_jitted else ()
        return len(args), tuple(kwargs), *(not jax.tree.leaves(value) for value in given)

    def _marked(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[set[int | str], set[int | str]]:
        """Returns two sets: this call's static arguments, and its donated arguments. Each argument
        is given by its position or its name."""
        form = self._form(args, kwargs)
        if form not in self._learned:
            static, donated = (
                {key for key in (*range(len(args)), *kwargs) if key in marks}
                | {
                    key + len(args)
                    for key in marks
                    if isinstance(key, int) and -len(args) <= key < 0
                }
                for marks in (self._static, self._donated)
            )
            if self.is_jitted:
                own_static, own_donated = self._marked_by_jit(args, kwargs)
                static, donated = static | own_static, donated | own_donated
            self._learned[form] = static, donated
        return self._learned[form]

    def _marked_by_jit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[set[int | str], set[int | str]]:
        """The static and the donated arguments of a function that is already jitted.

        A jitted function does not expose its options, so they are inferred from a trace.
        """
        traced = self.function.trace(*jax.tree.map(_bare, args), **jax.tree.map(_bare, kwargs))  # type: ignore[attr-defined]
        positional, keywords = traced.args_info
        traced_names = traced.jaxpr.jaxpr.debug_info.arg_names or ()
        remaining, infos = list(positional), dict(keywords)
        for position, argument in enumerate(args):
            is_traced = any(
                re.match(rf"{re.escape(self.name(position))}(\W|$)", n) for n in traced_names
            )
            must_be_next = len(remaining) == len(args) - position
            is_empty = remaining and not jax.tree.leaves((argument, remaining[0]))
            if remaining and (is_traced or must_be_next or is_empty):
                infos[position] = remaining.pop(0)
        donated = {
            key for key, info in infos.items() if any(x.donated for x in jax.tree.leaves(info))
        }
        return {*range(len(args)), *kwargs} - {*infos}, donated

    def name(self, position: int) -> str:
        """The name of the positional parameter at `position`, such as `x` or `args[1]`."""
        if position < len(self.parameters):
            return self.parameters[position]
        return f"{_variadic_name(self.function)}[{position - len(self.parameters)}]"

    def expects(self, name: str, given: int) -> bool:
        """Whether the function has a parameter called `name` that is still unfilled after the first
        `given` positional arguments."""
        own = [parameter.name for parameter in _parameters(self.function)]
        return name in own and name not in self.parameters[:given]

    def parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        static, _ = self._marked(args, kwargs)
        statics: tuple[tuple[int | str, Any, type], ...] = ()
        dynamic = args, kwargs
        if static:
            items: list[tuple[int | str, Any]] = [*enumerate(args), *sorted(kwargs.items())]
            statics = tuple((key, value, type(value)) for key, value in items if key in static)
            dynamic = _without(static, args, kwargs)
        objects: list[Any] = []
        special = frameworks.object_types()
        leaves, tree = jax.tree.flatten(
            dynamic, (lambda x: isinstance(x, special)) if special else None
        )
        types = set(map(type, leaves))
        if not all(issubclass(kind, frameworks.TRACEABLE_TYPES) for kind in types):
            packed, objects = frameworks.pack(dynamic)
            leaves, tree = jax.tree.flatten(packed)
        return Call(statics, leaves, tree, objects)

    def jitted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_inner: bool = False, **options: Any
    ) -> Any:
        """Returns the function under plain `jax.jit`, for calls with the same positions and
        keywords as `args` and `kwargs`. The jitted function takes arguments packed by
        `frameworks.pack`.

        Any JAX token in its result is replaced by a static stand-in. With `is_inner`, the function
        is to be called inside a larger program, so its tokens are kept.
        """
        static, donated = self._marked(args, kwargs)
        form = self._form(args, kwargs), is_inner
        if form not in self._traceables:  # JAX caches traces by function.
            function = frameworks.unpacking(
                self.function,
                dynamic=lambda *call: _without(static, *call),
                kept=lambda *call: _without(static | donated, *call),
            )
            self._traceables[form] = function if is_inner else frameworks.without_tokens(function)
        for option, keys in (("static", static), ("donate", donated)):
            options.setdefault(f"{option}_argnums", [key for key in keys if isinstance(key, int)])
            options.setdefault(f"{option}_argnames", [key for key in keys if isinstance(key, str)])
        return jax.jit(self._traceables[form], **options)


def _without(
    keys: set[int | str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple([value for position, value in enumerate(args) if position not in keys])
    return positional, {name: value for name, value in kwargs.items() if name not in keys}


def _bare(leaf: Any) -> Any:
    """Replaces an array with its shape and dtype, dropping its sharding. An array on Explicit mesh
    axes is returned unchanged, since its sharding is part of its type. So is a leaf that is not an
    array."""
    sharding = getattr(leaf, "sharding", None)
    is_typed = isinstance(sharding, jax.NamedSharding) and bool(sharding.mesh.explicit_axes)
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | OwnArray)
    return abstract(leaf) if is_array and not is_typed else leaf


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []  # Some builtins have no signature.


def _positional_parameters(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in _parameters(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _variadic_name(function: Callable[..., Any]) -> str:
    return next((p.name for p in _parameters(function) if p.kind is p.VAR_POSITIONAL), "args")
