"""Vector-Jacobian products: how each kind of node passes a gradient from its outputs back to its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import attribute, constant, is_float, is_op, name_of, required_input
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.patterns import integers
from quantkit.graph.session import Session
from quantkit.graph.traits import Gradient, traits_of
from quantkit.graph.windows import Window
from quantkit.numerics.affine import Array


@dataclass(frozen=True)
class Trace:
    """One forward pass: every tensor's value, and the source of randomness for what cannot be differentiated."""

    tensors: Mapping[str, Array]
    random: np.random.Generator
    # The share of a slope that is taken from the mean slope, so that none is quite zero.
    leak: float = 0.0

    def __getitem__(self, value: ir.Value | None) -> Array:
        assert value is not None
        array = constant(value)
        return self.tensors[name_of(value)] if array is None else array

    def noise_like(self, value: ir.Value) -> Array:
        """Noise of unit variance, in the value's shape."""
        return np.asarray(self.random.standard_normal(self[value].shape, np.float32))


Gradients = list[tuple[ir.Value | None, Array]]
Arrived = Mapping[ir.Value, Array]
# Takes the forward pass and the gradients that have arrived at a node's outputs, and returns those of its inputs.
Vjp = Callable[[Trace, Arrived], Gradients]


def vjp_of(node: ir.Node) -> Vjp:
    """The node's vector-Jacobian product, which threads may share."""
    rule = traits_of(node).gradient
    if is_op(node, "MatMul") and is_float(node.outputs[0]) and why_not_a_layer(node):
        return _product(node)
    odd = (
        why_not_a_layer(node)
        if rule is Gradient.LAYER
        else rule in (Gradient.MOVE, Gradient.SLOPE) and constant(node.inputs[0]) is not None
    )
    return (_RULES[rule] if is_float(node.outputs[0]) and not odd else _unknown)(node)


def _layer(node: ir.Node) -> Vjp:
    layer = Layer(node)
    by_tap = np.ascontiguousarray(np.moveaxis(layer.weights, 3, 0))

    def multiply(gradient: Array, weights: Array) -> Array:
        if layer.is_depthwise:
            return np.asarray(gradient * weights.ravel())
        by_group = gradient.reshape(-1, *weights.shape[:2]).swapaxes(0, 1)
        return np.asarray(by_group @ weights).swapaxes(0, 1).reshape(*gradient.shape[:-1], -1)

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x, gradient = layer.channel_first(trace[layer.input]), layer.channel_first(arrived[node.outputs[0]])
        window = layer.window(x.shape, gradient.shape)
        # Channels go last, where they make long rows however small the image is.
        gradient = np.ascontiguousarray(np.moveaxis(gradient, 1, -1))
        total = np.zeros(np.moveaxis(x, 1, -1).shape, np.float32)
        for tap, outputs, inputs in window.regions():
            total[:, *inputs] += multiply(gradient[:, *outputs], by_tap[tap])
        return [(layer.input, np.ascontiguousarray(np.moveaxis(total, -1, 1)).reshape(trace[layer.input].shape))]

    return vjp


def _pool(node: ir.Node) -> Vjp:
    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x, y = trace[node.inputs[0]], trace[node.outputs[0]]
        total = np.zeros(x.shape, np.float32)
        if y[0, 0].size == 1 and "Average" in node.op_type:
            return [(node.inputs[0], total + arrived[node.outputs[0]] / x[0, 0].size)]
        regions = list(Window.of(node, x.shape[2:], y.shape[2:]).regions())
        # Of equal maxima only one gets the gradient. A pool of a pool has many, as in YOLO's spatial pyramid.
        unclaimed = np.ones(y.shape, bool)
        for _, outputs, inputs in regions:
            share: Array | float = 1 / len(regions)
            if "Max" in node.op_type:
                share = (x[:, :, *inputs] == y[:, :, *outputs]) & unclaimed[:, :, *outputs]
                unclaimed[:, :, *outputs] &= ~share
            total[:, :, *inputs] += arrived[node.outputs[0]][:, :, *outputs] * share
        return [(node.inputs[0], total)]

    return vjp


def _unary(node: ir.Node) -> Vjp:
    source, result = required_input(node), node.outputs[0]
    session = Session.of_nodes([node], [name_of(result)], optimize=False)

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x = trace[source]
        step = np.float32(max(float(x.max()), -float(x.min()), 1e-20) / 2048)
        (shifted,) = session.run({**trace.tensors, name_of(source): np.asarray(x + step)}).values()
        slope = np.asarray(shifted)
        slope -= trace[result]
        mean = slope.mean()
        slope *= 1 - trace.leak
        slope += trace.leak * mean
        slope *= arrived[node.outputs[0]]
        slope /= step
        return [(source, slope)]

    return vjp


def _binary(node: ir.Node) -> Vjp:
    slopes: dict[str, Callable[[Array, Array, int], Array | float]] = {
        "Add": lambda a, b, side: 1.0,
        "Sub": lambda a, b, side: -1.0 if side else 1.0,
        "Mul": lambda a, b, side: a if side else b,
        "Div": lambda a, b, side: -a / (b * b) if side else 1 / b,
        "Pow": lambda a, b, side: 0.0 if side else b * a ** (b - np.float32(1)),
        "PRelu": lambda a, b, side: np.minimum(a, 0) if side else np.where(a > 0, 1, b),
    }

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        a, b = (trace[value] for value in node.inputs)
        return [
            (value, _sum_to(arrived[node.outputs[0]] * slopes[node.op_type](a, b, side), trace[value].shape))
            for side, value in enumerate(node.inputs)
            if constant(value) is None
        ]

    return vjp


