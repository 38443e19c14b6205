"""Counts multiply-adds, and how many of them ONNX Runtime does in integers."""

import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from quantkit.graph.edit import attribute, name_of, values_by_name
from quantkit.graph.editor import Editor
from quantkit.graph.layers import weights_index
from quantkit.graph.session import Session, trace_kernels
from quantkit.numerics.affine import Array

Shape = Sequence[int]
Shapes = Mapping[str, Shape]
# From a node, the shapes of its inputs and the shape of its first output.
_Formula = Callable[[ir.Node, Sequence[Shape], Shape], int]


def _convolution(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    positions = inputs[0] if node.op_type == "ConvTranspose" else output
    return math.prod(positions) * math.prod(inputs[weights_index(node)][1:])


def _matrix_product(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    summed = (0 if attribute(node, "transBatchA") else -2) if attribute(node, "transA") else -1
    return math.prod(output) * inputs[0][summed]


def _recurrence(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    """Each step of each sample uses every weight once."""
    return math.prod(inputs[0][:-1]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _attention(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    """Queries times keys, and the result times values."""
    if node.domain and node.op_type == "Attention":
        # ONNX Runtime's own op first projects one input to all three.
        return math.prod(inputs[0][:-1]) * math.prod(inputs[1]) + 2 * math.prod(output) * inputs[0][1]
    return (math.prod(inputs[0]) + math.prod(output)) * inputs[1][-2]


def _einsum(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    """Operands are multiplied in turn, and an index is summed away once nothing later has it."""
    left, _, result = attribute(node, "equation").replace(" ", "").partition("->")
    operands, sizes = [], dict[str, int]()
    for term, shape in zip(left.split(","), inputs, strict=True):
        labels = term.replace("...", "9876543210"[10 - (len(shape) - len(term) + 3) :])
        operands.append(set(labels))
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(labels, shape, strict=True)}
    kept = {label for label in sizes if label in result or label.isdigit() or (not result and left.count(label) == 1)}
    live, total = operands[0], 0
    for index, operand in enumerate(operands[1:], 2):
        total += math.prod(sizes[label] for label in live | operand)
        live = (live | operand) & kept.union(*operands[index:])
    return total


_FLOAT_OPS: dict[str, _Formula] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "FusedConv"), _convolution),
    **dict.fromkeys(("FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulBnb4", "MatMulNBits"), _matrix_product),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), _attention),
    "Einsum": _einsum,
}
_INTEGER_OPS: dict[str, _Formula] = {
    **dict.fromkeys(("ConvInteger", "QLinearConv"), _convolution),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"), _matrix_product),
    **dict.fromkeys(("QGemm", "QLinearMatMul"), _matrix_product),
    "DynamicQuantizeLSTM": _recurrence,
}
_FORMULAS = _FLOAT_OPS | _INTEGER_OPS
# At this level MatMulNBits quantizes its activations as it goes, and multiplies in int8.
_INT8_ACCURACY_LEVEL = 4


def _operands(node: ir.Node) -> list[ir.Value]:
    """The tensors whose shapes the node's formula reads: its leading inputs, then its output if that has a name."""
    formula = _FORMULAS[node.op_type]
    count = len(node.inputs) if formula is _einsum else 3 if formula is _recurrence else weights_index(node) + 1
    return [value for value in (*node.inputs[:count], node.outputs[0]) if value is not None and value.name]


def _shape(value: ir.Value, shapes: Shapes) -> Shape:
    if value.name in shapes:
        return shapes[name_of(value)]
    assert value.shape is not None, f"the shape of {value.name!r} is unknown"
    return value.shape.numpy()


def macs(node: ir.Node, shapes: Shapes) -> int:
    """The multiply-adds of a convolution, matrix product, recurrence or attention, and 0 for other ops.

    `shapes` gives tensors' shapes by name, and may leave out those that the model fixes.
    """
    if node.op_type not in _FORMULAS:
        return 0
    known = {value: _shape(value, shapes) for value in _operands(node)}
    inputs = [known[value] for value in node.inputs if value in known]
    return _FORMULAS[node.op_type](node, inputs, known.get(node.outputs[0], ()))


def measure_shapes(model: ir.Model, feed: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    """The shapes that `macs` needs for this feed and that the model leaves free."""
    values = [value for node in model.graph if node.op_type in _FORMULAS for value in _operands(node)]
    free = dict.fromkeys(name_of(value) for value in values if value.shape is None or not value.shape.is_static())
    if not free:
        return {}
    model = model.clone()
    editor, tensors = Editor(model), values_by_name(model.graph)
    shapes = {name: editor.add("Shape", "shape", [tensors[name]]) for name in reversed(free)}
    for shape in shapes.values():
        shape.type = ir.TensorType(ir.DataType.INT64)
    found = Session(model, list(map(name_of, shapes.values())), optimize=False, arena=False).run(feed)
    return {name: tuple(found[name_of(shape)].tolist()) for name, shape in shapes.items()}


def measure_work(model: ir.Model, feed: Mapping[str, Array], optimize: bool = True) -> list[tuple[ir.Node, int]]:
    """The multiply-adds of each kernel call in one run of ONNX Runtime, in the bodies of If, Loop and Scan too.

    The nodes are those of the graph as it is run. Without `optimize` they have the names of the model's own.
    """
    calls = trace_kernels(model, feed, _FORMULAS, optimize)
    return [(node, _FORMULAS[node.op_type](node, inputs, output)) for node, inputs, output in calls]


def integer_share(model: ir.Model, feed: Mapping[str, Array]) -> float:
    """The share, from 0 to 1, of a loaded model's multiply-adds that ONNX Runtime runs in integer kernels."""
    work = measure_work(model, feed)
    return sum(count for node, count in work if _in_integers(node)) / max(1, sum(count for _, count in work))


def _in_integers(node: ir.Node) -> bool:
    return node.op_type in _INTEGER_OPS or attribute(node, "accuracy_level") == _INT8_ACCURACY_LEVEL
