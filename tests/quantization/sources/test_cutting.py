"""--outputs."""

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import ModelError, OptionError
from tests.graph.support import parse, run
from tests.quantization.sources.support import opened, outputs_in_litert, sqnr

SAMPLES = np.random.default_rng(0).normal(0, 1, (16, 3, 8, 6)).astype(np.float32)
WEIGHTS = {"first": (8, 3, 3, 3), "head": (4, 8, 1, 1)}
LAYERS = "a = Conv(x, first) features = Relu(a) [last] scores = Conv(features, head)"
MODEL = parse(
    f"(float[1,3,8,6] x, float[1] limit) => (y) {{ {LAYERS} s = Sub(scores, limit) y = Unique(s) }}", **WEIGHTS
)


def test_a_model_is_cut_and_compared_with_the_whole_one(cli, tmp_path):
    onnx.save(MODEL, whole := tmp_path / "float.onnx")
    np.save(data := tmp_path / "x.npy", SAMPLES)
    assert cli("quantize", whole, "--data", data, "--outputs", "scores,features", "-o", tmp_path / "m.tflite").code == 0
    interpreter = opened(tmp_path / "m.tflite")
    ends = [*interpreter.get_input_details(), *interpreter.get_output_details()]
    assert [end["name"] for end in ends] == ["x", "scores", "features"]
    (expected,) = run(parse(f"(float[N,3,8,6] x) => (scores) {{ {LAYERS} }}", **WEIGHTS), {"x": SAMPLES})
    true = sqnr(np.moveaxis(expected, 1, -1), outputs_in_litert(tmp_path / "m.tflite", np.moveaxis(SAMPLES, 1, -1)))
    result = quantkit.compare(whole, tmp_path / "m.tflite", data)
    assert result.outputs[0].sqnr_db == pytest.approx(true, abs=0.1)
    assert true > 30
    assert "last" in [layer.name for layer in result.layers]
    with pytest.raises(ModelError, match="which the float model lacks"):
        quantkit.compare(parse("(float[1,3,8,6] x) => (y) { y = Relu(x) }"), tmp_path / "m.tflite", data)


def test_a_table_of_the_whole_model_serves_the_cut_one(sample):
    table = quantkit.calibrate(sample.model, sample.calibration, samples=8)
    model = quantkit.quantize(sample.model, calibration=table, outputs=["residual"]).model
    assert [output.name for output in model.graph.output] == ["residual"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("score", "no tensor 'score'. Did you mean 'scores'"),
        ("last", "is a node. Give 'scores'"),
        ("head", "a constant"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(OptionError, match=message):
        quantkit.quantize(MODEL, SAMPLES, outputs=[name])
