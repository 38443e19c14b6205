"""f(x) = x for Identity, Dropout at inference, and ops whose settings leave them nothing to do."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, dims, is_float, optional_input, required_input, scalar
from quantkit.graph.patterns import pad_amounts, permutation
from quantkit.graph.registry import Replacement, rewrite_rule


@rewrite_rule("Add", "Cast", "Concat", "Dropout", "Identity", "Mul", "Pad", "Sum", "Transpose")
def drop_identity(node: ir.Node, build: Builder) -> Replacement:
    return node.inputs[0] if _does_nothing(node) else None


def _does_nothing(node: ir.Node) -> bool:
    match node.op_type:
        case "Add" | "Mul":
            return _is_neutral(node)
        case "Cast":
            return bool(attribute(node, "to") == required_input(node).dtype)
        case "Concat" | "Sum":
            return len(node.inputs) == 1
        case "Dropout":
            return (training := optional_input(node, 2)) is None or scalar(training) == 0
        case "Pad":
            return (amounts := pad_amounts(node)) is not None and not amounts.any()
        case "Transpose":
            return (order := permutation(node)) is not None and list(order) == sorted(order)
    return True


def _is_neutral(node: ir.Node) -> bool:
    array = constant(node.inputs[1])
    if array is None or not is_float(node.inputs[0]):
        return False
    # 6 * (1 / 6) is a rounding away from 1.
    neutral = np.abs(array - 1) < 3e-7 if node.op_type == "Mul" else array == 0
    shape = dims(node.inputs[0])
    return bool(neutral.all()) and (array.ndim == 0 or (shape is not None and shape == dims(node.outputs[0])))
