"""Means, sums and extremes along axes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op
from quantkit.graph.patterns import integers
from quantkit.graph.tflite.network import Tensor
from quantkit.numerics.affine import Affine
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.elementwise import applied, combined
from quantkit.targets.tflite.emitter import Held, NoForm, require
from quantkit.targets.tflite.layers import Kernel, mix_last_axis
from quantkit.targets.tflite.movement import padded
from quantkit.targets.tflite.runtimes import ARM_NN, ETHOS_U

_KINDS = {"ReduceSum": "SUM", "ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN", "ReduceProd": "REDUCE_PROD"}
# The longest axis that an Ethos-U55 averages over.
_LONGEST_MEAN = 4095


def mean(state: Conversion, x: Held, axes: Sequence[int], affine: Affine | None = None) -> Held:
    """The axes stay, with a size of 1. In integers they are taken as one, since Arm NN would round after each."""
    if affine is None or not state.serves(ARM_NN, ETHOS_U):
        return _along(state, "MEAN", x, axes, affine)
    places = sorted(map(x.axis, axes))
    reduced = [x.order[place] for place in places]
    before, after = x.order[: places[0]], [axis for axis in x.order[places[0] :] if axis not in reduced]
    rows, count, channels = (math.prod(x.shape[axis] for axis in run) for run in (before, reduced, after))
    order = (*before, *reduced, *after)
    tensor, shape = state.arranged(x, order), [1 if axis in reduced else x.shape[axis] for axis in order]
    if channels == 1 and count <= _LONGEST_MEAN:
        # Vela leaves a MEAN over the channels to the CPU.
        tensor = tensor if tensor.shape[-1] == count else state.view(tensor, (1, 1, rows, count))
        result = mix_last_axis(state, tensor, Kernel.fixed(np.full((1, 1, 1, count), 1 / count), tensor), affine)
    else:
        result = _long_mean(state, state.view(tensor, (1, rows, count, channels)), affine)
    return Held(state.view(result, shape), order)


def _long_mean(state: Conversion, x: Tensor, affine: Affine) -> Tensor:
    """Along the width of an image. If that is too long, a few neighbours are averaged first, on the input's levels.

    That cannot saturate, and its rounding evens out in the long mean. An odd number of them never meets a tie.
    """
    _, rows, count, channels = x.shape
    if count > _LONGEST_MEAN:
        least = -(-count // _LONGEST_MEAN) | 1
        few = min(range(least, 2 * least, 2), key=lambda number: count % number > 0)
        # The zeros that fill the last run are fewer than one in two thousand.
        x = padded(state, x, [(0, 0), (0, 0), (0, -count % few), (0, 0)])
        count = x.shape[2] // few
        x = _reduced(state, "MEAN", state.view(x, (1, rows * count, few, channels)), [2], x.affine)
    if rows == 1:
        return _reduced(state, "MEAN", state.view(x, (1, count, 1, channels)), [1], affine)
    return _reduced(state, "MEAN", state.view(x, (1, rows, count, channels)), [2], affine)


def _reduced(state: Conversion, kind: str, x: Tensor, axes: Sequence[int], affine: Affine | None) -> Tensor:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return state.emit(kind, [x, state.integers(axes)], shape, affine or x.dtype, keepDims=True)


def _along(state: Conversion, kind: str, x: Held, axes: Sequence[int], affine: Affine | None = None) -> Held:
    return Held(_reduced(state, kind, x.tensor, sorted(map(x.axis, axes)), affine), x.order)


def global_average_pool(state: Conversion, node: ir.Node) -> None:
    x, ending = state.begin(node)
    x = state.from_image(state.image(x), len(x.shape)) if len(x.shape) <= 4 else x
    state.define(node.outputs[0], mean(state, x, range(2, len(x.shape)), ending.affine))


def reduce(state: Conversion, node: ir.Node) -> None:
    in_float = is_op(node, "ReduceL2", "ReduceProd") or (is_op(node, "ReduceSum") and state.serves(ARM_NN))
    x, ending = state.begin(node, integer=not in_float)
    if (axes := integers(node, 1, "axes")) is None:
        raise NoForm("its axes are computed at run time")
    require(axes or not attribute(node, "noop_with_empty_axes"), "it has no axes")
    axes = axes or tuple(range(len(x.shape)))
    if is_op(node, "ReduceL2"):
        x = applied(state, "SQRT", _along(state, "SUM", combined(state, "MUL", x, x), axes))
    elif is_op(node, "ReduceMean"):
        x = mean(state, x, axes, ending.affine)
    elif is_op(node, "ReduceMax", "ReduceMin") and x.affine:
        # LiteRT Micro has these only for 8 bits.
        narrow = x.affine if x.affine.bits == 8 else Affine.covering(*x.affine.bounds, "int8")
        x = _along(state, _KINDS[node.op_type], Held(state.converted(x.tensor, narrow), x.order), axes, narrow)
    else:
        x = _along(state, _KINDS[node.op_type], x, axes, ending.affine)
    state.define(node.outputs[0], x if attribute(node, "keepdims", 1) else state.reshaped(x, shape_of(node.outputs[0])))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_KINDS, "ReduceL2", "ReduceMean"), reduce),
    "GlobalAveragePool": global_average_pool,
}
