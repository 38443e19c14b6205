"""A convolution's weights and per-channel constants in the form that the shaders read."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import ceil_div, storage_offset, stored
from quantkit.engine.kernels.gpu.output_stage import multipliers_and_shifts
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.numerics.affine import Array

# The depthwise shader is unrolled across its window.
_WIDEST_DEPTHWISE_SPAN, _LONGEST_DEPTHWISE_STRIDE = 15, 4


@dataclass(frozen=True, eq=False)
class Packed:
    """Each group's channels are padded to whole blocks of four. A depthwise layer counts as one group.

    `inputs` gives the layer's input channel for each one that the shader reads, or -1 for padding. `outputs` gives
    the shader's channel for each of the layer's. `constants` has four vectors for each block, and then the weights.
    """

    depthwise: bool
    asymmetric: bool
    groups: int
    inputs: Array
    outputs: Array
    blocks: int
    constants: Array


_packed: WeakKeyDictionary[Convolution, Packed] = WeakKeyDictionary()


def packed(layer: Convolution) -> Packed:
    """Packed once for each layer, whatever the shapes."""
    if layer not in _packed:
        window = layer.window
        narrow = window.span(1) <= _WIDEST_DEPTHWISE_SPAN and window.strides[1] <= _LONGEST_DEPTHWISE_STRIDE
        depthwise = layer.groups > 1 and layer.weights.shape[1] == 1 and narrow and not isinstance(layer, ConvTranspose)
        _packed[layer] = _pack_depthwise(layer) if depthwise else _pack_general(layer)
    return _packed[layer]


def _in_blocks(values: Array, axis: int, fill: int = 0) -> Array:
    widths = [(0, -size % 4 if index == axis else 0) for index, size in enumerate(values.shape)]
    return np.pad(values, widths, constant_values=fill)


def _block_constants(layer: Convolution, groups: int, bias: Array, weight_zero: Array | int) -> Array:
    """[block][bias, multiplier, shift, weight zero point][4]. The bias may wrap, as the sums wrap back."""
    rows = np.broadcast_arrays(bias, *multipliers_and_shifts(layer.output_stage), weight_zero)
    by_group = _in_blocks(np.array(rows).astype(np.int32).reshape(4, groups, -1), 2)
    return by_group.reshape(4, -1, 4).swapaxes(0, 1).ravel()


def _pack_general(layer: Convolution) -> Packed:
    groups, (outputs, depth, height, width) = layer.groups, layer.weights.shape
    weights, weight_zero = layer.weights.centred(), np.zeros(1, np.int32)
    asymmetric = bool(weights.min() < -128 or weights.max() > 127)
    if asymmetric:
        weight_zero = stored(layer.weights.zero_point.astype(layer.weights.dtype)).astype(np.int32) - 128
        weights = weights + weight_zero.astype(np.int16).reshape(-1, 1, 1, 1)
    signed_zero = layer.input.zero_point + storage_offset(layer.input.dtype) - 128
    bias = layer.integer_bias - signed_zero * weights.sum((1, 2, 3), np.int64)
    blocked = _in_blocks(_in_blocks(weights.astype(np.int8).reshape(groups, -1, depth, height, width), 1), 2)
    per_group = blocked.shape[1]
    tiles = blocked.reshape(groups, per_group // 4, 4, ceil_div(depth, 4), 4, height, width).transpose(
        0, 1, 3, 5, 6, 2, 4
    )
    constants = np.concatenate([_block_constants(layer, groups, bias, weight_zero), tiles.ravel().view("<i4")])
    inputs = _in_blocks(np.arange(layer.input_channels).reshape(groups, -1), 1, -1).ravel()
    kept = np.arange(groups * per_group).reshape(groups, -1)[:, : outputs // groups].ravel()
    return Packed(False, asymmetric, groups, inputs, kept, groups * per_group // 4, constants)


def _pack_depthwise(layer: Convolution) -> Packed:
    outputs, weights = layer.output_channels, layer.weights.centred().astype(np.int32)
    bias = layer.integer_bias - (layer.input.zero_point + storage_offset(layer.input.dtype)) * weights.sum((1, 2, 3))
    by_tap = _in_blocks(weights.reshape(outputs, -1), 0).T
    constants = np.concatenate([_block_constants(layer, 1, bias, 0), by_tap.ravel()])
    inputs = _in_blocks(np.arange(outputs) // (outputs // layer.groups), 0, -1)
    return Packed(True, False, 1, inputs, np.arange(outputs), len(inputs) // 4, constants)
