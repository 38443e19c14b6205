"""An ethos-u file has no floats, is right in LiteRT Micro, and Vela gives all of it to the NPU."""

import numpy as np
import pytest

from tests.graph.support import parse
from tests.targets.tflite.blocks import BLOCKS, GELUS, block, written
from tests.targets.tflite.cases import BETWEEN_LAYERS, samples
from tests.targets.tflite.devices import in_micro, left_to_the_cpu

U55, U85 = "ethos-u55-128", "ethos-u85-256"
FORMS = BLOCKS | {
    "spelled-out gelu": GELUS["erf"],
    "elu and abs": "e = Elu(a) c = Conv(e, mixer) z = Abs(c)",
    "cubic resize": 'r = Relu(a) z = Resize<mode="cubic">(r, , by2)',
    "unit length": "n = ReduceL2(a, channel) c = Clip(n, tiny) e = Expand(c, full) z = Div(a, e)",
    "sum": "s = ReduceSum(a, channel) z = Add(a, s)",
    "stride of four": "z = ConvTranspose<strides=[4,4], pads=[1,0,0,1]>(a, wide, bias)",
    "strides that overlap": "c = ConvTranspose<strides=[3,1]>(a, tall, bias) z = Relu(c)",
}
# With these, every rule that has a form of its own for 16 bits is met.
WIDE_FORMS = ("prelu", "odd clip", "hard-swish", "gelu", "excitation", "spatial attention", "linear by corners")


def checked(body, folder, **options):
    file = written(block(body, tall=(8, 8, 5, 2), each=(32, 1, 3, 3)), samples(4), folder, target="ethos-u", **options)
    assert not [operator.kind for operator in file.network.operators if operator.outputs[0].dtype == "float32"]
    outputs, _ = in_micro(file.contents, file.feed)
    assert not isinstance(outputs, str), outputs
    return file, min(file.sqnr_db(outputs), file.sqnr_db())


@pytest.mark.parametrize("name", FORMS)
def test_all_is_integer(name, tmp_path):
    file, sqnr_db = checked(FORMS[name], tmp_path)
    assert sqnr_db > 20
    assert left_to_the_cpu(file.contents, U85 if "MatMul(w" in FORMS[name] or name == "attention" else U55) == []


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in WIDE_FORMS else pytest.mark.slow) for name in BETWEEN_LAYERS],
)
def test_sixteen_bits_everywhere(name, tmp_path):
    file, sqnr_db = checked(BETWEEN_LAYERS[name], tmp_path, activations="int16")
    assert {tensor.dtype for tensor in file.network.inputs.values()} == {"int16"}
    assert sqnr_db > 30


def test_a_long_attention_keeps_its_small_weights(tmp_path):
    """Each of 600 keys gets about 1/600, which is less than half a step of an int8 SOFTMAX."""
    model = block(
        """s = Reshape(a, row) q = Mul(s, faint) t = Transpose<perm=[0,2,1]>(q) l = MatMul(t, s) w = Softmax(l)
        v = Transpose<perm=[0,2,1]>(w) m = MatMul(s, v) z = Reshape(m, whole)""",
        "float[1,8,20,30] x",
        row=np.int64([1, 8, 600]),
        whole=np.int64([1, 8, 20, 30]),
        faint=0.02,
    )
    xs = [x + 1 for x in samples(2, (8, 20, 30))]
    for options in ({"target": "ethos-u", "activations": "int8"}, {"target": "acl"}):
        assert written(model, xs, tmp_path, **options).sqnr_db() > 25


def test_a_softmax_over_an_alphabet_keeps_its_peaks(tmp_path):
    """In 16 bits, the 8000 classes that should get nothing would take a quarter."""
    model = parse(
        "(float[1,8,12,10] x) => (y) { a = Conv(x, letters) y = Softmax<axis=1>(a) }", letters=(8000, 8, 1, 1)
    )
    xs = [6 * x for x in samples(4)]
    file = written(model, xs, tmp_path, target="ethos-u", activations="int16")
    assert file.sqnr_db() > 15


def test_a_unit_length_is_integer_with_a_free_batch(tmp_path):
    body = "n = ReduceL2(a, channel) c = Clip(n, tiny) s = Shape(a) e = Expand(c, s) z = Div(a, e)"
    file = written(block(body, "float[n,8,12,10] x"), samples(4), tmp_path, target="ethos-u")
    assert not file.float_kinds
    assert file.sqnr_db() > 20


@pytest.mark.parametrize("options", [{"target": "ethos-u"}, {"io_type": "int8"}])
def test_nothing_that_is_added_raises_the_peak(options, tmp_path):
    """A layer finds the faint edges in one smooth channel of the largest tensor, so copies of that would gain much."""
    rng = np.random.default_rng(0)
    edges = rng.normal(0, 0.0005, (8, 24, 3, 3))
    edges[:, 0] = rng.normal(0, 1, (8, 1, 1)) * np.array([[0, 1, 0], [1, 0, -1], [0, -1, 0]])
    model = parse(
        """(float[1,1,48,48] x) => (y) { a = Conv(x, blur) f = Relu(a) b = Conv<strides=[4,4]>(f, edges) e = Relu(b)
        c = Conv<pads=[1,1,1,1]>(e, wide) d = Relu(c) g = Conv<pads=[1,1,1,1]>(d, deep) y = Conv(g, head) }""",
        blur=rng.uniform(0.9, 1.1, (24, 1, 7, 7)) / 49,
        edges=edges,
        wide=(64, 8, 3, 3),
        deep=(64, 64, 3, 3),
        head=(4, 64, 1, 1),
    )
    xs = [(rng.uniform() + rng.normal(0, 0.06, (1, 1, 48, 48))).astype(np.float32) for _ in range(16)]
    file = written(model, xs, tmp_path, effort="default", **options)
    _, arena = in_micro(file.contents, file.feed)
    assert 0 < arena <= 48 * 48 + 24 * 42 * 42


@pytest.mark.parametrize(
    "body",
    [
        "g = Conv(a, grown) h = HardSwish(g) z = Conv(h, shrunk)",
        "g = Conv(a, grown) h = Gelu(g) z = Conv(h, shrunk)",
        "g = Conv(a, grown) d = Conv<group=32, strides=[2,2], pads=[1,1,1,1]>(g, each) z = Conv(d, shrunk)",
    ],
)
def test_no_gate_or_padded_copy_raises_the_peak(body, tmp_path):
    """In the float model, the most at one time is the input and the result of the op between the two layers."""
    file, sqnr_db = checked(body, tmp_path, activations="int8")
    _, arena = in_micro(file.contents, file.feed)
    assert arena <= 32 * 12 * 10 * (1.25 if "strides" in body else 2)
    assert sqnr_db > 25


def test_a_given_io_type_holds_where_sixteen_bits_are_used(tmp_path):
    file, _ = checked(BLOCKS["transformer"], tmp_path, io_type="int8", effort="default")
    assert {tensor.dtype for tensor in (file.network.inputs | file.network.outputs).values()} == {"int8"}
    assert "16 bits" in str(file.summary), file.summary
