"""Resize, of levels and of floats."""

from dataclasses import replace
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.floats import add_float_node
from quantkit.engine.lowering.quantizers import operand
from quantkit.engine.lowering.rearrangement import Rearrangement
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.lowering.views import View
from quantkit.engine.ops.activation import NO_CLAMP
from quantkit.engine.ops.floats import FloatBlend
from quantkit.engine.ops.operator import Shape, UnsupportedError, require, supported
from quantkit.engine.ops.resize import Resize
from quantkit.engine.plan import NEEDS_NHWC, NEEDS_ORIGINAL, Kernel, Layout, Layouts, Operation, Step, Tensor
from quantkit.graph.edit import attribute, name_of, optional_input, required_input
from quantkit.numerics.affine import Affine, Array

_ANY_LEVELS = Affine(1.0, 0, "uint8")


def resize(state: Lowering, node: ir.Node) -> None:
    x, opset = required_input(node), state.source.model.opset_imports[""]
    shape, known = state.shape(x), [state.known(optional_input(node, index)) for index in (1, 2, 3)]
    sizes, scales = _resized(node, shape, opset, *known)
    try:
        _resize_levels(state, node, *_geometry(node, shape, opset, sizes, scales))
    except UnsupportedError as refusal:
        # ONNX infers a size from a scale in float64, and ONNX Runtime computes it in float32.
        add_float_node(state, node, str(refusal), [(tuple(sizes), state.tensors[x].dtype)])


def _resize_levels(state: Lowering, node: ir.Node, operator: Resize, first_axis: int) -> None:
    shape = state.shape(node.inputs[0])
    result = held = operand(state, node.inputs[0])
    if operator.mode != "nearest":
        supported(not held.is_integer, "It interpolates integers.")
        result = replace(held, affine=state.output_quantizer(node.outputs[0]).affine, clamp=NO_CLAMP)
    operator = replace(operator, input=held.affine, output=result.affine, rounding=state.source.rounding_where_biased)
    state.operators[node] = operator
    action = Operation.of(operator, NEEDS_NHWC if first_axis == 2 else NEEDS_ORIGINAL)
    resized = *shape[:first_axis], *operator.size, *shape[first_axis + 2 :]
    levels = state.add(name_of(node), action, [held.levels], resized, result.affine.dtype)
    state.define(node.outputs[0], replace(result, levels=levels))


def resize_floats(site: FloatNode) -> list[Step]:
    """The nearest pixels are a view. A linear Resize blends along the width, and then along the height."""
    x, y, name = site.tensor(), site.output, site.step.name
    opset = site.source.model.opset_imports[""]
    sizes, scales = _resized(site.node, x.shape, opset, *map(site.constant, (1, 2, 3)))
    geometry, first = _geometry(site.node, x.shape, opset, sizes, scales)
    supported(x.dtype == "float32", "It is not in float32.")
    if geometry.mode == "nearest":
        view = View.of(x.shape)
        for axis in (0, 1):
            view = view.taken(first + axis, geometry.nearest_sources(axis, x.shape[first + axis]))
        return [Step(name, Rearrangement(view, "float32"), (x,), (y,))]
    wide = Tensor(name, (*x.shape[: first + 1], *y.shape[first + 1 :]), "float32")
    across, down = (FloatBlend(*geometry.linear_sources(axis, x.shape[first + axis])) for axis in (1, 0))
    return [_blending(name, across, x, wide, first + 1), _blending(name, down, wide, y, first)]


def _blending(name: str, blend: FloatBlend, x: Tensor, y: Tensor, axis: int) -> Step:
    def shapes(layout: Layout) -> tuple[Shape, ...]:
        place = layout.order(4).index(axis)
        return tuple(
            (prod(s[:place]), 1, s[place], prod(s[place + 1 :])) for s in map(layout.shape, (x.shape, y.shape))
        )

    def build(layouts: Layouts) -> Kernel:
        return Kernel(blend, shapes(layouts[0]))

    return Step(name, Operation({(own, own): int(shapes(own)[0][3] == 1) for own in Layout}, build), (x,), (y,))


def _geometry(
    node: ir.Node, shape: Shape, opset: int, sizes: list[int], scales: list[float] | None
) -> tuple[Resize, int]:
    """The node for any levels, and the first of its two image axes."""
    supported(len(shape) == 4 and not attribute(node, "antialias", 0), "It is no plain resize of an image.")
    mode, old = attribute(node, "mode", "nearest"), opset < 11
    kept = [size == shape[axis] and (scales is None or scales[axis] == 1) for axis, size in enumerate(sizes)]
    supported(kept[0] and (kept[1] or kept[3]), "It resizes the batch or the channels.")
    supported(not old or mode != "nearest" or min(scales or (1,)) >= 1, "It shrinks by the rule of an old opset.")
    coordinates = attribute(node, "coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    nearest = attribute(node, "nearest_mode", "floor" if old else "round_prefer_floor")
    first = 2 if kept[1] else 1
    size, factors = (sizes[first], sizes[first + 1]), None if scales is None else (scales[first], scales[first + 1])
    return Resize(_ANY_LEVELS, _ANY_LEVELS, size, mode, factors, coordinates, nearest), first


def _resized(node: ir.Node, shape: Shape, opset: int, *known: Array | None) -> tuple[list[int], list[float] | None]:
    """The output's shape, and the scale of each axis if the node gives scales. `known` are its inputs 1 to 3."""
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    supported(not crops and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch", "It crops or fits.")
    axes, given, stated = list(attribute(node, "axes") or range(len(shape))), known[opset >= 11], known[2]
    if given is not None and len(given) == len(axes):
        scales = np.ones(len(shape), np.float32)
        scales[axes] = given
        require(np.isfinite(scales).all(), "Its scales are not finite.")
        return (np.array(shape, np.float32) * scales).astype(np.int64).tolist(), scales.tolist()
    if stated is None or len(stated) != len(axes):
        raise UnsupportedError("Its scales are computed at run time.")
    sizes = np.array(shape)
    sizes[axes] = stated
    return sizes.tolist(), None
