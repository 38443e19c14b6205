"""Pools and means."""

from dataclasses import replace

import onnx_ir as ir

from quantkit.engine.lowering.movement import reshaped
from quantkit.engine.lowering.output_quantizers import OutputQuantizer
from quantkit.engine.lowering.quantizers import operand
from quantkit.engine.lowering.state import Lowering, Quantized
from quantkit.engine.lowering.windows import pool_window
from quantkit.engine.ops.operator import supported
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.window import Window
from quantkit.engine.plan import NEEDS_NHWC, NEEDS_ORIGINAL, Operation
from quantkit.graph.edit import attribute, is_used, name_of


def max_pool(state: Lowering, node: ir.Node) -> None:
    supported(not any(map(is_used, node.outputs[1:])), "Its indices are used.")
    window, held = pool_window(node, state.shape(node.inputs[0])), operand(state, node.inputs[0])
    levels = state.add_image_operator(node, MaxPool(held.affine.dtype, window), held.levels)
    state.define(node.outputs[0], replace(held, levels=levels))


def average_pool(state: Lowering, node: ir.Node) -> None:
    quantizer, held = state.output_quantizer(node.outputs[0]), operand(state, node.inputs[0])
    window, with_padding = pool_window(node, held.levels.shape), bool(attribute(node, "count_include_pad", 0))
    pool = _averaging(state, held, quantizer, window, with_padding)
    levels = state.add_image_operator(node, pool, held.levels)
    state.define(node.outputs[0], Quantized(levels, quantizer.affine, quantizer.clamp))


def _averaging(state: Lowering, x: Quantized, y: OutputQuantizer, window: Window, with_padding: bool) -> AveragePool:
    rounding = state.rounding if x.affine == y.affine else state.source.rounding_where_biased
    return AveragePool(x.affine, y.affine, window, with_padding, y.clamp, rounding)


def reduce_mean(state: Lowering, node: ir.Node) -> None:
    """A pool, if the axes are image axes of a channel-first or channel-last tensor. ACL takes them one at a time."""
    shape = state.shape(node.inputs[0])
    rank = len(shape)
    axes = sorted(axis % rank for axis in state.integers(node, 1, "axes") or ())
    channels_first = set(axes) <= set(range(2, rank))
    over_image = axes and (channels_first or set(axes) <= set(range(1, rank - 1)))
    supported(rank in (3, 4) and over_image, "It is no mean over an image.")
    quantizer, held = state.output_quantizer(node.outputs[0]), operand(state, node.inputs[0])
    image_axes = range(rank - 2, rank) if channels_first else range(rank - 3, rank - 1)
    as_acl, levels = state.source.rounding_where_biased != "onnx", held.levels
    for own in ([axis] for axis in axes) if as_acl else [axes]:
        output = quantizer if own[-1] == axes[-1] else OutputQuantizer(quantizer.affine)
        window = Window(tuple(shape[axis] if axis in own else 1 for axis in image_axes))
        state.operators[node] = pool = replace(_averaging(state, held, output, window, False), is_reduction=as_acl)
        result = tuple(1 if axis in own else size for axis, size in enumerate(levels.shape))
        action = Operation.of(pool, NEEDS_NHWC if channels_first else NEEDS_ORIGINAL)
        levels = state.add(name_of(node), action, [levels], result, output.affine.dtype)
        held = Quantized(levels, output.affine)
    if not attribute(node, "keepdims", 1):
        kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        levels = reshaped(state, name_of(node), levels, kept)
    state.define(node.outputs[0], Quantized(levels, quantizer.affine, quantizer.clamp))
