"""Layers with weights.

Between quantizers all become convolutions, since Arm NN takes a scale for each channel only there. In a file for LiteRT
alone, a dense layer with int8 weights may also read floats, which XNNPACK rounds as it goes: by each row for a
FULLY_CONNECTED, and by each image for a CONV_2D.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import attribute, constant, is_op, optional_input, producer, sole_consumer
from quantkit.graph.qdq import dequantize
from quantkit.graph.tflite.network import FUSED_BOUNDS, SAME, VALID, Quantization, Tensor, same_pads
from quantkit.graph.windows import pads_of
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.tflite.conversion import Conversion, Ending, Rule, known, shape_of
from quantkit.targets.tflite.emitter import Held, channels_last, require
from quantkit.targets.tflite.movement import padded
from quantkit.targets.tflite.pieces import MOST_TAPS, pieces
from quantkit.targets.tflite.runtimes import ARM_NN, ETHOS_U, LITERT, MICRO

# Halves and quarters of the largest weight are whole levels too.
_TOP_LEVEL = 124
# XNNPACK refuses a whole file for an int8 layer whose multiplier is 256 or more.
_LARGEST_MULTIPLIER = 255
# Those with which every Ethos-U takes a TRANSPOSE_CONV.
_ETHOS_U_STRIDES = (1, 1), (2, 2)


@dataclass(frozen=True)
class Kernel:
    """[outputs, height, width, inputs of a group] weights and a real bias. With `scale` the weights are levels."""

    weights: Array
    bias: Array | float = 0.0
    scale: Array | None = None
    groups: int = 1

    @classmethod
    def fixed(cls, weights: Array, x: Tensor, groups: int = 1) -> "Kernel":
        """Weights that stand for an op which has none, in the type of x. Each filter keeps its exact sum."""
        if x.affine is None:
            return cls(weights.astype(np.float32), groups=groups)
        sizes = np.abs(weights)
        levels = np.rint(weights * _TOP_LEVEL / (sizes.max(axis=(1, 2, 3), keepdims=True) + 1e-30))
        scale = (sizes.sum(axis=(1, 2, 3)) + 1e-9) / np.maximum(np.abs(levels).sum(axis=(1, 2, 3)), 1)
        return cls(levels.astype(np.int8), scale=scale.astype(np.float32), groups=groups)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[3] == 1

    def real(self) -> "Kernel":
        return (
            self
            if self.scale is None
            else replace(self, weights=dequantize(self.weights, self.scale, None, 0), scale=None)
        )

    def dense(self) -> "Kernel":
        """In one group, with zeros between what were the groups."""
        outputs, height, width, inputs = self.weights.shape
        own = np.eye(self.groups, dtype=self.weights.dtype).repeat(outputs // self.groups, axis=0)
        weights = self.weights[:, :, :, None] * own[:, None, None, :, None]
        return replace(self, weights=weights.reshape(outputs, height, width, self.groups * inputs), groups=1)

    def tensors(self, state: Conversion, x: Tensor, depthwise: bool = False) -> list[Tensor]:
        """The weights and the bias of an operator that reads x."""
        axis = 3 if depthwise and self.scale is not None and len(self.scale) > 1 else 0
        levels = None if self.scale is None else Quantization(self.scale, np.zeros(self.scale.shape, np.int64), axis)
        weights = state.constant(self.weights.swapaxes(0, 3) if depthwise else self.weights, levels)
        return [weights, state.bias(np.zeros(len(self.weights)) + self.bias, x, self.scale)]


def _with_short_sums(state: Conversion, weights: Tensor, bias: Tensor) -> list[Tensor]:
    """An int32 bias asks for sums of 32 bits, which a CONV_2D of int16 does several times as fast, if they fit."""
    if bias.dtype != "int64" or weights.data is None or bias.data is None:
        return [weights, bias]
    largest = 2**15 * np.abs(weights.data.astype(np.int64)).sum(axis=(1, 2, 3)) + np.abs(bias.data)
    return [weights, state.constant(bias.data.astype(np.int32), bias.quantization) if largest.max() < 2**31 else bias]


def _serves_litert_alone(state: Conversion) -> bool:
    return not state.serves(ARM_NN, MICRO, ETHOS_U)


def windowed(x: Tensor, extents: Sequence[int], strides: Sequence[int], pads: Sequence[int]) -> tuple[list[int], bool]:
    """The height and width that a window gives, and whether SAME padding gives the same."""
    axes = list(zip(x.shape[1:3], extents, strides, pads[:2], pads[2:], strict=True))
    sizes = [(size + before + after - extent) // stride + 1 for size, extent, stride, before, after in axes]
    same = [(-(-size // stride), same_pads(size, extent, stride)[0]) for size, extent, stride, _, _ in axes]
    return sizes, any(pads) and same == list(zip(sizes, pads[:2], strict=True))


def convolve(
    state: Conversion,
    x: Tensor,
    kernel: Kernel,
    affine: Affine | None,
    bounds: Sequence[float] = FUSED_BOUNDS[0],
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
) -> Tensor:
    """CONV_2D or DEPTHWISE_CONV_2D, after a PAD where the pads are not those of SAME."""
    outputs, height, width, _ = kernel.weights.shape
    if affine is None and kernel.is_depthwise and height * width > MOST_TAPS and state.serves(LITERT):
        return _convolve_in_pieces(state, x, kernel, bounds, strides, dilations, pads)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip((height, width), dilations, strict=True)]
    sizes, same = windowed(x, extents, strides, pads)
    x = x if same else padded(state, x, [(0, 0), *zip(pads[:2], pads[2:], strict=True), (0, 0)])
    options: dict[str, Any] = {"padding": SAME if same else VALID, "strideH": strides[0], "strideW": strides[1]}
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if kernel.is_depthwise:
        kind, constants = "DEPTHWISE_CONV_2D", kernel.tensors(state, x, depthwise=True)
        options["depthMultiplier"] = outputs // kernel.groups
    else:
        kernel = kernel if _serves_litert_alone(state) else kernel.dense()
        kind, constants = "CONV_2D", _with_short_sums(state, *kernel.tensors(state, x))
    inputs, shape = [x, *constants], (x.shape[0], *sizes, outputs)
    return state.clamped(
        lambda result, fused: state.emit(kind, inputs, shape, result, fusedActivationFunction=fused, **options),
        affine,
        bounds,
    )


def _convolve_in_pieces(
    state: Conversion,
    x: Tensor,
    kernel: Kernel,
    bounds: Sequence[float],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
) -> Tensor:
    """A large float depthwise layer as the sum of small ones."""
    sizes, parts = np.array(kernel.weights.shape[1:3]), list[Tensor]()
    for rows, columns in pieces(*map(range, sizes)):
        piece = replace(kernel, weights=kernel.weights[:, rows][:, :, columns], bias=0.0 if parts else kernel.bias)
        skipped = np.array([rows[0], columns[0], *(sizes - 1 - (rows[-1], columns[-1]))]) * np.tile(dilations, 2)
        gaps = rows.step * dilations[0], columns.step * dilations[1]
        parts.append(convolve(state, x, piece, None, FUSED_BOUNDS[0], strides, gaps, (pads - skipped).tolist()))
    total = parts[0]
    for part in parts[1:]:
        fused = FUSED_BOUNDS.index(tuple(bounds)) if part is parts[-1] else 0
        total = state.emit("ADD", [total, part], total.shape, "float32", fusedActivationFunction=fused)
    return total


def mix_last_axis(
    state: Conversion, x: Tensor, kernel: Kernel, affine: Affine | None, bounds: Sequence[float] = FUSED_BOUNDS[0]
) -> Tensor:
    """A kernel of one tap along the last axis of a tensor of any rank."""
    shape = (*x.shape[:-1], len(kernel.weights))
    if affine is None and kernel.scale is not None and kernel.groups == 1:
        matrix = replace(kernel, weights=kernel.weights[:, 0, 0])
        fused = FUSED_BOUNDS.index(tuple(bounds))
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": True, "fusedActivationFunction": fused}
        return state.emit("FULLY_CONNECTED", [x, *matrix.tensors(state, x)], shape, "float32", **options)
    image = x if len(x.shape) == 4 else state.view(x, (1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
    result = convolve(state, image, kernel, affine, bounds)
    return result if len(x.shape) == 4 else state.view(result, shape)


def two_axes(node: ir.Node, name: str, rank: int) -> tuple[int, ...]:
    """An attribute for height and width. A signal has a height of 1."""
    require(rank in (3, 4), "it has more than two image axes")
    return (1, 1, *attribute(node, name, ()))[-2:]


def window_pads(node: ir.Node, kernel: Sequence[int], x: Held) -> tuple[int, ...]:
    pads = pads_of(node, kernel, x.shape[2:])
    return pads if len(pads) == 4 else (0, pads[0], 0, pads[1])


def _stored(value: ir.Value | None) -> tuple[Array, Array | None]:
    """A constant's levels and scales, or its real values."""
    if (node := producer(value, "DequantizeLinear")) is None:
        return known(value), None
    zero_point = constant(optional_input(node, 2))
    require(zero_point is None or not zero_point.any(), "its weights have a zero point")
    return known(node.inputs[0]), known(node.inputs[1]).ravel()


