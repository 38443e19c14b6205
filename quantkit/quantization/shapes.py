"""The shapes around a model's layers, from the model itself, a table or else a sample."""

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Batch, Feed
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.traits import LAYER_OPS
from quantkit.graph.work import measure_shapes


def input_shapes(model: ir.Model, first: Batch | None, table: CalibrationTable | None) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs in the first batch, or else as far as the model or a table states them."""
    if first is not None:
        return {name: array.shape for name, array in first.feed.items()}
    return {name_of(value): shape for value in model.graph.inputs if (shape := _stated_shape(value, table)) is not None}


def layer_shapes(
    model: ir.Model, feed: Feed | None, table: CalibrationTable | None
) -> dict[str, tuple[int, ...]] | None:
    """The shapes of the computed inputs and outputs of all layers, or None if some cannot be known."""
    layers = (node for node in model.graph if is_op(node, *LAYER_OPS))
    values = [
        v for node in layers for v in (*node.inputs[:2], *node.outputs) if v is not None and v.const_value is None
    ]
    known = {name_of(value): shape for value in values if (shape := _stated_shape(value, table)) is not None}
    if feed is not None and any(value.name not in known for value in values):
        known |= measure_shapes(model, feed)
    return known if all(value.name in known for value in values) else None


def _stated_shape(value: ir.Value, table: CalibrationTable | None) -> tuple[int, ...] | None:
    if value.shape is not None and value.shape.is_static():
        return value.shape.numpy()
    # A layer's output may have been calibrated only after its clamp.
    alike = (value, *(node.outputs[0] for node in value.consumers() if is_op(node, "Relu", "Clip")))
    return next((table.tensors[name_of(v)].shape for v in alike if table and v.name in table.tensors), None)
