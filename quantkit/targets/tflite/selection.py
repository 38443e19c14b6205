"""Slice and Gather, at positions that are known ahead."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, optional_input
from quantkit.graph.tflite.network import Tensor
from quantkit.numerics.affine import Array
from quantkit.targets.tflite import indexing
from quantkit.targets.tflite.conversion import Conversion, Rule, known, shape_of
from quantkit.targets.tflite.emitter import Held
from quantkit.targets.tflite.layers import Kernel, mix_last_axis
from quantkit.targets.tflite.movement import sliced

# Past this many weights, a convolution that picks channels would make the file much larger.
_LARGEST_PICKER = 2**19


def _taken(state: Conversion, x: Held, axis: int, indices: Array) -> Held:
    return Held(state.along(x.tensor, x.axis(axis), lambda narrow, at: _picked(state, narrow, at, indices)), x.order)


def _picked(state: Conversion, x: Tensor, axis: int, indices: Array) -> Tensor:
    """Neither XNNPACK nor Vela gathers channels, so a 1x1 convolution with a single 1 in each filter picks them."""
    shape = [len(indices) if at == axis else size for at, size in enumerate(x.shape)]
    steps = set(np.diff(indices).tolist())
    if steps <= {1}:
        return sliced(state, x, axis, int(indices[0]), len(indices))
    if x.affine and axis == len(shape) - 1 and len(indices) * x.shape[axis] <= _LARGEST_PICKER:
        picker = indices.reshape(-1, 1, 1, 1) == np.arange(x.shape[axis])
        return mix_last_axis(state, x, Kernel.fixed(picker.astype(float), x), x.affine)
    if len(steps) == 1 and min(steps) > 0:
        settings = np.array([(0, size, 1) for size in x.shape])
        settings[axis] = indices[0], indices[-1] + 1, min(steps)
        return state.move("STRIDED_SLICE", x, list(map(state.integers, settings.T)), shape)
    return state.move("GATHER", x, [state.integers(indices)], shape, axis=axis)


def slice_(state: Conversion, node: ir.Node) -> None:
    x, (starts, ends) = state.operand(node.inputs[0]), map(known, node.inputs[1:3])
    axes, steps = (
        default if (value := optional_input(node, index)) is None else known(value)
        for index, default in ((3, np.arange(len(starts))), (4, np.ones(len(starts), int)))
    )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        indices = np.arange(x.shape[axis])[start:end:step]
        if not indices.size:
            x = Held.plain(
                state.constant(np.zeros(shape_of(node.outputs[0]), "float32" if x.affine else x.tensor.dtype))
            )
            break
        x = _taken(state, x, int(axis), indices)
    state.define(node.outputs[0], x)


def gather(state: Conversion, node: ir.Node) -> None:
    if constant(node.inputs[1]) is None:
        return indexing.gather(state, node)
    x, axis = state.operand(node.inputs[0]), attribute(node, "axis", 0)
    x = _taken(state, x, axis, known(node.inputs[1]).ravel() % x.shape[axis])
    shape = shape_of(node.outputs[0])
    state.define(node.outputs[0], x if x.shape == shape else state.reshaped(x, shape))


RULES: dict[str, Rule] = {"Gather": gather, "Slice": slice_}
