"""Zeros padded around a map are the pads of the Conv or pool that reads it.

An AveragePool must count them. A MaxPool ignores its pads, which is the same where no value is below zero.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, optional_input, producer, required_input, scalar
from quantkit.graph.patterns import clip_bounds, pad_amounts
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule
from quantkit.numerics.affine import Array


@rewrite_rule("AveragePool", "Conv", "MaxPool")
def fold_pad(node: ir.Node, build: Builder) -> Replacement:
    pad, own = producer(node.inputs[0], "Pad"), attribute(node, "pads")
    if pad is None or own is None or "auto_pad" in node.attributes:
        return None
    amounts, fill = pad_amounts(pad), optional_input(pad, 2)
    if attribute(pad, "mode", "constant") != "constant" or (fill is not None and scalar(fill) != 0):
        raise Refusal("the Pad before it does not fill with zeros")
    if amounts is None or amounts[:, :2].any() or (amounts < 0).any():
        raise Refusal("the Pad before it does not add constant amounts to the spatial axes only")
    pads = amounts[:, 2:] + np.reshape(own, (2, -1))
    if node.op_type != "Conv":
        _check_pool(node, pad, pads)
    counted = {"count_include_pad": 1} if node.op_type == "AveragePool" else {}
    return build.like(node, pad.inputs[0], *node.inputs[1:], pads=pads.ravel().tolist(), **counted)


def _check_pool(pool: ir.Node, pad: ir.Node, pads: Array) -> None:
    if attribute(pool, "ceil_mode") or (pads >= attribute(pool, "kernel_shape")).any():
        raise Refusal("a window could lie wholly in the padding")
    if pool.op_type == "AveragePool":
        if any(attribute(pool, "pads")) and not attribute(pool, "count_include_pad"):
            raise Refusal("it does not count its own pads")
        return
    bounds = clip_bounds(required_input(pad).producer())
    if bounds is None or bounds[0] < 0 or len(pool.outputs) > 1 or max(attribute(pool, "dilations", (1,))) > 1:
        raise Refusal("the zeros could be the largest value of a window")
