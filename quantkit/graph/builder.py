"""What a rule builds its replacement with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, new_constant
from quantkit.graph.names import Names
from quantkit.graph.shapes import infer_node
from quantkit.numerics.affine import Array

Operand = ir.Value | Array | np.generic | float | Sequence[int] | None


class Builder:
    """Adds standard nodes and constants after the node that is being rewritten.

    An operand is a value, None for an absent input, an array, a float (float32) or a list of integers (int64).
    """

    def __init__(self, root: ir.Node, opsets: Mapping[str, int], node_names: Names, tensor_names: Names) -> None:
        assert root.graph is not None
        self.opset = opsets[""]
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.has_successor = False
        self._root, self._graph, self._opsets = root, root.graph, opsets
        self._node_names, self._tensor_names = node_names, tensor_names

    def constant(self, array: Array | np.generic, name: str | None = None) -> ir.Value:
        """A new initializer."""
        value = new_constant(self._tensor_names.fresh(name or f"{self._root.name}.constant"), array)
        self._graph.register_initializer(value)
        self.constants.append(value)
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """The output of a new node."""
        return self.node(op_type, inputs, attributes).outputs[0]

    def like(self, node: ir.Node, *inputs: Operand, **changes: Any) -> Sequence[ir.Value]:
        """The outputs of a node that succeeds `node`, with its name, type and attributes. None drops an attribute."""
        return self.node(node.op_type, inputs, {**node.attributes, **changes}, len(node.outputs), node).outputs

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        successor_of: ir.Node | None = None,
    ) -> ir.Node:
        """A new node with any number of outputs. It may take over the name of a node that the rewrite removes."""
        values = [self._value(operand) for operand in inputs]
        while values and values[-1] is None:
            values.pop()
        name = (
            name_of(successor_of)
            if successor_of is not None
            else self._node_names.fresh(f"{self._root.name}/{op_type}")
        )
        # Calibration tables store these names, so they follow the tensor, which the fingerprint covers.
        stem = self._root.outputs[0].name
        results = [ir.Value(name=self._tensor_names.fresh(f"{stem}/{op_type}")) for _ in range(outputs)]
        given = {key: entry for key, entry in attributes.items() if entry is not None}
        node = ir.node(op_type, values, given, outputs=results, name=name)
        if successor_of is not None:
            node.metadata_props.update(successor_of.metadata_props)
            self.has_successor = True
        self._graph.insert_after(self.nodes[-1] if self.nodes else self._root, node)
        self.nodes.append(node)
        infer_node(node, self._opsets)
        return node

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(operand)
        return self.constant(np.array(operand, np.float32 if isinstance(operand, int | float) else np.int64))
