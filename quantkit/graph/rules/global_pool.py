"""A mean over the whole map is GlobalAveragePool, then Flatten if it drops the axes.

That is a ReduceMean over all spatial axes, at once or in two steps, or an AveragePool whose window is the map.
On tokens, the means of a norm look the same. They stay, since a pool would be quantized.
"""

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, dims, is_float, is_op, private_producer, rank, required_input
from quantkit.graph.patterns import integers
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("AveragePool", "ReduceMean")
def global_pool(node: ir.Node, build: Builder) -> Replacement:
    x = required_input(node)
    if not is_float(x):
        return None
    if node.op_type == "AveragePool":
        unpadded = "auto_pad" not in node.attributes and not any(attribute(node, "pads", ()))
        whole = unpadded and (dims(x) or ())[2:] == attribute(node, "kernel_shape")
        return build.op("GlobalAveragePool", x) if whole else None
    axes, keeps = _axes(node), attribute(node, "keepdims", 1)
    first = private_producer(x, "ReduceMean")
    if first is not None and attribute(first, "keepdims", 1) == keeps and axes and (first_axes := _axes(first)):
        x = required_input(first)
        left = [axis for axis in range(rank(x) or 0) if keeps or axis not in first_axes]
        axes = first_axes | {left[axis] for axis in axes}
    if not axes or axes != set(range(2, rank(x) or 0)) or (axes == {2} and _is_mean_of_norm(node)):
        return None
    pooled = build.op("GlobalAveragePool", x)
    return pooled if keeps else build.op("Flatten", pooled)


def _is_mean_of_norm(mean: ir.Node) -> bool:
    readers = mean.outputs[0].consumers()
    centres = any(is_op(node, "Sub") and node.inputs[0] is mean.inputs[0] for node in readers)
    roots = (root for node in readers if is_op(node, "Add") for root in node.outputs[0].consumers())
    return centres or any(is_op(root, "Sqrt") for root in roots)


def _axes(mean: ir.Node) -> set[int]:
    tensor_rank = rank(mean.inputs[0])
    return {axis % tensor_rank for axis in integers(mean, 1, "axes") or ()} if tensor_rank else set()
