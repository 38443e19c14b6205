"""Each op comes out as int8 operators that real LiteRT runs to the float model's result, and that the engine reads."""

import numpy as np
import pytest

import quantkit
from quantkit.quantization import tuning
from tests.graph.support import run
from tests.quantized_models import sqnr_db
from tests.random_models import random_model
from tests.targets.tflite.cases import (
    BETWEEN_LAYERS,
    between_layers,
    channels_last,
    float_operators,
    in_litert,
    network,
    operators,
    samples,
)

# A wrong weight, pad or axis leaves far less than this. The networks are too small for it to be much more.
LEAST_DB = 20


def written(model, xs, path, **options):
    """The float model's output and the file's, in the file's layout, once the engine has agreed with LiteRT."""
    quantkit.quantize(model, xs, path, **{"effort": "fast"} | options)
    engine = quantkit.Engine(path, rounding="onnx", device="reference")
    x = xs[0] if list(xs[0].shape) == list(engine.get_inputs()[0].shape) else channels_last(xs[0])
    actual, (expected,) = in_litert(path, x=x)["y"], run(model, {"x": xs[0]})
    assert sqnr_db([actual], engine.run(None, {"x": x})) > 27
    return [expected if expected.shape == actual.shape else channels_last(expected)], [actual]


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_between_layers_everything_is_integer(name, tmp_path):
    assert sqnr_db(*written(between_layers(name), samples(2), tmp_path / "m.tflite")) > LEAST_DB
    assert float_operators(tmp_path / "m.tflite") == []


@pytest.mark.parametrize("seed", range(12))
def test_random_cnn(seed, tmp_path):
    model = random_model(seed)
    effort = "default" if seed % 4 == 0 else "fast"
    assert sqnr_db(*written(model.proto, model.samples(8), tmp_path / "m.tflite", effort=effort)) > LEAST_DB


TAILS = {
    "softmax": "y = Softmax<axis=1>(a)",
    "log-softmax": "y = LogSoftmax<axis=2>(a)",
    "decoding": """s = Sigmoid(a) e = Exp(a) m = Mul(e, places) j = Concat<axis=1>(s, m) r = Flatten<axis=2>(j)
        y = Transpose(r)""",
    "upsampled": 'y = Resize<mode="cubic">(a, , by2)',
    "normalized": "n = ReduceL2(a, channel) y = Div(a, n)",
    "instance norm": "y = InstanceNormalization(a, bias, bias)",
    "activations": """e = Elu<alpha=0.5>(a) s = Softplus(e) h = HardSigmoid(s) m = Mish(h)
        p = PRelu(a, gains) y = Max(m, p)""",
    "product": "t = Transpose<perm=[0,1,3,2]>(a) y = MatMul(a, t)",
}


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_computes_in_float(name, tmp_path):
    model = network(f"a = Conv(x, first) {TAILS[name]}")
    assert sqnr_db(*written(model, samples(2), tmp_path / "m.tflite")) > LEAST_DB
    assert "CONV_2D" in {name for name, in_float in operators(tmp_path / "m.tflite") if not in_float}


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("a = Conv(x, first) r = Relu(a) f = Flatten(r) y = Gemm<transB=1>(f, whole)", "float[N,8,12,10] x"),
        ("t = Transpose<perm=[0,3,1,2]>(x) a = Conv(t, wide) y = Transpose<perm=[0,2,3,1]>(a)", "float[N,8,12,8] x"),
        ("a = Conv(x, first) r = Reshape(a, signal) y = Transpose<perm=[0,2,1]>(r)", "float[N,8,12,10] x"),
    ],
)
def test_no_transpose_is_needed(body, inputs, tmp_path):
    xs = samples(2, (8, 12, 8) if "12,8" in inputs else (8, 12, 10))
    assert sqnr_db(*written(network(body, inputs), xs, tmp_path / "m.tflite")) > LEAST_DB
    assert {name for name, _ in operators(tmp_path / "m.tflite")} <= {"QUANTIZE", "CONV_2D", "RESHAPE", "DEQUANTIZE"}


