"""Trains the sample model on the UCI digits and writes it, with its data, beside this script.

Needs numpy, onnx and scikit-learn, which bundles the digits.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
EPOCHS, BATCH, LEARNING_RATE = 30, 32, 0.01
CALIBRATION_SAMPLES, EVALUATION_SAMPLES = 128, 500
EPSILON = 1e-5

rng = np.random.default_rng(0)


class Parameter:
    """Values that Adam trains."""

    def __init__(self, values):
        self.values = values.astype(np.float32)
        self.mean, self.square, self.steps = 0.0, 0.0, 0

    def descend(self, gradient, rate):
        self.steps += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.999 * self.square + 0.001 * gradient**2
        mean, square = self.mean / (1 - 0.9**self.steps), self.square / (1 - 0.999**self.steps)
        self.values -= rate * (mean / (np.sqrt(square) + 1e-8) + 0.05 * self.values)


class Graph:
    """Collects ONNX nodes. Each node's output has the node's name."""

    def __init__(self):
        self.nodes, self.initializers = [], []

    def add(self, op_type, name, inputs, constants=None, **attributes):
        for role, values in (constants or {}).items():
            self.initializers.append(numpy_helper.from_array(np.array(values, np.float32), f"{name}.{role}"))
            inputs = [*inputs, f"{name}.{role}"]
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name


# Layers work on [N, H, W, C]. `backward` takes the gradient of the output, trains, and returns that of the input.


class Conv:
    def __init__(self, name, inputs, outputs, kernel=1, stride=1, depthwise=False):
        self.name, self.kernel, self.stride, self.depthwise = name, kernel, stride, depthwise
        fan_in = 1 if depthwise else inputs
        self.weights = Parameter(rng.normal(0, (kernel**2 * fan_in) ** -0.5, (kernel, kernel, fan_in, outputs)))

    def taps(self, padded):
        """Each kernel position, with the view of the input that it multiplies."""
        extent = padded.shape[1] - self.kernel + 1
        for row, column in np.ndindex(self.kernel, self.kernel):
            yield (row, column), padded[:, row : row + extent : self.stride, column : column + extent : self.stride]

    def forward(self, x):
        pad = self.kernel // 2
        self.padded = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        multiply = np.multiply if self.depthwise else np.matmul
        return sum(multiply(view, self.weights.values[tap]) for tap, view in self.taps(self.padded))

    def backward(self, dy, rate):
        weights, pad = self.weights.values, self.kernel // 2
        dx, dw = np.zeros_like(self.padded), np.zeros_like(weights)
        for (tap, view), (_, dx_view) in zip(self.taps(self.padded), self.taps(dx), strict=True):
            dw[tap] = (view * dy).sum((0, 1, 2)) if self.depthwise else np.tensordot(view, dy, [(0, 1, 2)] * 2)
            dx_view += dy * weights[tap] if self.depthwise else dy @ weights[tap].T
        self.weights.descend(dw, rate)
        return dx[:, pad:-pad, pad:-pad] if pad else dx

    def export(self, graph, x):
        weights = self.weights.values.transpose(3, 2, 0, 1)
        window = {"kernel_shape": [self.kernel] * 2, "strides": [self.stride] * 2, "pads": [self.kernel // 2] * 4}
        group = len(weights) if self.depthwise else 1
        return graph.add("Conv", self.name, [x], {"weight": weights}, group=group, **window)


class BatchNorm:
    """Keeps the statistics of its last batch, so a pass over the whole training set comes before the export."""

    def __init__(self, name, channels):
        self.name, self.gain, self.shift = name, Parameter(np.ones(channels)), Parameter(np.zeros(channels))

    def forward(self, x):
        self.mean, self.variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        self.unit = (x - self.mean) / np.sqrt(self.variance + EPSILON)
        return self.unit * self.gain.values + self.shift.values

    def backward(self, dy, rate):
        d_gain, d_shift = (dy * self.unit).sum((0, 1, 2)), dy.sum((0, 1, 2))
        centred = dy - (d_shift + self.unit * d_gain) / dy[..., 0].size
        dx = centred * self.gain.values / np.sqrt(self.variance + EPSILON)
        self.gain.descend(d_gain, rate)
        self.shift.descend(d_shift, rate)
        return dx

    def export(self, graph, x):
        constants = {"gain": self.gain.values, "shift": self.shift.values, "mean": self.mean, "var": self.variance}
        return graph.add("BatchNormalization", self.name, [x], constants, epsilon=EPSILON)


class Relu6:
    def __init__(self, name):
        self.name = name

    def forward(self, x):
        self.passes = (x > 0) & (x < 6)
        return x.clip(0, 6)

    def backward(self, dy, rate):
        return dy * self.passes

    def export(self, graph, x):
        return graph.add("Clip", self.name, [x], {"min": 0, "max": 6})


class Classifier:
    """A global average pool and a fully connected layer."""

    def __init__(self, channels, classes):
        self.weights, self.bias = Parameter(rng.normal(0, 0.1, (classes, channels))), Parameter(np.zeros(classes))

    def forward(self, x):
        self.shape, self.pooled = x.shape, x.mean((1, 2))
        return self.pooled @ self.weights.values.T + self.bias.values

    def backward(self, dy, rate):
        d_pooled = dy @ self.weights.values / (self.shape[1] * self.shape[2])
        self.weights.descend(dy.T @ self.pooled, rate)
        self.bias.descend(dy.sum(0), rate)
        return np.broadcast_to(d_pooled[:, None, None], self.shape)

    def export(self, graph, x):
        flat = graph.add("Flatten", "flatten", [graph.add("GlobalAveragePool", "pool", [x])])
        return graph.add("Gemm", "logits", [flat], {"weight": self.weights.values, "bias": self.bias.values}, transB=1)


class Block:
    """Layers in a row. With a `residual` name, the input is added to their output."""

    def __init__(self, *layers, residual=None):
        self.layers, self.residual = layers, residual

    def forward(self, x):
        y = x
        for layer in self.layers:
            y = layer.forward(y)
        return x + y if self.residual else y

    def backward(self, dy, rate):
        dx = dy
        for layer in reversed(self.layers):
            dx = layer.backward(dx, rate)
        return dx + dy if self.residual else dx

    def export(self, graph, x):
        y = x
        for layer in self.layers:
            y = layer.export(graph, y)
        return graph.add("Add", self.residual, [x, y]) if self.residual else y


def unit(name, inputs, outputs, *, linear=False, **window):
    activation = [] if linear else [Relu6(f"{name}_relu6")]
    return Block(Conv(name, inputs, outputs, **window), BatchNorm(f"{name}_bn", outputs), *activation)


def build_network():
    return Block(
        unit("stem", 1, 16, kernel=3),
        Block(
            unit("expand", 16, 48),
            unit("depthwise", 48, 48, kernel=3, depthwise=True),
            unit("project", 48, 16, linear=True),
            residual="residual",
        ),
        unit("reduce", 16, 32, kernel=3, stride=2),
        unit("head", 32, 64),
        Classifier(64, 10),
    )


def train(network, images, labels):
    for epoch in range(EPOCHS):
        rate = LEARNING_RATE * (1 - epoch / EPOCHS)
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            logits = network.forward(images[batch])
            odds = np.exp(logits - logits.max(1, keepdims=True))
            errors = odds / odds.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[labels[batch]]
            network.backward(errors / len(batch), rate)
    network.forward(images)


def to_onnx(network):
    graph = Graph()
    output = network.export(graph, "image")
    inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])]
    outputs = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", 10])]
    body = helper.make_graph(graph.nodes, "digits", inputs, outputs, graph.initializers)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main():
    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)
    evaluation, training = np.split(rng.permutation(len(images)), [EVALUATION_SAMPLES])
    network = build_network()
    train(network, images[training, :, :, None], digits.target[training])
    onnx.save(to_onnx(network), HERE / "digits.onnx")
    np.save(HERE / "digits-calibration.npy", images[training[:CALIBRATION_SAMPLES], None])
    np.save(HERE / "digits-evaluation.npy", images[evaluation, None])
    np.savetxt(HERE / "digits-labels.txt", digits.target[evaluation], fmt="%d")


if __name__ == "__main__":
    main()
