"""Reductions, and the normalizations that are made of them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, is_used, optional_input
from quantkit.graph.patterns import integers
from quantkit.graph.tflite.network import Tensor
from quantkit.numerics.affine import Affine
from quantkit.targets.tflite.conversion import Conversion, Rule, shape_of
from quantkit.targets.tflite.elementwise import applied, combined
from quantkit.targets.tflite.emitter import Held, NoForm, require
from quantkit.targets.tflite.layers import Kernel, mix_last_axis

REDUCTIONS = {"ReduceMean": "MEAN", "ReduceSum": "SUM", "ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN"}
# The longest axis that an Ethos-U55 averages over.
_LONGEST_MEAN = 4095


def global_average_pool(state: Conversion, node: ir.Node) -> None:
    x, ending = state.begin(node)
    image = state.image(x)
    batch, height, width, channels = image.shape
    if ending.affine is None:
        result = _reduced(state, "MEAN", image, [1, 2], None)
    else:
        # Over two axes, Arm NN would round the means of the columns in between.
        count = height * width
        parts = next(parts for parts in range(1, count + 1) if count % parts == 0 and count // parts <= _LONGEST_MEAN)
        image = state.view(image, (batch, count // parts, parts, channels))
        result = _reduced(state, "MEAN", image, [1], ending.affine)
        result = _reduced(state, "MEAN", result, [2], ending.affine) if parts > 1 else result
    state.define(node.outputs[0], state.from_image(result, len(x.shape)))


def _reduced(state: Conversion, kind: str, x: Tensor, axes: Sequence[int], affine: Affine | None) -> Tensor:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return state.emit(kind, [x, state.integers(axes)], shape, affine or x.dtype, keepDims=True)


def _along(state: Conversion, kind: str, x: Held, axes: Sequence[int], affine: Affine | None = None) -> Held:
    return Held(_reduced(state, kind, x.tensor, sorted(map(x.axis, axes)), affine), x.order)


def reduce(state: Conversion, node: ir.Node) -> None:
    x, ending = state.begin(node, integer=not is_op(node, "ReduceSum", "ReduceL2"))
    if (axes := integers(node, 1, "axes")) is None:
        raise NoForm("its axes are computed at run time")
    require(axes or not attribute(node, "noop_with_empty_axes"), "it has no axes")
    axes = axes or tuple(range(len(x.shape)))
    if is_op(node, "ReduceL2"):
        x = applied(state, "SQRT", _along(state, "SUM", combined(state, "MUL", x, x), axes))
    elif is_op(node, "ReduceMean") and ending.affine and [x.axis(axis) for axis in axes] == [len(x.order) - 1]:
        # Vela leaves a MEAN over the channels to the CPU.
        weights = np.full((1, 1, 1, x.tensor.shape[-1]), 1 / x.tensor.shape[-1])
        x = Held(mix_last_axis(state, x.tensor, Kernel.fixed(weights, x.tensor), ending.affine), x.order)
    else:
        x = _along(state, REDUCTIONS[node.op_type], x, axes, ending.affine if is_op(node, "ReduceMean") else x.affine)
    state.define(node.outputs[0], x if attribute(node, "keepdims", 1) else state.reshaped(x, shape_of(node.outputs[0])))


def arg_max(state: Conversion, node: ir.Node) -> None:
    require(not attribute(node, "select_last_index"), "it takes the last of equal values")
    x = state.operand(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(x.shape)
    order = tuple(own - (own > axis) for own in x.order if own != axis)
    shape = [size for at, size in enumerate(x.tensor.shape) if at != x.axis(axis)]
    result = state.emit("ARG_MAX", [x.tensor, state.integers([x.axis(axis)])], shape, "int64", outputType=4)
    state.define(node.outputs[0], state.reshaped(Held(result, order), shape_of(node.outputs[0])))


def normalization(state: Conversion, node: ir.Node) -> None:
    """LayerNormalization or InstanceNormalization, in float."""
    require(not any(map(is_used, node.outputs[1:])), "its statistics are used")
    x, by_channel = state.real(state.operand(node.inputs[0])), is_op(node, "InstanceNormalization")
    axes = range(2 if by_channel else attribute(node, "axis", -1) % len(x.shape), len(x.shape))
    x = combined(state, "SUB", x, _along(state, "MEAN", x, axes))
    variance = _along(state, "MEAN", combined(state, "MUL", x, x), axes)
    x = combined(
        state, "MUL", x, applied(state, "RSQRT", combined(state, "ADD", variance, attribute(node, "epsilon", 1e-5)))
    )
    for kind, value in (("MUL", node.inputs[1]), ("ADD", optional_input(node, 2))):
        if value is not None:
            term = state.real(state.operand(value))
            x = combined(state, kind, x, state.reshaped(term, term.shape + (1,) * len(axes)) if by_channel else term)
    state.define(node.outputs[0], x)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*REDUCTIONS, "ReduceL2"), reduce),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), normalization),
    "ArgMax": arg_max,
    "GlobalAveragePool": global_average_pool,
}
