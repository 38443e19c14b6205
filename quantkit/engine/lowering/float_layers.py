"""Float layers and products on the engine's float32 operators."""

from math import prod

import numpy as np

from quantkit.engine.lowering.changes import Change, Reshaped, Taken, Transposed
from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.joining import joining_step
from quantkit.engine.lowering.products import stacked
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.windows import window_of
from quantkit.engine.ops.conv_transpose import output_first
from quantkit.engine.ops.floats import FloatConvolution
from quantkit.engine.ops.operator import Operator, Shape, supported
from quantkit.engine.ops.products import FloatMatMul
from quantkit.engine.ops.window import Window
from quantkit.engine.plan import (
    NEEDS_NHWC,
    NEEDS_ORIGINAL,
    Choices,
    Operation,
    Step,
    Tensor,
)
from quantkit.graph.edit import attribute, is_op, optional_input, required_input
from quantkit.numerics.affine import Array


def convolution(site: FloatNode) -> list[Step]:
    x, node = site.tensor(), site.node
    window = window_of(node, _weight_shape(site)[2:], x.shape)

    def build() -> FloatConvolution:
        weights = np.asarray(site.constant(1))
        weights = weights.reshape(*weights.shape[:2], *window.kernel)
        return FloatConvolution(weights, _bias(site, len(weights)), window, attribute(node, "group", 1), _scales(site))

    return _step(site, site.source.remember((node, window), build), NEEDS_NHWC, [x])


