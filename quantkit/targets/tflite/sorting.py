"""Ops that find positions by the values there, and the running sum that one of them needs."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op
from quantkit.graph.tflite.network import Tensor
from quantkit.numerics.affine import Affine
from quantkit.targets.tflite.conversion import Conversion, Rule, known, shape_of
from quantkit.targets.tflite.emitter import Held
from quantkit.targets.tflite.movement import sliced
from quantkit.targets.tflite.runtimes import ETHOS_U

# The writer's own ops, which stand for NonZero and NonMaxSuppression. Each gives padded positions and their count.
TRUE_POSITIONS, SUPPRESSION = "TruePositions", "Suppression"
_TYPE_CODES = {"int32": 2, "int64": 4}


def _scalar(state: Conversion, number: float, dtype: str) -> Tensor:
    return state.constant(np.array(number, dtype))


def arg_max(state: Conversion, node: ir.Node) -> None:
    """Or ArgMin. An Ethos-U55 takes only the last axis of one image, and no runtime takes int16."""
    (value,), axis = node.outputs, attribute(node, "axis", 0)
    x = state.with_axis_last(state.operand(node.inputs[0]), axis)
    *outer, depth = x.tensor.shape
    rows = state.view(x.tensor, (1, math.prod(outer[:-1]), math.prod(outer[-1:]), depth))
    if rows.affine and rows.affine.bits > 8:
        rows = state.converted(rows, Affine.covering(*rows.affine.bounds, "int8") if state.serves(ETHOS_U) else None)
    # This saves a CAST that Arm NN lacks.
    dtype = "int64" if value.is_graph_output() and not value.uses() and state.io_type == "float32" else "int32"
    kind = "ARG_MAX" if is_op(node, "ArgMax") else "ARG_MIN"
    found = state.emit(kind, [rows, state.integers([3])], rows.shape[:3], dtype, outputType=_TYPE_CODES[dtype])
    state.define(value, state.reshaped(Held(state.view(found, (*outer, 1)), x.order), shape_of(value)))


def top_k(state: Conversion, node: ir.Node) -> None:
    x = state.with_axis_last(state.operand(node.inputs[0]), attribute(node, "axis", -1))
    k, largest = int(known(node.inputs[1]).item()), attribute(node, "largest", 1)

    def negated(tensor: Tensor) -> Tensor:
        return tensor if largest else state.move("NEG", state.converted(tensor, None), [], tensor.shape)

    scores, shape = negated(x.tensor), (*x.tensor.shape[:-1], k)
    results = (shape, scores.affine or scores.dtype), (shape, "int32")
    values, positions = state.emit_several("TOPK_V2", [scores, _scalar(state, k, "int32")], results)
    for value, tensor in zip(node.outputs, (negated(values), positions), strict=True):
        state.define(value, Held(tensor, x.order))


def cumulative_sum(state: Conversion, node: ir.Node) -> None:
    x = state.real(state.operand(node.inputs[0]))
    axis = _scalar(state, x.axis(known(node.inputs[1]).item()), "int32")
    options = {name: bool(attribute(node, name)) for name in ("exclusive", "reverse")}
    state.define(node.outputs[0], Held(state.move("CUMSUM", x.tensor, [axis], x.tensor.shape, **options), x.order))


def true_positions(state: Conversion, node: ir.Node) -> None:
    """A running count says where each true position goes. The false ones add a zero to some other."""
    ones = state.cast(state.operand(node.inputs[0]).tensor, "int32")
    (size,), first_axis = ones.shape, _scalar(state, 0, "int32")

    def running_sum(x: Tensor, exclusive: bool) -> Tensor:
        return state.move("CUMSUM", x, [first_axis], x.shape, exclusive=exclusive)

    places = state.view(running_sum(ones, True), (size, 1))
    own = state.move("MUL", ones, [state.integers(np.arange(size))], (size,))
    positions = state.emit("SCATTER_ND", [places, own, state.integers([size])], (size,), "int32")
    state.define(node.outputs[0], Held.plain(positions))
    state.define(node.outputs[1], Held.plain(sliced(state, running_sum(ones, False), 0, size - 1, 1)))


def suppression(state: Conversion, node: ir.Node) -> None:
    """LiteRT suppresses a box whose overlap equals the limit, and ONNX does not."""
    operands = [state.real(state.operand(value)) for value in node.inputs]
    (most,), overlap = shape_of(node.outputs[0]), np.float32(attribute(node, "overlap"))
    limits = min(np.nextafter(overlap, np.float32(2)), 1), attribute(node, "least")
    inputs = [state.arranged(x, range(len(x.shape))) for x in operands]
    inputs += [_scalar(state, most, "int32"), *(_scalar(state, limit, "float32") for limit in limits)]
    positions, count = state.emit_several("NON_MAX_SUPPRESSION_V4", inputs, [((most,), "int32"), ((), "int32")])
    state.define(node.outputs[0], Held.plain(positions))
    state.define(node.outputs[1], Held.plain(state.view(count, (1,))))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), arg_max),
    "CumSum": cumulative_sum,
    "TopK": top_k,
    SUPPRESSION: suppression,
    TRUE_POSITIONS: true_positions,
}
