"""Float layers, products, Concat and Pad on the engine's float32 operators."""

from functools import partial
from math import prod

import numpy as np

from quantkit.engine.lowering.float_node import FloatNode, Operand
from quantkit.engine.lowering.products import stacked
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.views import View
from quantkit.engine.lowering.windows import window_of
from quantkit.engine.ops.floats import FloatConcat, FloatConvolution
from quantkit.engine.ops.operator import Operator, Shape, supported
from quantkit.engine.ops.products import FloatMatMul
from quantkit.engine.ops.window import Window
from quantkit.engine.plan import (
    NEEDS_NHWC,
    NEEDS_ORIGINAL,
    TAKES_EITHER,
    Choices,
    Kernel,
    Layouts,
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
        return FloatConvolution(weights, _bias(site, len(weights)), window, attribute(node, "group", 1))

    return _step(site, site.source.remember((node, window), build), NEEDS_NHWC, [x])


def transposed_convolution(site: FloatNode) -> list[Step]:
    """Where each pixel makes a block of its own, that is a 1x1 convolution and a DepthToSpace."""
    x, y, (_, channels, *kernel) = site.tensor(), site.output, _weight_shape(site)
    window = window_of(site.node, tuple(kernel), x.shape)
    in_blocks = window == Window(window.kernel, window.kernel) and attribute(site.node, "group", 1) == 1
    supported(
        in_blocks and len(kernel) == 2 and prod(y.shape[2:]) == prod((*x.shape[2:], *kernel)), "Its taps overlap."
    )

    def build() -> FloatConvolution:
        weights = np.asarray(site.constant(1)).transpose(2, 3, 1, 0).reshape(channels * prod(kernel), -1, 1, 1)
        return FloatConvolution(weights, np.tile(_bias(site, channels), prod(kernel)), Window((1, 1)))

    supported(x.dtype == "float32", "It is not in float32.")
    layer, (batch, _, *image) = site.source.remember((site.node, window), build), x.shape
    blocks = Tensor(site.step.name, (batch, channels * prod(kernel), *image), "float32")
    steps = [Step(site.step.name, Operation.of(layer), (x,), (blocks,))]
    split, joined = (partial(View.reshaped, shape=shape) for shape in ((batch, *kernel, channels, *image), y.shape))
    Views(steps).rearranged(
        site.step.name, blocks, [split, partial(View.transposed, order=(0, 3, 4, 1, 5, 2)), joined], y
    )
    return steps


def matrix_product(site: FloatNode) -> list[Step]:
    """A Gemm or MatMul with weights is a 1x1 convolution."""
    x, y, node = site.tensor(), site.output, site.node
    if is_op(node, "MatMul") and node.inputs[1] not in site.source.constants:
        return _product(site, x, site.tensor(1))
    plain = attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1 and not attribute(node, "transA")
    supported(plain and len(_weight_shape(site)) == 2 and len(x.shape) > 1, "It is no plain layer.")

    def build() -> FloatConvolution:
        weights = np.asarray(site.constant(1))
        weights = weights if attribute(node, "transB") else weights.T
        return FloatConvolution(weights[..., None, None], _bias(site, len(weights)), Window((1, 1)))

    shapes = tuple((prod(own.shape[:-1]), 1, 1, own.shape[-1]) for own in (x, y))
    return _step(site, site.source.remember((node, FloatConvolution), build), NEEDS_ORIGINAL, [x], shapes)


def _product(site: FloatNode, left: Tensor, right: Tensor) -> list[Step]:
    operator, shapes = FloatMatMul(), stacked(left.shape, right.shape)
    return _step(site, operator, NEEDS_ORIGINAL, [left, right], (*shapes, operator.output_shape(*shapes)))


def concat(site: FloatNode) -> list[Step]:
    return [_joining(site, site.operands, attribute(site.node, "axis"), site.output)]


def pad(site: FloatNode) -> list[Step]:
    """A constant Pad is a Concat for each axis."""
    x, steps, rank = site.tensor(), [], len(site.tensor().shape)
    given, fill, axes = map(site.constant, (1, 2, 3))
    widths = np.reshape(attribute(site.node, "pads") if given is None else given, (2, -1))
    supported(attribute(site.node, "mode", "constant") == "constant" and widths.min() >= 0 < widths.max(), "It crops.")
    value = attribute(site.node, "value", 0.0) if fill is None else fill.item()
    for axis, own in zip(range(rank) if axes is None else axes % rank, widths.T.tolist(), strict=True):
        if any(own):
            shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in (*own, x.shape[axis] + sum(own))]
            y = site.output if shapes[2] == site.output.shape else Tensor(site.step.name, shapes[2], x.dtype)
            before, after = (np.full(shape, value, np.float32) for shape in shapes[:2])
            steps.append(_joining(site, [before, x, after], axis, y))
            x = y
    return steps


def _joining(site: FloatNode, operands: list[Operand], axis: int, y: Tensor) -> Step:
    parts, rank = [part for part in operands if prod(part.shape)], len(y.shape)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    supported(y.dtype == "float32", "It is not in float32.")

    def build(layouts: Layouts) -> Kernel:
        order = layouts[0].order(rank)
        rows = prod(y.shape[own] for own in order[: order.index(axis % rank)])
        given = (None if isinstance(part, Tensor) else part.transpose(order).reshape(rows, -1) for part in parts)
        return Kernel(FloatConcat(tuple(given)), tuple(_pixel((rows, prod(x.shape) // rows)) for x in (*tensors, y)))

    return Step(site.step.name, Operation(TAKES_EITHER, build), tuple(tensors), (y,))


def _pixel(shape: Shape) -> Shape:
    return shape[0], 1, 1, shape[1]


def _weight_shape(site: FloatNode) -> Shape:
    """Operators are shared among plans, so their weights may not follow from the input's shape."""
    given = [value for index in (1, 2) if (value := optional_input(site.node, index)) is not None]
    supported(all(value in site.source.constants for value in given), "Its weights are computed.")
    return site.source.constants.shape(required_input(site.node, 1))


def _bias(site: FloatNode, channels: int) -> Array:
    bias = np.zeros(1) if (given := site.constant(2)) is None else given
    supported(bias.size == prod(bias.shape[-1:]) in (1, channels), "Its bias is not one value for each channel.")
    return np.broadcast_to(bias.ravel(), channels)


def _step(
    site: FloatNode, operator: Operator, choices: Choices, inputs: list[Tensor], shapes: tuple[Shape, ...] | None = None
) -> list[Step]:
    supported(operator.types == tuple(x.dtype for x in (*inputs, site.output)), "It is not in float32.")
    kernel = Kernel(operator, shapes)
    return [Step(site.step.name, Operation(choices, lambda _: kernel), tuple(inputs), (site.output,))]
