"""Reduce a model's tensors inside ONNX Runtime, while each is still in the cache, so that only figures come out."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.calibration.summary import MAX_CHANNELS
from quantkit.data.dataset import Feed
from quantkit.graph.edit import dims, is_float, is_op, is_used, name_of, new_constant, rank, values_by_name
from quantkit.graph.names import Names
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array

_AXES_ARE_INPUTS_FROM_OPSET = 18


class Observation(NamedTuple):
    """One tensor in one batch. `reductions` is [rows, channels, 4]; `values` is there only if it was asked for.

    Each of its figures covers `covered` values.
    """

    shape: tuple[int, ...]
    reductions: Array
    covered: int
    values: Array | None


def reduce_values(values: Array, samples: int) -> Array:
    """What the graph's reducers compute. A tensor without usable channels counts as one row of one channel."""
    has_channels = values.ndim >= 2 and values.shape[1] <= MAX_CHANNELS
    rows = values.reshape(*(values.shape[:2] if has_channels else (1, 1)), -1 if values.size else 0)
    if has_channels and values.ndim == 2 and len(values) > samples:
        rows = values.T[None]  # Its rows are tokens, and far too many to keep figures for each.
    with np.errstate(over="ignore", invalid="ignore"):
        sums = rows.sum(axis=2), np.einsum("rcp,rcp->rc", rows, rows)
    return np.stack([rows.min(axis=2, initial=np.inf), rows.max(axis=2, initial=-np.inf), *sums], axis=2)


def float_tensors(graph: ir.Graph) -> dict[str, int]:
    """The inputs and node outputs that hold floats, or may, in the order in which they are computed.

    Each comes with the number of axes that the graph can reduce, which is 0 where that must be left to numpy.
    """
    # A Split gives all of its outputs one scale, so even an unused one needs a range.
    made = (value for node in graph for value in node.outputs if is_used(value) or is_op(node, "Split"))
    values = [*graph.inputs, *made]
    return {
        name_of(value): max((rank(value) or 0) - 2, 0) if is_float(value) else 0
        for value in values
        if value.type is None or (isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point())
    }


class _Reducers:
    """Adds the nodes that observe tensors to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._tensor_names, self._node_names = Names.of_tensors(graph), Names.of_nodes(graph)
        self._axes: dict[tuple[int, ...], ir.Value] = {}

    def shape(self, tensor: ir.Value) -> str:
        return name_of(self._add("Shape", [tensor]))

    def reductions(self, tensor: ir.Value, inner_axes: int) -> str:
        # Unsqueeze costs nothing, and ends the blocked layout, from which the squares would need converting too.
        tensor, axes = self._add("Unsqueeze", [tensor, self._axes_input((2,))]), tuple(range(2, 3 + inner_axes))
        squares = self._add("Mul", [tensor, tensor])  # ReduceSumSquare is not vectorized.
        figures = [self._reduce(op_type, tensor, axes) for op_type in ("ReduceMin", "ReduceMax", "ReduceSum")]
        figures.append(self._reduce("ReduceSum", squares, axes))
        return name_of(self._add("Concat", figures, ir.AttrInt64("axis", 2)))

    def _reduce(self, op_type: str, tensor: ir.Value, axes: tuple[int, ...]) -> ir.Value:
        if op_type == "ReduceSum" or self._graph.opset_imports[""] >= _AXES_ARE_INPUTS_FROM_OPSET:
            return self._add(op_type, [tensor, self._axes_input(axes)])
        return self._add(op_type, [tensor], ir.AttrInt64s("axes", axes))

    def _axes_input(self, axes: tuple[int, ...]) -> ir.Value:
        if axes not in self._axes:
            self._axes[axes] = new_constant(self._tensor_names.fresh("probe"), np.array(axes, np.int64))
            self._graph.register_initializer(self._axes[axes])
        return self._axes[axes]

    def _add(self, op_type: str, inputs: list[ir.Value], *attributes: ir.Attr) -> ir.Value:
        output = ir.Value(name=self._tensor_names.fresh("probe"))
        name = self._node_names.fresh("probe")
        self._graph.append(ir.Node("", op_type, inputs, attributes, outputs=[output], name=name))
        return output


class Probe:
    """A session that observes some of `float_tensors`, and also hands over the `shown` ones. Threads may share it."""

    def __init__(
        self, model: ir.Model, tensors: Mapping[str, int], kept: Container[str], shown: Sequence[str] = ()
    ) -> None:
        model = model.clone()
        values, reducers = values_by_name(model.graph), _Reducers(model.graph)
        self._tensors, self._kept = tensors, kept
        self._reductions: dict[str, str] = {}
        self._inner_shapes: dict[str, tuple[int, ...] | str] = {}
        # ONNX Runtime starts from the last of the graph's ends, so this order reduces each tensor as soon as it exists.
        for name, inner_axes in reversed(list(tensors.items())):
            if inner_axes:
                self._reductions[name] = reducers.reductions(values[name], inner_axes)
                self._inner_shapes[name] = _fixed_inner_shape(values[name]) or reducers.shape(values[name])
        whole = [name for name in tensors if name in kept or name not in self._reductions]
        shapes = [shape for shape in self._inner_shapes.values() if isinstance(shape, str)]
        self._session = Session(model, [*whole, *shown, *self._reductions.values(), *shapes])

    def run(self, feed: Feed) -> dict[str, Array]:
        """One batch's outputs, among which are the shown tensors."""
        return self._session.run(feed)

    def observations(self, outputs: Mapping[str, Array], samples: int) -> dict[str, Observation]:
        """What a run on so many samples has observed. A tensor that turns out not to hold floats is left out."""
        seen = {}
        for name in self._tensors:
            values = outputs.get(name)
            if name in self._reductions:
                reductions, inner = outputs[self._reductions[name]], self._inner_shapes[name]
                shape = tuple(outputs[inner].tolist()) if isinstance(inner, str) else reductions.shape[:2] + inner
                reductions = reductions.reshape(*shape[:2], 4)
            elif isinstance(values, np.ndarray) and values.dtype.kind == "f":
                values = values.astype(np.float32, copy=False)
                shape, reductions = values.shape, reduce_values(values, samples)
            else:
                continue
            covered = math.prod(shape) // max(math.prod(reductions.shape[:2]), 1)
            seen[name] = Observation(shape, reductions, covered, values if name in self._kept else None)
        return seen


def _fixed_inner_shape(tensor: ir.Value) -> tuple[int, ...] | None:
    sizes = (dims(tensor) or ())[2:]
    fixed = tuple(size for size in sizes if isinstance(size, int))
    return fixed if fixed == sizes else None
