"""Add and Mul of two 8-bit tensors, which broadcast against each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Shape, check_affine, require, supported
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import Rounding, fma, round_half_away, shift_half_up

ADD_FRACTION_BITS = 11
MUL_FRACTION_BITS = 18


@dataclass(frozen=True)
class Binary:
    """What Add and Mul share."""

    first: Affine
    second: Affine
    output: Affine
    activation: Clamp = NO_CLAMP
    rounding: Rounding = "acl"

    def __post_init__(self) -> None:
        check_affine(self.first, self.second, self.output)
        largest = max(self.first.scale, self.second.scale, self.first.scale * self.second.scale)
        supported(max(largest, largest / self.output.scale) < 1e30, "The scales of the operands overflow float32.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.first.dtype, self.second.dtype, self.output.dtype

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and highest level of the result, with the activation merged in."""
        return self.activation.levels(self.output, self.rounding)

    def output_shape(self, *shapes: Shape) -> Shape:
        first, second = shapes
        require(
            len(first) == len(second) and all(a == b or 1 in (a, b) for a, b in zip(first, second, strict=True)),
            f"Shapes {list(first)} and {list(second)} do not broadcast.",
        )
        return np.broadcast_shapes(first, second)


@dataclass(frozen=True)
class Add(Binary):
    """first * ratio + second * ratio + offset: in ACL's fixed point where ACL uses it, otherwise in float32."""

    @cached_property
    def float_terms(self) -> tuple[float, float, float]:
        """Both ratios and the offset, as float32 values."""
        first, second = (np.float32(x.scale) / np.float32(self.output.scale) for x in (self.first, self.second))
        offset: Array | np.float32
        if self.rounding == "onnx":
            offset = self.output.zero_point - (first * self.first.zero_point + second * self.second.zero_point)
        else:
            offset = fma(-self.second.zero_point, second, fma(-self.first.zero_point, first, self.output.zero_point))
        return float(first), float(second), float(offset)

    @cached_property
    def fixed_terms(self) -> tuple[int, int, int] | None:
        """The same with 11 fraction bits, or None where the sum is taken in float32."""
        first, second, offset = self.float_terms
        if self.rounding == "onnx" or max(first, second) > 15 or (first + second) * 256 + abs(offset) >= 2**20:
            return None
        first, second, offset = round_half_away(np.array(self.float_terms) * 2**ADD_FRACTION_BITS)
        return int(first), int(second), int(offset)

    def reference(self, *inputs: Array) -> Array:
        a, b = (x.astype(np.int64) for x in inputs)
        if self.rounding == "onnx":
            first, second, offset = self.float_terms
            levels = np.rint(fma(a, first, fma(b, second, offset)))
        elif self.fixed_terms is None:
            first, second, offset = self.float_terms
            levels = np.rint(a.astype(np.float32) * first + offset + b.astype(np.float32) * second)
        else:
            first, second, offset = self.fixed_terms
            levels = shift_half_up(shift_half_up(a * first + b * second + offset, 3), ADD_FRACTION_BITS - 3)
        return np.asarray(np.clip(levels, *self.levels), self.output.dtype)


@dataclass(frozen=True)
class Mul(Binary):
    """The product of the centred levels: in ACL's fixed point where ACL uses it, otherwise in float32."""

    @property
    def ratio(self) -> float:
        """first scale * second scale / output scale, in float32."""
        return float(np.float32(self.first.scale) * np.float32(self.second.scale) / np.float32(self.output.scale))

    @property
    def fixed_ratio(self) -> int | None:
        """The ratio cut to 18 fraction bits, or None where a product might not fit the other 14."""
        fits = self.ratio * 2**16 + self.output.zero_point <= 2**13 - 1
        return int(self.ratio * 2**MUL_FRACTION_BITS) if fits and self.rounding != "onnx" else None

    def reference(self, *inputs: Array) -> Array:
        a, b = (x.astype(np.int64) - own.zero_point for x, own in zip(inputs, (self.first, self.second), strict=True))
        if self.rounding == "onnx":
            steps = np.rint((a * b).astype(np.float32) * self.ratio + self.output.zero_point) - self.output.zero_point
        elif self.fixed_ratio is None:
            product = self.first.dequantize(inputs[0]) * self.second.dequantize(inputs[1])
            steps = np.rint(product * (1 / np.float32(self.output.scale)))
        else:
            steps = shift_half_up(shift_half_up(a * b * self.fixed_ratio >> 8, 8), 2)
        return np.asarray(np.clip(steps + self.output.zero_point, *self.levels), self.output.dtype)
