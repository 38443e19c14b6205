"""Finds which inputs and outputs are images, and where their channels are. A shape alone often cannot tell."""

import math
from enum import Enum, auto

import onnx_ir as ir

from quantkit.data.inputs import CHANNEL_COUNTS
from quantkit.graph.edit import attribute, dims, is_op, name_of, rank
from quantkit.graph.patterns import integers, permutation
from quantkit.graph.traits import POOL_OPS, REDUCING_OPS, RESHAPING_OPS

_IMAGE_OPS = ("Conv", "ConvTranspose", "DepthToSpace", "GridSample", "SpaceToDepth", *POOL_OPS)


class _Axis(Enum):
    """What an axis runs over. One that joins several runs over the outermost of them."""

    CHANNELS = auto()
    POSITIONS = auto()
    OTHER = auto()


_Axes = tuple[_Axis, ...]
_OF_LAYOUT: dict[str, _Axes] = {
    "NCHW": (_Axis.OTHER, _Axis.CHANNELS, _Axis.POSITIONS, _Axis.POSITIONS),
    "NHWC": (_Axis.OTHER, _Axis.POSITIONS, _Axis.POSITIONS, _Axis.CHANNELS),
}


def image_layouts(graph: ir.Graph) -> dict[str, str]:
    """By name, "NCHW" or "NHWC" for each input and output that is an image. The shapes must be fixed."""
    layouts = {value: _as_read(value) for value in graph.inputs if rank(value) == 4}
    axes = {value: _OF_LAYOUT[layout] for value, layout in layouts.items() if layout}
    for node in graph:
        for value in node.outputs:
            if value.shape is not None and value.shape.is_static() and (found := _result_axes(node, value, axes)):
                axes[value] = found
    layouts |= {value: _as_made(value, axes.get(value, ())) for value in graph.outputs if rank(value) == 4}
    return {name_of(value): layout for value, layout in layouts.items() if layout}


def _by_shape(value: ir.Value) -> str | None:
    _, first, middle, last = dims(value) or ()
    if first in CHANNEL_COUNTS and last not in CHANNEL_COUNTS and middle != 1:
        return "NCHW"
    return "NHWC" if last in CHANNEL_COUNTS and first not in CHANNEL_COUNTS else None


def _as_read(image: ir.Value) -> str | None:
    """By the axis that the nearest convolution takes for channels."""
    pending, seen = [(image, tuple(range(4)))], set[ir.Node]()
    for value, order in pending:
        for node in (node for node in value.consumers() if node not in seen):
            seen.add(node)
            if is_op(node, "Conv", "ConvTranspose") and order[1] in (1, 3):
                return "NCHW" if order[1] == 1 else "NHWC"
            moved = permutation(node) if is_op(node, "Transpose") else None
            turned = tuple(order[axis] for axis in moved) if moved else order
            if not is_op(node, *RESHAPING_OPS):
                pending += [(result, turned) for result in node.outputs if rank(result) == 4]
    return _by_shape(image)


def _as_made(value: ir.Value, axes: _Axes) -> str | None:
    if _Axis.POSITIONS not in axes:
        return _by_shape(value)
    if axes[1] is not _Axis.POSITIONS and _Axis.CHANNELS not in axes[2:]:
        return "NCHW"
    return "NHWC" if axes[3] is not _Axis.POSITIONS and _Axis.CHANNELS not in axes[1:3] else None


def _result_axes(node: ir.Node, value: ir.Value, known: dict[ir.Value, _Axes]) -> _Axes | None:
    count = rank(value) or 0
    if is_op(node, *_IMAGE_OPS):
        return (_Axis.OTHER, _Axis.CHANNELS, *[_Axis.POSITIONS] * (count - 2))
    sources = [each for each in node.inputs if each is not None and each in known]
    if not sources:
        return None
    first = known[sources[0]]
    if is_op(node, "Transpose"):
        return tuple(first[axis] for axis in permutation(node) or ())
    if is_op(node, *RESHAPING_OPS):
        return _reshaped(sources[0], first, value)
    if is_op(node, "MatMul") and len(sources) == 2 and count == len(first):
        last = known[sources[1]][-1]
        # Positions against positions are attention, and no image.
        return (*first[:-1], _Axis.CHANNELS if last is first[-2] else last)
    if count < len(first) and is_op(node, "ArgMax", "ArgMin", "Gather", *REDUCING_OPS):
        dropped = (is_op(node, *REDUCING_OPS) and integers(node, 1, "axes")) or (attribute(node, "axis", 0),)
        kept = tuple(each for at, each in enumerate(first) if at not in dropped and at - len(first) not in dropped)
        return kept if len(kept) == count else None
    alike = [each for each in sources if rank(each) == count]
    return known[max(alike, key=lambda each: math.prod(_sizes(each)))] if alike else None


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return value.shape.numpy() if value.shape else ()


def _reshaped(source: ir.Value, axes: _Axes, result: ir.Value) -> _Axes:
    old, new = _sizes(source), _sizes(result)

    def outermost(axis: int) -> _Axis:
        before = math.prod(new[:axis])
        return next(each for at, each in enumerate(axes) if math.prod(old[: at + 1]) > before)

    return tuple(outermost(axis) if size > 1 else _Axis.OTHER for axis, size in enumerate(new))
