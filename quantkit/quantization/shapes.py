"""The shapes around a model's layers, from a sample, a table or the model itself."""

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.work import measure_shapes
from quantkit.quantization.layers import LAYER_OPS


def layer_shapes(
    model: ir.Model, feed: Feed | None, table: CalibrationTable | None
) -> dict[str, tuple[int, ...]] | None:
    """The shapes of the computed inputs and outputs of all layers, or None if some cannot be known."""
    layers = (node for node in model.graph if is_op(node, *LAYER_OPS))
    values = [
        v for node in layers for v in (*node.inputs[:2], *node.outputs) if v is not None and v.const_value is None
    ]
    known = {name_of(v): v.shape.numpy() for v in values if v.shape is not None and v.shape.is_static()}
    if feed is not None:
        known |= measure_shapes(model, feed)
    elif table is not None:
        known |= {name: entry.shape for name, entry in table.tensors.items()}
    return {name_of(v): known[name_of(v)] for v in values} if all(v.name in known for v in values) else None
