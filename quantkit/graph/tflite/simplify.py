"""Undoes the ways in which TensorFlow's converter spreads one layer over several operators."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.graph.tflite.network import VALID, Network, Operator, Tensor, needed
from quantkit.graph.tflite.reading import operand


def simplified(network: Network) -> list[Operator]:
    """The operators that the outputs need."""
    operators, folded, sources = list[Operator](), dict[Tensor | None, Tensor](), dict[Tensor | None, Operator]()
    for operator in (operator for operator in network.operators if operator.outputs[0].data is None):
        operator = replace(operator, inputs=[folded.get(tensor, tensor) for tensor in operator.inputs])
        # Layers read float16, sparse and int8 weights through operators that make float32 of them.
        if operator.kind in ("DENSIFY", "DEQUANTIZE") and operand(operator).data is not None:
            folded[operator.outputs[0]] = replace(operand(operator), dtype=operator.outputs[0].dtype)
        sources[operator.outputs[0]] = operator
        operators += _as_dilated(operator, sources) or [operator]
    return needed(operators, network.outputs.values())


def _as_dilated(last: Operator, sources: Mapping[Tensor | None, Operator]) -> list[Operator]:
    """A convolution between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND is a dilated one after a PAD."""
    conv = sources.get(last.inputs[0]) if last.kind == "BATCH_TO_SPACE_ND" else None
    first = sources.get(conv.inputs[0]) if conv and conv.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") else None
    if conv is None or first is None or first.kind != "SPACE_TO_BATCH_ND":
        return []
    block, pads, same_block, crops = (operand(each, index).data for each in (first, last) for index in (1, 2))
    is_plain = [conv.options[name] for name in ("padding", "strideH", "strideW")] == [VALID, 1, 1]
    if block is None or pads is None or same_block is None or crops is None:
        return []
    if not (is_plain and np.array_equal(block, same_block)):
        return []
    x, widths = operand(first), np.array([(0, 0), *(pads - crops), (0, 0)], np.int32)
    padded = replace(first.outputs[0], shape=tuple((x.shape + widths.sum(axis=1)).tolist()))
    gaps = zip(("dilationHFactor", "dilationWFactor"), block.tolist(), strict=True)
    options = conv.options | {name: conv.options[name] * gap for name, gap in gaps}
    return [
        Operator("PAD", [x, Tensor("widths", widths.shape, "int32", data=widths)], [padded]),
        Operator(conv.kind, [padded, *conv.inputs[1:]], last.outputs, options),
    ]
