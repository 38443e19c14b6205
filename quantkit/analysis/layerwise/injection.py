"""What each layer's own error does to the outputs. A network damps some errors and multiplies others."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.evaluation.parts import Part
from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array


class ErrorInjection:
    """The float model with an extra input for each of `tensors`, which is added to it.

    Several `threads` are for large samples, on which an arena would take a gigabyte.
    """

    def __init__(self, normalized: ir.Model, tensors: Sequence[str], parts: Sequence[Part], threads: int) -> None:
        model = normalized.clone()
        graph, values = model.graph, values_by_name(model.graph)
        names, node_names = Names(values), Names.of_nodes(graph)
        self._inputs, sums = {}, {}
        for name in tensors:
            error = ir.Value(name=names.fresh(f"{name}/error"), type=ir.TensorType(ir.DataType.FLOAT))
            total = ir.Value(name=names.fresh(f"{name}/erring"))
            for node, index in list(values[name].uses()):
                node.replace_input_with(index, total)
            graph.inputs.append(error)
            graph.append(ir.Node("", "Add", [values[name], error], outputs=[total], name=node_names.fresh("inject")))
            self._inputs[name], sums[name] = name_of(error), name_of(total)
        graph.sort()
        self._outputs = {part: sums.get(part.output, part.output) for part in parts}
        self._session = Session(model, list(self._outputs.values()), threads, arena=threads == 1)

    def run(self, batch: Batch, results: Mapping[str, tuple[Array, Array]]) -> dict[Part, Array]:
        """The parts of the outputs with no errors but those of these tensors, each given as (expected, actual)."""
        added = dict.fromkeys(self._inputs.values(), np.zeros((), np.float32))
        for name, (expected, actual) in results.items():
            # An attention mask puts the same infinity on both sides, which is no error.
            added[self._inputs[name]] = np.subtract(
                actual, expected, out=np.zeros_like(actual), where=actual != expected
            )
        outputs = self._session.run(batch.feed | added)
        return {part: part.of(batch.real(outputs[name])) for part, name in self._outputs.items()}
