"""Sorts the arguments of a loop over microbatches into weights, data and keys."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef, keystr

from .._errors import warn

Argnums = int | Sequence[int] | None


class _Role(enum.Enum):
    TRAINED = enum.auto()
    SHARED = enum.auto()
    SPLIT = enum.auto()
    KEY = enum.auto()
    STATIC = enum.auto()


_OTHERWISE = "Name the batch in split_argnums, and raw PRNG keys in key_argnums."
_WEIGHTS, _DATA = (_Role.TRAINED, _Role.SHARED), (_Role.SPLIT, _Role.KEY)


@dataclass(frozen=True)
class Arguments:
    count: int
    """Of microbatches."""
    _leaves: list[Any]
    _paths: list[str]
    _roles: list[_Role]
    _tree: PyTreeDef
    """Of `(args, kwargs)`."""
    _argnums: Argnums

    @property
    def weights(self) -> list[Any]:
        """The trained ones first."""
        return [self._leaves[i] for i in self._positions(_WEIGHTS)]

    @property
    def names(self) -> list[str]:
        return [self._paths[i] for i in self._positions(_WEIGHTS)]

    @property
    def trained_count(self) -> int:
        return self._roles.count(_Role.TRAINED)

    def stacked_data(self) -> list[Any]:
        """With a new leading axis, of microbatches."""
        return list(map(self._stacked, self._positions(_DATA)))

    def separate_data(self) -> list[Sequence[Any]]:
        """Each datum's microbatches."""
        return [
            jnp.split(self._leaves[i], self.count)
            if self._roles[i] is _Role.SPLIT
            else list(self._stacked(i))
            for i in self._positions(_DATA)
        ]

    def data_types(self) -> list[Any]:
        return jax.eval_shape(lambda: [stack[0] for stack in self.stacked_data()])

    def call(
        self, function: Callable[..., Any], weights: Sequence[Any], data: Sequence[Any]
    ) -> Any:
        """Applies `function` to one microbatch."""
        given = dict(zip(self._positions(_WEIGHTS + _DATA), (*weights, *data), strict=True))
        args, kwargs = self._tree.unflatten(given.get(i, x) for i, x in enumerate(self._leaves))
        before = _object_state((args, kwargs))
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if self.count > 1 and (split := self._paths_of(_Role.SPLIT)):
                error.add_note(
                    f"Split into {self.count} microbatches: {_some(split)}. {_OTHERWISE}"
                )
            raise
        for path, leaf in _object_state((args, kwargs)).items():
            if leaf is not before.get(path):
                name = keystr(path[2:], simple=True, separator=".")
                raise ValueError(
                    f"The function changes {name} of an NNX object, which microbatches cannot "
                    "share. Pass nnx.split's state and merge it inside; return batch statistics "
                    "with has_aux=True; and for dropout pass a key, for nnx.reseed or nnx.Rngs."
                )
        return result

    def warn_if_ragged(self) -> None:
        """Arrays of different lengths are seldom all parts of the batch."""
        lengths = {len(self._leaves[i]): self._paths[i] for i in self._positions([_Role.SPLIT])}
        if self.count > 1 and len(lengths) > 1:
            found = _some([f"{path} has {length} rows" for length, path in lengths.items()])
            warn(f"All of these are split into microbatches, but {found}. {_OTHERWISE}")

    def _paths_of(self, role: _Role) -> list[str]:
        return [self._paths[i] for i in self._positions([role])]

    def as_gradients(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self._positions([_Role.TRAINED]), arrays, strict=True))
        args, _ = self._tree.unflatten(map(given.get, range(len(self._leaves))))
        if isinstance(self._argnums, Sequence):
            return tuple(args[argnum] for argnum in self._argnums)
        return args[self._argnums]

    def _positions(self, roles: Sequence[_Role]) -> list[int]:
        return [i for role in roles for i, own in enumerate(self._roles) if own is role]

    def _stacked(self, position: int) -> jax.Array:
        leaf = self._leaves[position]
        if self._roles[position] is _Role.KEY:
            return jax.vmap(functools.partial(jax.random.fold_in, leaf))(jnp.arange(self.count))
        shape, typed = (
            (self.count, len(leaf) // self.count, *leaf.shape[1:]),
            jax.typeof(leaf).sharding,
        )
        if typed.spec[0] is None:
            return jnp.reshape(leaf, shape)
        # On Explicit axes, it is the rows of each microbatch that must stay split.
        ways = len(leaf) // typed.shard_shape(leaf.shape)[0]
        spec = PartitionSpec(None, None if shape[1] % ways else typed.spec[0], *typed.spec[1:])
        return jnp.reshape(leaf, shape, out_sharding=typed.update(spec=spec))


def sort_arguments(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    count: int,
    argnums: Argnums,
    split_argnums: Argnums,
    key_argnums: Argnums,
) -> Arguments:
    """With no `argnums` nothing is trained, and the first argument is shared by default."""
    trained, keys, split = (
        _chosen(option, given, len(args))
        for option, given in (
            ("argnums", argnums),
            ("key_argnums", key_argnums),
            ("split_argnums", split_argnums),
        )
    )
    if split_argnums is None:
        split = set(range(len(args))) - (trained or {0}) - keys
    if twice := (trained & split) | (trained & keys) | (split & keys):
        raise ValueError(
            f"Argument {min(twice)} is in two of argnums, split_argnums and key_argnums."
        )
    wanted = dict.fromkeys(trained, _Role.TRAINED) | dict.fromkeys(split, _Role.SPLIT)
    wanted |= dict.fromkeys(keys, _Role.KEY)

    names = _parameter_names(function)
    pairs, tree = jax.tree.flatten_with_path((args, kwargs))
    paths, roles = [], []
    for (side, where, *rest), leaf in pairs:
        root = where.key if side.idx else names.get(where.idx, f"args[{where.idx}]")
        paths.append(".".join([root, *(keystr((key,), simple=True) for key in rest)]))
        role = _Role.SHARED if side.idx else wanted.get(where.idx, _Role.SHARED)
        roles.append(_role(leaf, role, None if side.idx else args[where.idx]))
        _check(leaf, roles[-1], paths[-1], count)
    arguments = Arguments(count, [leaf for _, leaf in pairs], paths, roles, tree, argnums)
    if split_argnums is None:
        arguments.warn_if_ragged()
    return arguments


def _object_state(tree: Any) -> dict[tuple[Any, ...], Any]:
    """The leaves of the NNX objects in `tree`."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return {}
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    objects = ((path, node) for path, node in nodes if isinstance(node, nnx.Pytree))
    return {
        path + inner: x for path, node in objects for inner, x in jax.tree.leaves_with_path(node)
    }


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:4]) + ", ..." * (len(items) > 4)


def _role(leaf: Any, wanted: _Role, argument: Any) -> _Role:
    equinox = sys.modules.get("equinox")  # Python numbers in its modules are configuration.
    is_number = isinstance(leaf, float) and not (equinox and isinstance(argument, equinox.Module))
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return wanted if is_number and wanted is _Role.TRAINED else _Role.STATIC
    if wanted is _Role.TRAINED and not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return _Role.SHARED
    if wanted is _Role.SPLIT and not leaf.shape:
        return _Role.KEY if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else _Role.SHARED
    return wanted


def _check(leaf: Any, role: _Role, path: str, count: int) -> None:
    if role is _Role.SPLIT and len(leaf) % count:
        raise ValueError(
            f"{path} has {len(leaf)} rows, which {count} microbatches do not divide. Change the "
            f"batch size or microbatches, if this is part of the batch. {_OTHERWISE}"
        )
    if role is _Role.KEY:
        is_typed = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if (leaf.ndim, is_typed or leaf.dtype == np.uint32) != (not is_typed, True):
            raise ValueError(f"{path} is in key_argnums, but is not a single PRNG key.")


def _chosen(option: str, given: Argnums, count: int) -> set[int]:
    argnums = () if given is None else given if isinstance(given, Sequence) else (given,)
    if not all(isinstance(argnum, int) and -count <= argnum < count for argnum in argnums):
        raise ValueError(f"{option}={given!r}, but the call has {count} positional arguments.")
    return {argnum % count for argnum in argnums}


def _parameter_names(function: Callable[..., Any]) -> dict[int, str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}  # Some builtins have no signature.
    return dict(enumerate(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD))
