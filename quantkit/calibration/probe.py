"""Reduce a model's tensors inside ONNX Runtime, while each is still in the cache, so that only figures come out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.calibration.summary import MAX_CHANNELS
from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_float, is_used, name_of, rank, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array

_REDUCERS = ("ReduceMin", "ReduceMax", "ReduceSum", "ReduceSumSquare")
_AXES_ARE_INPUTS_FROM_OPSET = 18


class Observation(NamedTuple):
    """One tensor in one batch. `reductions` is [rows, channels, 4]; `values` is there only if it was asked for."""

    shape: tuple[int, ...]
    reductions: Array
    values: Array | None


def reduce_values(values: Array) -> Array:
    """What the graph's reducers compute. A tensor without usable channels counts as one row of one channel."""
    has_channels = values.ndim >= 2 and values.shape[1] <= MAX_CHANNELS
    rows = values.reshape(*(values.shape[:2] if has_channels else (1, 1)), -1 if values.size else 0)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = rows.sum(axis=2), np.einsum("rcp,rcp->rc", rows, rows)
    return np.stack([rows.min(axis=2, initial=np.inf), rows.max(axis=2, initial=-np.inf), *sums], axis=2)


def float_tensors(graph: ir.Graph) -> dict[str, int]:
    """The inputs and node outputs that hold floats, or may, in the order in which they are computed.

    Each comes with the number of axes that the graph can reduce, which is 0 where that must be left to numpy.
    """
    values = [*graph.inputs, *(value for node in graph for value in node.outputs if is_used(value))]
    return {
        name_of(value): max((rank(value) or 0) - 2, 0) if is_float(value) else 0
        for value in values
        if value.type is None or (isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point())
    }


class Probe:
    """A session that observes some of `float_tensors`. Threads may share it."""

    def __init__(self, model: ir.Model, tensors: Mapping[str, int], keep_values: bool) -> None:
        model = model.clone()
        values = values_by_name(model.graph)
        self._tensors, self._keep_values = tensors, keep_values
        self._tensor_names, self._node_names = Names(values), Names.of_nodes(model.graph)
        self._reduced = {name: self._attach(model.graph, values[name], axes) for name, axes in tensors.items() if axes}
        whole = [name for name in tensors if keep_values or name not in self._reduced]
        self._session = Session(model, whole + [name for pair in self._reduced.values() for name in pair])

    def _attach(self, graph: ir.Graph, tensor: ir.Value, inner_axes: int) -> tuple[str, str]:
        """Add the nodes that give the tensor's shape and reductions, and return the names of those two."""
        axes = list(range(2, 2 + inner_axes))
        nodes = [ir.node("Shape", [tensor]), ir.node("Constant", [], {"value_ints": axes})]
        for op_type in _REDUCERS:
            if op_type == "ReduceSum" or graph.opset_imports[""] >= _AXES_ARE_INPUTS_FROM_OPSET:
                nodes.append(ir.node(op_type, [tensor, nodes[1].outputs[0]]))
            else:
                nodes.append(ir.node(op_type, [tensor], {"axes": axes}))
        nodes.append(ir.node("Concat", [node.outputs[0] for node in nodes[2:]], {"axis": 2}))
        for node in nodes:
            node.name = self._node_names.fresh("probe")
            node.outputs[0].name = self._tensor_names.fresh("probe")
        graph.extend(nodes)
        return name_of(nodes[0].outputs[0]), name_of(nodes[-1].outputs[0])

    def observe(self, feed: Feed) -> dict[str, Observation]:
        """Run one batch. A tensor that turns out not to hold floats is left out."""
        outputs = self._session.run(feed)
        seen = {}
        for name in self._tensors:
            values = outputs.get(name)
            if name in self._reduced:
                shape, reductions = (outputs[output] for output in self._reduced[name])
                seen[name] = Observation(tuple(shape.tolist()), reductions.reshape(*shape[:2], 4), values)
            elif isinstance(values, np.ndarray) and values.dtype.kind == "f":
                values = values.astype(np.float32, copy=False)
                seen[name] = Observation(values.shape, reduce_values(values), values if self._keep_values else None)
        return seen
