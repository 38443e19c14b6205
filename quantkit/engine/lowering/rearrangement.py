"""The cheapest work that turns a view into a tensor of its own, in each pair of layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from math import prod
from typing import cast

import numpy as np

from quantkit.engine.lowering.changes import Change, Reshaped, shape_after
from quantkit.engine.lowering.views import View, longest_merge, outer_sum
from quantkit.engine.ops.movement import Gather, GatherChannels, Transpose
from quantkit.engine.ops.operator import supported
from quantkit.engine.plan import (
    CONVERSION_COST,
    NEEDS_ORIGINAL,
    Alias,
    Choices,
    Kernel,
    Layout,
    Layouts,
    Operation,
    Step,
    Tensor,
    Work,
)
from quantkit.numerics.affine import Array, LevelType

# A gather holds an index for each element of a row.
_SHORT_ROW, _LONGEST_ROW = 2**12, 2**20
_SHORT_RUN = 16
# A view holds coordinates for each index of an axis. With 33 million, planning took 7 s and 1 GB.
_LONGEST_VIEW = 2**22


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """Reads either layout and writes either, so a Transpose next to a convolution often moves nothing."""

    view: View
    dtype: str
    _works: dict[Layouts, Work] = field(default_factory=dict)

    @property
    def _of_levels(self) -> bool:
        return self.dtype in ("uint8", "int8")

    @cached_property
    def choices(self) -> Choices:
        # With two axes or fewer, both layouts are the same.
        ranks, cost = (len(self.view.source_shape), len(self.view.axes)), cache(self._cost)
        return {
            layouts: cost(tuple(own if rank > 2 else Layout.ORIGINAL for own, rank in zip(layouts, ranks, strict=True)))
            for layouts in product(Layout, Layout)
        }

    def configure(self, layouts: Layouts) -> Work:
        if layouts not in self._works:
            self._works[layouts] = self._work(layouts)
        return self._works[layouts]

    def _work(self, layouts: Layouts) -> Work:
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
        if _run(offsets) >= _SHORT_RUN or (self._of_levels and row <= _SHORT_ROW):
            return 1
        return 2 * CONVERSION_COST if self._of_levels else CONVERSION_COST

    def _gathers_channels(self, offsets: list[Array]) -> bool:
        """Whether short rows of levels each give one row, or longer ones do so without runs to copy or transpose."""
        row = prod(map(len, offsets[self._untouched_axes(offsets) :]))
        in_blocks = _run(offsets) >= _SHORT_RUN or (len(offsets[-1]) >= _SHORT_RUN <= _run(offsets[:-1] or offsets))
        return self._of_levels and row <= (_SHORT_ROW if in_blocks else _LONGEST_ROW)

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
        if self._of_levels and outer == [(count, rows * columns)] and (row_stride, column_stride) == (1, rows):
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
        if (axis[1:] - axis[:-1] != stride).any():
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
    """Adds the steps for changes to tensors, each as one view of the tensor that the first change began with.

    The blocks of a network repeat the same changes, so each view and its action are made once.
    """

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._known: dict[Tensor, tuple[Tensor, View]] = {}
        self._whole, self._action = cache(View.of), cache(Rearrangement)
        self._changed = cache(lambda view, change: change.view_of(view))

    def rearranged(self, name: str, x: Tensor, changes: Sequence[Change], output: Tensor | None = None) -> Tensor:
        output = output or Tensor(name, shape_after(x.shape, changes), x.dtype)
        supported(all(output.shape), "Its output is empty.")
        only_reshapes = len(changes) == 1 and isinstance(changes[0], Reshaped)
        if only_reshapes and prod(x.shape) > _LONGEST_VIEW < longest_merge(x.shape, output.shape):
            self._steps.append(Step(name, Operation(NEEDS_ORIGINAL, lambda _: Alias()), (x,), (output,)))
            return output
        source, view = self._known.get(x) or (x, self._whole(x.shape or (1,)))
        for change in changes:
            if self._changed(view, change) is None:
                # Every shape can be cut out of one flat axis, so such a copy is the way to any of them.
                flat = Tensor(name, (prod(view.shape),), x.dtype)
                self._add(name, source, self._changed(view, Reshaped(flat.shape)), flat)
                source, view = flat, self._whole(flat.shape)
            view = self._changed(view, change)
        self._add(name, source, view, output)
        self._known[output] = source, view
        return output

    def _add(self, name: str, source: Tensor, view: View, output: Tensor) -> None:
        self._steps.append(Step(name, self._action(view, str(source.dtype)), (source,), (output,)))
