"""Ops that only move values. They stay in int8 wherever their input is."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, optional_input
from quantkit.graph.patterns import pad_amounts, permutation
from quantkit.graph.tflite.network import CHANNELS_LAST, Tensor
from quantkit.graph.traits import RESHAPING_OPS
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.emitter import MOST_AXES, Held, NoForm, require
from quantkit.targets.tflite.runtimes import ARM_NN, MICRO

Widths = Sequence[tuple[int, int]]
# XNNPACK joins no more, and LiteRT Micro no more than ten.
_MOST_PARTS = 5


def sliced(state: Conversion, x: Tensor, axis: int, start: int, size: int) -> Tensor:
    return padded(state, x, _on_axis(x, axis, (-start, start + size - x.shape[axis])))


def _on_axis(x: Tensor, axis: int, width: tuple[int, int]) -> Widths:
    return [width if at == axis else (0, 0) for at in range(len(x.shape))]


def _widened(state: Conversion, x: Tensor, widths: Widths, widen: Callable[[Tensor, Array], Tensor]) -> Tensor:
    """All axes at once, or one after another where there are too many."""
    if not np.any(widths):
        return x
    if len(x.shape) <= MOST_AXES:
        return widen(x, np.array(widths))
    axis = int(np.any(widths, axis=1).argmax())
    x = state.along(x, axis, lambda narrow, at: widen(narrow, np.array(_on_axis(narrow, at, widths[axis]))))
    return _widened(state, x, [*widths[:axis], (0, 0), *widths[axis + 1 :]], widen)


def padded(state: Conversion, x: Tensor, widths: Widths, fill: float = 0.0) -> Tensor:
    """A negative width cuts."""

    def cut(x: Tensor, cuts: Array) -> Tensor:
        shape = x.shape + cuts.sum(axis=1)
        return state.move("SLICE", x, [state.integers(-cuts[:, 0]), state.integers(shape)], shape)

    def pad(x: Tensor, pads: Array) -> Tensor:
        # Arm NN fills an int8 PADV2 with the wrong level.
        x = state.converted(x, None) if fill and state.serves(ARM_NN) else x
        level = state.levels(np.array([fill]), x.affine) if x.affine else state.constant(np.array([fill], x.dtype))
        operands = [state.integers(pads), level] if fill else [state.integers(pads)]
        return state.move("PADV2" if fill else "PAD", x, operands, x.shape + pads.sum(axis=1))

    return _widened(state, _widened(state, x, np.minimum(widths, 0).tolist(), cut), np.maximum(widths, 0).tolist(), pad)


def joined(state: Conversion, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Many parts are joined in groups."""
    shape = [sum(x.shape[at] for x in parts) if at == axis else size for at, size in enumerate(parts[0].shape)]
    if len(parts) == 1:
        return parts[0]
    if len(shape) > MOST_AXES:
        narrow = [state.around(x, axis) for x in parts]
        return state.view(joined(state, [x for x, _ in narrow], narrow[0][1]), shape)
    if len(parts) > _MOST_PARTS:
        # Each group leaves one part in place of its own, and as few values as possible are copied twice.
        size = min(len(parts) - _MOST_PARTS + 1, _MOST_PARTS)
        lengths = [x.shape[axis] for x in parts]
        start = min(range(len(parts) - size + 1), key=lambda at: sum(lengths[at : at + size]))
        group = joined(state, parts[start : start + size], axis)
        return joined(state, [*parts[:start], group, *parts[start + size :]], axis)
    return state.move("CONCATENATION", parts[0], parts[1:], shape, axis=axis)


def repeated(state: Conversion, x: Tensor, axis: int, times: int) -> Tensor:
    """By concatenations, since neither XNNPACK nor LiteRT Micro has TILE."""
    if times <= _MOST_PARTS:
        return joined(state, [x] * times, axis)
    groups, rest = divmod(times, _MOST_PARTS)
    return joined(state, [repeated(state, repeated(state, x, axis, _MOST_PARTS), axis, groups), *[x] * rest], axis)


def edge_padded(state: Conversion, x: Tensor, widths: Widths) -> Tensor:
    """With copies of the first and the last position of each axis."""
    for axis, (before, after) in enumerate(widths):
        first, last = (sliced(state, x, axis, at, 1) for at in (0, x.shape[axis] - 1))
        copies = (first, before), (x, 1), (last, after)
        x = joined(state, [repeated(state, part, axis, times) for part, times in copies if times], axis)
    return x


def _continued(state: Conversion, x: Tensor, widths: Widths, mode: Literal["reflect", "wrap"]) -> Tensor:
    """Padded with slices of itself."""
    for axis, width in enumerate(widths):
        places = np.pad(np.arange(x.shape[axis]), width, mode)
        runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
        x = joined(state, [sliced(state, x, axis, int(run[0]), len(run)) for run in runs], axis)
    return x


def identity(state: Conversion, node: ir.Node) -> None:
    state.held[node.outputs[0]] = state.operand(node.inputs[0])


