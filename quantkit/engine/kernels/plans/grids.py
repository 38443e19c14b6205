"""Offsets of the pixels of a band. Stored, they would outweigh a small model's weights, so tasks write long ones."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.grids import VECTORS_A_TURN, fill_grid
from quantkit.engine.kernels.plans.calls import Call, call
from quantkit.engine.kernels.plans.spans import SHARED, Offsets, Span, scratch
from quantkit.engine.ops.operator import require

_LONGEST_STORED = 256


class _Written(Offsets):
    def __init__(self, span: Span, count: int, furthest: int) -> None:
        require(furthest < 2**31, "A layer spans over 2 GiB. Check its attributes.")
        self.span, self.count, self._reach = span, count, furthest

    def reach(self, count: int | None = None) -> int:
        return self._reach


class Grid(NamedTuple):
    """first + row * pitch + column * step, in rows of `columns`. Without those it is one endless row."""

    step: int
    columns: int | None = None
    pitch: int = 0
    first: int = 0

    def table(self, cpu: Cpu, count: int, after: Span) -> tuple[Offsets, list[Call], Span]:
        """The first `count` offsets, in whole rows, with the calls that write them and the last span that is in use.

        If `after` is scratch, it is left as it is.
        """
        columns = self.columns or count
        rows = count // columns
        if count <= _LONGEST_STORED:
            return _stored(self, rows, columns), [], after
        space = scratch(4 * count, after)
        target = space.holding(4 * count + VECTORS_A_TURN * cpu.width)
        sizes = {"first": self.first, "rows": rows, "pitch": self.pitch, "columns": columns, "step": self.step}
        furthest = self.first + (rows - 1) * self.pitch + (columns - 1) * self.step
        return _Written(space, count, furthest), [call(fill_grid, cpu, target=target, **sizes)], space


@lru_cache(maxsize=4096)
def _stored(grid: Grid, rows: int, columns: int) -> Offsets:
    return Offsets(grid.first + np.arange(rows)[:, None] * grid.pitch + np.arange(columns) * grid.step, SHARED)
