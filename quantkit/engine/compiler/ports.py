"""What a caller must know of each input and output."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.operator import Shape
from quantkit.graph.edit import attribute, is_op, name_of, rank
from quantkit.graph.qdq import LEVEL_TYPES, affine_at, is_qdq
from quantkit.graph.traits import ELEMENTWISE_OPS, POOL_OPS, REARRANGING_OPS, data_inputs
from quantkit.numerics.affine import Affine

_IMAGE_OPS = ("Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "SpaceToDepth", *POOL_OPS)
_KEEPING_AXES = ("Cast", "Concat", "Identity", "Pad", "Resize", "Slice", "Softmax", *ELEMENTWISE_OPS)


@dataclass(frozen=True)
class Port:
    """A dense tensor in row-major order, whose real values are scale * (stored value - zero_point).

    `layout` names the axes of an image, as in "NHWC", and is empty for anything else. Levels that have
    several scales are given the scale 0.
    """

    name: str
    shape: Shape
    dtype: str
    layout: str
    scale: float
    zero_point: int

    @classmethod
    def of(cls, value: ir.Value, shape: Shape, dtype: str, source: Source) -> "Port":
        """An input is described by the nodes that read it, and an output by those that compute it."""
        affines = set(_affines(value, dtype, source)) if dtype in LEVEL_TYPES else set()
        maps = [(affine.scale, affine.zero_point) if affine else (0.0, 0) for affine in affines] or [(1.0, 0)]
        layout = _layout(value) if len(shape) == 4 else ""
        return cls(name_of(value), shape, dtype, layout, *(maps[0] if len(maps) == 1 else (0.0, 0)))

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize


def _neighbours(value: ir.Value, onward: bool) -> Iterator[tuple[ir.Node, ir.Value]]:
    """The nodes that read a value or the one that computes it, each with the values on its other side."""
    if onward:
        readers = (node for node in value.consumers() if value in data_inputs(node))
        yield from ((node, output) for node in readers for output in node.outputs)
    elif (node := value.producer()) is not None:
        yield from ((node, operand) for operand in data_inputs(node))


def _affines(end: ir.Value, dtype: str, source: Source) -> Iterator[Affine | None]:
    """The quantizers that its levels meet, past nodes that only move them."""
    pending, onward = [end], end.is_graph_input()
    for value in pending:
        for node, other in _neighbours(value, onward):
            if is_qdq(node):
                yield affine_at(node, 1, dtype, source.constants.array, LEVEL_TYPES)
            elif is_op(node, "Concat", "MaxPool", *REARRANGING_OPS) and other not in pending:
                pending.append(other)


def _layout(end: ir.Value) -> str:
    """The axes as the nearest convolution or pool sees them."""
    pending, seen, onward = [(end, [0, 1, 2, 3])], {end}, end.is_graph_input()
    for value, places in pending:
        for node, other in _neighbours(value, onward):
            if is_op(node, *_IMAGE_OPS):
                return "".join("NCHW"[place] for place in places)
            if other in seen or rank(other) not in (4, None):
                continue
            seen.add(other)
            if is_op(node, "Transpose") and len(order := list(attribute(node, "perm", (3, 2, 1, 0)))) == 4:
                pending.append((other, [order.index(place) if onward else order[place] for place in places]))
            elif is_qdq(node) or is_op(node, *_KEEPING_AXES):
                pending.append((other, places))
    return ""
