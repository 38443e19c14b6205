"""What the reader's rules share: a growing ONNX graph, in which every image has its channels first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import new_constant
from quantkit.graph.names import Names
from quantkit.graph.qdq import dequantize
from quantkit.graph.shapes import infer_node
from quantkit.graph.tflite.network import CHANNELS_FIRST, CHANNELS_LAST, FUSED_BOUNDS, Operator, Quantization, Tensor
from quantkit.numerics.affine import Array

Operand = ir.Value | Array | Sequence[int] | None
Rule = Callable[["Reading", Operator], ir.Value | list[ir.Value]]


class Unreadable(Exception):
    """A rule's reason why it cannot state its operator, which may well be sound."""


class Reading:
    """`values` holds what each tensor stands for: real values, behind a DequantizeLinear if it is quantized."""

    def __init__(self, reserved: Sequence[str], opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.values: dict[Tensor, ir.Value] = {}
        self.sources: dict[Tensor, Operator] = {}
        self.stem, self._names = "", Names(reserved)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, 1, **attributes).outputs[0]

    def node(self, op_type: str, inputs: Sequence[Operand], outputs: int, **attributes: Any) -> ir.Node:
        operands = [x if x is None or isinstance(x, ir.Value) else self.constant(np.asarray(x)) for x in inputs]
        results = [ir.Value(name=self._names.fresh(f"{self.stem}/{op_type}")) for _ in range(outputs)]
        self.nodes.append(ir.node(op_type, operands, attributes, outputs=results, name=results[0].name))
        try:
            infer_node(self.nodes[-1], self._opsets)
        except ModelError as error:
            raise Unreadable("its operands are of an unusual type") from error
        return self.nodes[-1]

    def cast(self, x: ir.Value, dtype: str) -> ir.Value:
        return self.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)).value)

    def constant(self, array: Array) -> ir.Value:
        self.constants.append(new_constant(self._names.fresh(f"{self.stem}/constant"), array))
        return self.constants[-1]

    def levels(self, op_type: str, x: Operand, given: Quantization, dtype: str, axis: int = 0) -> ir.Value:
        """A QuantizeLinear or DequantizeLinear."""
        if len(given.scale) > 1:
            return self.op(op_type, x, given.scale, given.zero_point.astype(dtype), axis=axis)
        return self.op(op_type, x, given.scale.reshape(()), given.zero_point.astype(dtype).reshape(()))

    def stored(self, tensor: Tensor | None, order: Sequence[int] | None = None, rank: int = 0) -> ir.Value:
        """A constant, given at least `rank` axes and then put in this order."""
        array, given = data(tensor), tensor and tensor.quantization
        added = max(rank - array.ndim, 0)
        order = list(range(array.ndim + added) if order is None else order)
        array = array.reshape((1,) * added + array.shape).transpose(order)
        if not given:
            return self.constant(array.astype(np.float32) if array.dtype == np.float16 else array)
        axis = order.index(given.axis + added) if len(given.scale) > 1 else 0
        if array.dtype == np.int64:  # The bias of an int16 layer, which DequantizeLinear does not take.
            return self.constant(dequantize(array, given.scale, given.zero_point, axis))
        return self.levels("DequantizeLinear", array, given, array.dtype.name, axis)

    def value(self, tensor: Tensor | None, rank: int | None = None) -> ir.Value:
        """Channels first if it has four axes, or is to be broadcast to a `rank` of four."""
        assert tensor is not None
        rank = len(tensor.shape) if rank is None else rank
        if tensor.data is not None:
            return self.stored(tensor, CHANNELS_FIRST if rank == 4 else None, rank)
        if rank == len(tensor.shape):
            return self.values[tensor]
        return self.as_held(
            self.op("Reshape", self.native(tensor), (1,) * (rank - len(tensor.shape)) + tensor.shape), rank
        )

    def native(self, tensor: Tensor | None) -> ir.Value:
        """With its axes as the file has them."""
        assert tensor is not None
        return (
            self.stored(tensor) if tensor.data is not None else self.as_native(self.values[tensor], len(tensor.shape))
        )

    def as_native(self, held: ir.Value, rank: int) -> ir.Value:
        return self.op("Transpose", held, perm=CHANNELS_LAST) if rank == 4 else held

    def as_held(self, native: ir.Value, rank: int) -> ir.Value:
        return self.op("Transpose", native, perm=CHANNELS_FIRST) if rank == 4 else native

    def shaped(self, native: ir.Value, output: Tensor) -> ir.Value:
        """The same elements in the same order, in the shape of the output."""
        return self.as_held(self.op("Reshape", native, np.array(output.shape, np.int64)), len(output.shape))

    def without_axes(self, result: ir.Value, x: Tensor, output: Tensor) -> ir.Value:
        """Give the output's shape to a result that has kept all the axes of x."""
        return (
            result if len(output.shape) == len(x.shape) else self.shaped(self.as_native(result, len(x.shape)), output)
        )

    def rounded(self, x: ir.Value, tensor: Tensor) -> ir.Value:
        """Through the tensor's quantizer, if it has one."""
        if (given := tensor.quantization) is None or tensor.dtype not in ("int8", "uint8", "int16"):
            return x
        return self.levels(
            "DequantizeLinear", self.levels("QuantizeLinear", x, given, tensor.dtype), given, tensor.dtype
        )

    def clamped(self, x: ir.Value, fused: int) -> ir.Value:
        if fused >= len(FUSED_BOUNDS):
            raise Unreadable("its fused activation is no clamp")
        low, high = np.array(FUSED_BOUNDS[fused], np.float32)
        return x if not fused else self.op("Relu", x) if high == np.inf else self.op("Clip", x, low, high)


def operand(operator: Operator, index: int = 0) -> Tensor:
    """An input that the operator cannot go without."""
    tensor = operator.inputs[index]
    if tensor is None:
        raise IndexError(index)
    return tensor


def data(tensor: Tensor | None) -> Array:
    assert tensor is not None
    if tensor.data is None:
        raise Unreadable(f"its operand {tensor.name!r} is computed at run time")
    return tensor.data


def is_real(tensor: Tensor) -> bool:
    """Whether the graph holds the tensor as floats."""
    return tensor.dtype.startswith("float") or tensor.quantization is not None


def held_axis(axis: int, rank: int) -> int:
    """Where an axis of the file's tensor is in the ONNX one."""
    return CHANNELS_LAST[axis] if rank == 4 else range(rank)[axis]


def held_order(by_axis: Any) -> Array:
    """One setting for each axis of the file's tensor, as one for each axis of the ONNX one."""
    array = np.asarray(by_axis, np.int64)
    return array[list(CHANNELS_FIRST)] if len(array) == 4 else array
