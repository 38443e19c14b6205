"""The weights and bias of a layer, from the forms that files have them in to the one that operators take."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.channel_scales import ChannelAffine
from quantkit.engine.lowering.constants import Constants, QuantizedConstant
from quantkit.engine.ops.conv_transpose import output_first
from quantkit.engine.ops.operator import UnsupportedError, require, supported
from quantkit.engine.ops.weights import Weights
from quantkit.graph.edit import attribute, is_op, optional_input
from quantkit.graph.layers import output_axis
from quantkit.numerics.affine import Affine, Array

# Tools multiply the two scales in float32 or in float64, so a bias's scale may be off in its last bits.
_SCALE_TOLERANCE = 1e-6
_LARGE_BIAS = 2**30


def weights_of(constants: Constants, node: ir.Node) -> Weights:
    found = constants.quantized(node.inputs[1])
    if found is None:
        raise UnsupportedError("Its weights are not quantized.")
    stored, axis = found.levels.shape.numpy(), output_axis(node)
    per_channel = not found.block and found.axis == axis and stored[: axis + 1] == found.shape[: axis + 1]
    supported(found.per_tensor or per_channel, "Its weights have scales along another axis than the output channels.")
    return _weights(node, found.levels.numpy().reshape(found.shape), found.scale, found.zero_point)


def integer_weights(constants: Constants, node: ir.Node) -> Weights:
    """Those of ConvInteger or MatMulInteger."""
    levels = np.asarray(constants.array(node.inputs[1]))
    return _weights(node, levels, np.ones(1), zero_point_of(constants, optional_input(node, 3)))


def zero_point_of(constants: Constants, value: ir.Value | None) -> Array:
    zero_point = np.zeros(1, np.int32) if value is None else constants.array(value)
    if zero_point is None:
        raise UnsupportedError("A zero point is computed at run time.")
    return zero_point


def _weights(node: ir.Node, levels: Array, scale: Array, zero_point: Array) -> Weights:
    supported(levels.dtype.name in ("uint8", "int8"), f"Its weights are {levels.dtype}, not 8-bit.")
    if levels.ndim == 2:
        levels = (levels.T if output_axis(node) else levels)[..., None]
    if levels.ndim == 3:
        levels = levels[:, :, None]
    if is_op(node, "ConvTranspose"):
        groups = attribute(node, "group", 1)
        require(groups > 0 and len(levels) % groups == 0, "Its weights do not fit its groups.")
        levels = output_first(levels, groups)
        scale, zero_point = (np.tile(a, groups) if a.size > 1 else a for a in (scale, zero_point))
    return Weights.of(levels, scale, zero_point.flat[0] if np.ptp(zero_point) == 0 else zero_point)


def with_bias(
    constants: Constants, terms: Sequence[ir.Value], input: Affine | ChannelAffine, weights: Weights, float_output: bool
) -> tuple[Weights, Array | None]:
    """The weights, and the sum of the terms: in units of the accumulator, or in real ones for a float output."""
    sums = np.zeros(weights.shape[0])
    if isinstance(input, ChannelAffine):
        weights, sums, input = input.into_weights(weights), input.into_bias(weights), input.shared
    unit = np.float32(input.scale) * weights.scale
    if len(terms) == 1 and (stated := _levels_in_units(constants.quantized(terms[0]), unit)) is not None:
        return _within_int32(weights, sums + stated)
    real = sum((np.ravel(np.asarray(constants.array(term))) for term in terms), np.zeros(len(sums), np.float32))
    if float_output and not sums.any():
        return weights, real if terms else None
    with np.errstate(all="ignore"):
        sums = sums + np.where(real == 0, 0, np.rint(real / unit.astype(np.float64)))
    return _within_int32(weights, sums) if terms or sums.any() else (weights, None)


def _levels_in_units(bias: QuantizedConstant | None, unit: Array) -> Array | None:
    if bias is None or bias.levels.dtype != ir.DataType.INT32 or bias.zero_point.any():
        return None
    return bias.levels.numpy().ravel() if np.allclose(bias.scale.ravel(), unit, _SCALE_TOLERANCE, 0) else None


def _within_int32(weights: Weights, bias: Array) -> tuple[Weights, Array]:
    """Coarsens each channel whose accumulator could overflow by a power of two, and leaves the others as they are.

    Other tools give a dead channel a bias near or past 2^31, beside which the low bits of its weights are nothing.
    """
    supported(np.isfinite(bias).all(), "Its bias is not finite at the scale of its input and weights.")
    large = np.abs(bias) > _LARGE_BIAS
    if large.any():
        centred = weights.centred()
        reach = np.abs(bias) + 255 * np.abs(centred).sum((1, 2, 3), np.int64)
        factor = np.where(large & (reach >= 2**31), np.exp2(np.frexp(reach)[1] - 30), 1)
        if factor.max() > 1:
            levels = np.rint(centred / factor.reshape(-1, 1, 1, 1)) + weights.zero_point.reshape(-1, 1, 1, 1)
            weights = Weights.of(levels.astype(weights.dtype), weights.scale * factor, weights.zero_point)
            bias = np.rint(bias / factor)
    return weights, bias.astype(np.int32)
