"""Data movement as arithmetic on coordinates, so that any chain of such ops costs one copy at most.

Element (i, j, ...) of a view is the source's element at the coordinates `axes[0][i] + axes[1][j] + ...`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import numpy as np

from quantkit.engine.ops.operator import Shape
from quantkit.engine.plan import Layouts
from quantkit.numerics.affine import Array


@dataclass(frozen=True, eq=False)
class View:
    """Where each element of a rearranged tensor comes from. Neither side is empty, and a scalar has one axis."""

    source_shape: Shape
    axes: tuple[Array, ...]

    @classmethod
    def of(cls, shape: Shape) -> "View":
        """The view that moves nothing."""
        units = np.eye(len(shape), dtype=np.int32)
        return cls(shape, tuple(np.arange(size, dtype=np.int32)[:, None] * units[i] for i, size in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(len(axis) for axis in self.axes)

    def repeats(self, single: "View") -> bool:
        """Whether this does to each index of the first axis what `single` does to a source that has only one."""
        if len(self.source_shape) != len(single.source_shape):
            return False
        samples = View.of(self.source_shape).axes[0]
        expected = (single.axes[0][:1] + samples, *single.axes[1:])
        return len(self.axes) == len(expected) and all(map(np.array_equal, self.axes, expected))

    def transposed(self, order: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def taken(self, axis: int, indices: Array) -> "View":
        """numpy's `take` along one axis."""
        return replace(self, axes=(*self.axes[:axis], self.axes[axis][indices], *self.axes[axis + 1 :]))

    def reshaped(self, shape: Shape) -> "View | None":
        """None when the new axes cut across the old ones, as from (2, 3) to (3, 2)."""
        axes: list[Array] = []
        for old, new in _matching_runs(self.shape, shape):
            parts = _split(outer_sum(self.axes[old]), shape[new])
            if parts is None:
                return None
            axes += parts
        return replace(self, axes=tuple(axes))

    def offsets(self, layouts: Layouts) -> list[Array]:
        """For each axis of the result in memory, what each index adds to the position in the source's memory."""
        source, result = layouts
        stored = source.shape(self.source_shape)
        strides = np.zeros(len(stored), np.int64)
        strides[list(source.order(len(stored)))] = [prod(stored[place + 1 :]) for place in range(len(stored))]
        return [self.axes[axis] @ strides for axis in result.order(len(self.axes))]


def outer_sum(axes: Sequence[Array]) -> Array:
    """Several axes as one."""
    return reduce(lambda outer, inner: (outer[:, None] + inner).reshape(-1, *inner.shape[1:]), axes)


def longest_merge(old: Shape, new: Shape) -> int:
    """The longest axis that a view spells out, coordinate by coordinate, on its way from one shape to the other."""
    return max((prod(old[axes]) for axes, _ in _matching_runs(old, new)), default=1)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and new axes that hold equally many elements. Trailing ones join the last run."""
    i = j = 0
    while i < len(old):
        first_old, first_new = i, j
        i, j = i + 1, j + 1
        while (held := prod(old[first_old:i])) != (needed := prod(new[first_new:j])):
            i, j = (i + 1, j) if held < needed else (i, j + 1)
        if prod(old[i:]) == 1:
            i, j = len(old), len(new)
        yield slice(first_old, i), slice(first_new, j)


def _split(merged: Array, sizes: Shape) -> list[Array] | None:
    parts = [merged[:: prod(sizes[i + 1 :])][:size] for i, size in enumerate(sizes)]
    parts[1:] = [part - merged[0] for part in parts[1:]]
    return parts if len(parts) == 1 or np.array_equal(outer_sum(parts), merged) else None
