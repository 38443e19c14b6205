"""The integer tensors of a quantized graph, in QDQ or operator form, and the real values that they stand for."""

import onnx_ir as ir

from quantkit.graph.edit import constant
from quantkit.graph.qdq import LEVEL_TYPES, affine_at, is_qdq, level_inputs
from quantkit.graph.traits import IntegerForm, data_inputs, traits_of
from quantkit.numerics.affine import Affine


def level_tensors(graph: ir.Graph) -> dict[ir.Value, Affine]:
    """Each 8-bit or 16-bit activation with the map by which it is read, since that is what decides its meaning."""
    found: dict[ir.Value, Affine] = {}
    for node in reversed(graph):
        moved = data_inputs(node) if traits_of(node).integer_form is IntegerForm.MOVE else []
        for index, value in enumerate(node.inputs):
            if value is None or not _is_activation(value):
                continue
            if index in level_inputs(node):
                dtype = value.dtype.name.lower() if value.dtype else None
                if affine := affine_at(node, index + 1, dtype, types=LEVEL_TYPES):
                    found[value] = affine
            elif value in moved and node.outputs[0] in found:
                found.setdefault(value, found[node.outputs[0]])
    return found


def signed(affine: Affine) -> Affine:
    """The int8 map with the same real values."""
    return Affine(affine.scale, affine.zero_point - 128 * (affine.dtype == "uint8"), "int8")


def _is_activation(value: ir.Value) -> bool:
    """False for weights, which some tools store as floats behind a QuantizeLinear."""
    node = value.producer()
    stored = node.inputs[0] if node is not None and is_qdq(node, "QuantizeLinear") else value
    return constant(stored) is None
