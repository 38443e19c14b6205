"""The writer alone, on float graphs: LiteRT must give what ONNX Runtime gives."""

import re

import numpy as np
import pytest

from quantkit.errors import ModelError
from quantkit.graph.cutting import cut
from quantkit.graph.fixing import with_fixed_shapes
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import to_proto
from quantkit.graph.tflite.ends import with_ends_of
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.graph.tflite.interpreter import Interpreter
from quantkit.graph.tflite.read import TfliteFile, to_model
from quantkit.targets.tflite.write import to_network
from tests.graph.support import parse, random_feed, run

CONSTANTS = {
    "mixer": (6, 6, 1, 1),
    "gain": (6,),
    "pair": (2,),
    "table": (7, 3),
    "half": 0.5,
    "low": -1.0,
    "three": 3.0,
    "high": 99.0,
    "minus_half": -1.5,
    "odd": 1.3,
    **{f"i{n}": np.int64(n) for n in range(6)},
    **{f"a{n}": np.int64([n]) for n in range(21)},
    "all": np.int64([2**63 - 1]),
    "last": np.int64([-1]),
    "image": np.int64([2, 3]),
    "rows": np.int64([-1, 4]),
    "column": np.int64([-1, 1]),
    "boxes": np.int64([1, -1, 4]),
    "scores": np.int64([1, 1, -1]),
    "two_boxes": np.int64([2, -1, 4]),
    "two_by_four": np.int64([2, 4, -1]),
    "six_axes": np.int64([2, 2, 3, 2, 2, 5]),
    "five_axes": np.int64([2, 2, 3, 4, 5]),
    "five_pads": np.int64([0, 1, 0, 1, 2, 0, 0, 1, 1, 0]),
    "five_gains": (3, 4, 1),
    "times": np.int64([1, 2, 13, 1]),
    "pads": np.int64([0, 0, 1, 2, 0, 0, 3, 0]),
    "wide_pads": np.int64([0, 0, 12, 0, 0, 0, 0, 31]),
    "places": np.int64([[1, -2], [0, 3]]),
    "patch": (2, 4, 5),
    "grid": np.random.default_rng(0).uniform(-1.3, 1.3, (2, 3, 7, 2)),
    "steps": np.int64([12, 4, 5]),
    "lstm_w": (2, 12, 5),
    "lstm_r": (2, 12, 3),
    "lstm_b": (2, 24),
    "gru_w": (1, 9, 5),
    "gru_r": (1, 9, 3),
    "gru_b": (1, 18),
    "rnn_w": (1, 3, 5),
    "rnn_r": (1, 3, 3),
    "start": (2, 4, 3),
}
_TOP = "v, i = TopK<axis=1>(a, a3)"
_ROWS = "r = Reshape(a, rows) s = ReduceMax<keepdims=0>(r, a1)"
_KEPT = f"{_ROWS} m = Greater(s, half) n = NonZero(m) t = Transpose(n) k = GatherND(r, t) c = GatherND(s, t)"
_DETECTED = f"""{_KEPT} b = Unsqueeze(k, a0) p = Reshape(c, scores) f = NonMaxSuppression(b, p, all, half)
    g = Gather<axis=1>(f, i2) h = Slice(g, a0, a20) d = Gather(k, h)"""
