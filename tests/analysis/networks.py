"""A chain of convolutions in float, and the same chain as a plain min-max quantizer would write it."""

from dataclasses import dataclass, field, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

CHANNELS, SIZE = 8, 6
DATA = np.random.default_rng(1).normal(size=(12, CHANNELS, SIZE, SIZE)).astype(np.float32)
ACTIVATIONS = {"Relu": lambda x: np.maximum(x, 0), "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1), None: np.copy}


@dataclass(frozen=True)
class Layer:
    """A 1x1 convolution whose tensors are `name.out` and, after its activation, `name.act`."""

    name: str
    weights: np.ndarray
    bias: np.ndarray
    activation: str | None

    @property
    def result(self):
        return f"{self.name}.{'act' if self.activation else 'out'}"

    def linear(self, x):
        return np.einsum("oi,nihw->nohw", self.weights, x) + self.bias[:, None, None]


def chain(activations=("Relu", "Relu", None, "Relu", None), names=None, gain=1.0):
    rng = np.random.default_rng(0)
    return [
        Layer(name, gain * np.linalg.qr(rng.normal(size=(CHANNELS, CHANNELS)))[0], rng.uniform(0, 0.5, CHANNELS), kind)
        for name, kind in zip(names or [f"conv{i}" for i in range(len(activations))], activations, strict=True)
    ]


def equalized(layers, factors):
    """The same function, with the result of each layer in `factors` multiplied by channel."""
    layers = list(layers)
    for index, factor in factors.items():
        first, second = layers[index : index + 2]
        layers[index] = replace(first, weights=first.weights * factor[:, None], bias=first.bias * factor)
        layers[index + 1] = replace(second, weights=second.weights / factor)
    return layers


@dataclass
class _Builder:
    nodes: list = field(default_factory=list)
    constants: list = field(default_factory=list)

    def constant(self, name, value, dtype=np.float32):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, op_type, inputs, output, name=None):
        self.nodes.append(helper.make_node(op_type, inputs, [output], name or f"{output}/{op_type}"))
        return output

    def encoding(self, name, values):
        """The scale, and the names of it and the zero point, for uint8 levels that span these values."""
        low, high = min(values.min(), 0), max(values.max(), 0)
        scale = (high - low) / 255
        return scale, [self.constant(f"{name}.scale", scale), self.constant(f"{name}.zero", round(-low / scale), "u1")]

    def weights(self, layer):
        scale, encoding = self.encoding(f"{layer.name}.w", layer.weights)
        levels = np.clip(np.rint(layer.weights / scale) + round(-layer.weights.min() / scale), 0, 255)
        return scale, [self.constant(f"{layer.name}.w", levels[:, :, None, None], "u1"), *encoding]

    def pair(self, name, values, output=None):
        scale, encoding = self.encoding(output or name, values)
        levels = self.op("QuantizeLinear", [name, *encoding], f"{name}.q")
        return scale, self.op("DequantizeLinear", [levels, *encoding], output or f"{name}.dq")

    def model(self, output):
        shape = ["N", CHANNELS, SIZE, SIZE]
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("x", output))
        graph = helper.make_graph(self.nodes, "chain", [x], [y], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def float_model(layers):
    builder, x = _Builder(), "x"
    for layer in layers:
        weights = builder.constant(f"{layer.name}.w", layer.weights[:, :, None, None])
        x = builder.op(
            "Conv", [x, weights, builder.constant(f"{layer.name}.b", layer.bias)], f"{layer.name}.out", layer.name
        )
        x = builder.op(layer.activation, [x], layer.result) if layer.activation else x
    return builder.model(x)


def qdq_model(layers):
    """HardSwish has a quantizer in front, which leaves out the values that it would turn into zero."""
    builder, values = _Builder(), DATA
    scale, x = builder.pair("x", values)
    for layer in layers:
        weight_scale, stored = builder.weights(layer)
        bias = builder.constant(f"{layer.name}.b", np.rint(layer.bias / scale / weight_scale), np.int32)
        bias_inputs = [bias, builder.constant(f"{bias}.scale", scale * weight_scale)]
        inputs = [builder.op("DequantizeLinear", names, f"{names[0]}.dq") for names in (stored, bias_inputs)]
        is_last = layer is layers[-1]
        x = builder.op("Conv", [x, *inputs], "unrounded" if is_last else f"{layer.name}.out", layer.name)
        values = layer.linear(values)
        if layer.activation == "HardSwish":
            _, x = builder.pair(x, np.maximum(values, -3))
        x = builder.op(layer.activation, [x], layer.result) if layer.activation else x
        values = ACTIVATIONS[layer.activation](values)
        scale, x = builder.pair(x, values, layer.result if is_last else None)
    return builder.model(x)


def operator_model(layers):
    """As ONNX Runtime writes it: no Relu, and levels named after the convolution's output."""
    builder, values = _Builder(), DATA
    scale, encoding = builder.encoding("x", values)
    x = builder.op("QuantizeLinear", ["x", *encoding], "x_quantized")
    for layer in layers:
        weight_scale, stored = builder.weights(layer)
        bias = builder.constant(f"{layer.name}.b", np.rint(layer.bias / scale / weight_scale), np.int32)
        values, inputs = ACTIVATIONS[layer.activation](layer.linear(values)), [x, *encoding, *stored]
        scale, encoding = builder.encoding(layer.result, values)
        x = builder.op("QLinearConv", [*inputs, *encoding, bias], f"{layer.name}.out_quantized", f"{layer.name}_quant")
    return builder.model(builder.op("DequantizeLinear", [x, *encoding], layers[-1].result))


def spoiled(model, name, factor):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), name))
    return model
