"""QDQ test models whose float arithmetic is exact, so that the engine must equal ONNX Runtime to the last bit.

Scales are powers of two and zero points are even. In the ONNX text, `b = QDQ<4, 128>(a)` quantizes with the scale
2^-4 and dequantizes again; a negative zero point means int8. `b_q` holds the levels.
"""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from quantkit import Engine
from tests.graph.support import parse, random_feed, run


@dataclass(frozen=True)
class Dequantized:
    """An initializer behind a DequantizeLinear."""

    levels: np.ndarray
    scale: object
    zero_point: object = 0
    attributes: str = "axis=0"


def weights(*shape, bits=7, axis=0, seed=0):
    """int8 weights with a scale of 2^-bits or twice that for each channel."""
    rng = np.random.default_rng([seed, *shape])
    scale = 2.0 ** -rng.integers(bits - 1, bits + 1, shape[axis])
    return Dequantized(rng.integers(-40, 41, shape).astype(np.int8), scale, 0, f"axis={axis}")


def dyadic(*shape, seed=0):
    """Floats that are multiples of 1/8."""
    return np.random.default_rng([seed, *shape]).integers(-12, 13, shape).astype(np.float32) / 8


def integers(*values):
    return np.array(values, np.int64)


def qdq_model(text, opset=19, **constants):
    initializers, lines = {}, []
    for name, given in constants.items():
        if not isinstance(given, Dequantized):
            initializers[name] = given
            continue
        scale = np.asarray(given.scale, np.float32)
        zero_point = np.broadcast_to(given.zero_point, scale.shape).astype(given.levels.dtype)
        initializers |= {f"{name}_q": given.levels, f"{name}_s": scale, f"{name}_z": zero_point}
        lines.append(f"{name} = DequantizeLinear<{given.attributes}>({name}_q, {name}_s, {name}_z)")

    def spelled(match):
        name, bits, zero_point, source = match.groups()
        initializers[f"{name}_s"] = np.float32(2.0 ** -int(bits))
        initializers[f"{name}_z"] = np.array(int(zero_point), np.int8 if zero_point[0] == "-" else np.uint8)
        parameters = f"{name}_s, {name}_z"
        return f"{name}_q = QuantizeLinear({source}, {parameters}) {name} = DequantizeLinear({name}_q, {parameters})"

    text = re.sub(r"(\w+) = QDQ<(-?\d+), (-?\d+)>\((\w+)\)", spelled, text)
    return parse(text.replace("{", "{" + "\n".join(lines) + "\n", 1), opset, **initializers)


def check(model, feed=None, tolerance=0, devices=("cpu", "reference"), **sizes):
    """Holds the engine to ONNX Runtime running each node as written, and returns how the engine ran the model."""
    feed = feed or random_feed(model, **sizes)
    expected = run(model, feed)
    for device in devices[::-1]:
        engine = Engine(model, 1, "onnx", device)
        for actual, wanted in zip(engine.run(None, feed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, err_msg=device, strict=True)
    return engine.inspect({name: np.shape(array) for name, array in feed.items()})


def steps(inspection):
    """How often each kind of step runs. A float node counts under its op type in lower case."""
    kinds = [layer.kind for layer in inspection.layers] + [step.operator for step in inspection.other_steps]
    return Counter(kinds + [node.op_type.lower() for node in inspection.float_nodes])


def sessions(inspection):
    return len({node.session for node in inspection.float_nodes} - {None})


def residual_block():
    """Conv, a table, depthwise, a squeeze-excite gate, a residual Add and a classifier, with every size free."""
    return qdq_model(
        """(float[N, 3, H, W] x) => (float[N, 5] y) {
            a = QDQ<4, 128>(x)
            b = Conv<pads=[1, 1, 1, 1]>(a, w1, b1)  c = QDQ<3, 128>(b)
            d = LeakyRelu<alpha=0.25>(c)  e = QDQ<3, 64>(d)
            f = Conv<group=8, pads=[1, 1, 1, 1]>(e, w2)  g = Relu(f)  h = QDQ<3, 0>(g)
            i = GlobalMaxPool(h)  j = HardSigmoid<alpha=0.0625, beta=0.125>(i)  k = QDQ<8, 0>(j)
            l = Mul(h, k)  m = QDQ<3, 0>(l)
            n = Conv(m, w3)  o = QDQ<3, 128>(n)  p = Add(e, o)  q = QDQ<2, 128>(p)
            r = GlobalMaxPool(q)  s = Flatten(r)
            y = Gemm<transB=1>(s, w4, b4)
        }""",
        w1=weights(8, 3, 3, 3),
        b1=dyadic(8),
        w2=weights(8, 1, 3, 3),
        w3=weights(8, 8, 1, 1),
        w4=weights(5, 8),
        b4=dyadic(5),
    )
