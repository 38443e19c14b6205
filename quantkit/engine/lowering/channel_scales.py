"""Activations with a scale for each channel, which NNCF puts in front of depthwise layers.

Such a layer reads one input channel for each output, so the scales move into its weights and the zero points into
its bias, and it runs in integers like any other.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.constants import Constants
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.ops.weights import Weights
from quantkit.graph.edit import attribute, optional_input
from quantkit.numerics.affine import Affine, Array, LevelType


@dataclass(frozen=True, eq=False)
class ChannelAffine:
    """Like Affine, with vectors. Its methods take arrays whose channels are followed by `image_axes` more axes."""

    scale: Array
    zero_point: Array
    dtype: LevelType

    def quantize(self, real: Array, image_axes: int = 0) -> Array:
        scale, zero_point = self._spread(image_axes)
        limits = np.iinfo(self.dtype)
        return np.asarray(
            np.clip(np.rint(real.astype(np.float32) / scale) + zero_point, limits.min, limits.max), self.dtype
        )

    def dequantize(self, levels: Array, image_axes: int = 0) -> Array:
        scale, zero_point = self._spread(image_axes)
        return np.asarray((levels - zero_point) * scale)

    @property
    def shared(self) -> Affine:
        """What a depthwise layer takes its input to be."""
        return Affine(1.0, int(self.zero_point[0]), self.dtype)

    def into_weights(self, weights: Weights) -> Weights:
        return replace(weights, scale=weights.scale * self._by_output(self.scale, weights))

    def into_bias(self, weights: Weights) -> Array:
        """What makes up for the zero points that differ from the shared one, in units of the accumulator."""
        difference = self._by_output(self.zero_point[0] - self.zero_point, weights).astype(np.int64)
        return np.asarray(difference * weights.centred().sum((1, 2, 3)))

    def _by_output(self, values: Array, weights: Weights) -> Array:
        return np.repeat(values, weights.shape[0] // len(values))

    def _spread(self, image_axes: int) -> tuple[Array, Array]:
        shape = (-1, *(1,) * image_axes)
        return self.scale.reshape(shape), self.zero_point.reshape(shape)


def channel_affine_of(node: ir.Node, constants: Constants, shape: Shape) -> ChannelAffine:
    """The map of a QuantizeLinear or DequantizeLinear that has no single scale."""
    scale, zero_point = (np.asarray(constants.array(optional_input(node, index))) for index in (1, 2))
    along_channels = len(shape) > 1 and attribute(node, "axis", 1) % len(shape) == 1
    plain = not attribute(node, "block_size") and attribute(node, "precision", 0) in (0, ir.DataType.FLOAT)
    usable = scale.dtype == np.float32 and zero_point.dtype.name in ("uint8", "int8") and (scale > 1e-30).all()
    supported(
        along_channels and plain and usable and scale.shape == zero_point.shape == shape[1:2] != (1,),
        "It needs 8-bit levels and constant float32 scales: one, or one for each channel.",
    )
    return ChannelAffine(scale, zero_point.astype(np.float32), cast(LevelType, zero_point.dtype.name))
