"""Joins the Gelu and LayerNormalization that older opsets spell out. The NPU has both, but not all of their parts."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import Activation, activation_after, pointwise_nodes
from quantkit.graph.edit import (
    attribute,
    become,
    dims,
    is_float,
    is_op,
    name_of,
    private_producer,
    producer,
    rank,
    remove_unused,
    scalar,
)
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import integers, with_scalar
from quantkit.graph.session import Session

_POINTS = np.linspace(-8, 8, 65, dtype=np.float32)
# The spelling with Tanh is within half of this.
_CLOSE = 1e-3


def fuse_spelled_ops(model: ir.Model, excluded: Collection[str]) -> None:
    """In place. No tensor is new, other than those of `doubled_gelus`."""
    graph, editor = model.graph, Editor(model)
    pointwise = {node for node in pointwise_nodes(graph) if node.name not in excluded}
    for node in graph:
        if is_op(node, "Div") and node.name not in excluded and is_float(node.outputs[0]):
            _fuse_norm(editor, node)
        for value in node.outputs if node not in pointwise else ():
            if (activation := activation_after(value, pointwise)) and (multiple := _multiple_of_gelu(activation)):
                _fuse_gelu(editor, activation, multiple)
    remove_unused(graph)


def doubled_gelus(graph: ir.Graph) -> dict[str, str]:
    """For each Gelu that is only doubled, the name of its result and that of the double, whose range holds both."""
    doubles = ((node, with_scalar(node)) for node in graph if is_op(node, "Mul"))
    return {
        name_of(operands[0]): name_of(node.outputs[0])
        for node, operands in doubles
        if operands and operands[1] == 2 and private_producer(operands[0], "Gelu")
    }


def _multiple_of_gelu(activation: Activation) -> int | None:
    """Exporters spell it in many ways, so it is told by its values. Its last half may have gone into a layer."""
    scalars = all(math.prod(shape) == 1 for shape in activation.constants)
    alike = is_float(activation.input) and rank(activation.input) == rank(activation.output)
    if not (scalars and alike and any(is_op(node, "Erf", "Tanh") for node in activation.nodes)):
        return None
    session = Session.of_nodes(activation.nodes, [name_of(activation.output)], optimize=False)
    (values,) = session.run({name_of(activation.input): _POINTS}).values()
    gelu = [x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in _POINTS]
    return next((k for k in (1, 2) if np.allclose(values.ravel() / k, gelu, rtol=0, atol=_CLOSE)), None)


def _fuse_gelu(editor: Editor, activation: Activation, multiple: int) -> None:
    last = activation.nodes[-1]
    if multiple == 1:
        return become(last, "Gelu", [activation.input])
    gelu = editor.add("Gelu", f"{last.name}_gelu", [activation.input], before=last)
    gelu.shape = activation.input.shape
    become(last, "Mul", [gelu, editor.constant(f"{last.name}_multiple", np.float32(multiple))])


def _fuse_norm(editor: Editor, node: ir.Node) -> None:
    """c / Sqrt(mean(c^2) + epsilon), where c = x - mean(x)."""
    centred, root = producer(node.inputs[0], "Sub"), producer(node.inputs[1], "Sqrt")
    guarded = with_scalar(producer(root.inputs[0], "Add")) if root is not None else None
    if centred is None or guarded is None or (x := _averaged(centred.inputs[1])) is None or x is not centred.inputs[0]:
        return
    square, width = producer(_averaged(guarded[0]), "Mul", "Pow"), (dims(x) or ("",))[-1]
    if square is None or square.inputs[0] is not node.inputs[0] or not isinstance(width, int):
        return
    if scalar(square.inputs[1]) == 2 if is_op(square, "Pow") else square.inputs[1] is square.inputs[0]:
        gain, shift = (editor.constant(f"{node.name}_norm", np.full(width, each, np.float32)) for each in (1, 0))
        become(node, "LayerNormalization", [x, gain, shift], {"epsilon": ir.AttrFloat32("epsilon", guarded[1])})


def _averaged(mean: ir.Value | None) -> ir.Value | None:
    """The tensor of which this is the mean over the last axis, if it is one."""
    if (node := producer(mean, "ReduceMean")) is None or not attribute(node, "keepdims", 1):
        return None
    return node.inputs[0] if integers(node, 1, "axes") in ((-1,), ((rank(node.inputs[0]) or 0) - 1,)) else None
