"""Tensors on which Python's operators add nodes to a graph, so that a formula reads as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.numerics.affine import Array
from quantkit.targets.tflite.conversion import shape_of
from quantkit.targets.tflite.emitter import Shape

_AXES_AS_INPUT_OPSET = 18
_TAKEN = "quantkit.stands_for_a_value"


def _binary(op_type: str, swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    return lambda self, other: self.like(other).op(op_type, self) if swapped else self.op(op_type, self.like(other))


@dataclass(frozen=True, eq=False)
class Term:
    """Numbers and arrays in arithmetic take the type of the term beside them."""

    build: Builder
    value: ir.Value

    __array_ufunc__ = None
    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __lt__, __gt__, __le__, __ge__ = map(_binary, ("Less", "Greater", "LessOrEqual", "GreaterOrEqual"))
    __matmul__ = _binary("MatMul")
    equals, at_least, at_most = _binary("Equal"), _binary("Max"), _binary("Min")

    @property
    def shape(self) -> Shape:
        return shape_of(self.value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return (self.value.dtype or ir.DataType.FLOAT).numpy()

    def constant(self, array: Array) -> "Term":
        return Term(self.build, self.build.constant(array))

    def like(self, other: Any) -> "Term":
        return other if isinstance(other, Term) else self.constant(np.array(other, self.dtype))

    def op(self, op_type: str, *rest: Any, **attributes: Any) -> "Term":
        """With this term as its first operand."""
        operands = (each.value if isinstance(each, Term) else each for each in rest)
        return Term(self.build, self.build.op(op_type, self.value, *operands, **attributes))

    def cast(self, dtype: Any) -> "Term":
        return self.op("Cast", to=ir.DataType.from_numpy(np.dtype(dtype)).value)

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        return condition.op("Where", self, self.like(otherwise))

    def reshaped(self, *shape: int) -> "Term":
        return self.op("Reshape", np.array(shape, np.int64))

    def transposed(self, *order: int) -> "Term":
        return self.op("Transpose", perm=order)

    def part(self, axis: int, start: int, stop: int, step: int = 1) -> "Term":
        return self.op("Slice", [start], [stop], [axis], [step])

    def reduced(self, op_type: str, axes: Sequence[int], keepdims: int = 1) -> "Term":
        if op_type == "ReduceSum" or self.build.opset >= _AXES_AS_INPUT_OPSET:
            return self.op(op_type, list(axes), keepdims=keepdims)
        return self.op(op_type, axes=list(axes), keepdims=keepdims)

    def positions(self, axis: int) -> "Term":
        """0, 1, 2 and so on along an axis, in a shape that broadcasts against this term."""
        trailing = len(self.shape) - 1 - axis % len(self.shape)
        return self.constant(np.arange(self.shape[axis], dtype=np.int64).reshape(-1, *(1,) * trailing))


def concatenated(parts: Sequence[Term], axis: int) -> Term:
    return parts[0].op("Concat", *parts[1:], axis=axis)


def replace(old: ir.Value, new: Term) -> ir.Value:
    """Give the readers of a value, and its name, to a term. Returns what stands for it now."""
    is_free = new.value.producer() in new.build.nodes and not new.value.meta.get(_TAKEN)
    value = new.value if is_free else new.op("Identity").value
    value.meta[_TAKEN] = True
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    value.name, old.name = old.name, value.name
    return value


# Given a node and its inputs, gives its outputs in simpler ops; or None, to leave it to the rule for its op.
Formula = Callable[..., Term | Sequence[Term] | None]
