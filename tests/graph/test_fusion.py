import numpy as np
import pytest

import quantkit
from tests.graph.support import attributes, normalized, ops, parse, random_feed, run
from tests.quantized_models import sqnr_db

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "root": 2**0.5, "slope": 0.7978846, "cubic": 0.044715}
NUMBERS |= {"zero": 0.0, "tiny": 1e-3, "tiny2": 2e-3, "six": 6.0, "minus_half": -0.5, "last": [-1], "w": (6, 6, 1, 1)}
ERF = "d = Div(x, root) e = Erf(d) a = Add(e, one)"
TANH = "k = Mul(c, cubic) s = Add(x, k) u = Mul(s, slope) t = Tanh(u) a = Add(one, t) h = Mul(x, half) y = Mul(h, a)"


def model_of(body, shape="N,6,4,5", opset=14, **constants):
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", opset, **NUMBERS | constants)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{ERF} g = Mul(x, a) y = Mul(g, half)", "Gelu"),
        (f"{ERF} h = Mul(half, x) y = Mul(a, h)", "Gelu"),
        (f"{ERF} h = Div(a, two) y = Mul(x, h)", "Gelu"),
        ("n = Neg(x) d = Div(n, root) e = Erf(d) c = Sub(one, e) h = Mul(x, half) y = Mul(h, c)", "Gelu"),
        (f"c = Pow(x, three) {TANH}", "Gelu"),
        (f"q = Mul(x, x) c = Mul(q, x) {TANH}", "Gelu"),
        (f"{ERF} g = Mul(x, a) h = Mul(g, half) y = Conv(h, w)", "Gelu Conv"),
        (f"{ERF} y = Mul(x, a)", "Gelu Mul"),
        ("e = Erf(x) a = Add(e, one) y = Mul(x, a)", "Erf Add Mul"),
        ("d = Div(x, root) e = Erf(d) a = Add(e, two) y = Mul(x, a)", "Mul Erf Add Mul"),
        ("y = Pow(x, two)", "Mul"),
        ("y = Pow(x, three)", "Pow"),
    ],
)
def test_gelu_and_squares(body, expected):
    normal = normalized(model_of(body))
    assert ops(normal) == expected
    assert normal.opset_import[0].version == (20 if "Gelu" in expected else 14)


CENTRED = "m = ReduceMean<axes=[AXIS]>(x) c = Sub(x, m)"
VARIANCE = f"{CENTRED} q = Mul(c, c) v = ReduceMean<axes=[AXIS]>(q) e = Add(v, tiny)"
AFFINE = "g = Mul(n, gain) y = Add(g, bias)"
NORMS = {
    "torch and Paddle": f"""{CENTRED} q = Pow(c, two) v = ReduceMean<axes=[AXIS]>(q) e = Add(v, tiny) s = Sqrt(e)
        n = Div(c, s) {AFFINE}""",
    "no gain": f"{VARIANCE} s = Sqrt(e) y = Div(c, s)",
    "a power of -1/2": f"{VARIANCE} r = Pow(e, minus_half) n = Mul(r, c) {AFFINE}",
    "unbiased": f"{VARIANCE} u = Mul(v, two) f = Add(u, tiny2) s = Sqrt(f) n = Div(c, s) {AFFINE}",
    "timm's var_mean": f"""{VARIANCE} u = ReduceMean<axes=[AXIS]>(x) d = Sub(x, u) s = Sqrt(e) r = Div(one, s)
        n = Mul(d, r) {AFFINE}""",
    "timm's mean of squares": f"""m = ReduceMean<axes=[AXIS]>(x) q = Mul(x, x) k = ReduceMean<axes=[AXIS]>(q)
        p = Mul(m, m) v = Sub(k, p) w0 = Clip(v, zero) e = Add(w0, tiny) s = Sqrt(e) r = Reciprocal(s) c = Sub(x, m)
        n = Mul(c, r) {AFFINE}""",
    "TensorFlow": f"""{VARIANCE} s = Sqrt(e) r = Reciprocal(s) i = Mul(r, gain) a = Mul(x, i) b = Mul(m, i)
        o = Sub(bias, b) y = Add(a, o)""",
    "sums": f"""t = ReduceSum<keepdims=0>(x, axis) u = Unsqueeze(t, axis) m = Div(u, six) c = Sub(x, m)
        q = ReduceSumSquare<axes=[AXIS]>(c) v = Div(q, six) e = Add(v, tiny) s = Sqrt(e) n = Div(c, s) {AFFINE}""",
}


