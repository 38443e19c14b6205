"""Functions of one 8-bit tensor and its channel. However many nodes spell one, it becomes a single table."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from quantkit.engine.ops.operator import Shape
from quantkit.engine.ops.table import Table
from quantkit.engine.plan import NEEDS_NHWC, NEEDS_ORIGINAL, TAKES_EITHER, Choices, Tensor
from quantkit.numerics.affine import Array, LevelType


@dataclass(frozen=True, eq=False)
class LookUp:
    """`function` of the `operands`' values, or the levels of `source` where there are no operands.

    Values have the source's axes behind one more, for the 256 levels, so ONNX's constants broadcast against them.
    `axis` is the one axis of the source along which they differ, if any.
    """

    source: Tensor
    axis: int | None = None
    function: Callable[..., Array] = np.asarray
    operands: tuple["LookUp", ...] = ()

    def then(self, function: Callable[[Array], Array]) -> "LookUp":
        return LookUp(self.source, self.axis, function, (self,))

    def table(self) -> Table:
        """The look-up table, whose values must be levels, at each of the source's levels."""
        entries = self._evaluate().reshape(256, -1).T
        return Table(entries[0] if (entries == entries[0]).all() else entries, cast(LevelType, self.source.dtype))

    def _evaluate(self) -> Array:
        """Without recursion, and keeping only the values still needed, as a chain may be thousands long."""
        readers: Counter[LookUp] = Counter()
        pending = [self]
        while pending:
            for operand in pending.pop().operands:
                readers[operand] += 1
                if readers[operand] == 1:
                    pending.append(operand)
        levels = (np.arange(256) + np.iinfo(str(self.source.dtype)).min).astype(self.source.dtype)
        values = {
            look_up: levels.reshape(256, *(1,) * len(self.source.shape)) for look_up in readers if not look_up.operands
        }
        pending = [self]
        while pending:
            look_up = pending.pop()
            if look_up in values:
                continue
            if missing := [operand for operand in look_up.operands if operand not in values]:
                pending += [look_up, *missing]
                continue
            with np.errstate(all="ignore"):
                values[look_up] = look_up.function(*(values[operand] for operand in look_up.operands))
            for operand in look_up.operands:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
        return np.asarray(values[self])


def varying_axes(constant: Shape, shape: Shape) -> set[int]:
    """The axes of a tensor along which a constant that is broadcast to it differs."""
    return {len(shape) - len(constant) + axis for axis, size in enumerate(constant) if size != 1}


def can_be_channel(axes: set[int], rank: int) -> bool:
    """Whether there is at most one axis, and one that a layout puts last in memory."""
    return not axes or (rank > 1 and axes in ({1}, {rank - 1}))


def channel_choices(axis: int | None) -> Choices:
    """The layouts that put the axis last in memory."""
    return TAKES_EITHER if axis is None else NEEDS_NHWC if axis == 1 else NEEDS_ORIGINAL
