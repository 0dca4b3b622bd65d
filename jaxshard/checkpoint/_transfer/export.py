"""Runs statements in reverse on the host, to turn a tree back into a checkpoint's tensors."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxshard._errors import warn
from jaxshard._pipeline.run.transfers import is_key, on_host

from .._formats.detect import open_store
from .._formats.safetensors_reader import DTYPES
from .._mapping.boxes import view, volume, whole
from .._mapping.resolve import backwards
from .._mapping.short_names import SUFFIX
from .._problems import Problems
from .._rules.parse import Rules, parse_rules
from .._rules.patterns import skeleton
from .._rules.statements import Statement, Type
from .reading import Delivery, blank, deliver
from .trees import is_array


class Export:
    """The tensors of a safetensors save. All are checked first, and then built file by file."""

    def __init__(
        self,
        leaves: Mapping[str, Any],
        types: Mapping[str, Type],
        rules: Rules,
        like: str | os.PathLike[str] | None,
    ) -> None:
        problems, self._leaves = Problems(), leaves
        statements = parse_rules(rules, problems)
        self._original = store = None if like is None else open_store(like, problems)
        self.metadata = store.metadata if store else {}
        self._tensors = backwards(
            statements, types, store.types if store else None, problems
        ).tensors
        self._parts = {key: t.parts(whole(t.shape)) for key, t in self._tensors.items()}
        for key, tensor in self._tensors.items():
            if str(tensor.dtype) not in DTYPES.values():
                problems.add(f"{key} is {tensor.dtype}, which safetensors cannot hold. Cast it.")
        if (
            store
            and not problems.found
            and not any(p.key for own in self._parts.values() for p in own)
        ):
            problems.add(
                f"Nothing in the tree maps to a key of {like}. Give the rules that loaded it."
            )
        if "__metadata__" in self._tensors:
            problems.add("safetensors keeps the key __metadata__ for itself. Rename it.")
        problems.raise_any()
        self._warn_if_stale(statements, types, like)

    def _warn_if_stale(
        self, statements: Sequence[Statement], types: Mapping[str, Type], like: object
    ) -> None:
        """Warns if some keys keep their values from `like` while some leaves go unsaved.

        That suggests a misspelt name, which would save the old weights in place of the new.
        """
        sources = {key: {part.key for part in own} for key, own in self._parts.items()}
        used = set().union(*sources.values())
        stated = {
            skeleton(name.text + ending)
            for s in statements
            if not (s.inputs and s.outputs)
            for name in (*s.inputs, *s.outputs)
            for ending in ("", SUFFIX)
        }
        kept = [
            key for key, own in sources.items() if own == {None} and skeleton(key) not in stated
        ]
        unsaved = [
            key
            for key in types
            if key not in used and types[key].shape and skeleton(key) not in stated
        ]
        if kept and unsaved:
            warn(
                f"{len(kept)} keys, such as {kept[0]}, keep their values from {like}, while "
                f"{len(unsaved)} of the tree, such as {unsaved[0]}, are not saved. If that is "
                f"meant, write '{kept[0]} -> _'."
            )

    def groups(self, most_bytes: float) -> list[list[str]]:
        """The keys of each file. They are sorted by leaf, so that few leaves are gathered twice."""
        groups, size = [list[str]()], 0
        for key in sorted(
            self._parts, key=lambda key: next((p.key or "" for p in self._parts[key]), "")
        ):
            own = volume(whole(self._tensors[key].shape)) * self._tensors[key].dtype.itemsize
            if groups[-1] and size + own > most_bytes:
                groups, size = [*groups, []], 0
            groups[-1].append(key)
            size += own
        return groups

    def arrays(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Builds the tensors `keys`. All processes must call this; only process 0 gets values."""
        arrays = {key: blank(*self._tensors[key].type) for key in keys}
        uses, is_writer = defaultdict(list), jax.process_index() == 0
        for key in keys:
            for part in self._parts[key]:
                uses[part.key].append((key, part, view(arrays[key], part.target)))
        holes = uses.pop(None, [])
        if self._original and is_writer:
            kept = [Delivery(key, part.target, into) for key, part, into in holes]
            deliver(self._original, kept, lambda _: None)
        for source, own in uses.items():
            data = _on_host(self._leaves[source or ""])
            for _, part, into in own if is_writer else ():
                box = view(data, part.source)
                into[...] = functools.reduce(lambda array, step: step(array), part.steps, box)
        return arrays


def _on_host(leaf: Any) -> np.ndarray:
    whole = on_host(leaf) if is_array(leaf) else leaf
    return np.asarray(jax.random.key_data(whole) if is_array(leaf) and is_key(leaf) else whole)