_MISSING = f"{_DETECTED} z = Shape<end=1>(d) q = Sub(a20, z)"
# Each goes on from `a`, a convolution of `x`, which the writer holds with its channels last.
BODIES = {
    **{
        op: f"y = {op}(a)"
        for op in ["Celu", "Cosh", "Erf", "Hardmax", "Selu", "Sign", "Sinh", "Softsign", "ThresholdedRelu", "Trilu"]
    },
    **{op: f"y = {op}(a, x, half)" for op in ("Max", "Mean", "Min", "Sum")},
    **{op: f"y = {op}(a, x)" for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")},
    **{op: f"p = Less(a, x) q = Less(a, half) n = Not(q) y = {op}(p, n)" for op in ("And", "Or", "Xor")},
    **{op: f"y = {op}<keepdims=0>(a, image)" for op in ("ReduceL1", "ReduceLogSumExp", "ReduceSumSquare")},
    **{
        f"power {n}": f"b = Abs(a) c = Add(b, half) y = Pow(c, {n})"
        for n in ("three", "half", "minus_half", "odd", "i3")
    },
    **{f"arg max {axis}": f"y = ArgMax<axis={axis}, keepdims={axis % 2}>(a)" for axis in range(4)},
    "arg min": "y = ArgMin<axis=1>(a)",
    "last of equals": "r = Round(a) y = ArgMax<axis=2, select_last_index=1>(r)",
    "tan": "t = Tanh(a) y = Tan(t)",
    "shrink": "y = Shrink<bias=0.2>(a)",
    "not finite": "r = Relu(a) d = Div(x, r) e = Div(r, r) n = IsNaN(e) i = IsInf<detect_positive=0>(d) y = Xor(n, i)",
    "where": "m = ReduceMean(x, a1) c = Less(m, half) y = Where(c, a, low)",
    "computed clip": "m = ReduceMean<keepdims=0>(x) y = Clip(a, m, three)",
    "integers": "i = Cast<to=7>(x) n = Neg(i) b = Abs(n) c = Clip(b, i1, i3) d = Div(n, c) y = Mod(d, i3)",
    "remainder": "y = Mod<fmod=1>(a, odd)",
    "mask": "m = Greater(a, half) y = Cast<to=2>(m)",
    "group norm": "y = GroupNormalization<num_groups=2>(a, gain, gain)",
    "response norm": "y = LRN<size=3, alpha=0.5>(a)",
    "running sum": "y = CumSum<exclusive=1, reverse=1>(a, i1)",
    "one-hot": "i = ArgMax<axis=2, keepdims=0>(a) y = OneHot<axis=1>(i, i5, pair)",
    "top values": "y, i = TopK<axis=2, largest=0>(a, a3)",
    "gather elements": f"{_TOP} y = GatherElements<axis=1>(x, i)",
    "gather fewer elements": f"{_TOP} s = Slice(i, a0, a2, a2) n = Sub(s, i5) y = GatherElements<axis=3>(x, n)",
    "gather": f"{_TOP} n = Sub(i, i3) y = Gather(table, n)",
    "gather channels": "s = ReduceSum<keepdims=0>(a, image) v, i = TopK(s, a2) y = Gather<axis=1>(a, i)",
    "gather in batches": "i = ArgMax<axis=3>(a) n = Mod(i, i3) y = GatherND<batch_dims=2>(x, n)",
    "gather points": "y = GatherND(a, places)",
    "scatter": "y = ScatterND(a, places, patch)",
    "scatter and add": 'y = ScatterND<reduction="add">(a, places, patch)',
    "einsum": 'y = Einsum<equation="bchw,bdhw->bcd">(a, x)',
    "einsum of three": 'y = Einsum<equation="...chw,...dhv,c">(a, x, gain)',
    "grid sample": "y = GridSample(a, grid)",
    "grid sample to the border": 'y = GridSample<padding_mode="border", align_corners=1>(a, grid)',
    "nearest grid sample": 'y = GridSample<mode="nearest">(a, grid)',
    "dilated max pool": "y = MaxPool<kernel_shape=[2,3], dilations=[2,2], strides=[1,2], pads=[1,2,0,1]>(a)",
    "pool whose last window is dropped": """
        p = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[0,1,1,1], ceil_mode=1>(a) s = Shape(p) r = Relu(p)
        y = Reshape(r, s)""",
    "tile": "y = Tile(a, times)",
    "wrap": 'y = Pad<mode="wrap">(a, pads)',
    "wide edges": 'y = Pad<mode="edge">(a, wide_pads)',
    "many parts": f"y = Concat<axis=1>({', '.join('axxaaxaxaaxxa')})",
    "six axes": "r = Reshape(a, six_axes) t = Transpose<perm=[5,3,1,4,2,0]>(r) y = Flatten(t)",
    "five axes": """r = Reshape(a, five_axes) m = Mul(r, five_gains) p = Pad<mode="reflect">(m, five_pads)
        s = Softmax<axis=2>(p) l = Slice(s, a1, a4, a3, a2) c = Concat<axis=3>(l, s) y = ReduceMax(c, a2)""",
    "lstm": """s = Reshape(a, steps)
        o, h, c = LSTM<hidden_size=3, direction="bidirectional">(s, lstm_w, lstm_r, lstm_b, , start, start)
        t = Add(o, h) y = Mul(t, c)""",
    "gru": "s = Reshape(a, steps) y = GRU<hidden_size=3>(s, gru_w, gru_r, gru_b)",
    "gru as torch has it": """s = Reshape(a, steps)
        o, y = GRU<hidden_size=3, linear_before_reset=1, direction="reverse">(s, gru_w, gru_r, gru_b)""",
    "rnn": 's = Reshape(a, steps) y = RNN<hidden_size=3, activations=["Relu"]>(s, rnn_w, rnn_r)',
    "non-zero": "m = Greater(a, half) y = NonZero(m)",
    "nothing found": "m = Greater(a, high) y = NonZero(m)",
    "compress": f"{_ROWS} m = Greater(s, half) y = Compress<axis=0>(r, m)",
    "suppression": """b = Reshape(a, two_boxes) s = Reshape(x, two_by_four)
        y = NonMaxSuppression(b, s, a4, half, three)""",
    "suppression by centres": """b = Reshape(a, two_boxes) w = Abs(b) t = Transpose<perm=[0,2,1]>(b)
        y = NonMaxSuppression<center_point_box=1>(w, t, a20, half)""",
    "detections": f"{_DETECTED} y = Identity(d)",
    "detections padded by the model": f"{_MISSING} w = Concat<axis=0>(a0, a0, q, a0) y = Pad(d, w)",
    "detections and zeros": f"{_MISSING} w = Concat<axis=0>(q, a4) e = ConstantOfShape(w) y = Concat<axis=0>(d, e)",
    "best of those kept": f"{_KEPT} z = Shape(c) e = Min(z, a20) v, i = TopK(c, e) y = Gather(k, i)",
    "statistics of those kept": f"""{_KEPT} e = ReduceMin(k) z = Size(c) g = Range(i0, z, i1) f = Cast<to=1>(g)
        u = Reshape(f, column) w = Sub(k, e) y = Mul(w, u)""",
}


def model_of(body, opset=21):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split()) | {"mixer"}
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    return parse(f"(float[2,6,4,5] x) => (y) {{ a = Conv(x, mixer) {body} }}", opset, **used)


