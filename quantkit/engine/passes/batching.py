"""Whether a batch may be cut into slices, which is when no sample has any effect on another."""

import onnx_ir as ir

from quantkit.engine.lowering.rearrangement import Rearrangement
from quantkit.engine.plan import ExecutionPlan, FloatNodes, HostNode, Step
from quantkit.graph.edit import attribute, is_op
from quantkit.graph.qdq import is_qdq
from quantkit.graph.traits import PER_SAMPLE_OPS, traits_of


def samples_are_independent(whole: ExecutionPlan, single: ExecutionPlan, batch: int) -> bool:
    """Compares the plans for a batch and for one sample: the same steps, each with the samples on its first axis."""
    if whole.constants or len(whole.steps) != len(single.steps):
        return False
    for step, twin in zip(whole.steps, single.steps, strict=True):
        tensors, twins = (*step.inputs, *step.outputs), (*twin.inputs, *twin.outputs)
        if (step.name, len(tensors)) != (twin.name, len(twins)) or not _works_on_each_sample(step, twin):
            return False
        for tensor, other in zip(tensors, twins, strict=True):
            if not other.known_shape or other.shape[0] != 1 or tensor.known_shape != (batch, *other.shape[1:]):
                return False
    return True


def _works_on_each_sample(step: Step, twin: Step) -> bool:
    if isinstance(step.action, Rearrangement) and isinstance(twin.action, Rearrangement):
        return step.action.view.repeats(twin.action.view)
    if isinstance(step.action, HostNode):
        return is_op(step.action.node, "Conv")
    if not isinstance(step.action, FloatNodes):
        return True
    (node,) = step.action.reasons
    ranks = {len(tensor.known_shape or ()) for tensor in (*step.inputs, *step.outputs)}
    if step.action.constants and not is_op(node, "Reshape"):
        return False
    if is_qdq(node):
        per_channel = attribute(node, "axis", 1) == 1 and not attribute(node, "block_size")
        return len(step.inputs) == 1 and (step.action.elementwise or per_channel)
    if traits_of(node).elementwise or is_op(node, "Cast"):
        return len(ranks) == 1
    if is_op(node, "Softmax", "LogSoftmax"):
        return min(ranks) > 1 and attribute(node, "axis", 1) % min(ranks) != 0
    if is_op(node, "LayerNormalization"):
        return len(step.inputs) == 1 and attribute(node, "axis", -1) % min(ranks) != 0
    if is_op(node, "Resize"):
        return len(step.inputs) == 1
    return _reads_one_sample_tensor(node, step) if is_op(node, "Gemm", "MatMul") else is_op(node, *PER_SAMPLE_OPS)


def _reads_one_sample_tensor(node: ir.Node, step: Step) -> bool:
    assert isinstance(step.action, FloatNodes) and node.inputs[0] is not None
    return list(step.action.reads) == [node.inputs[0].name] and not attribute(node, "transA", 0)
