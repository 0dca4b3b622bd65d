"""Tensors as expressions over the sources. Each tells where any box of it comes from."""

import abc
import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._rules.statements import Type
from .boxes import Box, Shape, along, extents, reshaped, shifted, volume
from .pieces import Cast, Permute, Reshape, Step

_shared_type = functools.lru_cache(maxsize=1024)(Type)
"""Thousands of tensors have the same few."""


class Part(NamedTuple):
    """A `Piece`, or a hole."""

    target: Box
    key: str | None = None
    source: Box = ()
    steps: tuple[Step, ...] = ()

    def then(self, step: Step, target: Box) -> "Part":
        steps = self.steps
        if steps and isinstance(step, Permute) and isinstance(last := steps[-1], Permute):
            steps, step = steps[:-1], Permute(tuple(last.axes[axis] for axis in step.axes))
        is_idle = isinstance(step, Permute) and list(step.axes) == sorted(step.axes)
        return self._replace(target=target, steps=steps if is_idle else (*steps, step))


@dataclass(frozen=True, eq=False, slots=True)
class Tensor(abc.ABC):
    shape: Shape
    dtype: np.dtype

    @property
    def type(self) -> Type:
        return _shared_type(self.shape, self.dtype)

    def parts(self, box: Box) -> Iterator[Part]:
        """They cover `box` exactly once."""
        return self._parts(box) if volume(box) else iter(())

    @abc.abstractmethod
    def _parts(self, box: Box) -> Iterator[Part]: ...

    def sliced(self, axis: int, start: int, length: int) -> "Tensor":
        if length == self.shape[axis]:
            return self
        return _Slice(along(self.shape, axis, length), self.dtype, self, axis, start)

    def permuted(self, axes: Sequence[int]) -> "Tensor":
        return _Permuted(tuple(self.shape[axis] for axis in axes), self.dtype, self, tuple(axes))

    def transposed(self) -> "Tensor":
        return self.permuted(range(len(self.shape))[::-1])

    def reshaped(self, shape: Shape) -> "Tensor":
        return self if shape == self.shape else _Reshaped(shape, self.dtype, self)

    def cast(self, dtype: np.dtype) -> "Tensor":
        return (
            self
            if dtype == self.dtype
            else Rewritten(
                self.shape, dtype, self, lambda part: part.then(Cast(dtype), part.target)
            )
        )

    def over(self, other: "Tensor") -> "Tensor":
        """With its holes filled from `other`."""
        return _Overlay(self.shape, self.dtype, self, other)


def concatenated(tensors: Sequence[Tensor], axis: int) -> Tensor:
    starts = 0, *itertools.accumulate(tensor.shape[axis] for tensor in tensors)
    shape, dtype = along(tensors[0].shape, axis, starts[-1]), tensors[0].dtype
    return tensors[0] if len(tensors) == 1 else _Concatenation(shape, dtype, tensors, axis, starts)


@dataclass(frozen=True, eq=False, slots=True)
class Source(Tensor):
    key: str

    def _parts(self, box: Box) -> Iterator[Part]:
        yield Part(box, self.key, box)


@dataclass(frozen=True, eq=False, slots=True)
class Hole(Tensor):
    def _parts(self, box: Box) -> Iterator[Part]:
        yield Part(box)


@dataclass(frozen=True, eq=False, slots=True)
class Rewritten(Tensor):
    inner: Tensor
    rewrite: Callable[[Part], Part]

    def _parts(self, box: Box) -> Iterator[Part]:
        return map(self.rewrite, self.inner.parts(box))


@dataclass(frozen=True, eq=False, slots=True)
class _Slice(Tensor):
    inner: Tensor
    axis: int
    start: int

    def _parts(self, box: Box) -> Iterator[Part]:
        for part in self.inner.parts(shifted(box, self.axis, self.start)):
            yield part._replace(target=shifted(part.target, self.axis, -self.start))


@dataclass(frozen=True, eq=False, slots=True)
class _Concatenation(Tensor):
    inners: Sequence[Tensor]
    axis: int
    starts: Shape

    def _parts(self, box: Box) -> Iterator[Part]:
        axis, starts, span = self.axis, self.starts, box[self.axis]
        for i in range(
            bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)
        ):
            own = range(
                max(span.start, starts[i]) - starts[i], min(span.stop, starts[i + 1]) - starts[i]
            )
            for part in self.inners[i].parts(along(box, axis, own)):
                yield part._replace(target=shifted(part.target, axis, starts[i]))


@dataclass(frozen=True, eq=False, slots=True)
class _Permuted(Tensor):
    inner: Tensor
    axes: tuple[int, ...]

    def _parts(self, box: Box) -> Iterator[Part]:
        for part in self.inner.parts(tuple(box[self.axes.index(i)] for i in range(len(box)))):
            yield part.then(Permute(self.axes), tuple(part.target[axis] for axis in self.axes))


@dataclass(frozen=True, eq=False, slots=True)
class _Reshaped(Tensor):
    inner: Tensor

    def _parts(self, box: Box) -> Iterator[Part]:
        for own, twin in reshaped(box, self.shape, self.inner.shape):
            parts = list(self.inner.parts(twin))
            if len(parts) == 1:
                yield parts[0].then(Reshape(extents(own)), own)
                continue
            # A part of the twin need not be a box here, so it is cut up and asked for again.
            for part in parts:
                for _, smaller in reshaped(part.target, self.inner.shape, self.shape):
                    yield from self._parts(smaller)


@dataclass(frozen=True, eq=False, slots=True)
class _Overlay(Tensor):
    upper: Tensor
    lower: Tensor

    def _parts(self, box: Box) -> Iterator[Part]:
        for part in self.upper.parts(box):
            yield from self.lower.parts(part.target) if part.key is None else [part]
