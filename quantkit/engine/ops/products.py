"""Products of two activations: matrices along the last two axes, which broadcast along the first two."""

from dataclasses import dataclass

import numpy as np

from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require, supported
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import fma


@dataclass(frozen=True)
class FloatMatMul:
    """A sum starts at zero and takes one fused multiply-add for each term."""

    types = ("float32", "float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        return _product_shape(*shapes)

    def reference(self, *inputs: Array) -> Array:
        (left, right), sums = inputs, np.zeros((), np.float32)
        for index in range(left.shape[3]):
            sums = fma(left[..., index, None], right[..., None, index, :], sums)
        return sums


@dataclass(frozen=True)
class MatMul:
    """The exact sum of the products of centred levels, as a float32, times both scales."""

    left: Affine
    right: Affine

    def __post_init__(self) -> None:
        check_affine(self.left, self.right)

    @property
    def types(self) -> tuple[str, ...]:
        return self.left.dtype, self.right.dtype, "float32"

    @property
    def scale(self) -> float:
        return float(np.float32(self.left.scale) * np.float32(self.right.scale))

    def output_shape(self, *shapes: Shape) -> Shape:
        supported(shapes[0][-1] * 255**2 < 2**31, "Its int32 sums can overflow.")
        return _product_shape(*shapes)

    def reference(self, *inputs: Array) -> Array:
        left, right = (x - float(own.zero_point) for x, own in zip(inputs, (self.left, self.right), strict=True))
        return np.asarray((left @ right).astype(np.float32) * self.scale)


def _product_shape(*shapes: Shape) -> Shape:
    left, right = map(image_shape, shapes)
    batches_fit = all(a == b or 1 in (a, b) for a, b in zip(left[:2], right[:2], strict=True))
    require(left[3] == right[2] > 0 and batches_fit, f"Shapes {list(left)} and {list(right)} cannot be multiplied.")
    return *np.broadcast_shapes(left[:2], right[:2]), left[2], right[3]
