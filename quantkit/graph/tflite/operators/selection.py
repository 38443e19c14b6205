"""Operators that choose values by the data, as the tail of a detector does."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.tflite.network import Operator
from quantkit.graph.tflite.reading import Reading, Rule, Unreadable, data, held_axis, operand


def _gather(state: Reading, operator: Operator) -> ir.Value:
    x, indices, (output,) = operand(operator), operand(operator, 1), operator.outputs
    axis, batched = operator.options.get("axis", 0) % len(x.shape), operator.options.get("batchDims", 0)
    if batched:
        # Each batch has indices of its own, which hold for all that lies before and after the axis.
        batched %= len(indices.shape)
        batches, before, after = map(math.prod, (x.shape[:batched], x.shape[batched:axis], x.shape[axis + 1 :]))
        rows = state.op("Reshape", state.native(x), (batches, before, x.shape[axis], after))
        places = state.op("Reshape", state.native(indices), (batches, 1, -1, 1))
        return state.shaped(
            state.op("GatherElements", rows, state.op("Expand", places, (1, before, 1, after)), axis=2), output
        )
    if len(indices.shape) == 1:
        return state.op("Gather", state.value(x), state.value(indices), axis=held_axis(axis, len(x.shape)))
    return state.as_held(state.op("Gather", state.native(x), state.native(indices), axis=axis), len(output.shape))


def _gather_nd(state: Reading, operator: Operator) -> ir.Value:
    x, indices = map(state.native, operator.inputs)
    return state.as_held(state.op("GatherND", x, state.cast(indices, "int64")), len(operator.outputs[0].shape))


def _scatter_nd(state: Reading, operator: Operator) -> ir.Value:
    """LiteRT adds the updates to zeros."""
    (indices, updates), (output,) = map(state.native, operator.inputs[:2]), operator.outputs
    zeros = state.op("Expand", np.zeros((), "float32" if output.affine else output.dtype), output.shape)
    result = state.op("ScatterND", zeros, state.cast(indices, "int64"), updates, reduction="add")
    return state.as_held(result, len(output.shape))


def _top_k(state: Reading, operator: Operator) -> list[ir.Value]:
    x, count = operand(operator), operator.outputs[0].shape[-1]
    values, places = state.node("TopK", [state.value(x), [count]], 2, axis=held_axis(-1, len(x.shape))).outputs
    return [values, state.cast(places, operator.outputs[1].dtype)]


def _non_max_suppression(state: Reading, operator: Operator) -> list[ir.Value]:
    """The chosen boxes' numbers, padded with zeros, then for V5 their scores, and then how many there are."""
    if any(data(sigma).any() for sigma in operator.inputs[5:]):
        raise Unreadable("it lowers scores softly")
    boxes, scores, _, *limits = map(state.value, operator.inputs[:5])
    most = operator.outputs[0].shape
    operands = [state.op("Unsqueeze", boxes, [0]), state.op("Unsqueeze", scores, [0, 1])]
    triples = state.op("NonMaxSuppression", *operands, most, *(state.op("Reshape", limit, [1]) for limit in limits))
    chosen = state.op("Gather", triples, np.array(2), axis=1)

    def padded(x: ir.Value, dtype: str) -> ir.Value:
        return state.op(
            "Reshape", state.op("Slice", state.op("Concat", x, np.zeros(most, dtype), axis=0), [0], most), most
        )

    kept = [padded(state.op("Gather", scores, chosen), "float32")] if len(operator.outputs) == 3 else []
    return [state.cast(padded(chosen, "int64"), "int32"), *kept, state.cast(state.op("Size", chosen), "int32")]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), _non_max_suppression),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "SCATTER_ND": _scatter_nd,
    "TOPK_V2": _top_k,
}
