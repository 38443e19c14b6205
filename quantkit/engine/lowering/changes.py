"""The three changes that all data movement is made of. They are values, so equal chains of them share their work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.engine.lowering.views import View
from quantkit.engine.ops.operator import Shape


@dataclass(frozen=True)
class Reshaped:
    shape: Shape

    def shape_of(self, shape: Shape) -> Shape:
        return self.shape

    def view_of(self, view: View) -> View | None:
        return view.reshaped(self.shape or (1,))


@dataclass(frozen=True)
class Transposed:
    order: tuple[int, ...]

    def shape_of(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)

    def view_of(self, view: View) -> View:
        return view.transposed(self.order or (0,))


@dataclass(frozen=True)
class Taken:
    """numpy's `take` along one axis."""

    axis: int
    indices: range | tuple[int, ...]

    def shape_of(self, shape: Shape) -> Shape:
        return *shape[: self.axis], len(self.indices), *shape[self.axis + 1 :]

    def view_of(self, view: View) -> View:
        own = self.indices
        return view.taken(
            self.axis, np.arange(own.start, own.stop, own.step) if isinstance(own, range) else np.array(own)
        )


Change = Reshaped | Transposed | Taken


def shape_after(shape: Shape, changes: Sequence[Change]) -> Shape:
    for change in changes:
        shape = change.shape_of(shape)
    return shape
