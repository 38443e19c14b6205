"""Pools whose windows reach past the map."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, name_of, producer, required_input
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.session import Session
from quantkit.graph.windows import Window, pads_of
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.qnn.respelling.chain import Chain, fixed_shape


def pool(chain: Chain) -> None:
    """The NPU keeps a last window that ONNX Runtime drops, and garbles one that overhangs. Pads settle both."""
    node, shape = chain.node, fixed_shape(chain.node.inputs[0])
    if shape is None or len(node.outputs) > 1 or max(attribute(node, "dilations", (1,))) > 1:
        return
    session = Session.of_nodes([node], [name_of(node.outputs[0])], optimize=False)
    (of_ones,) = session.run({name_of(required_input(node)): np.ones((1, 1, *shape[2:]), np.float32)}).values()
    node.outputs[0].shape = ir.Shape((*shape[:2], *of_ones.shape[2:]))
    kernel = attribute(node, "kernel_shape")
    strides = attribute(node, "strides", (1,) * len(kernel))
    starts, ends = np.reshape(pads_of(node, kernel, shape[2:]), (2, -1))
    reach = np.maximum((np.array(of_ones.shape[2:]) - 1) * strides + kernel - shape[2:] - starts, 0)
    overhangs = attribute(node, "ceil_mode") or (reach > ends).any()
    ends = reach if overhangs else ends
    pads = [*starts.tolist(), *ends.tolist()]
    if min(pads) < 0:
        return
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads}
    if is_op(node, "AveragePool") and _is_miscounted(node, pads, tiles=np.equal(kernel, strides).any()):
        weight = 1 / math.prod(kernel)
        weights = chain.weights(np.full((shape[1], 1, *kernel), weight), Affine(weight / 64, 0, "int8"))
        chain.then("Conv", weights, group=shape[1], **window)
        inside = [(taps >= 0).sum(axis=0) for taps in Window.of(node, shape[2:], of_ones.shape[2:]).sources]
        _make_up(chain, of_ones / weight / np.maximum(reduce(np.multiply.outer, inside), 1)).finish()
    elif overhangs:
        chain.then(node.op_type, **window).finish()


def _is_miscounted(node: ir.Node, pads: list[int], tiles: bool) -> bool:
    """It averages rightly only over even pads and overlapping windows, and takes a Pad before it for its own pads."""
    x = node.inputs[0]
    while (step := producer(x, *QDQ_OPS)) is not None:
        x = step.inputs[0]
    follows_pad = (pad := producer(x, "Pad")) is not None and attribute(pad, "mode", "constant") == "constant"
    return follows_pad or (any(pads) and bool(tiles or len(set(pads)) > 1 or attribute(node, "ceil_mode")))


def _make_up(chain: Chain, factors: Array) -> Chain:
    """A depthwise layer divides by the whole window, whichever taps the pool counts."""
    if np.allclose(factors, 1):
        return chain
    levels = chain.affine or Affine(1, 0, "uint8")
    return chain.then("Mul", chain.weights(factors, Affine(1 / (levels.steps // factors.max()), 0, levels.dtype)))