def transposed_convolution(site: FloatNode) -> list[Step]:
    """A convolution with a set of channels for each phase of the stride, then a DepthToSpace and a crop."""
    x, y, (_, per_group, *kernel) = site.tensor(), site.output, _weight_shape(site)
    supported(x.dtype == "float32", "It is not in float32.")
    window, groups = window_of(site.node, tuple(kernel), x.shape), attribute(site.node, "group", 1)
    image, sizes = ((1, *own.shape[2:])[-2:] for own in (x, y))
    taps = [-(-window.span(axis) // window.strides[axis]) for axis in (0, 1)]
    blocks = [max(-(-(window.pads[axis] + sizes[axis]) // window.strides[axis]), image[axis]) for axis in (0, 1)]
    by_phase = Window(tuple(taps), pads=(taps[0] - 1, taps[1] - 1, blocks[0] - image[0], blocks[1] - image[1]))

    def build() -> FloatConvolution:
        weights = output_first(np.reshape(np.asarray(site.constant(1)), (-1, per_group, *window.kernel)), groups)
        dilated = np.zeros((*weights.shape[:2], *np.multiply(taps, window.strides)), np.float32)
        dilated[..., : window.span(0) : window.dilations[0], : window.span(1) : window.dilations[1]] = weights
        phases = dilated.reshape(groups, per_group, -1, taps[0], window.strides[0], taps[1], window.strides[1])
        weights = phases.transpose(0, 4, 6, 1, 2, 3, 5)[..., ::-1, ::-1].reshape(-1, weights.shape[1], *taps)
        bias = np.tile(_bias(site, groups * per_group).reshape(groups, -1), prod(window.strides))
        return FloatConvolution(weights, bias.ravel(), by_phase, groups)

    layer, (batch, channels, *_) = site.source.remember((site.node, window, by_phase), build), y.shape
    result = Tensor(site.step.name, (batch, len(layer.weights), *blocks[2 - len(kernel) :]), "float32")
    steps = [Step(site.step.name, Operation.of(layer), (x,), (result,))]
    changes: list[Change] = [
        Reshaped((batch, groups, *window.strides, per_group, *blocks)),
        Transposed((0, 1, 4, 5, 2, 6, 3)),
        Reshaped((batch, channels, blocks[0] * window.strides[0], blocks[1] * window.strides[1])),
        *(Taken(2 + axis, range(window.pads[axis], window.pads[axis] + sizes[axis])) for axis in (0, 1)),
        Reshaped(y.shape),
    ]
    Views(steps).rearranged(site.step.name, result, changes, y)
    return steps


def matrix_product(site: FloatNode) -> list[Step]:
    """A Gemm or MatMul with a matrix of weights is a 1x1 convolution."""
    y, node, constants = site.output, site.node, site.source.constants
    if is_op(node, "MatMul") and (node.inputs[1] not in constants or len(_weight_shape(site)) != 2):
        return _product(site)
    x, (alpha, beta) = site.tensor(), (np.float32(attribute(node, name, 1.0)) for name in ("alpha", "beta"))
    supported(len(_weight_shape(site)) == 2 and not attribute(node, "transA"), "Its input is transposed.")

    def build() -> FloatConvolution:
        weights = np.asarray(site.constant(1))
        weights = weights if alpha == 1 else weights * alpha
        weights, *scales = (own if attribute(node, "transB") else own.T for own in (weights, *_scales(site)))
        bias = _bias(site, len(weights)) * beta
        return FloatConvolution(weights[..., None, None], bias, Window((1, 1)), scales=tuple(scales))

    shapes = tuple((prod(own.shape[:-1]), 1, 1, own.shape[-1]) for own in (x, y))
    return _step(site, site.source.remember((node, FloatConvolution), build), NEEDS_ORIGINAL, [x], shapes)


def _product(site: FloatNode) -> list[Step]:
    """A constant operand is copied into a tensor first, and a vector is a matrix of one row or column."""
    steps, tensors = [], []
    for x in site.operands:
        supported(x.dtype == "float32", "It is not in float32.")
        if not isinstance(x, Tensor):
            steps.append(joining_step(site.step.name, [x], 0, Tensor(site.step.name, x.shape, "float32")))
        tensors.append(x if isinstance(x, Tensor) else steps[-1].outputs[0])
    left, right = (x.shape for x in tensors)
    operator, shapes = FloatMatMul(), stacked((1, *left)[len(left) > 1 :], right if len(right) > 1 else (*right, 1))
    return steps + _step(site, operator, NEEDS_ORIGINAL, tensors, (*shapes, operator.output_shape(*shapes)))


def _weight_shape(site: FloatNode) -> Shape:
    """Operators are shared among plans, so their weights may not follow from the input's shape."""
    given = [value for index in (1, 2) if (value := optional_input(site.node, index)) is not None]
    supported(all(value in site.source.constants for value in given), "Its weights are computed.")
    return site.source.constants.shape(required_input(site.node, 1))


def _scales(site: FloatNode) -> tuple[Array, ...]:
    """What the weights' first two axes were multiplied by, in Mul nodes or a DequantizeLinear."""
    constants, value, found = site.source.constants, required_input(site.node, 1), list[Array]()
    while (node := value.producer()) and is_op(node, "Mul") and (factor := constants.array(node.inputs[1])) is not None:
        value = required_input(node, 0)
        found.insert(0, factor.reshape((1,) * (len(_weight_shape(site)) - factor.ndim) + factor.shape))
    if stored := constants.quantized(value):
        found.insert(0, stored.scale.reshape((1, -1) if stored.axis else (-1, 1)))
    return tuple(own.reshape(len(own), -1) for own in found if own.size)


def _bias(site: FloatNode, channels: int) -> Array:
    bias = np.zeros(1) if (given := site.constant(2)) is None else given
    supported(bias.size == prod(bias.shape[-1:]) in (1, channels), "Its bias is not one value for each channel.")
    return np.broadcast_to(bias.ravel(), channels)


def _step(
    site: FloatNode, operator: Operator, choices: Choices, inputs: list[Tensor], shapes: tuple[Shape, ...] | None = None
) -> list[Step]:
    supported(operator.types == tuple(x.dtype for x in (*inputs, site.output)), "It is not in float32.")
    return [Step(site.step.name, Operation.of(operator, choices, shapes), tuple(inputs), (site.output,))]
