"""A model that was quantized elsewhere becomes a .tflite file with the same scales and weights, without data."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import quantkit
from quantkit.errors import ModelError, OptionError
from tests.graph.support import parse, run
from tests.quantization.sources.support import opened, operators, outputs_in_litert, sqnr

RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.random((8, 3, 12, 10), np.float32)
FLOAT = parse(
    """(float[1,3,12,10] x) => (float[1,5] y) {
        a = Conv<pads=[1,1,1,1]>(x, first, bias) r = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        d = Conv<group=8, pads=[1,1,1,1]>(p, thin, bias) s = Sigmoid(d) m = Mul(d, s) t = Add(m, p)
        j = Concat<axis=1>(t, p) g = GlobalAveragePool(j) f = Flatten(g) y = Gemm<transB=1>(f, dense, row)
    }""",
    **{"first": (8, 3, 3, 3), "bias": (8,), "thin": (8, 1, 3, 3), "dense": (5, 16), "row": (5,)},
)
PEERS = {
    "int8": {},
    "uint8 by channel": {"per_channel": True, "activation_type": ort.QuantType.QUInt8},
    "operators": {
        "per_channel": True,
        "activation_type": ort.QuantType.QUInt8,
        "quant_format": ort.QuantFormat.QOperator,
    },
    "uint8 weights": {"activation_type": ort.QuantType.QUInt8, "weight_type": ort.QuantType.QUInt8},
    "a pair for each reader": {"extra_options": {"DedicatedQDQPair": True, "AddQDQPairToWeight": True}},
}


class Reader(ort.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": x[None]} for x in SAMPLES)

    def get_next(self):
        return next(self.feeds, None)


def outputs(model, samples=SAMPLES):
    y = np.concatenate([run(model, {"x": x[None]})[0] for x in samples])
    return np.moveaxis(y, 1, -1)


def converted(model, path):
    """The summary, and what the file gives for the samples."""
    return quantkit.quantize(model, output=path).summary, outputs_in_litert(path, np.moveaxis(SAMPLES, 1, -1))


@pytest.mark.parametrize("peer", PEERS)
def test_onnx_runtimes_files_keep_their_accuracy_and_run_in_int8(peer, tmp_path):
    onnx.save(FLOAT, tmp_path / "float.onnx")
    ort.quantize_static(tmp_path / "float.onnx", source := tmp_path / "peer.onnx", Reader(), **PEERS[peer])
    summary, actual = converted(source, path := tmp_path / "m.tflite")
    assert sqnr(outputs(FLOAT), actual) > sqnr(outputs(FLOAT), outputs(source)) - (4 if "weights" in peer else 1.5)
    assert all(operator.endswith(" int8") for operator in operators(path)[:-1])
    assert ("rounded again" in str(summary)) == (peer == "uint8 weights")


def fake(x, name, scale="step", zero="zero", axis=""):
    """A quantizer and its inverse, as training puts them in."""
    pair = f"{axis}(%s, {scale}, {zero})"
    return f"{name}_levels = QuantizeLinear{pair % x} {name} = DequantizeLinear{pair % f'{name}_levels'} "


STEPS = RANDOM.uniform(0.004, 0.008, 8).astype(np.float32)
CONSTANTS = {
    **{"step": 0.03, "fine": 1 / 127, "zero": np.int8(0), "steps": STEPS, "zeros": np.zeros(8, np.int8)},
    **{"first": (8, 3, 3, 3), "thin": (8, 1, 3, 3), "dense": (8, 10), "bias": (8,), "none": 0.0, "six": 6.0},
    **{"gains": RANDOM.uniform(0.5, 1.5, 8) * [1, -1, 1, 1, 1, 0, 1, 1], "ones": np.ones(8)},
    **{"ranges": STEPS * 2, "unsigned": np.zeros(8, np.uint8), "offsets": np.arange(100, 140, 5, np.uint8)},
    **{"tiny": np.float32([1e-12, *STEPS[1:]])},
    **{"huge": np.float32([2000, *STEPS[1:]]), "loud": RANDOM.normal(0, 0.2, (8, 3, 3, 3))},
}
CONSTANTS["loud"][0] = -2000
WEIGHTS = fake("x", "input", "fine") + fake("first", "w", "steps", "zeros", "<axis=0>")
LAYER = WEIGHTS + "a = Conv(input, w, bias) "
DEPTHWISE = (
    fake("thin", "v", "steps", "zeros", "<axis=0>") + "b = Conv<group=8, pads=[1,1,1,1]>(c, v) " + fake("b", "y")
)
# Each with the operators that it must become, between its QUANTIZE and its DEQUANTIZE.
TRAINED = {
    "float weights behind a quantizer": (LAYER + fake("a", "y"), "CONV_2D"),
    "a batch norm": (
        LAYER + "n = BatchNormalization(a, gains, bias, bias, ones) r = Relu(n) " + fake("r", "y"),
        "CONV_2D",
    ),
    "a quantizer only after the pool": (
        LAYER + "p = MaxPool<kernel_shape=[2,2]>(a) " + fake("p", "y"),
        "CONV_2D MAX_POOL_2D",
    ),
    "a scale for each channel": (
        LAYER + "r = Clip(a, none, six) " + fake("r", "c", "ranges", "unsigned") + DEPTHWISE,
        "CONV_2D DEPTHWISE_CONV_2D",
    ),
    "a zero point for each channel": (LAYER + fake("a", "c", "ranges", "offsets") + DEPTHWISE, None),
    "a dead channel": (LAYER.replace("steps", "tiny") + fake("a", "y"), "CONV_2D"),
    "a channel that always saturates": (
        LAYER.replace("steps", "huge").replace("(first", "(loud") + fake("a", "y"),
        None,
    ),
    "weights that are turned": (
        fake("x", "input", "fine") + fake("dense", "w", "steps", "zeros", "<axis=0>") + "t = Transpose(w) "
        "a = MatMul(input, t) " + fake("a", "y"),
        None,
    ),
}


def trained(body, inputs="float[N,3,12,10] x"):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return parse(
        f"({inputs}) => (y) {{ {body} }}", **{name: CONSTANTS[name] for name in sorted(words & CONSTANTS.keys())}
    )


@pytest.mark.parametrize("case", TRAINED)
def test_a_model_from_quantization_aware_training_gives_the_same_levels(case, tmp_path):
    (body, kinds), path = TRAINED[case], tmp_path / "m.tflite"
    expected, (_, actual) = outputs(trained(body)), converted(trained(body), path)
    steps_off = np.rint(np.abs(expected - actual.reshape(expected.shape)) / 0.03)
    assert steps_off.max() <= 1
    assert steps_off.mean() < 0.02 < expected.std()
    assert kinds is None or operators(path)[1:-1] == [f"{kind} int8" for kind in kinds.split()]


def test_scales_and_weights_are_kept(tmp_path):
    model = trained(LAYER + fake("a", "y"))
    quantkit.quantize(model, output=tmp_path / "m.tflite", io_type="int8")
    interpreter = opened(tmp_path / "m.tflite")
    tensors = {tuple(tensor["shape"]): tensor for tensor in interpreter.get_tensor_details()}
    scales = [
        tensors[shape]["quantization_parameters"]["scales"] for shape in [(1, 12, 10, 3), (8, 3, 3, 3), (1, 10, 8, 8)]
    ]
    np.testing.assert_array_equal(np.concatenate(scales), np.float32([1 / 127, *STEPS, 0.03]))
    model.graph.output.add(name="w_levels")
    levels = run(model, {"x": SAMPLES[:1]})[1]
    np.testing.assert_array_equal(interpreter.get_tensor(tensors[8, 3, 3, 3]["index"]), np.moveaxis(levels, 1, -1))


@pytest.mark.parametrize(("end", "target"), [(fake("a", "y"), "acl"), ("y = Relu(a)", "litert")])
def test_a_layer_that_ends_in_float_makes_it_a_file_for_litert(end, target, tmp_path):
    summary, actual = converted(model := trained(LAYER + end), tmp_path / "m.tflite")
    assert summary.target == target
    assert ("end in float" in str(summary)) == (target == "litert")
    assert sqnr(outputs(model), actual) > 45


def test_ends_that_are_levels_follow_the_io_type(tmp_path):
    body = LAYER.replace("input_levels = QuantizeLinear(x, fine, zero)", "input_levels = Identity(x)")
    model = trained(body + "y = QuantizeLinear(a, step, zero)", "int8[1,3,12,10] x")
    quantkit.quantize(model, output=tmp_path / "m.tflite", io_type="int8")
    levels = np.int8(SAMPLES * 127)
    actual = outputs_in_litert(tmp_path / "m.tflite", np.moveaxis(levels, 1, -1))
    np.testing.assert_allclose(actual / 0.03, outputs(model, levels), atol=1.01)


REFUSED = {
    "Only the model's weights": fake("first", "w", "steps", "zeros", "<axis=0>") + "y = Conv(x, w)",
    "Only static scales": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "by another scale": LAYER + "q = QuantizeLinear(a, step, zero) y = DequantizeLinear(q, fine, zero)",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_kept_is_refused_with_the_cause(message, tmp_path):
    with pytest.raises(ModelError, match=message):
        quantkit.quantize(trained(REFUSED[message]), output=tmp_path / "m.tflite")


def test_free_sizes_need_a_shape(tmp_path):
    model = trained(LAYER + fake("a", "y"), "float[n,3,h,w] x")
    with pytest.raises(quantkit.OptionError, match="Give that of 'x' with --shape"):
        quantkit.quantize(model, output=tmp_path / "m.tflite")
    summary = quantkit.quantize(model, output=tmp_path / "m.tflite", shape="1,3,12,10").summary
    assert summary.inputs[0].shape == (1, 12, 10, 3)


@pytest.mark.parametrize("options", [{"exclude_ops": ["Conv"]}, {"per_channel": False}, {"activations": "int16"}])
def test_another_encoding_is_refused(options, tmp_path):
    with pytest.raises(OptionError, match="keeps its scales"):
        quantkit.quantize(trained(LAYER + fake("a", "y")), output=tmp_path / "m.tflite", **options)
