"""Gives a table from an earlier release the entries that today's normal form needs beside its own.

That form runs linear layers on rows of tokens, transposes around a norm over channels, and has the Gelu itself where
it once had its double.
"""

import math
import re
from dataclasses import replace

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.edit import dims, is_op, name_of, required_input
from quantkit.graph.patterns import permutation


def migrated(table: CalibrationTable, graph: ir.Graph) -> CalibrationTable:
    """The table with an entry for each such tensor that it lacks."""
    tensors = dict(table.tensors)
    for name in (name_of(node.outputs[0]) for node in graph if is_op(node, "Gelu")):
        if name not in tensors and (double := tensors.get(name.removesuffix("/Gelu"))):
            tensors[name] = _halved(double)
    # With --shape, a layer may be on rows only now, and its tokens gone. Its rows are named after them.
    for rows in (node.outputs[0] for node in graph if is_op(node, "Gemm") and node.outputs[0].name not in tensors):
        entry = tensors.get(re.sub(r"(/(Add|Gemm|MatMul|Mul))+$", "", name_of(rows)))
        if entry and (shape := _reshaped(rows, entry.shape)):
            tensors[name_of(rows)] = TensorRange(entry.low, entry.high, shape)
    for node in (node for node in graph if is_op(node, "Flatten", "Reshape", "Transpose")):
        ends = required_input(node), node.outputs[0]
        for known, moved in (ends, ends[::-1]):
            is_new = any(is_op(each, "Gemm", "LayerNormalization") for each in (moved.producer(), *moved.consumers()))
            entry = tensors.get(name_of(known))
            if is_new and entry and moved.name not in tensors and (shape := _moved_shape(node, moved, entry.shape)):
                tensors[name_of(moved)] = TensorRange(entry.low, entry.high, shape)
    return replace(table, tensors=tensors)


def _halved(entry: TensorRange) -> TensorRange:
    figures = (entry.channel_low, entry.channel_high, entry.channel_mean, entry.channel_variance)
    halves = (None if figure is None else figure / by for figure, by in zip(figures, (2, 2, 2, 4), strict=True))
    return TensorRange(entry.low / 2, entry.high / 2, entry.shape, *halves)


def _moved_shape(node: ir.Node, moved: ir.Value, other: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of one end of a node, given that of the other."""
    if is_op(node, "Transpose"):
        order = permutation(node) or ()
        return tuple(other[order[axis] if moved.producer() is node else order.index(axis)] for axis in sorted(order))
    return _reshaped(moved, other)


def _reshaped(value: ir.Value, other: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of a tensor that has as many elements as one of another shape."""
    shape = dims(value) or ()
    fixed = [size for size in shape if isinstance(size, int)]
    if len(shape) > len(fixed) + 1 or 0 in fixed:
        return None
    return tuple(size if isinstance(size, int) else math.prod(other) // math.prod(fixed) for size in shape)
