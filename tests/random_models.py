"""Seeded random CNNs, small and valid, in the many spellings that exporters use."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class RandomModel:
    """A model with the input `x` and the output `y`."""

    proto: onnx.ModelProto
    shape: tuple

    def samples(self, count, seed=0):
        """Inputs for `count` calls."""
        return list(np.random.default_rng(seed).standard_normal((count, *self.shape), np.float32))


@dataclass(frozen=True)
class _Map:
    name: str
    channels: int
    size: tuple


class _Network:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(9, 11, 13, 14, 17, 18, 21)
        self.nodes, self.initializers = [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, values, dtype=np.float32):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def normal(self, *shape, spread=0.3):
        return self.constant(self.rng.normal(0, spread, shape))

    def factors(self, *shape):
        return self.constant(self.rng.uniform(0.6, 1.5, shape) * self.rng.choice([1, 1, 1, -1], shape))

    def op(self, op_type, *inputs, **attributes):
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def op_with_list(self, op_type, x, since, name, numbers, **attributes):
        """An op whose list of integers is an attribute before opset `since`, and an input from then on."""
        if self.opset < since:
            return self.op(op_type, x, **{name: numbers}, **attributes)
        return self.op(op_type, x, self.constant(numbers, np.int64), **attributes)

    def either_order(self, op_type, a, b):
        return self.op(op_type, *self.pick((a, b), (b, a)))

    def clip(self, x, low, high):
        if self.pick(True, False, False):
            return self.op("Min", self.op("Max", x, low), high)
        return self.op("Clip", x, min=low, max=high) if self.opset < 11 else self.op("Clip", x, low, high)

    def sixth(self, x):
        return self.op("Div", x, 6.0) if self.pick(True, False) else self.either_order("Mul", x, 1 / 6)

    def hard_sigmoid(self, x):
        if self.pick(True, False):
            return self.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        return self.sixth(self.clip(self.either_order("Add", x, 3.0), 0.0, 6.0))

    def activation(self, x):
        match self.pick("relu", "relu", "relu6", "hard swish", "spelled hard swish", "silu", "leaky", "none"):
            case "relu":
                return self.op("Relu", x)
            case "relu6":
                return self.clip(x, 0.0, 6.0)
            case "hard swish":
                return (
                    self.op("HardSwish", x) if self.opset >= 14 else self.either_order("Mul", x, self.hard_sigmoid(x))
                )
            case "spelled hard swish":
                return self.sixth(self.either_order("Mul", x, self.clip(self.op("Add", x, 3.0), 0.0, 6.0)))
            case "silu":
                return self.either_order("Mul", x, self.op("Sigmoid", x))
            case "leaky":
                return self.op("LeakyRelu", x, alpha=0.1)
        return x

    def affine(self, x, channels):
        shape = self.pick((), (channels, 1, 1), (1, channels, 1, 1))
        match self.pick("batch norm", "batch norm", "mul add", "sub div", "none", "none"):
            case "batch norm":
                variance = self.constant(self.rng.uniform(0.5, 2, channels))
                statistics = self.factors(channels), self.normal(channels), self.normal(channels), variance
                return self.op("BatchNormalization", x, *statistics)
            case "mul add":
                return self.either_order("Add", self.either_order("Mul", x, self.factors(*shape)), self.normal(*shape))
            case "sub div":
                return self.op("Div", self.op("Sub", x, self.normal(*shape)), self.factors(*shape))
        return x

    def conv(self, x, channels, kernel=(1, 1), stride=1, dilation=1, groups=1):
        """A convolution that keeps the size but for its stride, however its padding is spelled."""
        depth = x.channels // groups
        weights = self.normal(channels, depth, *kernel, spread=math.sqrt(1.5 / (depth * math.prod(kernel))))
        totals = [(extent - 1) * dilation for extent in kernel]
        before = [self.pick(total // 2, total // 2, 0) for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
        source, padding = x.name, {"pads": [*before, *after]}
        spelling = self.pick("pads", "pads", "Pad", "SAME_UPPER", "SAME_LOWER")
        if spelling == "Pad":
            source = self.op_with_list("Pad", source, 11, "pads", [0, 0, *before, 0, 0, *after])
            padding = self.pick({}, {"auto_pad": "VALID"})
        elif spelling != "pads" and dilation == 1:
            padding = {"auto_pad": spelling}
        bias = [self.normal(channels)] if self.pick(True, False) else []
        window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "group": groups, **padding}
        size = tuple(math.ceil(length / stride) for length in x.size)
        return _Map(self.op("Conv", source, weights, *bias, **window), channels, size)

    def finish(self, x):
        return _Map(self.activation(self.affine(x.name, x.channels)), x.channels, x.size)

    def channels(self):
        return self.pick(3, 4, 5, 6, 8, 12, 13, 16, 19)

    def stride(self, x):
        return self.pick(1, 1, 2) if min(x.size) >= 6 else 1

    def dense_block(self, x):
        kernel = self.pick((1, 1), (3, 3), (3, 3), (1, 3), (2, 2), (5, 5))
        return self.finish(self.conv(x, self.channels(), kernel, self.stride(x), self.pick(1, 1, 1, 2)))

    def grouped_block(self, x):
        groups = self.pick(x.channels, *(count for count in (2, 3, x.channels) if x.channels % count == 0))
        return self.finish(self.conv(x, groups * self.pick(1, 1, 2), (3, 3), self.stride(x), groups=groups))

    def residual_block(self, x):
        branch = self.conv(self.finish(self.conv(x, self.channels(), (3, 3))), x.channels)
        total = self.either_order(self.pick("Add", "Add", "Sum"), x.name, self.affine(branch.name, x.channels))
        return _Map(self.activation(total), x.channels, x.size)

    def concat_block(self, x):
        branch = self.finish(self.conv(x, self.channels()))
        return _Map(self.op("Concat", x.name, branch.name, axis=1), x.channels + branch.channels, x.size)

    def mean(self, x):
        match self.pick("global", "mean", "window"):
            case "global":
                return self.op("GlobalAveragePool", x.name)
            case "mean":
                return self.op_with_list("ReduceMean", x.name, 18, "axes", [2, 3])
        return self.op("AveragePool", x.name, kernel_shape=x.size)

    def squeeze_excite_block(self, x):
        squeezed = self.conv(_Map(self.mean(x), x.channels, (1, 1)), 4)
        excited = self.conv(_Map(self.op("Relu", squeezed.name), 4, (1, 1)), x.channels).name
        gate = self.op("Sigmoid", excited) if self.pick(True, False) else self.hard_sigmoid(excited)
        return _Map(self.either_order("Mul", x.name, gate), x.channels, x.size)

    def pool_block(self, x):
        op_type, stride = self.pick("MaxPool", "AveragePool"), self.stride(x)
        counted = {"count_include_pad": self.pick(0, 1)} if op_type == "AveragePool" else {}
        source, padding = x.name, self.pick({"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}, {})
        if not padding:
            source = self.op_with_list("Pad", source, 11, "pads", [0, 0, 1, 1] * 2)
        pooled = self.op(op_type, source, kernel_shape=[3, 3], strides=[stride] * 2, **padding, **counted)
        return _Map(pooled, x.channels, tuple(math.ceil(length / stride) for length in x.size))

    def upsample_block(self, x):
        if max(x.size) > 10:
            return self.pool_block(x)
        size, channels = tuple(2 * length for length in x.size), self.channels()
        if self.pick(True, False):
            weights = self.normal(x.channels, channels, 2, 2, spread=math.sqrt(1.5 / x.channels))
            return self.finish(_Map(self.op("ConvTranspose", x.name, weights, strides=[2, 2]), channels, size))
        op_type, region = ("Upsample", []) if self.opset < 10 else ("Resize", [[]])
        resized = self.op(op_type, x.name, *region, [1, 1, 2, 2], mode=self.pick("nearest", "linear"))
        return _Map(resized, x.channels, size)

    def shuffle_block(self, x):
        if x.channels % 2:
            return self.dense_block(x)
        groups = self.op("Reshape", x.name, self.constant([0, 2, -1, *x.size], np.int64))
        swapped = self.op("Transpose", groups, perm=[0, 2, 1, 3, 4])
        return _Map(self.op("Reshape", swapped, self.constant([0, -1, *x.size], np.int64)), x.channels, x.size)

    def channel_last_block(self, x):
        last = self.op("Transpose", self.conv(x, x.channels).name, perm=[0, 2, 3, 1])
        last = self.activation(self.op("Add", self.op("Mul", last, self.factors(x.channels)), self.normal(x.channels)))
        return _Map(self.op("Transpose", last, perm=[0, 3, 1, 2]), x.channels, x.size)

    def classifier(self, x):
        source, width = (
            (self.mean(x), x.channels) if self.pick(True, False) else (x.name, x.channels * math.prod(x.size))
        )
        if self.pick(True, False):
            rows = self.op("Flatten", source)
        else:
            rows = self.op("Reshape", source, self.constant(self.pick([0, -1], [-1, width]), np.int64))
        classes, spread = self.pick(7, 10), 1 / math.sqrt(width)
        if self.pick(True, False):
            product = self.op("MatMul", rows, self.normal(width, classes, spread=spread))
            return self.either_order("Add", product, self.normal(classes)), [classes]
        transposed = self.pick(0, 1)
        weights = self.normal(*((classes, width) if transposed else (width, classes)), spread=spread)
        bias = self.normal(*self.pick((classes,), (1, classes)))
        return self.op("Gemm", rows, weights, bias, transB=transposed, alpha=self.pick(1.0, 0.5), beta=2.0), [classes]


_BLOCKS = [method for name, method in vars(_Network).items() if name.endswith("_block")]


def random_model(seed):
    """The same model for the same seed."""
    network = _Network(seed)
    shape = (1, network.pick(1, 3, 3, 4), network.pick(8, 11, 12), network.pick(8, 9, 16))
    x = network.dense_block(_Map(network.affine("x", shape[1]), shape[1], shape[2:]))
    for _ in range(network.pick(1, 2, 3, 4)):
        x = network.pick(*_BLOCKS)(network, x)
    last, sizes = network.classifier(x) if network.pick(True, False) else (x.name, [x.channels, *x.size])
    network.nodes.append(helper.make_node("Identity", [last], ["y"]))
    batch = network.pick(1, "batch")
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, *shape[1:]])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, *sizes])]
    graph = helper.make_graph(network.nodes, f"random_{seed}", inputs, outputs, network.initializers)
    return RandomModel(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", network.opset)]), shape
    )
