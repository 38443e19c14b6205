"""The blocks of newer networks in small, and a .tflite file of any target held against its float model."""

from dataclasses import dataclass

import numpy as np

import quantkit
from quantkit.graph.tflite.flatbuffer import decode
from tests.graph.support import runtime
from tests.quantized_models import sqnr_db
from tests.targets.tflite.cases import channels_last, network
from tests.targets.tflite.devices import in_litert

_CONSTANTS = {
    "root": 2**0.5,
    "one": 1.0,
    "tiny": 1e-12,
    "half": 0.5,
    "cubic": 0.044715,
    "three": 3.0,
    "steep": (2 / np.pi) ** 0.5,
    "large": (8, 1, 7, 7),
    "heads": np.int64([1, 2, 4, 120]),
    "gain": np.geomspace(0.3, 3, 8),
    "keys": (8, 8),
    "values": (8, 8),
    "up": (8, 32),
    "down": (32, 8),
    "token": (1, 1, 8),
    "second": np.int64([1]),
    "last_token": np.int64([121]),
}
_TOKENS = "s = Reshape(a, signal) t = Transpose<perm=[0,2,1]>(s)"
_IMAGE = "back = Transpose<perm=[0,2,1]>(u) z = Reshape(back, full)"
# Each goes from `a` to `z`, as those of cases.py do.
GELUS = {
    "erf": "d = Div(a, root) e = Erf(d) p = Add(e, one) m = Mul(a, p) z = Mul(m, half)",
    "tanh": """c = Pow(a, three) k = Mul(c, cubic) s = Add(a, k) w = Mul(s, steep) t = Tanh(w) p = Add(t, one)
        h = Mul(a, half) z = Mul(h, p)""",
}
BLOCKS = {
    "attention": """b = Conv(a, mixer) k = Reshape(a, heads) v = Reshape(b, heads) q = Transpose<perm=[0,1,3,2]>(v)
        l = MatMul(q, k) s = Softmax(l) t = Transpose<perm=[0,1,3,2]>(s) m = MatMul(v, t) z = Reshape(m, full)""",
    "convnext": """d = Conv<group=8, pads=[3,3,3,3]>(a, large) t = Transpose<perm=[0,2,3,1]>(d)
        n = LayerNormalization(t, gain, bias) e = MatMul(n, up) g = Gelu(e) p = MatMul(g, down)
        b = Transpose<perm=[0,3,1,2]>(p) z = Add(a, b)""",
    "transformer": f"""{_TOKENS} j = Concat<axis=1>(token, t) n = LayerNormalization(j, gain, bias)
        q = MatMul(n, dense) c = MatMul(n, keys) v = MatMul(n, values) k = Transpose<perm=[0,2,1]>(c)
        l = MatMul(q, k) w = Softmax(l) h = MatMul(w, v) m = MatMul(h, dense)
        r = Add(j, m) o = LayerNormalization(r, gain) e = MatMul(o, up) g = Gelu(e) p = MatMul(g, down)
        f = Add(r, p) u = Slice(f, second, last_token, second) {_IMAGE}""",
    "instance norm": "n = InstanceNormalization(a, gain, bias) z = Relu(n)",
}


def block(body, inputs="float[1,8,12,10] x", **constants):
    """Between two convolutions."""
    return network(f"a = Conv(x, first) {body} y = Conv(z, last)", inputs, **_CONSTANTS | constants)


@dataclass
class Written:
    """A file's contents, a feed for it, and the float model's output for that in the file's layout."""

    summary: object
    contents: bytes
    feed: dict
    expected: np.ndarray

    @property
    def network(self):
        return decode(self.contents, "the file")

    @property
    def kinds(self):
        return [operator.kind for operator in self.network.operators]

    @property
    def float_kinds(self):
        """Those of the operators that compute in float."""
        floats = (each for each in self.network.operators if each.outputs[0].dtype == "float32")
        return [each.kind for each in floats if each.kind != "DEQUANTIZE"]

    def sqnr_db(self, outputs=None):
        """Of these outputs of the file, or else of LiteRT's."""
        (y,), (tensor,) = outputs or in_litert(self.contents, self.feed), self.network.outputs.values()
        return sqnr_db([self.expected], [tensor.affine.dequantize(y) if tensor.affine else y])


def written(model, xs, folder, **options):
    path = folder / "m.tflite"
    summary = quantkit.quantize(model, xs, path, **{"effort": "fast"} | options).summary
    ends = decode(path.read_bytes(), path.name)
    (x,), (given,), (made,) = xs[:1], ends.inputs.values(), ends.outputs.values()
    (y,) = runtime(model).run(None, {"x": x})
    x, y = (channels_last(each) if each.ndim == 4 else each for each in (x, y))
    assert (x.shape, y.shape) == (given.shape, made.shape)
    return Written(summary, path.read_bytes(), {"x": given.affine.quantize(x) if given.affine else x}, y)
