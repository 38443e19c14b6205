"""The cheapest work that turns a view into a tensor of its own, in each pair of layouts."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import prod

import numpy as np

from quantkit.engine.lowering.views import View, outer_sum
from quantkit.engine.ops.movement import GatherChannels, Transpose
from quantkit.engine.plan import CONVERSION_COST, Alias, Choices, HostCall, Kernel, Layout, Layouts, Work
from quantkit.numerics.affine import Array, LevelType

# A gather holds an index for each element of a row.
_SHORT_ROW, _LONGEST_ROW = 2**12, 2**20


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """Reads either layout and writes either, so a Transpose next to a convolution often moves nothing."""

    view: View
    dtype: LevelType

    @cached_property
    def choices(self) -> Choices:
        return {(source, result): self._cost((source, result)) for source, result in product(Layout, Layout)}

    def configure(self, layouts: Layouts) -> Work:
        offsets = self.view.offsets(layouts)
        if (work := self._in_place_or_transposed(offsets)) is not None:
            return work
        outer = self._untouched_axes(offsets)
        if prod(map(len, offsets[outer:])) > _LONGEST_ROW:
            return HostCall(partial(_gather, offsets), "gather")
        rows = prod(map(len, offsets[:outer]))
        indices = outer_sum(offsets[outer:]) + sum(axis[0] for axis in offsets[:outer])
        shapes = (rows, 1, 1, prod(self.view.source_shape) // rows), (rows, 1, 1, len(indices))
        return Kernel(GatherChannels(self.dtype, tuple(indices.tolist())), shapes)

    def _cost(self, layouts: Layouts) -> int:
        offsets = self.view.offsets(layouts)
        if (work := self._in_place_or_transposed(offsets)) is not None:
            return 0 if isinstance(work, Alias) else CONVERSION_COST
        row = prod(map(len, offsets[self._untouched_axes(offsets) :]))
        return 1 if row <= _SHORT_ROW else 2 * CONVERSION_COST if row <= _LONGEST_ROW else 4 * CONVERSION_COST

    def _in_place_or_transposed(self, offsets: list[Array]) -> Work | None:
        size = prod(self.view.source_shape)
        runs = _strided_runs(offsets) if prod(self.view.shape) == size else None
        if runs is None:
            return None
        if runs in ([], [(size, 1)]):
            return Alias()
        *outer, (rows, row_stride), (columns, column_stride) = [(1, size)] * (3 - len(runs)) + runs
        count = size // (rows * columns)
        if outer == [(count, rows * columns)] and (row_stride, column_stride) == (1, rows):
            return Kernel(Transpose(self.dtype, True), ((count, columns, rows, 1), (count, rows, 1, columns)))
        return None

    def _untouched_axes(self, offsets: list[Array]) -> int:
        """How many outer axes step through the source in order, with all else inside each of their rows."""
        row = prod(self.view.source_shape)
        first = sum(int(axis[0]) for axis in offsets)
        for count, axis in enumerate(offsets[:-1]):
            inner = offsets[count + 1 :]
            highest = first + sum(int((other - other[0]).max()) for other in inner)
            row, remainder = divmod(row, len(axis))
            if remainder or highest >= row or not np.array_equal(axis - axis[0], np.arange(len(axis)) * row):
                return count
        return len(offsets) - 1


def _strided_runs(offsets: list[Array]) -> list[tuple[int, int]] | None:
    """The (length, stride) of each axis, with those merged that continue each other. None if one is uneven."""
    runs: list[tuple[int, int]] = []
    for axis in offsets:
        if len(axis) == 1:
            continue
        length, stride = len(axis), int(axis[1] - axis[0])
        if (np.diff(axis) != stride).any():
            return None
        if runs and runs[-1][1] == length * stride:
            length *= runs.pop()[0]
        runs.append((length, stride))
    return runs


def _gather(offsets: list[Array], x: Array) -> Array:
    return np.take(x, outer_sum(offsets))