def _begin(state: Conversion, node: ir.Node, bias: ir.Value | None, value: ir.Value) -> tuple[Held, Kernel, Ending]:
    """The input and the weights as ONNX lays them out, both in the type in which the layer computes."""
    x, (weights, scale) = state.operand(node.inputs[0]), _stored(node.inputs[1])
    ending = state.ending(value, [state.real(x) if scale is None else x], fuses=True)
    levels, unit = _stored(bias) if bias is not None else (np.zeros(1), None)
    shift, groups = levels.ravel().astype(float) * (1 if unit is None else unit), attribute(node, "group", 1)
    if scale is not None and len(scale) > 1 and is_op(node, "ConvTranspose"):
        scale = np.tile(scale, groups)  # ONNX has one scale for the same output of every group.
    if scale is not None and x.affine and ending.affine and ending.affine.bits == 8:
        # Past this, one step of a sum crosses the whole range, so the channel saturates either way.
        share = np.minimum(_LARGEST_MULTIPLIER * ending.affine.scale / (x.affine.scale * scale), 1, dtype=np.float32)
        scale, shift = scale * share, shift * share
    return x if ending.affine else state.real(x), Kernel(weights, shift, scale, groups), ending


def _laid_out(kernel: Kernel, weights: Array) -> Kernel:
    """Given [outputs, inputs, ...] weights."""
    shaped = weights.reshape(*weights.shape[:2], *(1, 1, *weights.shape[2:])[-2:])
    return replace(kernel, weights=shaped.transpose(0, 2, 3, 1))


