"""Splits a grouped convolution into one convolution for each group, since ACL has no groups."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import clamp_bounds
from quantkit.graph.edit import is_op, name_of, remove_if_unused, sole_consumer
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.targets.target import ChannelGroup


def split_groups(model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
    """Conv(x, group=g) = Concat(Conv(x_1), ..., Conv(x_g)), in place. Returns the new tensors."""
    editor, groups = Editor(model), dict[str, ChannelGroup]()
    convolutions = (node for node in list(model.graph) if is_op(node, "Conv") and node.name not in excluded)
    for layer in (Layer(node) for node in convolutions if why_not_a_layer(node) is None):
        if layer.is_grouped:
            clamp = sole_consumer(layer.output)
            last = clamp if clamp is not None and clamp_bounds(clamp) and clamp.name not in excluded else layer.node
            names = name_of(layer.input), name_of(last.outputs[0])
            for name, parts in zip(names, _split(editor, layer, last), strict=True):
                groups |= {name_of(part): ChannelGroup(name, index, len(parts)) for index, part in enumerate(parts)}
    return groups


def _split(editor: Editor, layer: Layer, last: ir.Node) -> tuple[list[ir.Value], list[ir.Value]]:
    """Each group takes a copy of the clamp that follows, so that it can still be merged."""
    assert layer.bias is not None
    sizes = editor.constant(f"{layer.name}_groups", np.full(layer.groups, layer.weights.shape[2], np.int64))
    inputs = editor.add_many("Split", f"{layer.name}_split", [layer.input, sizes], {"axis": 1}, last, layer.groups)
    outputs = []
    shares = zip(inputs, np.split(layer.stored, layer.groups), np.split(layer.bias, layer.groups), strict=True)
    for index, (part, weights, bias) in enumerate(shares):
        name = f"{layer.name}_group{index}"
        operands = [part, editor.constant(f"{name}_weight", weights), editor.constant(f"{name}_bias", bias)]
        outputs.append(editor.add("Conv", name, operands, {**layer.node.attributes, "group": 1}, last))
        if last is not layer.node:
            outputs[-1] = editor.add(last.op_type, f"{name}_clamped", [outputs[-1], *last.inputs[1:]], {}, last)
    joined = editor.add("Concat", f"{layer.name}_concat", outputs, {"axis": 1}, last)
    editor.replace(last.outputs[0], joined)
    remove_if_unused(last)
    return inputs, outputs
