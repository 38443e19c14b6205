"""Ops that only move values. They stay in int8 wherever their input is."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, optional_input
from quantkit.graph.patterns import pad_amounts, permutation
from quantkit.graph.tflite.network import CHANNELS_LAST, Tensor
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.emitter import Held, NoForm, require

Widths = Sequence[tuple[int, int]]


def sliced(state: Conversion, x: Tensor, axis: int, start: int, size: int) -> Tensor:
    return padded(state, x, [(-start, start + size - n) if at == axis else (0, 0) for at, n in enumerate(x.shape)])


def padded(state: Conversion, x: Tensor, widths: Widths, fill: float = 0.0) -> Tensor:
    """A negative width cuts."""
    cuts, pads = np.minimum(widths, 0), np.maximum(widths, 0)
    if cuts.any():
        shape = x.shape + cuts.sum(axis=1)
        x = state.move("SLICE", x, [state.integers(-cuts[:, 0]), state.integers(shape)], shape)
    if pads.any():
        # Arm NN fills an int8 PADV2 with the wrong level.
        x, fills = (state.converted(x, None), [state.constant(np.array([fill], np.float32))]) if fill else (x, [])
        x = state.move("PADV2" if fill else "PAD", x, [state.integers(pads), *fills], x.shape + pads.sum(axis=1))
    return x


def joined(state: Conversion, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = [sum(x.shape[at] for x in parts) if at == axis else size for at, size in enumerate(parts[0].shape)]
    return state.move("CONCATENATION", parts[0], parts[1:], shape, axis=axis) if len(parts) > 1 else parts[0]


def edge_padded(state: Conversion, x: Tensor, widths: Widths) -> Tensor:
    """With copies of the first and the last position of each axis."""
    for axis, (before, after) in enumerate(widths):
        first, last = (sliced(state, x, axis, at, 1) for at in (0, x.shape[axis] - 1))
        x = joined(state, [*[first] * before, x, *[last] * after], axis)
    return x


def identity(state: Conversion, node: ir.Node) -> None:
    require(len(node.inputs) == 1, "it has several operands")
    state.held[node.outputs[0]] = state.operand(node.inputs[0])


def reshape(state: Conversion, node: ir.Node) -> None:
    x, shape = state.operand(node.inputs[0]), shape_of(node.outputs[0])
    result = state.reshaped(x, shape)
    if len(shape) == 2 < len(x.shape) and shape[0] == x.shape[0]:
        state.flattened[result.tensor] = x
    state.define(node.outputs[0], result)


def transpose(state: Conversion, node: ir.Node) -> None:
    state.define(node.outputs[0], state.operand(node.inputs[0]).transposed(permutation(node) or ()))


def concat(state: Conversion, node: ir.Node) -> None:
    parts = [x for x in map(state.operand, node.inputs) if all(x.shape)]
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
    require(mode == "constant" or (mode in ("edge", "reflect") and widths.min() >= 0), f"it pads in mode {mode!r}")
    if mode == "reflect":
        result = state.move("MIRROR_PAD", x.tensor, [state.integers(widths)], x.tensor.shape + widths.sum(axis=1))
    elif mode == "edge":
        result = edge_padded(state, x.tensor, widths.tolist())
    else:
        result = padded(state, x.tensor, widths.tolist(), float(fill.sum()))
    state.define(node.outputs[0], Held(result, x.order))


def tile(state: Conversion, node: ir.Node) -> None:
    """Tile, or Expand."""
    x, shape = state.operand(node.inputs[0]), shape_of(node.outputs[0])
    x = state.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    sizes = np.array(shape)[list(x.order)]
    result = state.move("TILE", x.tensor, [state.integers(sizes // x.tensor.shape)], sizes.tolist())
    state.define(node.outputs[0], x if x.shape == shape else Held(result, x.order))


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
    **dict.fromkeys(("Identity", "Sum"), identity),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), reshape),
    **dict.fromkeys(("Expand", "Tile"), tile),
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Pad": pad,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Transpose": transpose,
}