@pytest.mark.parametrize("spelling", NORMS)
@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [("N,6,6", -1, "LayerNormalization"), ("N,6,H,W", 1, "Transpose LayerNormalization Transpose")],
)
def test_norms(spelling, shape, axis, expected):
    size = (6,) if axis == -1 else (6, 1, 1)
    normal = normalized(model_of(NORMS[spelling].replace("AXIS", str(axis)), shape, gain=size, bias=size, axis=[axis]))
    assert (ops(normal), normal.opset_import[0].version) == (expected, 17)
    assert attributes(normal.graph.node[axis == 1])["epsilon"] == pytest.approx(1e-3)


def test_a_norm_after_a_transpose_reads_that_transpose():
    norm = NORMS["torch and Paddle"].replace("AXIS", "-1").replace("(x", "(t").replace("y =", "z =")
    body = f"r = Softmax(x) t = Transpose<perm=[0,2,1]>(r) {norm} p = MatMul(z, mix) y = Add(t, p)"
    found = ops(normalized(model_of(body, "N,6,6", gain=(6,), bias=(6,), mix=(6, 6))))
    assert found == "Softmax Transpose LayerNormalization Flatten Gemm Reshape Add"


def test_the_batch_norm_that_keras_makes_of_a_norm():
    body = """t = Reshape(x, tokens) m = ReduceMean<axes=[0,2,3]>(t) u = Squeeze(m, others) c = Sub(t, m)
        q = ReduceSumSquare<axes=[0,2,3], keepdims=0>(c) v = Div(q, six) n = BatchNormalization(t, ones, zeros, u, v)
        y = Reshape(n, back)"""
    constants = {"tokens": [1, 5, 6, 1], "others": [0, 2, 3], "back": [1, 5, 6], "ones": np.ones(5)}
    normal = normalized(model_of(body, "1,5,6", zeros=np.zeros(5), **constants))
    assert ops(normal) == "Reshape LayerNormalization Reshape"


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(x, x) v = ReduceMean<axes=[-1]>(q) e = Add(v, tiny) s = Sqrt(e) y = Div(x, s)",
        f"{VARIANCE.replace('AXIS', '-1', 1).replace('AXIS', '1')} s = Sqrt(e) y = Div(c, s)",
        f"{VARIANCE.replace('AXIS', '2,3')} s = Sqrt(e) y = Div(c, s)",
        f"{VARIANCE.replace('AXIS]', '-1], keepdims=0')} s = Sqrt(e) y = Div(c, s)",
        f"{VARIANCE.replace('AXIS', '-1')} s = Sqrt(v) t = Add(s, tiny) y = Div(c, t)",
    ],
    ids=["root mean square", "two axes", "instance norm", "misplaced means", "epsilon outside the root"],
)
def test_what_only_looks_like_a_norm_stays(body):
    assert "LayerNormalization" not in ops(normalized(model_of(body, "6,6,6,6")))


@pytest.mark.parametrize("target", ["portable", "acl", "qnn"])
def test_a_table_of_the_spelled_out_model_still_serves(target, monkeypatch):
    """Version 0.2.0 calibrated the normal form without its last step."""
    norm = NORMS["torch and Paddle"].replace("AXIS", "1").replace("(x", "(f").replace("y =", "z =")
    gelu = "d = Div(b, root) r = Erf(d) a = Add(r, one) j = Mul(b, a) h = Mul(j, half)"
    body = f"f = Conv(x, w) {norm} b = Conv<pads=[1,1,1,1]>(z, wide) {gelu} y = Conv(h, w)"
    model = model_of(body, "1,6,4,5", gain=(6, 1, 1), bias=(6, 1, 1), wide=(6, 6, 3, 3))
    feeds = [random_feed(model, seed) for seed in range(25)]
    with monkeypatch.context() as patch:
        patch.setattr("quantkit.graph.normalize.fuse", lambda model: None)
        table = quantkit.calibrate(model, feeds[1:])
    assert "j" in table.tensors
    proto = quantkit.quantize(model, calibration=table, target=target).model
    assert sqnr_db(run(model, feeds[0]), run(proto, feeds[0])) > 22


def test_a_table_serves_when_a_given_shape_puts_a_layer_on_rows():
    """Until the sizes are known, a Squeeze without axes hides the rank."""
    body = "s = Squeeze(x) m = MatMul(s, mix) a = Add(m, bias) f = Flatten<axis=2>(a) y = Tanh(f)"
    model = parse(f"(float[N,1,T,6] x) => (float[?,6] y) {{ {body} }}", mix=(6, 6), bias=(6,))
    feeds = [random_feed(model, seed, T=5) for seed in range(17)]
    table = quantkit.calibrate(model, feeds[1:])
    proto = quantkit.quantize(model, calibration=table, target="qnn", shape=["2,1,5,6"]).model
    assert sqnr_db(run(model, feeds[0]), run(proto, feeds[0])) > 22
