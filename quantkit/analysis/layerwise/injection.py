"""What each layer's own error does to the outputs. A network damps some errors and multiplies others."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Batch
from quantkit.graph.edit import name_of, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array


class ErrorInjection:
    """The float model with an extra input for each of `tensors`, which is added to it."""

    def __init__(self, normalized: ir.Model, tensors: Sequence[str], outputs: Sequence[str]) -> None:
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
        self._outputs = [sums.get(name, name) for name in outputs]
        self._session = Session(model, self._outputs)

    def run(self, batch: Batch, errors: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs with these errors added, and no others."""
        added = {fed: errors.get(name, np.zeros((), np.float32)) for name, fed in self._inputs.items()}
        results = self._session.run(batch.feed | added)
        return {name: batch.real(results[name]) for name in self._outputs}
