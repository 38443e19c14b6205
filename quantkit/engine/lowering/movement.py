"""Nodes that only move levels. Most are views, which add up to one copy or none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.changes import Change, Reshaped, Taken, Transposed, shape_after
from quantkit.engine.lowering.constants import reshape_target
from quantkit.engine.lowering.floats import add_float_node
from quantkit.engine.lowering.padding import add_padding, pad_widths
from quantkit.engine.lowering.quantizers import operand
from quantkit.engine.lowering.state import Lowering
from quantkit.engine.ops.activation import NO_CLAMP
from quantkit.engine.ops.movement import Concat
from quantkit.engine.ops.operator import Shape, UnsupportedError, image_shape, require, supported
from quantkit.engine.ops.typed_map import TYPES
from quantkit.engine.plan import TAKES_EITHER, Kernel, Layouts, Operation, Tensor
from quantkit.graph.edit import attribute, name_of, required_input
from quantkit.graph.limits import check_tensor_size


def reshaped(state: Lowering, name: str, x: Tensor, shape: Shape) -> Tensor:
    return state.views.rearranged(name, x, [_to_shape(x.shape, shape)])


def _to_shape(old: Shape, new: Sequence[int]) -> Change:
    require(prod(new) == prod(old), f"Shape {list(old)} does not fit {list(new)}.")
    return Reshaped(tuple(new))


def _input_shape(state: Lowering, node: ir.Node) -> Shape:
    """A scalar can be moved too."""
    x = state.tensors.get(required_input(node))
    return () if x is not None and x.known_shape == () else state.shape(node.inputs[0])


def _move(state: Lowering, node: ir.Node, *by_output: Sequence[Change]) -> None:
    """What is not quantized becomes a float node, with the changes noted for `with_native_floats`."""
    x = state.tensors[required_input(node)]
    shapes = [shape_after(x.shape, changes) for changes in by_output]
    try:
        supported(all(shapes), "Its output is a scalar.")
        held = operand(state, node.inputs[0])
    except UnsupportedError as refusal:
        movable = x.dtype in TYPES and all(value.name for value in node.outputs)
        add_float_node(state, node, str(refusal), [(shape, x.dtype) for shape in shapes], by_output if movable else ())
        return
    for output, changes in zip(node.outputs, by_output, strict=True):
        state.define(output, replace(held, levels=state.views.rearranged(name_of(node), held.levels, changes)))


def _reshape_to(state: Lowering, node: ir.Node, shape: Sequence[int]) -> None:
    _move(state, node, [_to_shape(_input_shape(state, node), shape)])


def _axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"It has no axis {axis}.")
    return axis % rank


def identity(state: Lowering, node: ir.Node) -> None:
    _input_shape(state, node)
    _move(state, node, [])


def reshape(state: Lowering, node: ir.Node) -> None:
    shape, wanted = _input_shape(state, node), state.integers(node, 1) or ()
    _move(state, node, [Reshaped(reshape_target(shape, wanted, attribute(node, "allowzero", 0)))])


def flatten(state: Lowering, node: ir.Node) -> None:
    shape, axis = _input_shape(state, node), attribute(node, "axis", 1)
    _reshape_to(state, node, (prod(shape[:axis]), prod(shape[axis:])))


def squeeze(state: Lowering, node: ir.Node) -> None:
    shape, axes = _input_shape(state, node), state.integers(node, 1, "axes")
    gone = {_axis(axis, len(shape)) for axis in axes} if axes else {i for i, size in enumerate(shape) if size == 1}
    _reshape_to(state, node, [size for axis, size in enumerate(shape) if axis not in gone])


def unsqueeze(state: Lowering, node: ir.Node) -> None:
    shape, axes = list(_input_shape(state, node)), state.integers(node, 1, "axes") or ()
    for axis in sorted(_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    _reshape_to(state, node, shape)


def transpose(state: Lowering, node: ir.Node) -> None:
    axes = list(range(len(state.shape(node.inputs[0]))))
    order = attribute(node, "perm") or axes[::-1]
    require(sorted(order) == axes, "Its order of axes is not valid.")
    value, changes = required_input(node), [Transposed(tuple(order))]
    if value.is_graph_input() and state.tensors[value].dtype == "float32":
        # A channel-last input already is the NHWC form of its Transpose, and is quantized where it lies.
        state.tensors[node.outputs[0]] = state.views.rearranged(name_of(node), state.tensors[value], changes)
    else:
        _move(state, node, changes)


def slice_(state: Lowering, node: ir.Node) -> None:
    shape = state.shape(node.inputs[0])
    starts, ends = state.integers(node, 1, "starts") or (), state.integers(node, 2, "ends") or ()
    axes = state.integers(node, 3, "axes") or range(len(starts))
    steps = state.integers(node, 4) or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps) and all(steps), "Its ranges are not valid.")
    axes = tuple(_axis(axis, len(shape)) for axis in axes)
    # Unlike Python, ONNX starts a backward slice at the first element at the earliest.
    changes = [
        Taken(axis, range(shape[axis])[max(start, -shape[axis]) : end : step])
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True)
    ]
    _move(state, node, changes)


def split(state: Lowering, node: ir.Node) -> None:
    shape = state.shape(node.inputs[0])
    axis, count = _axis(attribute(node, "axis", 0), len(shape)), len(node.outputs)
    share = -(-shape[axis] // count)
    sizes = state.integers(node, 1, "split") or (*[share] * (count - 1), shape[axis] - share * (count - 1))
    supported(len(sizes) == count and sum(sizes) == shape[axis] and min(sizes) > 0, "One of its parts is empty.")
    parts = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    _move(state, node, *([Taken(axis, part)] for part in parts))


def gather(state: Lowering, node: ir.Node) -> None:
    shape, indices = state.shape(node.inputs[0]), state.known(node.inputs[1])
    axis = _axis(attribute(node, "axis", 0), len(shape))
    if indices is None or not indices.size or indices.min() < -shape[axis] or indices.max() >= shape[axis]:
        raise UnsupportedError("Its indices are computed at run time, or are not all within the axis.")
    result = *shape[:axis], *indices.shape, *shape[axis + 1 :]
    _move(state, node, [Taken(axis, tuple(indices.ravel().tolist())), Reshaped(result)])


def expand(state: Lowering, node: ir.Node) -> None:
    shape, wanted = _input_shape(state, node), state.integers(node, 1) or ()
    shape, wanted = ((1,) * (len(other) - len(own)) + own for own, other in ((shape, wanted), (wanted, shape)))
    fits = all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(shape, wanted, strict=True))
    require(fits, f"Shape {list(shape)} does not broadcast to {list(wanted)}.")
    _repeat(state, node, shape, [count if size == 1 else 1 for size, count in zip(shape, wanted, strict=True)])


def tile(state: Lowering, node: ir.Node) -> None:
    shape, counts = _input_shape(state, node), state.integers(node, 1) or ()
    require(len(counts) == len(shape), "It needs one count for each axis.")
    _repeat(state, node, shape, counts)


def _repeat(state: Lowering, node: ir.Node, shape: Shape, counts: Sequence[int]) -> None:
    supported(min(counts, default=1) > 0, "Its output is empty.")
    check_tensor_size(node.outputs[0].name, [size * count for size, count in zip(shape, counts, strict=True)])
    repeats = [Taken(axis, tuple(range(shape[axis])) * count) for axis, count in enumerate(counts) if count > 1]
    _move(state, node, [Reshaped(shape), *repeats])


def _regroup(state: Lowering, node: ir.Node, parts: Shape, order: Sequence[int], shape: Shape) -> None:
    whole = state.shape(node.inputs[0])
    _move(state, node, [_to_shape(whole, parts), Transposed(tuple(order)), _to_shape(whole, shape)])


def depth_to_space(state: Lowering, node: ir.Node) -> None:
    (n, c, h, w), b = image_shape(state.shape(node.inputs[0])), max(attribute(node, "blocksize"), 1)
    shape = n, c // b**2, h * b, w * b
    if attribute(node, "mode", "DCR") == "DCR":
        _regroup(state, node, (n, b, b, shape[1], h, w), (0, 3, 4, 1, 5, 2), shape)
    else:
        _regroup(state, node, (n, shape[1], b, b, h, w), (0, 1, 4, 2, 5, 3), shape)


def space_to_depth(state: Lowering, node: ir.Node) -> None:
    (n, c, h, w), b = image_shape(state.shape(node.inputs[0])), max(attribute(node, "blocksize"), 1)
    order = (0, 3, 5, 1, 2, 4) if attribute(node, "mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    _regroup(state, node, (n, c, h // b, b, w // b, b), order, (n, c * b**2, h // b, w // b))


def pad(state: Lowering, node: ir.Node) -> None:
    if not any(state.integers(node, 1, "pads") or ()):
        identity(state, node)
        return
    (widths, fill), mode = pad_widths(state, node), attribute(node, "mode", "constant")
    if mode != "constant":
        require(mode in ("edge", "reflect", "wrap"), f"It has the unknown mode {mode!r}.")
        sizes = zip(state.shape(node.inputs[0]), widths, strict=True)
        sources = [tuple(np.pad(np.arange(size), width, mode).tolist()) for size, width in sizes]
        _move(state, node, [Taken(axis, own) for axis, own in enumerate(sources) if any(widths[axis])])
        return
    held, quantizer = operand(state, node.inputs[0]), state.source.output_quantizers.get(node.outputs[0])
    level = held.affine.quantize(np.array(fill))
    quantized_alike = quantizer is not None and quantizer.affine == held.affine
    supported(quantized_alike or held.affine.dequantize(level) == fill, "Its value is none of the input's levels.")
    levels = add_padding(state, name_of(node), held.levels, widths, level, None)
    state.define(node.outputs[0], replace(held, levels=levels, clamp=NO_CLAMP))


def concat(state: Lowering, node: ir.Node) -> None:
    parts = [operand(state, value) for value in node.inputs]
    affines, shapes = tuple(part.affine for part in parts), [part.levels.shape for part in parts]
    rank = len(shapes[0])
    axis = _axis(attribute(node, "axis"), rank)
    supported(rank <= 4, "It has more than four axes.")
    require(len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1, "Its inputs do not fit.")
    quantizer = state.source.output_quantizers.get(node.outputs[0])
    supported(
        quantizer is not None or len(set(affines)) == 1, "Its inputs differ in scale, and its output is not quantized."
    )
    affine = quantizer.affine if quantizer is not None and not parts[0].is_integer else affines[0]

    def build(layouts: Layouts) -> Kernel:
        place = layouts[0].order(rank).index(axis)
        return Kernel(Concat(affines, affine, 0 if place == 0 and rank > 1 else place + 4 - rank))

    shape = *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]
    inputs = [part.levels for part in parts]
    levels = state.add(name_of(node), Operation(TAKES_EITHER, build), inputs, shape, affine.dtype)
    clamp = parts[0].clamp if all((part.clamp, part.affine) == (parts[0].clamp, affine) for part in parts) else NO_CLAMP
    state.define(node.outputs[0], replace(parts[0], levels=levels, affine=affine, clamp=clamp))
