"""Max and average pooling. A global pool is one whose window is the whole image."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Shape, check_affine, image_shape, supported
from quantkit.engine.ops.output_stage import Requantize
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine, Array, LevelType
from quantkit.numerics.multiplier import fixed_point, fixed_point_reciprocal
from quantkit.numerics.rounding import ACL_BLOCK, Rounding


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
class FloatMaxPool:
    """The largest value in each window. It passes over NaNs."""

    window: Window
    types = ("float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, *shapes)

    def reference(self, *inputs: Array) -> Array:
        largest = np.array(-np.inf, np.float32)
        for _, _, seen in self.window.slide(inputs[0], -np.inf):
            largest = np.where(seen > largest, seen, largest)
        return largest


@dataclass(frozen=True)
class AveragePool:
    """The mean of each window. ACL has one formula if input and output are quantized alike, and one if not.

    `is_reduction` asks for a third, that of its mean along one axis.
    """

    input: Affine
    output: Affine
    window: Window
    count_include_pad: bool = False
    activation: Clamp = NO_CLAMP
    rounding: Rounding = "acl"
    is_reduction: bool = False

    def __post_init__(self) -> None:
        check_affine(self.input, self.output)
        supported(self.input.scale / self.output.scale < 1e30, "input scale / output scale overflows float32.")
        supported(np.prod(self.window.kernel) <= 2**23, "A pool over more than 2^23 values can overflow its int32 sum.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, self.output.dtype

    @property
    def follows_acl(self) -> bool:
        """Whether ACL has this pool, with an offset that float32 resolves."""
        counts_padding = self.count_include_pad and any(self.window.pads)
        usable = self.input.dtype == self.output.dtype and 2**-60 < self.input.scale / self.output.scale < 2**12
        return self.rounding != "onnx" and usable and not counts_padding

    def output_shape(self, *shapes: Shape) -> Shape:
        return _pooled_shape(self.window, *shapes)

    def averaging(self, height: int, width: int, channels: int) -> tuple[Array, dict[range, Requantize]]:
        """What to add to each window's sum, and the stage that divides it, both [rows, columns, 1], by channels."""
        present = self._counts(height, width, padding=False)
        low, high = self.activation.levels(self.output, self.rounding)
        if not self.follows_acl:
            divisor = self._counts(height, width, self.count_include_pad).astype(np.float32)
            factor = np.float32(self.input.scale) / (np.float32(self.output.scale) * divisor)
            stage = Requantize("float", *fixed_point(factor), self.output.zero_point, low, high, self.output.dtype)
            return -self.input.zero_point * present, {range(channels): stage}
        blocked = channels - channels % ACL_BLOCK
        scale, new_scale = np.float32(self.input.scale), np.float32(self.output.scale)
        if self.is_reduction:
            slope = fixed_point(scale / (new_scale * present.astype(np.float32)))
            intercept = float(self.output.zero_point - scale * self.input.zero_point / new_scale)
            stage = Requantize("line", *slope, 0, low, high, self.output.dtype, intercept)
            fused = replace(stage, rule="line by fma")
            return np.zeros_like(present), {range(blocked): stage, range(blocked, channels): fused}
        if self.input == self.output:
            stage = Requantize("single", *fixed_point_reciprocal(present), 0, low, high, self.output.dtype)
            return np.zeros_like(present), {range(channels): stage}
        ratio = new_scale / scale
        quotient = ratio / (1 / present.astype(np.float32))
        offset = self.output.zero_point - int(np.float32(self.input.zero_point) / ratio)
        stage = Requantize("float", *fixed_point(1 / quotient), offset, low, high, self.output.dtype)
        multiplier, shift = fixed_point(quotient)
        dividing = replace(stage, rule="quotient", multiplier=multiplier, shift=shift)
        stages = {range(blocked): stage, range(blocked, channels): dividing}
        return np.zeros_like(present), stages

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        bias, stages = self.averaging(*x.shape[1:])
        sums = sum((seen.astype(np.int64) for _, _, seen in self.window.slide(x, 0)), bias)
        return np.concatenate([stage.apply(sums[..., own]) for own, stage in stages.items()], -1)

    def _counts(self, height: int, width: int, padding: bool) -> Array:
        (_, rows), (_, columns) = self.window.inside(0, height, padding), self.window.inside(1, width, padding)
        return np.outer(rows, columns)[..., None]


def _pooled_shape(window: Window, shape: Shape) -> Shape:
    batch, height, width, channels = image_shape(shape)
    supported(
        all(window.pads[axis] < window.span(axis) and window.inside(axis, shape[1 + axis])[1].all() for axis in (0, 1)),
        f"With pads {window.pads}, a pooling window holds nothing but padding.",
    )
    return batch, *window.output_size(height, width), channels
