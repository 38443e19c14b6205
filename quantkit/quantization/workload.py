"""A rough model of the time and the memory that a model takes in int8, by which upgrades are priced."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Feed
from quantkit.graph.activations import clamp_bounds, variables
from quantkit.graph.edit import is_float, is_op, name_of
from quantkit.graph.traits import LAYER_OPS, RECURRENT_OPS, RESHAPING_OPS
from quantkit.graph.work import macs, measure_shapes
from quantkit.plan.upgrades import Cost
from quantkit.quantization import tuning


@dataclass(frozen=True)
class Workload:
    """The shapes that are known, and by node name its multiply-adds, the values it touches, and those alive at it."""

    shapes: Mapping[str, tuple[int, ...]]
    macs: Mapping[str, int]
    values: Mapping[str, int]
    alive: Mapping[str, int]

    @classmethod
    def of(cls, model: ir.Model, feed: Feed | None, table: CalibrationTable | None) -> "Workload":
        """Shapes come from the model itself, a table, or else a sample. What none of them tells counts as nothing."""
        graph = model.graph
        tensors = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        shapes = {name_of(v): shape for v in tensors if v.name and (shape := stated_shape(v, table)) is not None}
        layers = (node for node in graph if is_op(node, *LAYER_OPS, *RECURRENT_OPS))
        touched = {node: (*variables(node)[:1], *node.inputs[1:2], node.outputs[0]) for node in layers}
        ends = {node: {v.name for v in own if v and v.name and v.const_value is None} for node, own in touched.items()}
        if feed is not None and any(names - shapes.keys() for names in ends.values()):
            shapes |= measure_shapes(model, feed)
        sizes = {value: math.prod(shapes[value.name]) for value in tensors if value.name in shapes}
        work, values, alive, last_read = {}, {}, {}, {value: node for node in graph for value in variables(node)}
        held = sum(sizes.get(value, 0) for value in graph.inputs)
        for node in graph:
            name, read = name_of(node), {value: sizes.get(value, 0) for value in variables(node)}
            written = sum(sizes.setdefault(value, max(read.values(), default=0)) for value in node.outputs)
            is_free = is_op(node, *RESHAPING_OPS) or not any(map(is_float, node.outputs))
            work[name] = macs(node, shapes) if node in ends and ends[node] <= shapes.keys() else 0
            values[name] = 0 if is_free else max(sum(read.values()) + written, tuning.FEWEST_VALUES)
            # A clamp is part of the node before it, and needs no tensor of its own.
            alive[name] = held + written * (clamp_bounds(node) is None)
            held += written - sum(size for value, size in read.items() if last_read[value] is node)
        return cls(shapes, work, values, alive)

    def time(self, node: str, cost: Cost = Cost(1, tuning.MACS_A_VALUE)) -> float:  # noqa: B008
        """The time that a cost comes to at a node, or else the node's own, as a share of the model's."""
        return (cost.per_mac * self.macs[node] + cost.per_value * self.values[node]) / self._total

    @cached_property
    def _total(self) -> float:
        return max(sum(self.macs.values()) + tuning.MACS_A_VALUE * sum(self.values.values()), 1)

    @cached_property
    def peak(self) -> int:
        """The most values that are alive at once."""
        return max([1, *self.alive.values()])


def stated_shape(value: ir.Value, table: CalibrationTable | None) -> tuple[int, ...] | None:
    """A tensor's shape, if the model or the table has it."""
    if value.shape is not None and value.shape.is_static():
        return value.shape.numpy()
    # A layer's output may have been calibrated only after its clamp.
    alike = (value, *(node.outputs[0] for node in value.consumers() if is_op(node, "Relu", "Clip")))
    return next((table.tensors[name_of(v)].shape for v in alike if table and v.name in table.tensors), None)
