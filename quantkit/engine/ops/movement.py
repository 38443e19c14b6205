"""Operators that move values. All but Gather are for 8 bits."""

from dataclasses import dataclass
from math import prod

import numpy as np

from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Affine, Array, LevelType


@dataclass(frozen=True)
class Concat:
    """Inputs joined along an NHWC axis, each rescaled if it is not quantized like the output."""

    inputs: tuple[Affine, ...]
    output: Affine
    axis: int = 3

    def __post_init__(self) -> None:
        check_affine(*self.inputs, self.output)
        require(self.inputs and self.axis in range(4), "Concat needs an input and an axis from 0 to 3.")

    @property
    def types(self) -> tuple[str, ...]:
        return tuple(affine.dtype for affine in (*self.inputs, self.output))

    def output_shape(self, *shapes: Shape) -> Shape:
        axis = self.axis
        others = {(*shape[:axis], *shape[axis + 1 :]) for shape in map(image_shape, shapes)}
        require(len(others) == 1, f"Shapes {list(shapes)} cannot be joined along axis {axis}.")
        return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]

    def reference(self, *inputs: Array) -> Array:
        parts = [
            x if affine == self.output else Table.rescaling(affine, self.output).reference(x)
            for affine, x in zip(self.inputs, inputs, strict=True)
        ]
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class GatherChannels:
    """Output channel c is input channel channels[c]: Split, Slice and channel shuffle."""

    dtype: LevelType
    channels: tuple[int, ...]

    @property
    def types(self) -> tuple[str, ...]:
        return self.dtype, self.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        *others, present = image_shape(*shapes)
        require(all(0 <= c < present for c in self.channels), f"A channel to gather is not among {present}.")
        return *others, len(self.channels)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0][..., list(self.channels)]


@dataclass(frozen=True, eq=False)
class Gather:
    """Output [row, column] is the input's value number rows[row] + columns[column]. Neither is negative."""

    dtype: str
    rows: Array
    columns: Array

    @property
    def types(self) -> tuple[str, ...]:
        return self.dtype, self.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        require(self.rows.max() + self.columns.max() < prod(*shapes), "A value to gather lies past the input.")
        return len(self.rows), 1, 1, len(self.columns)

    def reference(self, *inputs: Array) -> Array:
        return np.take(inputs[0], self.rows[:, None, None, None] + self.columns)


@dataclass(frozen=True)
class Pad:
    """Constant padding of the (height, width, channel) axes, with one level or one for each output channel."""

    dtype: LevelType
    before: tuple[int, int, int]
    after: tuple[int, int, int]
    level: int | tuple[int, ...]

    def __post_init__(self) -> None:
        require(min(*self.before, *self.after) >= 0, "Pads cannot be negative.")
        require(np.array_equal(self.level, np.array(self.level).astype(self.dtype)), f"Pad needs a {self.dtype} level.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.dtype, self.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, *sizes = image_shape(*shapes)
        shape = batch, *(sum(parts) for parts in zip(self.before, sizes, self.after, strict=True))
        require(np.size(self.level) in (1, shape[3]), f"Pad needs one level or {shape[3]}.")
        return shape

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        y = np.full(self.output_shape(x.shape), self.level, self.dtype)
        (top, left, first), (_, height, width, channels) = self.before, x.shape
        y[:, top : top + height, left : left + width, first : first + channels] = x
        return y


@dataclass(frozen=True)
class Transpose:
    """NCHW to NHWC if `to_channels_last`, otherwise NHWC to NCHW."""

    dtype: LevelType
    to_channels_last: bool

    @property
    def types(self) -> tuple[str, ...]:
        return self.dtype, self.dtype

    @property
    def axes(self) -> tuple[int, ...]:
        return (0, 2, 3, 1) if self.to_channels_last else (0, 3, 1, 2)

    def output_shape(self, *shapes: Shape) -> Shape:
        return tuple(image_shape(*shapes)[axis] for axis in self.axes)

    def reference(self, *inputs: Array) -> Array:
        return np.ascontiguousarray(inputs[0].transpose(self.axes))
