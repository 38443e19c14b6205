"""Operators for the few layers that a quantized model leaves in float32, so that they need not leave the engine.

Each fixes the order of its roundings, so every CPU gives the same result.
"""

from dataclasses import dataclass
from math import factorial, log

import numpy as np

from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Shape, frozen, image_shape, require, supported
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Array

# exp(t) = 2^n * exp(t - n * ln 2). The first part of ln 2 has so few bits that its product with n is exact.
EXP_LIMIT, LOG2_E, LN2_PARTS = 87.0, 1 / log(2), (355 / 512, log(2) - 355 / 512)
EXP_SERIES = tuple(1 / factorial(power) for power in range(7, -1, -1))


@dataclass(frozen=True, eq=False)
class FloatConvolution:
    """Weights [out, in / groups, height, width]. A sum starts at the bias and takes one fused multiply-add a weight."""

    weights: Array
    bias: Array
    window: Window
    groups: int = 1
    types = ("float32", "float32")

    def __post_init__(self) -> None:
        shape = self.weights.shape
        require(
            shape[2:] == self.window.kernel and self.weights.size and self.bias.shape == shape[:1],
            f"Weights of shape {list(shape)} do not go with the bias or with {self.window}.",
        )
        require(self.groups > 0 and shape[0] % self.groups == 0, f"{shape[0]} channels make no {self.groups} groups.")
        for name in ("weights", "bias"):
            object.__setattr__(self, name, frozen(getattr(self, name), np.float32))

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(channels == self.weights.shape[1] * self.groups, f"The weights do not take {channels} channels.")
        return batch, *self.window.output_size(height, width), len(self.weights)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        outputs, depth = self.weights.shape[:2]
        sums = np.broadcast_to(self.bias, self.output_shape(x.shape))
        first_inputs = np.arange(outputs) // (outputs // self.groups) * depth
        for row, column, seen in self.window.slide(x.astype(np.float64), fill=0):
            for index in range(depth):
                sums = (seen[..., first_inputs + index] * self.weights[:, index, row, column] + sums).astype(np.float32)
        return sums


@dataclass(frozen=True)
class FloatUnary:
    """clamp(x * gain + offset), then its sigmoid if `logistic`, then times x if `gated`, as in hard-swish and SiLU.

    There is one gain and offset, or one for each channel.
    """

    gain: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    clamp: Clamp = NO_CLAMP
    gated: bool = False
    logistic: bool = False
    types = ("float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = image_shape(*shapes)
        require({len(self.gain), len(self.offset)} <= {1, shape[3]}, f"Expected 1 or {shape[3]} gains and offsets.")
        return shape

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        gain, offset = np.array(self.gain, np.float32), np.array(self.offset, np.float32)
        y = np.clip(x * gain + offset, np.float32(self.clamp.low), np.float32(self.clamp.high))
        y = _sigmoid(y) if self.logistic else y
        return np.asarray(y * x if self.gated else y)


@dataclass(frozen=True)
class FloatBinary:
    """The sum or the product of a tensor and a second, which has its shape or one pixel for each image."""

    multiplies: bool
    types = ("float32", "float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        first, second = map(image_shape, shapes)
        supported(
            second in (first, (first[0], 1, 1, first[3])), f"Shape {list(second)} does not go with {list(first)}."
        )
        return first

    def reference(self, *inputs: Array) -> Array:
        first, second = inputs
        return np.asarray(first * second if self.multiplies else first + second)


@dataclass(frozen=True)
class FloatMean:
    """A global average pool, which sums each row from the left, then the rows from the top."""

    types = ("float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(height and width, "An empty image has no mean.")
        return batch, 1, 1, channels

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return np.asarray(x.cumsum(2)[:, :, -1:].cumsum(1)[:, -1:] / np.float32(x.shape[1] * x.shape[2]))


def _sigmoid(x: Array) -> Array:
    """From float32 sums, products and one quotient, as libraries' exponentials differ in their last bits."""
    exponent = np.clip(-x, -EXP_LIMIT, EXP_LIMIT)
    doublings = np.rint(exponent * LOG2_E)
    rest = exponent - doublings * LN2_PARTS[0] - doublings * LN2_PARTS[1]
    series = np.zeros_like(rest)
    for coefficient in EXP_SERIES:
        series = series * rest + coefficient
    return np.asarray(1 / (np.ldexp(series, np.nan_to_num(doublings).astype(np.int32)) + 1))
