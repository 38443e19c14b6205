"""Writes QDQ in which every op has one width, and no operand is float."""

import onnx_ir as ir

from quantkit.graph.edit import constant, is_op, remove_unused
from quantkit.targets.ort_writer import OrtWriter
from quantkit.targets.qdq.units import units
from quantkit.targets.qdq.weight_nodes import quantized_constant
from quantkit.targets.qdq.widths import convert_widths


class EthosUWriter(OrtWriter):
    """Layers are fitted before the widths are converted, since a conversion changes no value."""

    def _adapt(self) -> None:
        super()._adapt()
        for node in (unit.node for unit in units(self.model.graph) if is_op(unit.node, "Concat")):
            for index, array in enumerate(map(constant, node.inputs)):
                if array is not None:
                    node.replace_input_with(
                        index, quantized_constant(self._editor, f"{node.name}_part", array, "int16")
                    )

    def finished(self) -> ir.Model:
        graph = super().finished().graph
        convert_widths(graph, self._editor)
        remove_unused(graph)
        graph.sort()
        return self.model
