"""Gathering and scattering at positions that are computed at run time."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, producer
from quantkit.graph.tflite.network import Tensor
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.emitter import Held, Shape, require
from quantkit.targets.tflite.movement import padded
from quantkit.targets.tflite.sorting import SUPPRESSION, TRUE_POSITIONS


def _is_position(value: ir.Value | None) -> bool:
    """Whether it is known not to be negative."""
    while node := producer(value, *REARRANGING_OPS, "Expand", "Tile"):
        value = node.inputs[0]
    return bool(producer(value, "ArgMax", "ArgMin", SUPPRESSION, TRUE_POSITIONS)) or (
        (node := producer(value, "TopK")) is not None and value is node.outputs[1]
    )


def _positions(state: Conversion, value: ir.Value | None, sizes: int | Shape, order: Shape | None = None) -> Tensor:
    """The indices in this order of axes, counted from the start: LiteRT takes no negative ones."""
    x = state.operand(value)
    indices = state.arranged(x, order or range(len(x.shape)))
    if indices.data is not None:
        return state.integers(indices.data % sizes)
    if _is_position(value):
        return indices
    negative = state.cast(state.emit("LESS", [indices, state.integers(0)], indices.shape, "bool"), "int32")
    return state.move(
        "ADD", indices, [state.move("MUL", negative, [state.integers(sizes)], indices.shape)], indices.shape
    )


def _plain(state: Conversion, x: Held) -> Tensor:
    return state.arranged(x, range(len(x.shape)))


def gather(state: Conversion, node: ir.Node) -> None:
    x = state.operand(node.inputs[0])
    axis = x.axis(attribute(node, "axis", 0))
    indices = _positions(state, node.inputs[1], x.tensor.shape[axis])
    flat = state.view(indices, (math.prod(indices.shape),))

    def taken(source: Tensor, at: int) -> Tensor:
        shape = (*source.shape[:at], *flat.shape, *source.shape[at + 1 :])
        return state.move("GATHER", source, [flat], shape, axis=at)

    result = Held(state.along(x.tensor, axis, taken), x.order)
    state.define(node.outputs[0], state.reshaped(result, shape_of(node.outputs[0])))


def gather_elements(state: Conversion, node: ir.Node) -> None:
    """With the axis last, each row has indices of its own."""
    x = state.with_axis_last(state.operand(node.inputs[0]), attribute(node, "axis", 0))
    indices = _positions(state, node.inputs[1], x.tensor.shape[-1], x.order)
    cuts = [(0, wanted - size) for wanted, size in zip(indices.shape[:-1], x.tensor.shape, strict=False)]
    count = math.prod(indices.shape[:-1])
    rows = state.view(padded(state, x.tensor, [*cuts, (0, 0)]), (count, x.tensor.shape[-1]))
    shape = count, indices.shape[-1]
    result = state.move("GATHER", rows, [state.view(indices, shape)], shape, axis=1, batchDims=1)
    state.define(node.outputs[0], Held(state.view(result, indices.shape), x.order))


def gather_nd(state: Conversion, node: ir.Node) -> None:
    """GATHER_ND has no batch axes, so those are joined, and their number goes before each index."""
    x, batched = _plain(state, state.operand(node.inputs[0])), attribute(node, "batch_dims", 0)
    depth, batches = state.operand(node.inputs[1]).shape[-1], math.prod(x.shape[:batched])
    indexed, inner = x.shape[batched : batched + depth], math.prod(x.shape[batched + depth :])
    indices = _positions(state, node.inputs[1], indexed)
    count = math.prod(indices.shape[:-1])
    indices = state.view(indices, (count, depth))
    if batches > 1:
        own = state.integers(np.arange(batches).repeat(count // batches)[:, None])
        indices, indexed = state.move("CONCATENATION", own, [indices], (count, depth + 1), axis=1), (batches, *indexed)
    result = state.move("GATHER_ND", state.view(x, (*indexed, inner)), [indices], (count, inner))
    state.define(node.outputs[0], Held.plain(state.view(result, shape_of(node.outputs[0]))))


def scatter_nd(state: Conversion, node: ir.Node) -> None:
    """SCATTER_ND adds the updates to zeros."""
    x, updates = (_plain(state, state.real(state.operand(node.inputs[place]))) for place in (0, 2))
    reduction, depth = attribute(node, "reduction", "none"), state.operand(node.inputs[1]).shape[-1]
    require(reduction in ("none", "add") and x.dtype in ("float32", "int32"), f"it scatters {x.dtype} by {reduction!r}")
    indices = _positions(state, node.inputs[1], x.shape[:depth])
    count, shape = math.prod(indices.shape[:-1]), (*x.shape[:depth], math.prod(x.shape[depth:]))
    indices, x = state.view(indices, (count, depth)), state.view(x, shape)

    def scattered(rows: Tensor) -> Tensor:
        sizes = (*shape[:-1], rows.shape[1])
        return state.emit("SCATTER_ND", [indices, rows, state.integers(sizes)], sizes, rows.dtype)

    result = scattered(state.view(updates, (count, shape[-1])))
    if reduction == "add":
        result = state.move("ADD", x, [result], shape)
    else:
        reached = state.cast(scattered(state.integers(np.ones((count, 1)))), "bool")
        result = state.emit("SELECT_V2", [reached, result, x], shape, x.dtype)
    state.define(node.outputs[0], Held.plain(state.view(result, shape_of(node.outputs[0]))))


RULES: dict[str, Rule] = {"GatherElements": gather_elements, "GatherND": gather_nd, "ScatterND": scatter_nd}
