"""From any tool's QDQ or QOperator model to an int8 QDQ model in normal form."""

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.activations import clamp_bounds, variables
from quantkit.graph.edit import describe, is_op, name_of, remove_unused, sole_consumer
from quantkit.graph.imported import activations, qoperators, weights
from quantkit.graph.load import UNSCALED_INTEGER_OPS
from quantkit.graph.normalize import normalize
from quantkit.graph.qdq import activation_bits
from quantkit.graph.registry import Rewrite, Rule
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.traits import LAYER_OPS


def as_int8_qdq(model: ir.Model) -> ir.Model:
    """A copy that computes the same, but for the layers that `rounded_again` names. Its ends are float."""
    for node in (node for node in model.graph if node.op_type.startswith(UNSCALED_INTEGER_OPS)):
        raise ModelError(f"Only static scales can be kept, and {describe(node)} has none. Quantize the float model.")
    model = _rewritten(normalize(model), qoperators.expand_qoperator, weights.fold_quantizer)
    activations.make_inputs_real(model)
    model = normalize(_rewritten(model, qoperators.move_real_values))
    activations.make_outputs_real(model)
    if not activation_bits(model.graph):
        raise ModelError("Only the model's weights are quantized. Quantize the float model, with samples.")
    _rewritten(model, weights.symmetric_weights, weights.restate_constant)
    _rewritten(model, activations.unify_channel_scales, activations.sign_activation)
    activations.merge_quantizers(model)
    model = _rewritten(normalize(model), weights.fold_into_scales, weights.fold_before_depthwise)
    activations.round_early(model)
    infer_shapes(model)
    return _rewritten(model, weights.make_room_for_bias)


def rounded_again(model: ir.Model) -> list[str]:
    """The layers whose weights had zero points or blocks, or were wider than int8."""
    return [name_of(node) for node in model.graph if weights.ROUNDED_AGAIN in node.metadata_props]


def float_layers(model: ir.Model) -> list[ir.Node]:
    """The layers whose results are not rounded, at once or after their bias or a clamp."""

    def is_rounded(node: ir.Node) -> bool:
        reader = sole_consumer(node.outputs[0])
        if reader is not None and (clamp_bounds(reader) or (is_op(reader, "Add") and len(variables(reader)) == 1)):
            return is_rounded(reader)
        return is_op(reader, "QuantizeLinear")

    return [node for node in model.graph if is_op(node, *LAYER_OPS) and not is_rounded(node)]


def _rewritten(model: ir.Model, *rewrites: Rewrite) -> ir.Model:
    """Try each rewrite once on every node, in place."""
    rewriter = Rewriter(model)
    for rewrite in rewrites:
        for node in (node for node in list(model.graph) if node.graph is not None):
            rewriter.apply(Rule(rewrite, late=False), node)
    remove_unused(model.graph)
    return model
