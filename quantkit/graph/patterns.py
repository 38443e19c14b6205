"""Pieces of patterns that several rules look for."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import (
    Dims,
    attribute,
    constant,
    dims,
    is_float,
    optional_input,
    producer,
    rank,
    required_input,
)
from quantkit.graph.traits import RESHAPING_OPS
from quantkit.numerics.affine import Array

_LONGEST_CHAIN = 4


def with_constant(node: ir.Node | None) -> tuple[ir.Value, Array] | None:
    """The tensor and the constant of a float node of two operands, in either order."""
    if node is None or len(node.inputs) != 2:
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        if x is not None and is_float(x) and x.const_value is None and (array := constant(other)) is not None:
            return x, array
    return None


def with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Like `with_constant`, for one number that does not broadcast the tensor to more axes."""
    operands = with_constant(node)
    if operands is None or operands[1].size != 1 or operands[1].ndim > (rank(operands[0]) or 0):
        return None
    return operands[0], float(operands[1].item())


def linear_sources(value: ir.Value) -> Iterator[tuple[ir.Value, float, float]]:
    """Each (x, a, b) with value = a * x + b, from the value itself back through scalar Mul and Add."""
    slope, offset = 1.0, 0.0
    for _ in range(_LONGEST_CHAIN):
        yield value, slope, offset
        node = producer(value, "Mul", "Add")
        if node is None or (operands := with_scalar(node)) is None:
            return
        value, number = operands
        slope, offset = (slope * number, offset) if node.op_type == "Mul" else (slope, offset + slope * number)


def close(number: float, wanted: float) -> bool:
    """Equal but for the digits that an exporter drops, as in 0.166667."""
    return math.isclose(number, wanted, rel_tol=1e-5)


def clip_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The constant bounds of a float Relu or Clip, infinite where it has none."""
    if node is None or node.domain or node.op_type not in ("Relu", "Clip") or not is_float(node.inputs[0]):
        return None
    bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
    for side in (0, 1):
        if (value := optional_input(node, side + 1)) is not None:
            if (array := constant(value)) is None or array.size != 1:
                return None
            number = float(array.item())
            bounds[side] = number if abs(number) < np.finfo(np.float32).max else math.copysign(math.inf, number)
    return (bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None


def per_channel(array: Array, tensor_rank: int, channels: int) -> Array | None:
    """A constant as one number a channel, if it broadcasts along axis 1 only."""
    shape = (1,) * (tensor_rank - array.ndim) + array.shape
    if len(shape) != tensor_rank or array.size != shape[1] or shape[1] not in (1, channels):
        return None
    return np.broadcast_to(array.ravel(), channels)


def layer_constants(node: ir.Node | None) -> tuple[Array, Array] | None:
    """The weights and bias of a float Conv, ConvTranspose or Gemm in normal form."""
    if node is None or not is_float(optional_input(node, 1)):
        return None
    weights, bias = constant(node.inputs[1]), constant(optional_input(node, 2))
    if weights is None or bias is None or (node.op_type == "Gemm" and not is_plain_gemm(node)):
        return None
    return weights, bias


def is_plain_gemm(node: ir.Node) -> bool:
    """Whether a Gemm is x @ weights.T + bias, with constant weights and one bias an output."""
    settings = [attribute(node, *setting) for setting in (("alpha", 1), ("beta", 1), ("transA", 0), ("transB", 0))]
    weights, bias = constant(node.inputs[1]), constant(optional_input(node, 2))
    return settings == [1, 1, 0, 1] and weights is not None and bias is not None and bias.shape == weights.shape[:1]


def integers(node: ir.Node, index: int, attribute_name: str = "") -> tuple[int, ...] | None:
    """A list such as `axes`, from the attribute or the constant input. Empty if absent, None if computed."""
    if attribute_name in node.attributes:
        return tuple(attribute(node, attribute_name))
    if (value := optional_input(node, index)) is None:
        return ()
    return None if (array := constant(value)) is None else tuple(array.ravel().tolist())


def pad_amounts(pad: ir.Node) -> Array | None:
    """A Pad's constant amounts as [2, rank]: before and after each axis."""
    amounts, axes, tensor_rank = integers(pad, 1), integers(pad, 3), rank(pad.inputs[0])
    if not amounts or axes is None or (axes and tensor_rank is None):
        return None
    if not axes:
        return np.reshape(amounts, (2, -1))
    full = np.zeros((2, tensor_rank or 0), np.int64)
    full[:, axes] = np.reshape(amounts, (2, -1))
    return full


def permutation(transpose: ir.Node) -> tuple[int, ...] | None:
    """A Transpose's order of axes."""
    if "perm" in transpose.attributes:
        return tuple(attribute(transpose, "perm"))
    tensor_rank = rank(required_input(transpose))
    return None if tensor_rank is None else tuple(reversed(range(tensor_rank)))


def moves_only_ones(shape: Dims, order: tuple[int, ...]) -> bool:
    """Whether transposing a tensor of this shape is only a reshape."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def keeps_elements_in_order(node: ir.Node) -> bool:
    """Whether a node only changes a tensor's shape."""
    if node.op_type != "Transpose":
        return node.op_type in RESHAPING_OPS
    shape, order = dims(node.inputs[0]), permutation(node)
    return shape is not None and order is not None and moves_only_ones(shape, order)


def precedes(first: ir.Node, second: ir.Node) -> bool:
    """Whether one node comes before another of its graph."""
    assert second.graph is not None
    return next(node for node in second.graph if node in (first, second)) is first


def to_channel_last(tensor_rank: int) -> tuple[int, ...]:
    """The order of axes that takes NCHW to NHWC."""
    return (0, *range(2, tensor_rank), 1)


def to_channel_first(tensor_rank: int) -> tuple[int, ...]:
    """The order of axes that takes NHWC to NCHW."""
    return (0, tensor_rank - 1, *range(1, tensor_rank - 1))
