"""The configuration of a convolution, a depthwise convolution or a fully connected layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from quantkit.engine.ops.activation import NO_CLAMP, Clamp
from quantkit.engine.ops.operator import Shape, check_affine, frozen, image_shape, require, supported
from quantkit.engine.ops.output_stage import KeepInt32, OutputStage, Requantize, ToFloat
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.multiplier import fixed_point, real_multiplier
from quantkit.numerics.rounding import Rounding, rule_for

Kind = Literal["convolution", "depthwise", "fully connected"]
Output = Affine | Literal["float32", "int32"]


@dataclass(frozen=True, eq=False)
class Convolution:
    """output_stage(sum((x - input zero point) * (w - weight zero point)) + bias).

    `bias` is int32 in units of input scale * weight scale, or float32 in real units for a float32 output.
    `kind` names the ACL operator to follow. Left out, it is "depthwise" when each of several groups has one input.
    A fully connected layer is a 1x1 convolution of a [rows, 1, 1, depth] tensor.
    """

    input: Affine
    weights: Weights
    bias: Array | None
    output: Output
    window: Window
    groups: int = 1
    activation: Clamp = NO_CLAMP
    rounding: Rounding = "acl"
    kind: Kind | None = None

    def __post_init__(self) -> None:
        if self.kind is None:
            depthwise = self.groups > 1 and self.weights.shape[1] == 1
            object.__setattr__(self, "kind", "depthwise" if depthwise else "convolution")
        self._check_geometry()
        self._check_output()
        if self.bias is not None:
            object.__setattr__(self, "bias", frozen(self.bias))
            self._check_bias(self.bias)
        if self.weights.levels is not None:
            self._check_accumulator()

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, self.output.dtype if isinstance(self.output, Affine) else self.output

    @property
    def input_channels(self) -> int:
        return self.weights.shape[1] * self.groups

    @property
    def output_channels(self) -> int:
        return self.weights.shape[0]

    @property
    def input_offset(self) -> int:
        """What the matrix multiply adds to each input level: the negated zero point."""
        return -int(self.input.zero_point)

    @property
    def weight_offset(self) -> Array:
        """The negated zero points of the weights. ACL's per-channel weights have none, so theirs is 0."""
        return np.asarray(-self.weights.zero_point.astype(np.int32))

    @property
    def skips_im2col(self) -> bool:
        """Whether the NHWC input already is the matrix to multiply."""
        return self.window.is_pointwise

    @cached_property
    def integer_bias(self) -> Array:
        """What each channel's accumulator starts from."""
        if self.bias is None or self.bias.dtype == np.float32:
            return frozen(np.zeros(self.output_channels), np.int32)
        return self.bias

    @cached_property
    def output_stage(self) -> OutputStage:
        """The multiplier and shift of each channel, with the activation merged into the clamp."""
        scale = np.broadcast_to(self.weights.scale, self.output_channels)
        if isinstance(self.output, Affine):
            multiplier, shift = fixed_point(real_multiplier(self.input.scale, scale, self.output.scale))
            low, high = self.activation.levels(self.output, self.rounding)
            rule = rule_for(self.rounding, self.kind == "depthwise")
            zero_point = int(self.output.zero_point)
            return Requantize(rule, frozen(multiplier), frozen(shift), zero_point, low, high, self.output.dtype)
        if self.output == "int32":
            return KeepInt32()
        bias = self.bias if self.bias is not None and self.bias.dtype == np.float32 else np.zeros_like(scale)
        low_real, high_real = float(self.activation.low), float(self.activation.high)
        return ToFloat(frozen(np.float32(self.input.scale) * scale), frozen(bias), low_real, high_real)

    @cached_property
    def weight_totals(self) -> Array:
        """The sum of each output channel's centred weights."""
        return frozen(self.weights.centred().sum((1, 2, 3), np.int64))

    @cached_property
    def accumulator_range(self) -> tuple[Array, Array]:
        """The least and the greatest accumulator that any input gives, for each channel."""
        total, size = self.weight_totals, np.abs(self.weights.centred()).sum((1, 2, 3), np.int64)
        positive, negative = (total + size) // 2, (total - size) // 2
        low, high = (level + self.input_offset for level in self.input.levels)
        bias = self.integer_bias
        return bias + low * positive + high * negative, bias + high * positive + low * negative

    def with_weights(self, levels: Array) -> "Convolution":
        """The same layer with weights that arrived at run time."""
        return replace(self, weights=self.weights.filled(levels))

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(
            channels == self.input_channels,
            f"The weights take {self.input_channels} input channels, but the input has {channels}. Check its layout.",
        )
        return batch, *self._output_size(height, width), self.output_channels

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        # Every sum is an integer below 2^53, so float64 is exact, and it has a fast matrix product.
        sums = np.zeros(self.output_shape(x.shape))
        weights = self.weights.centred().astype(np.float64).reshape(self.groups, -1, *self.weights.shape[1:])
        for row, column, seen in self._slide(x.astype(np.float64) + self.input_offset):
            by_group = seen.reshape(-1, self.groups, self.weights.shape[1]).swapaxes(0, 1)
            sums += (by_group @ weights[..., row, column].swapaxes(1, 2)).swapaxes(0, 1).reshape(sums.shape)
        return self.output_stage.apply(sums.astype(np.int64) + self.integer_bias)

    def _output_size(self, height: int, width: int) -> tuple[int, int]:
        return self.window.output_size(height, width)

    def _slide(self, centred: Array) -> Iterator[tuple[int, int, Array]]:
        return self.window.slide(centred, fill=0)

    def _check_geometry(self) -> None:
        require(self.kind in get_args(Kind), f"kind must be one of {get_args(Kind)}, not {self.kind!r}.")
        require(
            self.window.kernel == self.weights.shape[2:] and not self.window.ceil_mode,
            f"Weights of shape {list(self.weights.shape)} do not go with {self.window}.",
        )
        require(
            isinstance(self.groups, int | np.integer) and self.groups > 0 and self.output_channels % self.groups == 0,
            f"{self.output_channels} output channels cannot be split into {self.groups} groups.",
        )
        require(
            self.kind != "depthwise" or self.weights.shape[1] == 1,
            f"Depthwise weights have the shape [out, 1, height, width], not {list(self.weights.shape)}.",
        )

    def _check_output(self) -> None:
        check_affine(self.input)
        require(self.rounding in get_args(Rounding), f"rounding is one of {get_args(Rounding)}, not {self.rounding!r}.")
        require(isinstance(self.activation, Clamp), f"An activation is a Clamp(low, high), not {self.activation!r}.")
        if isinstance(self.output, Affine):
            check_affine(self.output)
            multiplier = real_multiplier(self.input.scale, self.weights.scale, self.output.scale)
            supported(np.isfinite(multiplier).all(), "input scale * weight scale / output scale overflows float32.")
        else:
            require(self.output in ("float32", "int32"), "The output is an Affine, 'float32' or 'int32'.")
            require(self.output == "float32" or self.activation == NO_CLAMP, "An int32 output has no activation.")

    def _check_bias(self, bias: Array) -> None:
        require(
            bias.shape == (self.output_channels,),
            f"The bias needs one value for each of {self.output_channels} channels, not shape {list(bias.shape)}.",
        )
        require(
            bias.dtype == np.int32 or (bias.dtype == np.float32 and self.output == "float32"),
            f"The bias is int32, or float32 for a float32 output, not {bias.dtype}.",
        )
        supported(np.isfinite(bias).all(), "The bias holds a NaN or an infinity.")

    def _check_accumulator(self) -> None:
        low, high = self.accumulator_range
        overflowing = np.flatnonzero((low < -(2**31)) | (high >= 2**31))
        supported(
            overflowing.size == 0,
            f"The int32 accumulator of output channels {overflowing[:5].tolist()} can overflow. "
            "Use a coarser weight scale, or leave the layer in float.",
        )
