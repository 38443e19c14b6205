"""Small networks, one for each form that the writer has, and a plain way to run a file in LiteRT."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.graph.support import parse

SHAPE = 8, 12, 10
_UNEVEN = np.geomspace(0.7, 1.4, 8, dtype=np.float32).reshape(8, 1, 1, 1)
CONSTANTS = {
    "first": np.random.default_rng(0).normal(0, 0.4, (8, 8, 1, 1)).astype(np.float32) * _UNEVEN,
    "last": np.random.default_rng(1).normal(0, 0.4, (6, 8, 1, 1)).astype(np.float32) / _UNEVEN.swapaxes(0, 1),
    "wide": (8, 8, 3, 3),
    "thin": (8, 1, 3, 3),
    "twice": (16, 1, 3, 3),
    "halves": (8, 4, 3, 3),
    "spread": (80, 8, 1, 1),
    "pairs": (40, 2, 1, 1),
    "gathered": (8, 40, 1, 1),
    "doubled": (8, 16, 1, 1),
    "grown": (32, 8, 1, 1),
    "shrunk": (8, 32, 1, 1),
    "mixer": (8, 8, 1, 1),
    "spatial": (1, 2, 3, 3),
    "blocks": (8, 8, 2, 2),
    "line": (8, 8, 3),
    "dense": (8, 8),
    "whole": (5, 960),
    "square": (10, 10),
    "row": (10,),
    "bias": (8,),
    "gains": (8, 1, 1),
    "shifts": (8, 1, 1),
    "places": (1, 8, 12, 10),
    "zero": 0.0,
    "two": 2.0,
    "six": 6.0,
    "minus": -0.5,
    "by2": np.float32([1, 1, 2, 2]),
    "sizes": np.int64([1, 8, 17, 23]),
    "full": np.int64([1, 8, 12, 10]),
    "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 0]),
    "order": np.int64([0, 4, 1, 5, 2, 6, 3, 7]),
    "parts": np.int64([4, 4]),
    "ones": np.int64([1, 1]),
    "ends": np.int64([99, 99]),
    "twos": np.int64([2, 2]),
    "image": np.int64([2, 3]),
    "channel": np.int64([1]),
    "signal": np.int64([1, 8, 120]),
}
_POOL = "p = GlobalAveragePool(a)"
# Each goes from `a`, which a convolution makes, to `z`, which another reads.
BETWEEN_LAYERS = {
    "strides and uneven pads": "z = Conv<strides=[2,2], pads=[1,1,1,1]>(a, wide, bias)",
    "dilated depthwise": "c = Conv<group=8, dilations=[2,2], pads=[2,2,2,2]>(a, thin) z = Clip(c, zero, six)",
    "depth multiplier": "c = Conv<group=8>(a, twice) z = Conv(c, doubled)",
    "groups": "c = Conv<group=2>(a, halves) z = Relu(c)",
    "many groups": "e = Conv(a, spread) c = Conv<group=40>(e, pairs) z = Conv(c, gathered)",
    "transposed": "c = ConvTranspose<strides=[2,2]>(a, blocks, bias) z = Relu(c)",
    "transposed and cut": "z = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(a, wide)",
    "transposed depthwise": "z = ConvTranspose<strides=[2,2], group=8>(a, thin)",
    "signal": "s = Reshape(a, signal) c = Conv<pads=[1,1]>(s, line) h = HardSwish(c) z = Reshape(h, full)",
    "matmul": "m = MatMul(a, square) b = Add(m, row) z = Relu(b)",
    "silu": "s = Sigmoid(a) z = Mul(a, s)",
    "hard-swish": "z = HardSwish(a)",
    "gelu": "z = Gelu(a)",
    "mish": "z = Mish(a)",
    "leaky relu": "z = LeakyRelu<alpha=0.1>(a)",
    "prelu": "z = PRelu(a, gains)",
    "tanh": "t = Tanh(a) z = Add(t, a)",
    "odd clip": "c = Clip(a, minus, two) z = Add(c, a)",
    "pre-activation": "m = Mul(a, gains) s = Add(m, shifts) r = Relu(s) c = Conv(r, mixer) z = Add(c, a)",
    "constant map": "z = Add(a, places)",
    "difference": "c = Conv(a, mixer) z = Sub(a, c)",
    "square": "s = Mul(a, a) z = Add(s, a)",
    "excitation": f"{_POOL} c = Conv(p, mixer, bias) g = HardSigmoid(c) z = Mul(a, g)",
    "dense excitation": f"""{_POOL} f = Flatten(p) d = Gemm(f, dense) h = HardSwish(d) e = Gemm(h, dense)
        s = Sigmoid(e) u = Unsqueeze(s, image) g = Expand(u, full) z = Mul(a, g)""",
    "spatial attention": """m = ReduceMean(a, channel) t = ReduceMax(a, channel) j = Concat<axis=1>(m, t)
        c = Conv<pads=[1,1,1,1]>(j, spatial) g = Sigmoid(c) z = Mul(a, g)""",
    "max pool": "z = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)",
    "max pool after relu": "r = Relu(a) z = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)",
    "overhanging max pool": "z = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)",
    "global max pool": "m = GlobalMaxPool(a) z = Add(a, m)",
    "average pool": "z = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)",
    "pool with its padding": "z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)",
    "pool without its padding": "z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
    "pool that is mostly padding": "z = AveragePool<kernel_shape=[19,19], strides=[30,30], pads=[18,17,0,0]>(a)",
    "strided pool without its padding": "z = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)",
    "nearest": 'z = Resize<mode="nearest">(a, , by2)',
    "nearest to any size": 'z = Resize<mode="nearest">(a, , , sizes)',
    "linear by two": 'z = Resize<mode="linear">(a, , by2)',
    "linear to any size": 'z = Resize<mode="linear">(a, , , sizes)',
    "linear by corners": 'z = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, , , sizes)',
    "shuffle": "z = Gather<axis=1>(a, order)",
    "split": "l, r = Split<axis=1>(a, parts) s = Sigmoid(r) m = Mul(r, s) z = Concat<axis=1>(m, l)",
    "strided slice": "z = Slice(a, ones, ends, image, twos)",
    "depth to space": "c = Conv(a, grown) z = DepthToSpace<blocksize=2>(c)",
    "pixel shuffle": 'c = Conv(a, grown) z = DepthToSpace<blocksize=2, mode="CRD">(c)',
    "space to depth": "s = SpaceToDepth<blocksize=2>(a) z = Conv(s, shrunk)",
    "reflect": 'z = Pad<mode="reflect">(a, pads)',
    "edge": 'z = Pad<mode="edge">(a, pads)',
    "transpose": "z = Transpose<perm=[0,1,3,2]>(a)",
}


def network(body, inputs="float[N,8,12,10] x", outputs="y", **constants):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in (CONSTANTS | constants).items() if name in words}
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", 20, **used)


def between_layers(name):
    return network(f"a = Conv(x, first) {BETWEEN_LAYERS[name]} y = Conv(z, last)")


def samples(count=8, shape=SHAPE):
    return list(np.random.default_rng(2).normal(0.2, 1, (count, 1, *shape)).astype(np.float32))


def channels_last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def in_litert(path, **feed):
    return Interpreter(str(path), num_threads=1).get_signature_runner()(**feed)


def operators(path):
    """The name of each operator, and whether it reads floats, as LiteRT itself sees them."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    floats = {tensor["index"] for tensor in interpreter.get_tensor_details() if tensor["dtype"] == np.float32}
    return [(op["op_name"], not floats.isdisjoint(op["inputs"])) for op in interpreter._get_ops_details()]


def float_operators(path):
    return [name for name, reads_floats in operators(path) if reads_floats and name != "QUANTIZE"]
