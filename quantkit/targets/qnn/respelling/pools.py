"""Average pools whose windows reach past the map."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, name_of, producer, required_input
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.session import Session
from quantkit.graph.windows import Window, pads_of
from quantkit.numerics.affine import Affine
from quantkit.targets.qnn.respelling.chain import Chain


def average_pool(chain: Chain) -> None:
    """The NPU miscounts a window that hangs over the edge, but not one over padding.

    It overlooks the first pads where windows do not overlap, and it takes a Pad before the pool for the pool's own,
    which it then does not count. Such pools become depthwise layers.
    """
    node, kernel = chain.node, attribute(chain.node, "kernel_shape")
    if not chain.sizes or max(attribute(node, "dilations", (1,))) > 1:
        return
    (before, after), strides = np.transpose(chain.sizes[2:]), attribute(node, "strides", (1,) * len(kernel))
    starts = np.array(pads_of(node, kernel, before.tolist())[: len(kernel)])
    pads = [*starts.tolist(), *np.maximum((after - 1) * strides + kernel - before - starts, 0).tolist()]
    overhangs, counts_pads = attribute(node, "ceil_mode"), attribute(node, "count_include_pad")
    tiles = (np.equal(kernel, strides) & (starts > 0)).any()
    if min(pads) >= 0 and (tiles or _follows_pad(node) or (overhangs and counts_pads)):
        _convolve(chain, kernel, pads, strides)
    elif min(pads) >= 0 and overhangs:
        node.attributes.add(ir.AttrInt64s("pads", pads))
        for name in ("auto_pad", "ceil_mode"):
            node.attributes.pop(name, None)


def _follows_pad(node: ir.Node) -> bool:
    x = node.inputs[0]
    while (step := producer(x, *QDQ_OPS)) is not None:
        x = step.inputs[0]
    return (pad := producer(x, "Pad")) is not None and attribute(pad, "mode", "constant") == "constant"


def _convolve(chain: Chain, kernel: tuple[int, ...], pads: list[int], strides: tuple[int, ...]) -> None:
    """The layer divides by the whole window, and a Mul makes up for the taps that the pool does not count."""
    node, (before, after), taps = chain.node, np.transpose(chain.sizes).tolist(), math.prod(kernel)
    weights = chain.weights(np.full((before[1], 1, *kernel), 1 / taps), Affine(1 / taps / 64, 0, "int8"))
    chain.then("Conv", weights, kernel_shape=kernel, pads=pads, strides=strides, group=before[1])
    session = Session.of_nodes([node], [name_of(node.outputs[0])], optimize=False)
    (pooled,) = session.run({name_of(required_input(node)): np.ones((1, 1, *before[2:]), np.float32)}).values()
    inside = [(source >= 0).sum(axis=0) for source in Window.of(node, before[2:], after[2:]).sources]
    factors = pooled * taps / np.maximum(reduce(np.multiply.outer, inside), 1)
    if not np.allclose(factors, 1):
        levels = chain.affine or Affine(1, 0, "uint8")
        chain.then("Mul", chain.weights(factors, Affine(1 / (levels.steps // factors.max()), 0, levels.dtype)))
    chain.finish()
