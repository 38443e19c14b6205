"""Max and average pooling. A global pool is one whose window is the whole image."""

from dataclasses import dataclass

import numpy as np

from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require
from quantkit.engine.ops.output_stage import Requantize
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine, Array, LevelType
from quantkit.numerics.multiplier import fixed_point, fixed_point_reciprocal
from quantkit.numerics.rounding import Rounding


@dataclass(frozen=True)
class MaxPool:
    """The largest level in each window. The scale and zero point stay as they are."""

    dtype: LevelType
    window: Window

    @property
    def types(self) -> tuple[str, ...]:
        return self.dtype, self.dtype

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, *shapes)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return np.asarray(np.max([seen for _, _, seen in self.window.slide(x, int(np.iinfo(self.dtype).min))], 0))


@dataclass(frozen=True)
class AveragePool:
    """The mean of each window: by ACL's formula if input and output are quantized alike, otherwise in float32."""

    input: Affine
    output: Affine
    window: Window
    count_include_pad: bool = False
    activation: Clamp = NO_CLAMP
    rounding: Rounding = "acl"

    def __post_init__(self) -> None:
        check_affine(self.input, self.output)
        require(self.input.scale / self.output.scale < 1e30, "input scale / output scale overflows float32.")
        require(np.prod(self.window.kernel) <= 2**23, "A pool over more than 2^23 values can overflow its int32 sum.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, self.output.dtype

    @property
    def follows_acl(self) -> bool:
        """Whether ACL's fixed-point formula covers this pool."""
        counts_padding = self.count_include_pad and any(self.window.pads)
        return self.rounding != "onnx" and self.input == self.output and not counts_padding

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, *shapes)

    def averaging(self, height: int, width: int) -> tuple[Array, Requantize]:
        """What to add to each window's sum of levels and the stage that divides it, both [rows, columns, 1]."""
        present = self._counts(height, width, padding=False)
        low, high = self.activation.levels(self.output, self.rounding)
        if self.follows_acl:
            stage = Requantize("single", *fixed_point_reciprocal(present), 0, low, high, self.output.dtype)
            return np.zeros_like(present), stage
        divisor = self._counts(height, width, self.count_include_pad).astype(np.float32)
        scale = np.float32(self.input.scale) / (np.float32(self.output.scale) * divisor)
        stage = Requantize("float", *fixed_point(scale), self.output.zero_point, low, high, self.output.dtype)
        return -self.input.zero_point * present, stage

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        bias, stage = self.averaging(*x.shape[1:3])
        return stage.apply(sum((seen.astype(np.int64) for _, _, seen in self.window.slide(x, 0)), bias))

    def _counts(self, height: int, width: int, padding: bool) -> Array:
        (_, rows), (_, columns) = self.window.inside(0, height, padding), self.window.inside(1, width, padding)
        return np.outer(rows, columns)[..., None]


def _pooled_shape(window: Window, shape: Shape) -> Shape:
    batch, height, width, channels = image_shape(shape)
    require(
        all(window.pads[axis] < window.span(axis) and window.inside(axis, shape[1 + axis])[1].all() for axis in (0, 1)),
        f"With pads {window.pads}, a pooling window holds nothing but padding.",
    )
    return batch, *window.output_size(height, width), channels
