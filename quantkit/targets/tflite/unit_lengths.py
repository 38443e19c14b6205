"""Makes one op of what PyTorch's `normalize` exports, which then has an integer form and needs no Expand."""

import onnx_ir as ir

from quantkit.graph.edit import (
    attribute,
    become,
    dims,
    is_op,
    optional_input,
    private_producer,
    producer,
    remove_unused,
    required_input,
    scalar,
)
from quantkit.graph.patterns import integers

# A floor under the length that is no higher than this only guards against dividing by zero.
_GUARD = 1e-6


def fuse_unit_lengths(graph: ir.Graph) -> None:
    """x / Expand(Clip(ReduceL2(x), tiny)) = LpNormalization(x), in place. The Expand and the Clip may be missing."""
    for node in (node for node in graph if is_op(node, "Div")):
        x, length = required_input(node), required_input(node, 1)
        if spread := private_producer(length, "Expand"):
            shape = producer(spread.inputs[1], "Shape")
            is_own = shape is not None and shape.inputs[0] is x and not shape.attributes.get_int("start", 0)
            length = required_input(spread) if is_own or dims(length) == dims(x) else length
        if (guard := private_producer(length, "Add", "Clip", "Max")) and not any(guard.inputs[2:]):
            floor = scalar(optional_input(guard, 1))
            length = required_input(guard) if floor is not None and 0 <= floor <= _GUARD else length
        norm = private_producer(length, "ReduceL2")
        if norm is not None and norm.inputs[0] is x and attribute(norm, "keepdims", 1):
            axes = integers(norm, 1, "axes") or ()
            if len(axes) == 1:
                become(node, "LpNormalization", [x], {"axis": ir.AttrInt64("axis", axes[0])})
    remove_unused(graph)