def written(model):
    network = to_network(with_fixed_shapes(model, {"x": (2, 6, 4, 5)}))
    return with_ends_of(TfliteFile.of(encode(network), "m.tflite"), model)


@pytest.mark.parametrize("name", BODIES)
def test_an_op_gives_what_onnx_runtime_gives(name):
    """And so does the model that is read back from the file, once its padding is cut off."""
    model = model_of(BODIES[name])
    file, feed = written(load(model)), random_feed(model)
    (expected,), (read_back,) = run(model, feed), run(to_proto(to_model(file)), feed)
    for actual in (Interpreter(file).run(feed)["y"], read_back[tuple(map(slice, expected.shape))]):
        np.testing.assert_allclose(actual, expected, 1e-4, 2e-5, strict=True)
    computing = (each for each in file.network.operators if each.kind != "RESHAPE")
    assert max(len(x.shape) for each in computing for x in (*each.inputs, *each.outputs) if x) <= 4


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("detections", {"y": (20, 4), "y_count": (1,)}),
        ("suppression", {"y": (32, 3), "y_count": (1,)}),
        ("detections padded by the model", {"y": (20, 4)}),
        ("detections and zeros", {"y": (20, 4)}),
    ],
)
def test_an_output_has_its_largest_size_and_a_count_if_that_varies(name, shapes):
    outputs = written(load(model_of(BODIES[name]))).network.outputs
    assert {key: tensor.shape for key, tensor in outputs.items()} == shapes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = Sigmoid(a) [odd] u = Unique(s) y = Relu(u)", r"'odd' \(Unique\): no builtin .* --outputs s and do"),
        ("e = Erf(a) p = Atan(e) q = Asin(a) y = Add(p, q)", r"\(Atan\).* the model's Asin\. Give --outputs e,a "),
        ("p = Atan(a) y = Conv(p, mixer)", "--outputs a and do the rest, which has 1 of the 2 layers, in"),
        (f"{_KEPT} y = Softmax<axis=0>(k)", "along an axis whose size depends on the data. Give --outputs k "),
    ],
)
def test_a_node_without_a_form_is_refused_with_tensors_at_which_the_model_can_be_cut(body, message):
    model = load(model_of(body))
    with pytest.raises(ModelError, match=message) as caught:
        written(model)
    names = re.search(r"--outputs (\S+)", str(caught.value))[1].split(",")
    assert list(written(cut(model, names)).outputs) == names


def test_the_tensors_to_cut_at_are_never_those_that_normalizing_has_added():
    """It moves the Transpose, and makes two nodes of the Sub."""
    model = load(model_of("s = Sub(half, a) t = Transpose<perm=[0,1,3,2]>(s) p = Atan(t) y = Sub(three, p)"))
    with pytest.raises(ModelError, match=r"--outputs [ast] "):
        written(normalize(model))


def test_no_cut_is_advised_before_the_first_layer():
    with pytest.raises(ModelError, match="No layer comes before it"):
        written(load(parse("(float[2,6,4,5] x) => (y) { p = Atan(x) y = Conv(p, w) }", w=(6, 6, 1, 1))))