def _as_it_runs(state: Conversion, kernel: Kernel, ending: Ending) -> Kernel:
    """With real weights if the layer multiplies floats."""
    rounds_its_input = _serves_litert_alone(state) and not kernel.is_depthwise
    return kernel if ending.affine or rounds_its_input else kernel.real()


def conv(state: Conversion, node: ir.Node) -> None:
    x, kernel, ending = _begin(state, node, optional_input(node, 2), node.outputs[0])
    strides, dilations = (two_axes(node, name, len(x.shape)) for name in ("strides", "dilations"))
    pads = window_pads(node, kernel.weights.shape[2:], x)
    kernel = _as_it_runs(state, _laid_out(kernel, kernel.weights), ending)
    if (*kernel.weights.shape[1:3], *strides) != (1, 1, 1, 1) or any(pads):
        image = convolve(state, state.image(x), kernel, ending.affine, ending.bounds, strides, dilations, pads)
        return state.define(ending.value, state.from_image(image, len(x.shape)))
    # An Ethos-U takes a batch one image at a time, so a batch of single pixels is held as one row.
    order = (2, 3, 0, 1) if x.shape[0] > 1 and x.shape[2:] == (1, 1) else channels_last(len(x.shape))
    result = mix_last_axis(state, state.arranged(x, order), kernel, ending.affine, ending.bounds)
    state.define(ending.value, Held(result, order))


