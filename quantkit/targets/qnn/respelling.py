"""Respells the nodes that the NPU accepts, but then fails on or gets wrong. The shapes must be fixed."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, is_float, is_op, name_of, rank, remove_unused, required_input
from quantkit.graph.editor import Editor
from quantkit.graph.session import Session
from quantkit.graph.shapes import infer_shapes
from quantkit.numerics.affine import Affine
from quantkit.targets.qdq.activations import SIGMOID_RANGES
from quantkit.targets.qdq.units import read_as, units
from quantkit.targets.qdq.weight_nodes import round_trip


def respell(model: ir.Model) -> None:
    """In place."""
    editor, integer = Editor(model), {unit.node for unit in units(model.graph)}
    for node in list(model.graph):
        if is_op(node, "Sub") and node not in integer and is_float(node.outputs[0]):
            _add_negative(editor, node)
        elif is_op(node, "AveragePool") and attribute(node, "ceil_mode") and not attribute(node, "count_include_pad"):
            _pad_overhang(node)
        elif is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest":
            _pick_nearest(editor, node)
        elif is_op(node, "Gather") and (rank(node.inputs[1]) or 0) > 1:
            _gather_flat(editor, node)
        elif is_op(node, "Sigmoid") and node in integer:
            _part_from_product(editor, node)
    remove_unused(model.graph)
    model.graph.sort()
    infer_shapes(model)


def _add_negative(editor: Editor, node: ir.Node) -> None:
    """The NPU's compiler fails on a float Sub whose result is multiplied."""
    node.op_type = "Add"
    node.replace_input_with(1, editor.add("Neg", f"{node.name}_negative", [node.inputs[1]]))


def _part_from_product(editor: Editor, node: ir.Node) -> None:
    """The NPU fuses x * Sigmoid(x), and at 16 bits garbles some sizes, such as 10x10. A Convert parts them."""
    x = required_input(node)
    if (affine := read_as(x)) and affine.bits == 16 and any(is_op(reader, "Mul") for reader in x.consumers()):
        logit = Affine.covering(*SIGMOID_RANGES[16], affine.dtype)
        node.replace_input_with(0, round_trip(editor, x, logit, f"{node.name}_logit")[1])


def _gather_flat(editor: Editor, node: ir.Node) -> None:
    """Between two changes of layout, indices with several axes crash the provider."""
    indices, (result,) = constant(node.inputs[1]), node.outputs
    if indices is not None and result.shape is not None and result.shape.is_static():
        x, name = required_input(node), f"{node.name}_flat"
        flat = editor.add("Gather", name, [x, editor.constant(f"{name}_indices", indices.ravel())], node.attributes)
        flat = round_trip(editor, flat, affine, name)[1] if (affine := read_as(x)) else flat
        shape = editor.constant(f"{name}_shape", np.array(result.shape.numpy(), np.int64))
        editor.replace(result, editor.add("Reshape", f"{name}_shaped", [flat, shape]))


def _sizes(node: ir.Node) -> list[tuple[int, int]]:
    """The size of each axis before and after the node; nothing where a size depends on the data."""
    before, after = (value.shape for value in (required_input(node), node.outputs[0]))
    if before is None or after is None or not (before.is_static() and after.is_static()):
        return []
    return list(zip(before.numpy(), after.numpy(), strict=True))


def _pad_overhang(node: ir.Node) -> None:
    """The NPU miscounts a window that hangs over the edge, but not one over padding."""
    kernel, sizes = attribute(node, "kernel_shape"), _sizes(node)[2:]
    if sizes:
        starts = attribute(node, "pads", (0,) * len(kernel))[: len(kernel)]
        axes = zip(sizes, kernel, attribute(node, "strides", (1,) * len(kernel)), starts, strict=True)
        ends = [max((out - 1) * stride + width - size - start, 0) for (size, out), width, stride, start in axes]
        node.attributes.add(ir.AttrInt64s("pads", [*starts, *ends]))
        del node.attributes["ceil_mode"]


def _pick_nearest(editor: Editor, node: ir.Node) -> None:
    """The NPU rounds positions in its own way. A Resize that does more than repeat pixels becomes Gather nodes."""
    x, sizes = required_input(node), _sizes(node)
    if not sizes or any(value is not None and value.const_value is None for value in node.inputs[1:]):
        return
    session, picks = Session.of_nodes([node], [name_of(node.outputs[0])], optimize=False), {}
    for axis, (size, out) in enumerate(sizes):
        if size != out:
            ramp = np.arange(size, dtype=np.float32).reshape(-1, *(1,) * (len(sizes) - axis - 1))
            (picked,) = session.run({name_of(x): np.broadcast_to(ramp, [size for size, _ in sizes]).copy()}).values()
            picks[axis] = np.moveaxis(picked, axis, 0).reshape(out, -1)[:, 0].astype(np.int64)
    repeats = {axis: np.arange(size).repeat(out // size) for axis, (size, out) in enumerate(sizes)}
    if all(np.array_equal(own, repeats[axis]) for axis, own in picks.items()):
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))
        return
    affine = read_as(x)
    for count, (axis, own) in enumerate(picks.items()):
        x = round_trip(editor, x, affine, name_of(x))[1] if affine and count else x
        name = f"{node.name}_axis{axis}"
        x = editor.add("Gather", name, [x, editor.constant(f"{name}_picks", own)], {"axis": axis})
    editor.replace(node.outputs[0], x)
