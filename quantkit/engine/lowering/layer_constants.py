"""The weights and bias of a layer, from the forms that files have them in to the one that operators take."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.constants import Constants
from quantkit.engine.ops.conv_transpose import output_first
from quantkit.engine.ops.operator import require
from quantkit.engine.ops.weights import Weights
from quantkit.errors import ModelError
from quantkit.graph.edit import attribute, is_op, optional_input
from quantkit.numerics.affine import Affine, Array

# Tools multiply the two scales in float32 or in float64, so a bias's scale may be off in its last bits.
_SCALE_TOLERANCE = 1e-6


def output_axis(node: ir.Node) -> int:
    """The axis of a layer's weights that counts its output channels."""
    return 0 if is_op(node, "Conv", "ConvInteger") or attribute(node, "transB", 0) else 1


def weights_of(constants: Constants, node: ir.Node) -> Weights:
    found = constants.quantized(node.inputs[1])
    if found is None:
        raise ModelError("Its weights are not quantized.")
    stored, axis = found.levels.shape.numpy(), output_axis(node)
    per_channel = not found.block and found.axis == axis and stored[: axis + 1] == found.shape[: axis + 1]
    require(found.per_tensor or per_channel, "Its weights have scales along another axis than the output channels.")
    return _weights(node, found.levels.numpy().reshape(found.shape), found.scale, found.zero_point)


def integer_weights(constants: Constants, node: ir.Node) -> Weights:
    """Those of ConvInteger or MatMulInteger."""
    levels = np.asarray(constants.array(node.inputs[1]))
    return _weights(node, levels, np.ones(1), zero_point_of(constants, optional_input(node, 3)))


def zero_point_of(constants: Constants, value: ir.Value | None) -> Array:
    zero_point = np.zeros(1, np.int32) if value is None else constants.array(value)
    if zero_point is None:
        raise ModelError("A zero point is computed at run time.")
    return zero_point


def _weights(node: ir.Node, levels: Array, scale: Array, zero_point: Array) -> Weights:
    require(levels.dtype.name in ("uint8", "int8"), f"Its weights are {levels.dtype}, not 8-bit.")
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


def bias_of(
    constants: Constants, terms: Sequence[ir.Value], input: Affine, weights: Weights, float_output: bool
) -> Array | None:
    """The sum of the terms: in units of the accumulator, or in real units where a float output allows that."""
    if not terms:
        return None
    channels, unit = weights.shape[0], np.float32(input.scale) * weights.scale
    found = constants.quantized(terms[0]) if len(terms) == 1 else None
    if found is not None and found.levels.dtype == ir.DataType.INT32 and not found.zero_point.any():
        alike = np.allclose(found.scale.ravel(), unit, rtol=_SCALE_TOLERANCE, atol=0)
        if alike:
            return np.broadcast_to(found.levels.numpy().ravel(), channels)
    real = sum((np.ravel(np.asarray(constants.array(term))) for term in terms), np.zeros(channels, np.float32))
    if float_output:
        return real
    with np.errstate(all="ignore"):
        levels = np.where(real == 0, 0, np.rint(real / unit.astype(np.float64)))
    require(np.all(np.abs(levels) < 2**31), "Its bias does not fit int32 at the scale of its input and weights.")
    return levels.astype(np.int32)
