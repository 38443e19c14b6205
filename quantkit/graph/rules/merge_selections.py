"""A part of a selection of channels is a shorter selection: Gather(x, i)[:, j] = Gather(x, i[j])."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, producer, rank
from quantkit.graph.patterns import integers
from quantkit.graph.registry import Replacement, rewrite_rule
from quantkit.numerics.affine import Array


@rewrite_rule("Gather", "Slice", "Split")
def merge_selections(node: ir.Node, build: Builder) -> Replacement:
    first, tensor_rank = producer(node.inputs[0], "Gather"), rank(node.inputs[0]) or 0
    channels = constant(first.inputs[1]) if first is not None and attribute(first, "axis") == 1 else None
    if first is None or channels is None or channels.ndim != 1:
        return None
    axes = integers(node, 3) if node.op_type == "Slice" else (attribute(node, "axis", 0),)
    if axes not in ((1,), (1 - tensor_rank,)) or (parts := _parts(node, channels)) is None:
        return None
    return [build.op("Gather", first.inputs[0], part, axis=1) for part in parts]


def _parts(node: ir.Node, channels: Array) -> list[Array] | None:
    if node.op_type == "Gather":
        indices = constant(node.inputs[1])
        return None if indices is None else [channels[indices]]
    if node.op_type == "Slice":
        start, end, step = (integers(node, index) for index in (1, 2, 4))
        return [channels[start[0] : end[0]]] if start and end and step in ((), (1,)) else None
    if (sizes := integers(node, 1)) is None:
        return None
    even = (math.ceil(len(channels) / len(node.outputs)),) * len(node.outputs)
    return np.split(channels, np.cumsum(sizes or even)[:-1])