@pytest.mark.parametrize("activation", ["silu", "hard-swish", "leaky relu"])
def test_equalization_passes_through_an_activation(activation, tmp_path):
    """Without it, the small channels would lie within a step or two of the large ones' grid."""
    sizes, rng = np.geomspace(0.05, 20, 8, dtype=np.float32), np.random.default_rng(0)
    first, last = (
        rng.normal(0, 0.4, (8, 8, 1, 1)) * sizes[:, None, None, None],
        np.ones((8, 1, 1, 1)) / sizes[:, None, None, None],
    )
    model = network(
        f"a = Conv(x, first) {BETWEEN_LAYERS[activation]} y = Conv<group=8>(z, last)", first=first, last=last
    )
    assert sqnr_db(*written(model, samples(4), tmp_path / "m.tflite")) > 27


def test_a_grey_channel_last_input_keeps_its_layout(tmp_path):
    """Keras exports move a single channel with a Reshape."""
    model = network(
        "r = Reshape(x, planar) y = Conv(r, stem)",
        "float[1,12,10,1] x",
        planar=np.int64([1, 1, 12, 10]),
        stem=(4, 1, 3, 3),
    )
    xs = samples(2, (12, 10, 1))
    assert sqnr_db(*written(model, xs, tmp_path / "m.tflite")) > LEAST_DB
    assert list(quantkit.Engine(tmp_path / "m.tflite").get_inputs()[0].shape) == [1, 12, 10, 1]


def test_copies_refine_a_channel_that_one_scale_cannot_hold(tmp_path, monkeypatch):
    """A rare large value sets the channel's step, and the output reads only its small ones, which a clamp picks."""
    xs = samples(8)
    spike, amplifier = np.zeros((8, 8, 1, 1)), np.eye(8).reshape(8, 8, 1, 1)
    spike[0, 0] = 0.3
    for x in xs:
        x[0, 1, 0, 0] = 4
        x[0, 1].ravel()[1:] = 0
    amplifier[0, 1] = 40
    model = network(
        "a = Conv(x, amplifier) r = Relu(a) c = Conv(r, spike) y = Tanh(c)", amplifier=amplifier, spike=spike
    )
    monkeypatch.setattr(tuning, "PRICE_DB", 0.1)  # In so small a model, any copy is a large share of the time.
    with_copies = sqnr_db(*written(model, xs, tmp_path / "m.tflite", effort="default"))
    monkeypatch.setattr(tuning, "PRICE_DB", 1e9)
    assert with_copies > sqnr_db(*written(model, xs, tmp_path / "m.tflite", effort="default")) + 6


def test_a_gate_that_stays_nearly_shut_keeps_its_precision(tmp_path):
    """Half of the gates stay below 0.1, and the next layer makes up for that."""
    shut = np.arange(8) % 2 == 0
    constants = {
        "mixer": np.eye(8).reshape(8, 8, 1, 1) * 0.2,
        "bias": np.where(shut, -2.3, 2.0),
        "last": np.where(shut, 25.0, 1.0).reshape(8, 1, 1, 1),
    }
    model = network(f"a = Conv(x, first) {BETWEEN_LAYERS['excitation']} y = Conv<group=8>(z, last)", **constants)
    assert sqnr_db(*written(model, samples(64), tmp_path / "m.tflite", effort="default")) > 31


def test_a_channel_costs_only_its_weights_its_bias_and_their_scales(tmp_path):
    body = " ".join(f"d{n + 1} = Conv<group=512>(d{n}, each) " for n in range(8))
    model = network(f"d0 = Conv(x, grown) {body} y = Identity(d8)", grown=(512, 8, 1, 1), each=(512, 1, 1, 1))
    quantkit.quantize(model, samples(2), tmp_path / "m.tflite", effort="fast")
    assert (tmp_path / "m.tflite").stat().st_size < 512 * (8 + 9 * (1 + 4 + 4 + 4)) + 16000