def conv_transpose(state: Conversion, node: ir.Node) -> None:
    """All that the taps reach is computed, and the pads are then cut off."""
    x, kernel, ending = _begin(state, node, optional_input(node, 2), node.outputs[0])
    strides, dilations = (two_axes(node, name, len(x.shape)) for name in ("strides", "dilations"))
    (inputs, per_group, *taps), groups = kernel.weights.shape, kernel.groups
    weights = kernel.weights.reshape(groups, -1, per_group, *taps).swapaxes(1, 2).reshape(-1, inputs // groups, *taps)
    kernel, image = _laid_out(kernel, weights).dense(), state.image(x)
    kernel = kernel if ending.affine else kernel.real()
    before, sizes = np.array(window_pads(node, taps, x)[:2]), np.array((1, *shape_of(node.outputs[0])[2:])[-2:])
    # Taps of zero stand for a dilation, and reach the outputs that only the bias would.
    start, spread = np.maximum(-before, 0), (np.array(image.shape[1:3]) - 1) * strides
    reach = start + (np.array(kernel.weights.shape[1:3]) - 1) * dilations + 1
    extents = np.max([reach, start + before + sizes - spread, strides], axis=0)
    weights = np.zeros((len(kernel.weights), *extents, inputs), kernel.weights.dtype)
    weights[:, start[0] : reach[0] : dilations[0], start[1] : reach[1] : dilations[1]] = kernel.weights
    by_phases = ending.affine and state.serves(ETHOS_U) and strides not in _ETHOS_U_STRIDES
    spread_out = _by_phases if by_phases else _transposed
    whole = spread_out(state, image, replace(kernel, weights=weights), ending, strides)
    cuts = zip(-start - before, sizes + start + before - whole.shape[1:3], strict=True)
    state.define(ending.value, state.from_image(padded(state, whole, [(0, 0), *cuts, (0, 0)]), len(x.shape)))


def _transposed(state: Conversion, image: Tensor, kernel: Kernel, ending: Ending, strides: Sequence[int]) -> Tensor:
    sizes = (np.array(image.shape[1:3]) - 1) * strides + kernel.weights.shape[1:3]
    shape, (weights, bias) = (image.shape[0], *sizes, len(kernel.weights)), kernel.tensors(state, image)
    operands = [state.integers(shape), weights, image, bias]

    def emit(result: Affine | str, fused: int) -> Tensor:
        """Arm NN overlooks a fused activation here."""
        whole = state.emit(
            "TRANSPOSE_CONV", operands, shape, result, padding=VALID, strideH=strides[0], strideW=strides[1]
        )
        return clamp(state, whole, FUSED_BOUNDS[fused]) if fused else whole

    return state.clamped(emit, ending.affine, ending.bounds)


def _by_phases(state: Conversion, image: Tensor, kernel: Kernel, ending: Ending, strides: Sequence[int]) -> Tensor:
    """A plain convolution computes each position within a stride as channels of its own, which are then spread out."""
    (outputs, height, width, inputs), (down, across) = kernel.weights.shape, strides
    weights = np.pad(kernel.weights, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)])
    rows, columns = weights.shape[1] // down, weights.shape[2] // across
    phases = weights.reshape(outputs, rows, down, columns, across, inputs)[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    bias, scale = (np.resize(each, down * across * outputs) for each in (kernel.bias, np.asarray(kernel.scale)))
    kernel = Kernel(phases.reshape(-1, rows, columns, inputs), bias, scale)
    result = convolve(state, image, kernel, ending.affine, ending.bounds, pads=(rows - 1, columns - 1) * 2)
    batch, height, width, _ = result.shape
    result = state.permuted(state.view(result, (batch * height, width, down, across * outputs)), (0, 2, 1, 3))
    return state.view(result, (batch, height * down, width * across, outputs))


def clamp(state: Conversion, image: Tensor, bounds: Sequence[float]) -> Tensor:
    """As a depthwise convolution, since XNNPACK has no int8 RELU."""
    channels = image.shape[3]
    return convolve(state, image, Kernel.fixed(np.ones((channels, 1, 1, 1)), image, channels), image.affine, bounds)


def fully_connected(state: Conversion, node: ir.Node) -> None:
    """Gemm or MatMul. After a Flatten, the weights take the order in which the image is held."""
    bias, value = optional_input(node, 2), node.outputs[0]
    plain = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)) == (1, 1, 0)
    require(plain and (bias is None or math.prod(shape_of(bias)) in (1, shape_of(value)[-1])), "it is no plain layer")
    if (
        bias is None
        and (reader := sole_consumer(value)) is not None
        and is_op(reader, "Add")
        and variables(reader) == [value]
    ):
        term = next(operand for operand in reader.inputs if operand is not value)
        bias, value = (term, reader.outputs[0]) if known(term).shape == shape_of(value)[-1:] else (None, value)
    x, kernel, ending = _begin(state, node, bias, value)
    weights = kernel.weights if attribute(node, "transB") else kernel.weights.T
    if (image := state.flattened.get(x.tensor)) and image.order[0] == 0:
        weights = weights.reshape(-1, *image.shape[1:]).transpose(image.order).reshape(weights.shape)
        rows = state.view(image.tensor, (1, 1, *x.shape))
    else:
        rows = state.arranged(x, range(len(x.shape)))
    kernel = _as_it_runs(state, _laid_out(kernel, weights), ending)
    result = mix_last_axis(state, rows, kernel, ending.affine, ending.bounds)
    state.held[value] = Held.plain(state.view(result, shape_of(value)))
    state.define(ending.value, state.held[value])


def has_matrix(state: Conversion, node: ir.Node) -> bool:
    """Whether a MatMul multiplies by a constant matrix, and so is a layer."""
    return node.inputs[1] not in state.held and _stored(node.inputs[1])[0].ndim == 2


RULES: dict[str, Rule] = {"Conv": conv, "ConvTranspose": conv_transpose, "Gemm": fully_connected}
