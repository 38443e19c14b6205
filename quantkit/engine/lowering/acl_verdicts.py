"""Whether Arm Compute Library has an operator for each node of a file, however the engine goes on to fuse them."""

import onnx_ir as ir

from quantkit.engine.lowering.acl_tables import operand_affine
from quantkit.engine.lowering.output_quantizers import clamp_of
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.acl_support import acl_refusal, elementwise_refusal, float_refusal
from quantkit.graph.edit import attribute, is_op, optional_input, producer, required_input
from quantkit.graph.qdq import affine_at, is_qdq, quantizer_of
from quantkit.graph.traits import data_inputs, traits_of

ROW_SCALES_REFUSAL = "it finds no scales at run time"


def node_refusal(state: Lowering, node: ir.Node, in_float: bool) -> str | None:
    """Why ACL could not run a node that has been lowered, or None if it could."""
    if is_qdq(node):
        return _quantizer_refusal(state, node)
    if node in state.taken_in:
        return None
    if node in state.source.row_scaled:
        return ROW_SCALES_REFUSAL
    if node in state.operators and not in_float:
        return acl_refusal(state.operators[node], state.shape(node.inputs[0])[-2:])
    held = state.quantized.get(node.outputs[0])
    if in_float or (held is None and state.look_up(node.outputs[0]) is None):
        is_rsqrt = is_op(node, "Reciprocal") and producer(node.inputs[0], "Sqrt")
        return None if is_rsqrt else float_refusal(node.op_type)
    if traits_of(node).elementwise or is_op(node, "BatchNormalization"):
        return _elementwise_refusal(state, node)
    if is_op(node, "Pad") and attribute(node, "mode", "constant") not in ("constant", "reflect"):
        return "it pads only with a constant or by reflection"
    types = {own.affine.dtype for value in (*data_inputs(node), *node.outputs) if (own := state.quantized.get(value))}
    return "inputs and output must have the same signedness" if len(types) > 1 else None


def _quantizer_refusal(state: Lowering, node: ir.Node) -> str | None:
    if is_qdq(node, "QuantizeLinear"):
        affine = quantizer_of(node, state.known)
    else:
        levels = state.tensors.get(required_input(node))
        affine = affine_at(node, 1, levels.dtype if levels and not optional_input(node, 2) else None, state.known)
    return None if affine else "an activation needs 8 bits and one constant scale"


def _elementwise_refusal(state: Lowering, node: ir.Node) -> str | None:
    value, clamp = required_input(node), clamp_of(node, state.constants)
    if clamp is not None and value in state.source.output_quantizers and is_op(value.producer(), "Add", "Mul"):
        return None
    if clamp is not None and value in state.quantized and clamp.holds(state.quantized[value].clamp):
        return None
    quantizer = state.source.output_quantizers.get(node.outputs[0])
    operands = [operand_affine(state, value) for value in data_inputs(node)]
    op_type = "tanh-Gelu" if attribute(node, "approximate") == "tanh" else node.op_type
    return elementwise_refusal(op_type, operands, quantizer.affine if quantizer else None)
