"""Restates an op so that it works on transposed operands."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder, Operand
from quantkit.graph.edit import attribute, constant, optional_input, producer, rank
from quantkit.graph.patterns import integers, pad_amounts
from quantkit.graph.registry import Refusal
from quantkit.graph.traits import ELEMENTWISE_OPS, REDUCING_OPS, data_inputs

# Moving a Transpose across these would rename tensors that stored calibration tables refer to.
_FIXED = ("Ceil", "Cos", "Floor", "Round", "Shrink", "Sign", "Sin", "ThresholdedRelu")
_ELEMENTWISE = ("Cast", *(op_type for op_type in ELEMENTWISE_OPS if op_type not in _FIXED))
MOVABLE_OPS = (*_ELEMENTWISE, *REDUCING_OPS, "Concat", "Pad", "Resize", "Slice", "Split")

_LONGEST_PREPROCESSING = 16


def is_preprocessed_input(value: ir.Value) -> bool:
    """Whether a value is a model input after nothing but padding and arithmetic with constants."""
    for _ in range(_LONGEST_PREPROCESSING):
        if (node := producer(value, *_ELEMENTWISE, "Pad")) is None:
            break
        tensors = [operand for operand in node.inputs if operand is not None and operand.const_value is None]
        if len(tensors) != 1:
            break
        (value,) = tensors
    return value.is_graph_input()


def _transposed(value: ir.Value | None, order: tuple[int, ...], build: Builder) -> Operand:
    if (array := constant(value)) is not None and array.ndim <= len(order):
        full = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
        return value if array.ndim == 0 else full.transpose(order)
    if rank(value) == 0:
        return value
    if rank(value) != len(order):
        raise Refusal("its operands differ in rank")
    return build.op("Transpose", value, perm=order)


def _known(numbers: tuple[int, ...] | None) -> tuple[int, ...]:
    if numbers is None:
        raise Refusal("its axes are computed at run time")
    return numbers


def _resize_operands(node: ir.Node, order: tuple[int, ...]) -> list[Operand]:
    region, *factors = (optional_input(node, index) for index in (1, 2, 3))
    arrays = [np.zeros(0) if value is None else constant(value) for value in factors]
    cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropped or "axes" in node.attributes or any(array is None for array in arrays):
        raise Refusal("its sizes are not one constant an axis")
    return [region, *(array[list(order)] if array is not None and array.size else None for array in arrays)]


def on_transposed(node: ir.Node, order: tuple[int, ...], build: Builder) -> Sequence[ir.Value]:
    """Transpose(node's outputs, order), computed from Transpose(node's inputs, order). Reductions keep their axes."""
    place = [order.index(axis) for axis in range(len(order))]
    rest: list[Operand] = list(node.inputs[len(data_inputs(node)) :])
    changes: dict[str, object] = {}
    if node.op_type in ("Concat", "Split"):
        changes = {"axis": place[attribute(node, "axis", 0)]}
    elif node.op_type == "Slice":
        axes = _known(integers(node, 3)) or range(len(_known(integers(node, 1))))
        rest = [*node.inputs[1:3], [place[axis] for axis in axes], optional_input(node, 4)]
    elif node.op_type == "Pad":
        if (amounts := pad_amounts(node)) is None:
            raise Refusal("its amounts are computed at run time")
        rest = [amounts[:, order].ravel(), optional_input(node, 2)]
    elif node.op_type == "Resize":
        rest = _resize_operands(node, order)
    elif node.op_type in REDUCING_OPS:
        reduced = sorted(place[axis] for axis in _known(integers(node, 1, "axes")))
        if not reduced:
            raise Refusal("it reduces every axis")
        rest, changes = ([], {"axes": reduced}) if "axes" in node.attributes else ([reduced], {})
    return build.like(node, *(_transposed(value, order, build) for value in data_inputs(node)), *rest, **changes)
