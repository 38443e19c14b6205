"""Ops that read an image at many places: GridSample, and pools with gaps in their windows."""

from functools import reduce
from itertools import product

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_used
from quantkit.graph.windows import pads_of
from quantkit.targets.tflite.conversion import shape_of
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.spelling.term import Formula, Term


def _taps(node: ir.Node, coordinate: Term, size: int) -> list[tuple[Term, Term]]:
    """The pixels along one axis that a coordinate from -1 to 1 takes from, each with its weight."""
    at = coordinate * ((size - attribute(node, "align_corners", 0)) / 2) + (size - 1) / 2
    if attribute(node, "mode") == "nearest":
        taps = [(at.op("Round"), at.like(1))]
    else:
        before = at.op("Floor")
        taps = [(before, before + 1 - at), (before + 1, at - before)]
    inside = [pixel.at_least(0).at_most(size - 1) for pixel, _ in taps]
    zeros = attribute(node, "padding_mode", "zeros") == "zeros"
    return [
        (near.cast(np.int64), weight * (1 - (pixel - near).op("Abs")).op("Relu") if zeros else weight)
        for near, (pixel, weight) in zip(inside, taps, strict=True)
    ]


def _grid_sample(node: ir.Node, x: Term, grid: Term) -> Term:
    require(len(x.shape) == 4 and "cubic" not in attribute(node, "mode", ""), "it is cubic, or not of an image")
    require(attribute(node, "padding_mode") != "reflection", "it reflects at the edges")
    batch, channels, height, width = x.shape
    pixels, points = x.transposed(0, 2, 3, 1).reshaped(-1, channels), grid.reshaped(batch, -1, 2)
    columns, rows = (_taps(node, points.part(2, axis, axis + 1), size) for axis, size in enumerate((width, height)))
    starts = np.arange(batch).reshape(-1, 1, 1) * height * width
    corners = (
        pixels.op("Gather", (row * width + starts + column).reshaped(batch, -1)) * (down * across)
        for (row, down), (column, across) in product(rows, columns)
    )
    return reduce(Term.__add__, corners).reshaped(*grid.shape[:3], channels).transposed(0, 3, 1, 2)


def _max_pool(node: ir.Node, x: Term) -> Term | None:
    """The largest of shifted copies along each axis, where MAX_POOL_2D has no such window."""
    kernel = attribute(node, "kernel_shape")
    gaps, strides = (attribute(node, name, (1,) * len(kernel)) for name in ("dilations", "strides"))
    if (max(gaps) == 1 and len(kernel) <= 2) or any(map(is_used, node.outputs[1:])):
        return None
    windows = zip(
        kernel, gaps, strides, pads_of(node, kernel, x.shape[2:]), shape_of(node.outputs[0])[2:], strict=False
    )
    for axis, (taps, gap, stride, before, count) in enumerate(windows, 2):
        span, pads = (count - 1) * stride + 1, np.zeros((2, len(x.shape)), np.int64)
        pads[:, axis] = before, max(span + (taps - 1) * gap - before - x.shape[axis], 0)
        wide = x.op("Pad", pads.ravel(), x.like(np.finfo(np.float32).min))
        x = reduce(Term.at_least, [wide.part(axis, tap * gap, tap * gap + span, stride) for tap in range(taps)])
    return x


FORMULAS: dict[str, Formula] = {"GridSample": _grid_sample, "MaxPool": _max_pool}
