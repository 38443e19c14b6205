"""The cheapest work that turns a view into a tensor of its own, in each pair of layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import cast

import numpy as np

from quantkit.engine.lowering.views import View, outer_sum
from quantkit.engine.ops.movement import Gather, GatherChannels, Transpose
from quantkit.engine.ops.operator import supported
from quantkit.engine.plan import CONVERSION_COST, Alias, Choices, Kernel, Layout, Layouts, Step, Tensor, Work
from quantkit.numerics.affine import Array, LevelType

# A gather holds an index for each element of a row.
_SHORT_ROW, _LONGEST_ROW = 2**12, 2**20
_SHORT_RUN = 16

Change = Callable[[View], View | None]


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """Reads either layout and writes either, so a Transpose next to a convolution often moves nothing."""

    view: View
    dtype: str

    @cached_property
    def choices(self) -> Choices:
        return {(source, result): self._cost((source, result)) for source, result in product(Layout, Layout)}

    def configure(self, layouts: Layouts) -> Work:
        offsets = self.view.offsets(layouts)
        if (work := self._in_place_or_transposed(offsets)) is not None:
            return work
        if not self._gathers_channels(offsets):
            return self._gather(offsets)
        outer = self._untouched_axes(offsets)
        rows = prod(map(len, offsets[:outer]))
        indices = outer_sum(offsets[outer:]) + sum(axis[0] for axis in offsets[:outer])
        shapes = (rows, 1, 1, prod(self.view.source_shape) // rows), (rows, 1, 1, len(indices))
        return Kernel(GatherChannels(cast(LevelType, self.dtype), tuple(indices.tolist())), shapes)

    def _cost(self, layouts: Layouts) -> int:
        offsets = self.view.offsets(layouts)
        if (work := self._in_place_or_transposed(offsets)) is not None:
            return 0 if isinstance(work, Alias) else CONVERSION_COST
        row = prod(map(len, offsets[self._untouched_axes(offsets) :]))
        if _run(offsets) >= _SHORT_RUN or (self.dtype != "float32" and row <= _SHORT_ROW):
            return 1
        return CONVERSION_COST if self.dtype == "float32" else 2 * CONVERSION_COST

    def _gathers_channels(self, offsets: list[Array]) -> bool:
        """Whether short rows of levels each give one row, or longer ones do so without runs to copy or transpose."""
        row = prod(map(len, offsets[self._untouched_axes(offsets) :]))
        in_blocks = _run(offsets) >= _SHORT_RUN or (len(offsets[-1]) >= _SHORT_RUN <= _run(offsets[:-1] or offsets))
        return self.dtype != "float32" and row <= (_SHORT_ROW if in_blocks else _LONGEST_ROW)

    def _gather(self, offsets: list[Array]) -> Kernel:
        """The columns are the innermost axes for as far as their stride stays the same."""
        offsets = _factored(offsets)
        inner = _even_axes(offsets)
        rows, columns = outer_sum([np.zeros(1, int), *offsets[:inner]]), outer_sum(offsets[inner:])
        operator = Gather(self.dtype, rows + columns.min(), columns - columns.min())
        return Kernel(operator, ((1, 1, 1, prod(self.view.source_shape)), (len(rows), 1, 1, len(columns))))

    def _in_place_or_transposed(self, offsets: list[Array]) -> Work | None:
        size = prod(self.view.source_shape)
        runs = _strided_runs(offsets) if prod(self.view.shape) == size else None
        if runs is None:
            return None
        if runs in ([], [(size, 1)]):
            return Alias()
        *outer, (rows, row_stride), (columns, column_stride) = [(1, size)] * (3 - len(runs)) + runs
        count = size // (rows * columns)
        if self.dtype != "float32" and outer == [(count, rows * columns)] and (row_stride, column_stride) == (1, rows):
            return Kernel(
                Transpose(cast(LevelType, self.dtype), True), ((count, columns, rows, 1), (count, rows, 1, columns))
            )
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


def _factored(offsets: list[Array]) -> list[Array]:
    """The last axis as two, if it is made of equal runs, as where the heads of an attention are joined."""
    *outer, last = offsets
    run = int(np.argmax(np.diff(last) != 1)) + 1 if len(last) > 1 else 1
    parts = [last[::run], np.arange(run)]
    return [*outer, *parts] if run >= _SHORT_RUN and np.array_equal(outer_sum(parts), last) else offsets


def _even_axes(offsets: list[Array]) -> int:
    """The first of the innermost axes that make one run of one stride, or the last real axis if that is uneven."""
    last = max((index for index, axis in enumerate(offsets) if len(axis) > 1), default=0)
    return next((first for first in range(last) if len(_strided_runs(offsets[first:]) or (0, 0)) == 1), last)


def _run(offsets: list[Array]) -> int:
    """How many values on end are neighbours in the source too."""
    offsets = _factored(offsets)
    runs = _strided_runs(offsets[_even_axes(offsets) :])
    return runs[0][0] if runs and runs[0][1] == 1 else 1


class Views:
    """Adds the steps for changes to tensors, each as one view of the tensor that the first change began with."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._known: dict[Tensor, tuple[Tensor, View]] = {}

    def rearranged(self, name: str, x: Tensor, changes: Sequence[Change], output: Tensor | None = None) -> Tensor:
        source, view = self._known.get(x) or (x, View.of(x.shape))
        for change in changes:
            changed = change(view)
            if changed is None:
                # Every shape can be cut out of one flat axis, so such a copy is the way to any of them.
                source = self._added(name, source, view.reshaped((prod(view.shape),)), None)
                changed = change(View.of(source.shape))
            assert changed is not None
            view = changed
        result = self._added(name, source, view, output)
        self._known[result] = source, view
        return result

    def _added(self, name: str, source: Tensor, view: View | None, output: Tensor | None) -> Tensor:
        assert view is not None
        supported(all(view.shape), "Its output is empty.")
        output = output or Tensor(name, view.shape, source.dtype)
        self._steps.append(Step(name, Rearrangement(view, str(source.dtype)), (source,), (output,)))
        return output