def _sum_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(axes)).reshape(shape) if axes else np.reshape(gradient, shape)


def _product(node: ir.Node) -> Vjp:
    """A MatMul of two activations, as in attention."""
    unknown = _unknown(node)

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        (a, b), gradient = (trace[value] for value in node.inputs), arrived[node.outputs[0]]
        if min(a.ndim, b.ndim) < 2:
            return unknown(trace, arrived)
        sides = _sum_to(gradient @ b.swapaxes(-1, -2), a.shape), _sum_to(a.swapaxes(-1, -2) @ gradient, b.shape)
        return list(zip(node.inputs, sides, strict=True))

    return vjp


def _norm(node: ir.Node) -> Vjp:
    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x, gain, first = trace[node.inputs[0]], trace[node.inputs[1]], attribute(node, "axis", -1)
        if is_op(node, "InstanceNormalization"):
            gain, first = gain.reshape(-1, *(1,) * (x.ndim - 2)), 2
        mean = partial(np.mean, axis=tuple(range(first % x.ndim, x.ndim)), keepdims=True)
        centred, gradient = x - mean(x), arrived[node.outputs[0]] * gain
        variance = mean(np.square(centred)) + np.float32(attribute(node, "epsilon", 1e-5))
        along = centred * (mean(gradient * centred) / variance)
        return [(node.inputs[0], (gradient - mean(gradient) - along) / np.sqrt(variance))]

    return vjp


def _sum(node: ir.Node) -> Vjp:
    axes = integers(node, 1, "axes")

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x, gradient = trace[node.inputs[0]], arrived[node.outputs[0]]
        if gradient.ndim < x.ndim and axes:
            gradient = np.expand_dims(gradient, axes)
        share = gradient.size / max(x.size, 1) if is_op(node, "ReduceMean") else 1
        return [(node.inputs[0], np.broadcast_to(gradient * np.float32(share), x.shape))]

    return _unknown(node) if axes is None else vjp


def _concat(node: ir.Node) -> Vjp:
    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        axis = attribute(node, "axis")
        ends = np.cumsum([trace[value].shape[axis] for value in node.inputs])
        return list(zip(node.inputs, np.split(arrived[node.outputs[0]], ends[:-1], axis), strict=True))

    return vjp


def _softmax(node: ir.Node) -> Vjp:
    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        y, gradient = trace[node.outputs[0]], arrived[node.outputs[0]]
        exact = y * (gradient - (y * gradient).sum(attribute(node, "axis", -1), keepdims=True))
        return [(node.inputs[0], exact + trace.leak * np.abs(exact).mean() * trace.noise_like(node.outputs[0]))]

    return vjp


def _resize(node: ir.Node) -> Vjp:
    """Interpolation is taken as a copy of the nearest value, which spreads a gradient almost alike."""

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        gradient = arrived[node.outputs[0]]
        for axis, size in enumerate(trace[node.inputs[0]].shape):
            if size != gradient.shape[axis]:
                thinning = min(1, gradient.shape[axis] / size) ** 0.5
                gradient = np.add.reduceat(gradient, np.arange(size) * gradient.shape[axis] // size, axis) * np.float32(
                    thinning
                )
        return [(node.inputs[0], gradient)]

    return vjp


def _move(node: ir.Node) -> Vjp:
    """Running the node on the numbers of the elements shows where each one went."""
    source = required_input(node)
    session = Session.of_nodes([node], list(map(name_of, node.outputs)), optimize=False)

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        x = trace[source]
        numbers = np.arange(1, x.size + 1, dtype=x.dtype).reshape(x.shape)
        moved = session.run({**trace.tensors, name_of(source): numbers})
        origins = np.concatenate([moved[name_of(value)].ravel() for value in arrived]).clip(0, x.size).astype(np.int64)
        total = np.bincount(origins, np.concatenate([gradient.ravel() for gradient in arrived.values()]), x.size + 1)
        return [(source, total[1:].astype(np.float32).reshape(x.shape))]

    return vjp


def _unknown(node: ir.Node) -> Vjp:
    """Assume that an error keeps its size relative to the signal, and loses its pattern."""

    def vjp(trace: Trace, arrived: Arrived) -> Gradients:
        energy = sum(np.square(gradient).sum() * trace[value].var() for value, gradient in arrived.items())
        inputs = {value: trace[value] for value in variables(node) if is_float(value) and value.shape is not None}
        spreads = {value: x.size * x.var() for value, x in inputs.items() if x.size}
        return [
            (v, trace.noise_like(v) * np.float32(np.sqrt(energy / spread))) for v, spread in spreads.items() if spread
        ]

    return vjp


_RULES: dict[Gradient, Callable[[ir.Node], Vjp]] = {
    Gradient.BINARY: _binary,
    Gradient.CONCAT: _concat,
    Gradient.LAYER: _layer,
    Gradient.MOVE: _move,
    Gradient.NORM: _norm,
    Gradient.SUM: _sum,
    Gradient.POOL: _pool,
    Gradient.RESIZE: _resize,
    Gradient.SLOPE: _unary,
    Gradient.SOFTMAX: _softmax,
    Gradient.UNKNOWN: _unknown,
}
