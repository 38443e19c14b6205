"""Counts multiply-adds, and how many of them ONNX Runtime does in integers."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from quantkit.graph.edit import attribute, name_of, required_input
from quantkit.graph.load import load
from quantkit.graph.session import Session, write_as_run
from quantkit.numerics.affine import Array

Shapes = Mapping[str, Sequence[int]]

# Each op that multiplies and adds, with the position of its second factor.
_FLOAT_OPS = dict.fromkeys(
    ("Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"), 1
)
_INTEGER_OPS = {
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), 3),
}
_SECOND_FACTOR = _FLOAT_OPS | _INTEGER_OPS


def _operands(node: ir.Node) -> list[ir.Value]:
    return [required_input(node), required_input(node, _SECOND_FACTOR[node.op_type]), node.outputs[0]]


def _shape(value: ir.Value, shapes: Shapes) -> Sequence[int]:
    if value.name in shapes:
        return shapes[name_of(value)]
    assert value.shape is not None, f"the shape of {value.name!r} is unknown"
    return value.shape.numpy()


def macs(node: ir.Node, shapes: Shapes) -> int:
    """The multiply-adds of a convolution or matrix product, and 0 for other ops.

    `shapes` gives tensors' shapes by name, and may leave out those that the model fixes.
    """
    if node.op_type not in _SECOND_FACTOR:
        return 0
    x, weights, y = _operands(node)
    if "Conv" in node.op_type:
        positions = _shape(x if node.op_type == "ConvTranspose" else y, shapes)
        return math.prod(positions) * math.prod(_shape(weights, shapes)[1:])
    return math.prod(_shape(y, shapes)) * _shape(x, shapes)[-2 if attribute(node, "transA") else -1]


def measure_shapes(model: ir.Model, feed: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    """The shapes that `macs` needs for this feed and that the model leaves free."""
    values = [value for node in model.graph if node.op_type in _SECOND_FACTOR for value in _operands(node)]
    free = [name_of(value) for value in values if value.shape is None or not value.shape.is_static()]
    return {name: array.shape for name, array in Session(model, free, optimize=False).run(feed).items()}


def integer_share(model: ir.Model, feed: Mapping[str, Array]) -> float:
    """The share, from 0 to 1, of a loaded model's multiply-adds that ONNX Runtime runs in integer kernels."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "as_run.onnx")
        write_as_run(model, path)
        as_run = load(path)
        shapes = measure_shapes(as_run, feed)
    work = [(node.op_type, macs(node, shapes)) for node in as_run.graph]
    return sum(count for op_type, count in work if op_type in _INTEGER_OPS) / max(1, sum(count for _, count in work))
