"""Builds the nodes that replace one node."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, rank, required_input
from quantkit.graph.editor import Editor, Inputs
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.qdq.units import read_as
from quantkit.targets.qdq.weight_nodes import round_trip

_MANY_INDICES = 32


class Chain:
    """Nodes in a row from the node's first input. For an integer node, each result keeps that input's quantizer."""

    def __init__(self, editor: Editor, node: ir.Node, is_integer: bool) -> None:
        self.editor, self.node, self._x = editor, node, required_input(node)
        self.affine = read_as(self._x) if is_integer else None
        self._added: list[ir.Node] = []

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The size of each axis before and after a node that keeps the rank; nothing where one depends on the data."""
        before, after = fixed_shape(self.node.inputs[0]), fixed_shape(self.node.outputs[0])
        return list(zip(before, after, strict=True)) if before and after else []

    def constant(self, array: Array) -> ir.Value:
        """A new initializer."""
        return self.editor.constant(f"{self.node.name}_operand", array)

    def weights(self, array: Array, affine: Affine) -> ir.Value:
        """A constant operand, which an integer node reads as levels."""
        if self.affine is None:
            return self.constant(array.astype(np.float32))
        parts = affine.quantize(array), np.array(affine.scale, np.float32), np.array(affine.zero_point, affine.dtype)
        return self.editor.add("DequantizeLinear", f"{self.node.name}_weights", list(map(self.constant, parts)))

    def then(self, op_type: str, *operands: ir.Value | Array | list[int] | None, **attributes: Any) -> "Chain":
        """Add a node that reads the last one."""
        inputs = [self.constant(np.asarray(x)) if isinstance(x, list | np.ndarray) else x for x in operands]
        return self._add(op_type, [self._last(), *inputs], attributes)

    def join(self, part: ir.Value, axis: int, in_front: bool) -> "Chain":
        """Add a Concat."""
        return self._add("Concat", [part, self._last()] if in_front else [self._last(), part], {"axis": axis})

    def along(self, axis: int, op_type: str, operand: ir.Value | Array, /, **attributes: Any) -> "Chain":
        """Add a node that works on the last axis, with another one moved there."""
        last = (rank(self.node.inputs[0]) or 0) - 1
        if axis == last:
            return self.then(op_type, operand, **attributes)
        swap = [{axis: last, last: axis}.get(own, own) for own in range(last + 1)]
        return self.then("Transpose", perm=swap).then(op_type, operand, **attributes).then("Transpose", perm=swap)

    def gather(self, axis: int, indices: Array) -> "Chain":
        """Along the last axis but one, the NPU garbles many indices."""
        if axis == (rank(self.node.inputs[0]) or 0) - 2 and len(indices) >= _MANY_INDICES:
            return self.along(axis, "Gather", indices, axis=-1)
        return self.then("Gather", indices, axis=axis)

    def finish(self) -> None:
        """Let the last node's result stand for the replaced one's. The first that computes takes over its name."""
        self._x.type = self.node.outputs[0].type
        self.editor.replace(self.node.outputs[0], self._x)
        next(node for node in self._added if node.op_type != "Transpose").name = self.node.name

    def _last(self) -> ir.Value:
        return (
            round_trip(self.editor, self._x, self.affine, name_of(self._x))[1]
            if self.affine and self._added
            else self._x
        )

    def _add(self, op_type: str, inputs: Inputs, attributes: Mapping[str, Any]) -> "Chain":
        self._x = self.editor.add(op_type, f"{self.node.name}_{op_type.lower()}", inputs, attributes)
        self._added += filter(None, [self._x.producer()])
        return self


def fixed_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, unless it depends on the data."""
    return value.shape.numpy() if value is not None and value.shape is not None and value.shape.is_static() else None