def reshape(state: Conversion, node: ir.Node) -> None:
    x, shape = state.operand(node.inputs[0]), shape_of(node.outputs[0])
    result = state.reshaped(x, shape)
    if len(shape) == 2 < len(x.shape) and shape[0] == x.shape[0]:
        state.flattened[result.tensor] = x
    state.define(node.outputs[0], result)


def transpose(state: Conversion, node: ir.Node) -> None:
    state.define(node.outputs[0], state.operand(node.inputs[0]).transposed(permutation(node) or ()))


def _lies_on(x: Tensor, affine: Affine) -> bool:
    """Whether this is a float constant that the quantizer holds exactly, as the border around a camera's bytes is."""
    return (
        x.dtype == "float32" and x.data is not None and np.allclose(affine.dequantize(affine.quantize(x.data)), x.data)
    )


def concat(state: Conversion, node: ir.Node) -> None:
    parts = [x for x in map(state.operand, node.inputs) if all(x.shape)]
    if levels := next((x.affine for x in parts if x.affine), None):
        parts = [Held(state.converted(x.tensor, levels), x.order) if _lies_on(x.tensor, levels) else x for x in parts]
    affine = state.ending(node.outputs[0], parts).affine
    if affine is None and len({x.affine for x in parts}) > 1:
        parts = list(map(state.real, parts))
    first = max(parts, key=lambda x: (x.tensor.data is None, np.prod(x.shape)))
    tensors = [state.converted(state.arranged(x, first.order), affine or first.affine) for x in parts]
    state.define(node.outputs[0], Held(joined(state, tensors, first.axis(attribute(node, "axis"))), first.order))


def split(state: Conversion, node: ir.Node) -> None:
    x, axis, start = state.operand(node.inputs[0]), attribute(node, "axis", 0), 0
    for value in node.outputs:
        size = shape_of(value)[axis]
        state.define(value, Held(sliced(state, x.tensor, x.axis(axis), start, size), x.order))
        start += size


def pad(state: Conversion, node: ir.Node) -> None:
    x, amounts, mode = state.operand(node.inputs[0]), pad_amounts(node), attribute(node, "mode", "constant")
    given = optional_input(node, 2)
    fill = np.zeros(1) if given is None else constant(given)
    if amounts is None or fill is None:
        raise NoForm("its amounts or its value are computed at run time")
    widths = amounts.T[list(x.order)]
    require(mode == "constant" or widths.min() >= 0, f"it cuts in mode {mode!r}")

    def mirror(x: Tensor, pads: Array) -> Tensor:
        return state.move("MIRROR_PAD", x, [state.integers(pads)], x.shape + pads.sum(axis=1))

    # LiteRT Micro has no MIRROR_PAD for int16.
    if mode == "wrap" or (mode == "reflect" and x.tensor.dtype == "int16" and state.serves(MICRO)):
        result = _continued(state, x.tensor, widths.tolist(), mode)
    elif mode == "reflect":
        result = _widened(state, x.tensor, widths.tolist(), mirror)
    elif mode == "edge":
        result = edge_padded(state, x.tensor, widths.tolist())
    else:
        result = padded(state, x.tensor, widths.tolist(), float(fill.sum()))
    state.define(node.outputs[0], Held(result, x.order))


def tile(state: Conversion, node: ir.Node) -> None:
    """Tile, or Expand."""
    x, shape = state.operand(node.inputs[0]), shape_of(node.outputs[0])
    x = state.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    result = x.tensor
    for place, axis in reversed(list(enumerate(x.order))):
        result = repeated(state, result, place, shape[axis] // x.shape[axis])
    state.define(node.outputs[0], Held(result, x.order))


def depth_to_space(state: Conversion, node: ir.Node) -> None:
    """By transposes, since Vela leaves DEPTH_TO_SPACE to the CPU."""
    x, block = state.image(state.operand(node.inputs[0])), attribute(node, "blocksize")
    batch, height, width, depth = x.shape
    if attribute(node, "mode", "DCR") == "CRD":
        x = state.permuted(state.view(x, (batch * height, width, depth // block**2, block**2)), (0, 1, 3, 2))
    x = state.permuted(state.view(x, (batch * height, width, block, depth // block)), (0, 2, 1, 3))
    image = state.view(x, (batch, height * block, width * block, depth // block**2))
    state.define(node.outputs[0], Held(image, CHANNELS_LAST))


def space_to_depth(state: Conversion, node: ir.Node) -> None:
    x, block = state.image(state.operand(node.inputs[0])), attribute(node, "blocksize")
    batch, height, width, depth = x.shape
    x = state.permuted(state.view(x, (batch * height // block, block, width // block, block * depth)), (0, 2, 1, 3))
    image = state.view(x, (batch, height // block, width // block, depth * block**2))
    state.define(node.outputs[0], Held(image, CHANNELS_LAST))


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPING_OPS, reshape),
    **dict.fromkeys(("Expand", "Tile"), tile),
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Identity": identity,
    "Pad": pad,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Transpose": transpose,
}
