"""The sample as a .tflite file, through every command; and what is refused."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantkit
from quantkit.errors import ModelError, OptionError
from tests.graph.support import run
from tests.quantized_models import sqnr_db
from tests.targets.tflite.cases import channels_last, float_operators, in_litert, network, samples


@pytest.fixture(scope="module")
def files(sample, tmp_path_factory):
    paths = {kind: tmp_path_factory.mktemp("tflite") / "digits.tflite" for kind in ("float32", "int8", "uint8")}
    for kind, path in paths.items():
        quantkit.quantize(sample.model, sample.calibration, path, io_type=kind, samples=32)
    return paths


@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
def test_the_sample_runs_in_litert_and_in_the_engine(kind, files, sample, cli, tmp_path):
    signature = Interpreter(str(files[kind])).get_signature_runner()
    given, made = signature.get_input_details()["image"], signature.get_output_details()["logits"]
    assert (given["name"], list(given["shape"]), made["name"]) == ("image", [1, 8, 8, 1], "logits")
    assert given["dtype"] == made["dtype"] == np.dtype(kind)
    assert float_operators(files[kind]) == []

    images = np.load(sample.evaluation)[:20]
    xs, (scale, zero_point) = channels_last(images), made["quantization"]
    if kind != "float32":
        xs = (np.rint(xs / given["quantization"][0]) + given["quantization"][1]).astype(kind)
    logits = np.concatenate([signature(image=x[None])["logits"] for x in xs]).astype(np.float32)
    expected = run(sample.model, {"image": images})
    assert sqnr_db(expected, [(logits - zero_point) * (scale or 1)]) > 33

    # `run` takes the samples of the float model, whatever the file's type and layout.
    np.save(tmp_path / "x.npy", images)
    assert cli("run", files[kind], "--data", tmp_path / "x.npy", "-o", tmp_path / "y.npz").code == 0
    in_engine = np.load(tmp_path / "y.npz")["logits"]
    assert in_engine.dtype == np.dtype(kind)
    assert sqnr_db(expected, [(in_engine.astype(np.float32) - zero_point) * (scale or 1)]) > 33


@pytest.mark.parametrize(("kind", "runtime"), [("float32", None), ("uint8", None), ("int8", "engine")])
def test_compare_takes_the_file_and_blames_its_layers(kind, runtime, files, sample):
    result = quantkit.compare(
        sample.model, files[kind], sample.evaluation, runtime=runtime, samples=24, layer_samples=2
    )
    assert (result.runtime, result.grade, result.int8_percent) == (runtime or "litert", "close", 100)
    assert result.size_bytes == files[kind].stat().st_size
    assert {"stem", "expand", "depthwise", "project", "logits"} <= {layer.name for layer in result.layers}
    # A factor that was lost on the way would show as an error of the order of the signal.
    assert min(layer.own_sqnr_db for layer in result.layers) > 30


def test_inspect_finds_nothing_that_acl_refuses(files, cli):
    found = json.loads(cli("inspect", files["int8"], "--json").stdout)
    assert len(found["layers"]) == 7
    assert not found["float_nodes"]
    assert all(node["acl_accepts"] for node in found["nodes"])


def test_a_table_serves_without_samples(sample, tmp_path):
    table = quantkit.calibrate(sample.model, sample.calibration, samples=16)
    result = quantkit.quantize(sample.model, None, tmp_path / "m.tflite", calibration=table)
    result.save(tmp_path / "again.tflite")
    x = np.load(sample.evaluation)[:1]
    assert (tmp_path / "again.tflite").stat().st_size == result.summary.quantized_bytes
    assert (
        sqnr_db(run(sample.model, {"image": x}), [in_litert(tmp_path / "m.tflite", image=channels_last(x))["logits"]])
        > 28
    )


def test_shapes_come_from_the_option_or_the_samples(tmp_path):
    model, path = network("a = Conv(x, wide) y = Relu(a)", "float[N,8,H,W] x"), tmp_path / "m.tflite"
    for options, shape in (({}, [1, 12, 10, 8]), ({"shape": ["x=2,8,12,10"]}, [2, 12, 10, 8])):
        quantkit.quantize(model, samples(4), path, effort="fast", **options)
        assert list(Interpreter(str(path)).get_input_details()[0]["shape"]) == shape
    with pytest.raises(OptionError, match="keep the sizes that the model fixes"):
        quantkit.quantize(model, samples(4), path, shape=["1,12,10,8"])


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_an_output_may_repeat_an_input_an_inner_tensor_or_another_output(kind, tmp_path):
    model = network("a = Conv(x, first) y = Conv(a, last) z = Identity(y) w = Identity(x)", outputs="y, z, a, w")
    quantkit.quantize(model, samples(2), tmp_path / "m.tflite", effort="fast", io_type=kind)
    result = quantkit.compare(model, tmp_path / "m.tflite", samples(2), layer_samples=0)
    assert [output.name for output in result.outputs] == ["y", "z", "a", "w"]
    assert result.sqnr_db > 28


def test_a_last_sigmoid_is_integer_with_integer_outputs(tmp_path):
    model = network("a = Conv(x, first) y = Sigmoid(a)", "float[N,8,H,W] x", "float[B,8,P,Q] y")
    quantkit.quantize(model, samples(2), tmp_path / "m.tflite", effort="fast", io_type="int8")
    (made,) = Interpreter(str(tmp_path / "m.tflite")).get_output_details()
    assert (made["dtype"], made["quantization"]) == (np.int8, (1 / 256, -128))


def test_boxes_and_scores_in_one_output_stay_float(tmp_path):
    model = network("a = Conv(x, first) s = Sigmoid(a) m = Mul(a, six) y = Concat<axis=1>(m, s)")
    result = quantkit.quantize(model, samples(2), tmp_path / "m.tflite", effort="fast", io_type="int8")
    assert in_litert(tmp_path / "m.tflite", x=np.zeros((1, 12, 10, 8), np.int8))["y"].dtype == np.float32
    assert "'y' must stay float32" in str(result.summary)


def test_an_op_without_an_integer_form_stays_float(tmp_path):
    model, path = network("a = Conv(x, first) z = Selu(a) y = Conv(z, last)"), tmp_path / "m.tflite"
    quantkit.quantize(model, samples(8), path, effort="fast")
    (x,) = samples(1)
    assert sqnr_db([channels_last(run(model, {"x": x})[0])], [in_litert(path, x=channels_last(x))["y"]]) > 28


def test_an_op_without_any_form_is_named_with_the_way_out(tmp_path):
    with pytest.raises(ModelError, match=r"cannot hold node 'odd' \(Atan\).*--outputs a "):
        quantkit.quantize(network("a = Conv(x, first) [odd] y = Atan(a)"), samples(2), tmp_path / "m.tflite")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.tflite", {"target": "portable"}, "writes an .onnx file"),
        ("m.tflite", {"weights_only": True}, "has int8 activations"),
        ("m.tflite", {"symmetric_weights": False}, "only symmetric"),
        ("m.onnx", {"io_type": "int8"}, "is for .tflite files"),
    ],
)
def test_options_that_the_format_cannot_honour(name, options, message, sample, tmp_path):
    with pytest.raises(OptionError, match=message):
        quantkit.quantize(sample.model, sample.calibration, tmp_path / name, **options)


def test_a_truncated_file_is_a_clear_error(files, cli, tmp_path):
    whole, path = files["int8"].read_bytes(), tmp_path / "bad.tflite"
    for contents in (b"", b"not a model", whole[:8], whole[:200], whole[: len(whole) // 2], whole[:-64]):
        path.write_bytes(contents)
        done = cli("inspect", path)
        assert done.code == 1
        assert "truncated, damaged or no .tflite file" in " ".join(done.stderr.split())


def test_a_damaged_file_is_an_error_or_still_runs(files, tmp_path):
    whole, path, rng = (
        np.frombuffer(files["int8"].read_bytes(), np.uint8),
        tmp_path / "bad.tflite",
        np.random.default_rng(0),
    )
    refused = 0
    for _ in range(40):
        damaged = whole.copy()
        damaged[rng.integers(8, len(whole), 6)] = rng.integers(0, 256, 6)
        path.write_bytes(damaged.tobytes())
        try:
            quantkit.Engine(path, device="reference").inspect()
        except ModelError:
            refused += 1
    assert refused > 10
