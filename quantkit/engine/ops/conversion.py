"""From float32 to 8-bit levels and back, with the change of layout folded in."""

from dataclasses import dataclass
from math import prod

import numpy as np

from quantkit.engine.ops import functions
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.movement import Transpose
from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import ACL_BLOCK, Rounding


@dataclass(frozen=True)
class Quantize:
    """round((x * gain + offset) / scale) + zero point, halves to even; a NaN gives the lowest level.

    With `channels_first` the float tensor is NCHW. `gain` and `offset` have one entry, or one for each channel.
    `by_sample` is false where the first axis may count tokens, which then are all treated alike.
    """

    output: Affine
    channels_first: bool = False
    rounding: Rounding = "acl"
    gain: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    by_sample: bool = True

    def __post_init__(self) -> None:
        check_affine(self.output)

    @property
    def types(self) -> tuple[str, ...]:
        return "float32", self.output.dtype

    def multiplied(self, sample_size: int) -> int:
        """How many leading values of a sample are multiplied by 1 / scale: ACL divides only after its blocks of 16."""
        return 0 if self.rounding == "onnx" else sample_size - sample_size % ACL_BLOCK * self.by_sample

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = Transpose("uint8", True).output_shape(*shapes) if self.channels_first else image_shape(*shapes)
        require({len(self.gain), len(self.offset)} <= {1, shape[3]}, f"Expected 1 or {shape[3]} gains and offsets.")
        return shape

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        by_channel = (-1, 1, 1) if self.channels_first else (-1,)
        gain, offset = (np.array(values, np.float32).reshape(by_channel) for values in (self.gain, self.offset))
        scale, size = np.float32(self.output.scale), prod(x.shape[1:])
        in_blocks = (np.arange(size) < self.multiplied(size)).reshape(x.shape[1:])
        with np.errstate(over="ignore", invalid="ignore"):
            real = x * gain + offset
            levels = np.rint(np.where(in_blocks, real * (1 / scale), real / scale)) + self.output.zero_point
        y = np.asarray(np.fmin(np.fmax(levels, self.output.levels[0]), self.output.levels[1]), self.output.dtype)
        return Transpose(self.output.dtype, True).reference(y) if self.channels_first else y


@dataclass(frozen=True)
class Dequantize:
    """(level - zero point) * scale. With `channels_first` the float tensor is NCHW."""

    input: Affine
    channels_first: bool = False

    def __post_init__(self) -> None:
        check_affine(self.input)

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, "float32"

    def output_shape(self, *shapes: Shape) -> Shape:
        return Transpose("uint8", False).output_shape(*shapes) if self.channels_first else image_shape(*shapes)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return self.input.dequantize(Transpose(self.input.dtype, False).reference(x) if self.channels_first else x)


def as_formula(operator: Quantize | Dequantize) -> FloatMap:
    """For an operator that keeps the layout. The formula treats the rest of a sample as it does the whole blocks."""
    x = Formula.input(0)
    if isinstance(operator, Dequantize):
        return FloatMap(functions.dequantized(x, operator.input), operator.types)
    x = x if operator.gain == (1,) else x * Formula.constant(operator.gain)
    x = x if operator.offset == (0,) else x + Formula.constant(operator.offset)
    return FloatMap(functions.quantized(x, operator.output, operator.rounding == "onnx"), operator.types)
