"""From any tool's QDQ or QOperator model to an int8 QDQ model in normal form."""

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import describe, name_of, remove_unused
from quantkit.graph.imported import activations, qoperators, weights
from quantkit.graph.load import UNSCALED_INTEGER_OPS
from quantkit.graph.normalize import normalize
from quantkit.graph.qdq import activation_bits
from quantkit.graph.registry import Rewrite, Rule
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.shapes import infer_shapes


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


def _rewritten(model: ir.Model, *rewrites: Rewrite) -> ir.Model:
    """Try each rewrite once on every node, in place."""
    rewriter = Rewriter(model)
    for rewrite in rewrites:
        for node in (node for node in list(model.graph) if node.graph is not None):
            rewriter.apply(Rule(rewrite, late=False), node)
    remove_unused(model.graph)
    return model
