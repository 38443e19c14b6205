"""Runs a connected group of float nodes on the engine's own float32 operators, if it has one for each of them.

That spares the layers that a quantizer left in float a session and two changes of layout. A group that has any other
node, or that starts or ends the model, stays whole in ONNX Runtime.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.look_ups import can_be_channel, channel_choices, varying_axes
from quantkit.engine.lowering.output_quantizers import affine_of, clamp_of
from quantkit.engine.lowering.source import Source
from quantkit.engine.lowering.windows import window_of
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.conversion import Dequantize, Quantize
from quantkit.engine.ops.floats import FloatBinary, FloatConvolution, FloatMean, FloatUnary
from quantkit.engine.ops.operator import Operator, UnsupportedError, supported
from quantkit.engine.plan import (
    NEEDS_NHWC,
    TAKES_EITHER,
    Choices,
    ExecutionPlan,
    FloatNodes,
    Kernel,
    Operation,
    Step,
    Tensor,
    four_axes,
)
from quantkit.graph.edit import attribute, is_op, optional_input, required_input
from quantkit.numerics.affine import Array

_Native = tuple[Operator, Choices]


def with_native_floats(plan: ExecutionPlan, source: Source) -> ExecutionPlan:
    """The plan, which has a step for each float node, with those of suitable groups replaced."""
    if not source.has_integer_work or source.options.memory == "low":
        return plan
    ends = {*plan.inputs.values(), *(tensor for tensor in plan.outputs.values() if tensor.has_two_layouts)}
    replaced: dict[Step, Step] = {}
    for region in _regions(plan.steps):
        if all(ends.isdisjoint((*step.inputs, *step.outputs)) for step in region):
            with suppress(UnsupportedError):
                replaced |= {step: _native_step(step, source) for step in region}
    return replace(plan, steps=[replaced.get(step, step) for step in plan.steps])


def _regions(steps: list[Step]) -> list[list[Step]]:
    """The float steps, in groups that hand tensors to each other."""
    regions: dict[Tensor, list[Step]] = {}
    for step in (step for step in steps if isinstance(step.action, FloatNodes)):
        met = {id(regions[tensor]): regions[tensor] for tensor in step.inputs if tensor in regions}
        largest, *others = sorted([[step], *met.values()], key=len, reverse=True)
        joining = [member for other in others for member in other]
        largest += joining
        regions |= {tensor: largest for member in (step, *joining) for tensor in member.outputs}
    return list({id(region): region for region in regions.values()}.values())


def _native_step(step: Step, source: Source) -> Step:
    assert isinstance(step.action, FloatNodes)
    ((node, reason),), reads = step.action.reasons.items(), step.action.reads
    tensors = (*step.inputs, *step.outputs)
    supported(all(t.known_shape and all(t.known_shape) and len(t.shape) <= 4 for t in tensors), "A shape is unfit.")
    supported(not node.domain and node.op_type in _OPERATORS and not step.action.constants, "There is no operator.")
    y = step.outputs[0]
    inputs = [reads[value.name] for value in node.inputs if value is not None and value.name in reads]
    # A gate comes second.
    inputs.sort(key=lambda tensor: tensor.shape != y.shape)
    supported(len(step.outputs) == 1 and (len(inputs) == 1 or is_op(node, "Add", "Mul")), "It has too many tensors.")
    supported(is_op(node, "Add", "Mul", "Sub") or node.inputs[0] not in source.constants, "Its data is constant.")
    operator, choices = _OPERATORS[node.op_type](source, node, inputs)
    ((layout, _), *_) = choices
    shapes = [four_axes(layout.shape(tensor.shape)) for tensor in (*inputs, y)]
    fits = operator.output_shape(*shapes[:-1]) == shapes[-1] and operator.types == tuple(t.dtype for t in (*inputs, y))
    supported(fits and len({len(tensor.shape) for tensor in inputs}) == 1, "The operator does not fit its tensors.")
    action = Operation(choices, lambda _: Kernel(operator, float_node=(node, reason)))
    return Step(step.name, action, tuple(inputs), step.outputs)


def _constant(source: Source, value: ir.Value | None) -> Array:
    array = source.constants.array(value)
    if array is None or array.dtype != np.float32:
        raise UnsupportedError("It needs a float32 constant.")
    return array


def _convolution(source: Source, node: ir.Node, inputs: list[Tensor]) -> _Native:
    window = window_of(node, source.constants.shape(required_input(node, 1))[2:], inputs[0].shape)

    def build() -> FloatConvolution:
        weights, given = _constant(source, node.inputs[1]), optional_input(node, 2)
        bias = np.zeros(len(weights)) if given is None else _constant(source, given)
        return FloatConvolution(
            weights.reshape(*weights.shape[:2], *window.kernel), bias, window, attribute(node, "group", 1)
        )

    return source.remember((node, window), build), NEEDS_NHWC


def _arithmetic(source: Source, node: ir.Node, inputs: list[Tensor]) -> _Native:
    if len(inputs) == 2:
        return FloatBinary(is_op(node, "Mul")), TAKES_EITHER if inputs[0].shape == inputs[1].shape else NEEDS_NHWC
    constant_first = node.inputs[0] in source.constants
    term, shape = _constant(source, node.inputs[0 if constant_first else 1]), inputs[0].shape
    axes = varying_axes(term.shape, shape)
    supported(term.ndim <= len(shape) and can_be_channel(axes, len(shape)), "Its constant is not one a channel.")
    subtracts = is_op(node, "Sub")
    values = tuple((-term if subtracts and not constant_first else term).ravel().tolist())
    unary = (
        FloatUnary(values)
        if is_op(node, "Mul")
        else FloatUnary((-1.0 if subtracts and constant_first else 1.0,), values)
    )
    return unary, channel_choices(min(axes, default=None))


def _activation(source: Source, node: ir.Node, inputs: list[Tensor]) -> _Native:
    if is_op(node, "Sigmoid"):
        return FloatUnary(logistic=True), TAKES_EITHER
    if is_op(node, "HardSwish"):
        return FloatUnary((1 / 6,), (0.5,), Clamp(0, 1), gated=True), TAKES_EITHER
    if is_op(node, "HardSigmoid"):
        return FloatUnary((attribute(node, "alpha", 0.2),), (attribute(node, "beta", 0.5),), Clamp(0, 1)), TAKES_EITHER
    clamp = clamp_of(node, source.constants)
    if clamp is None:
        raise UnsupportedError("Its bounds are computed at run time.")
    return FloatUnary(clamp=clamp), TAKES_EITHER


def _mean(source: Source, node: ir.Node, inputs: list[Tensor]) -> _Native:
    if is_op(node, "ReduceMean"):
        axes, rank = source.constants.array(optional_input(node, 1)), len(inputs[0].shape)
        axes = np.array(attribute(node, "axes", ())) if axes is None else axes
        supported(sorted((axes % rank).tolist()) == list(range(2, rank)) != [], "It is no mean over an image.")
    return FloatMean(), NEEDS_NHWC


def _quantizer(source: Source, node: ir.Node, inputs: list[Tensor]) -> _Native:
    quantizes = is_op(node, "QuantizeLinear")
    affine = affine_of(node, source.constants, None if quantizes else inputs[0].dtype)
    if affine is None:
        raise UnsupportedError("It has several scales.")
    return Quantize(affine, rounding=source.rounding) if quantizes else Dequantize(affine), TAKES_EITHER


_OPERATORS: dict[str, Callable[[Source, ir.Node, list[Tensor]], _Native]] = {
    "Conv": _convolution,
    **dict.fromkeys(("Add", "Mul", "Sub"), _arithmetic),
    **dict.fromkeys(("Clip", "HardSigmoid", "HardSwish", "Relu", "Sigmoid"), _activation),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _mean),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantizer),
}
