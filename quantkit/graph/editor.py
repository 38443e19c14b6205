"""Adds nodes and constants to a graph, under names that clash with none of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import name_of, new_constant
from quantkit.graph.names import Names
from quantkit.numerics.affine import Array

Inputs = Sequence[ir.Value | None]


class Editor:
    """New nodes go before a given node, or else at the end of the graph, which then needs sorting."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._node_names, self._tensor_names = Names.of_nodes(self._graph), Names.of_tensors(self._graph)

    def constant(self, name: str, array: Array | np.generic) -> ir.Value:
        """A new initializer."""
        value = new_constant(self._tensor_names.fresh(name), array)
        self._graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        name: str,
        inputs: Inputs,
        attributes: Mapping[str, Any] | None = None,
        before: ir.Node | None = None,
    ) -> ir.Value:
        """The float output of a new node."""
        return self.add_many(op_type, name, inputs, attributes or {}, before, 1)[0]

    def add_many(
        self, op_type: str, name: str, inputs: Inputs, attributes: Mapping[str, Any], before: ir.Node | None, count: int
    ) -> list[ir.Value]:
        """The float outputs of a new node."""
        float_type = ir.TensorType(ir.DataType.FLOAT)
        outputs = [ir.Value(name=self._tensor_names.fresh(name), type=float_type) for _ in range(count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=self._node_names.fresh(name))
        if before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(before, node)
        return outputs

    def pass_name(self, old: ir.Value, new: ir.Value, suffix: str) -> None:
        """Give `new` the name and description of `old`, and its place among the model's outputs."""
        name, old.name = name_of(old), self._tensor_names.fresh(f"{old.name}_{suffix}")
        new.name, new.shape, new.doc_string = name, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        for index, output in enumerate(self._graph.outputs):
            if output is old:
                self._graph.outputs[index] = new

    def rename(self, value: ir.Value, suffix: str) -> None:
        """Take from a tensor a name that no longer describes its values."""
        value.name = self._tensor_names.fresh(f"{value.name}_{suffix}")

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` stand for `old` everywhere, name included."""
        self.pass_name(old, new, "replaced")
        old.replace_all_uses_with(new)
