"""What newcomers type by mistake. Each gets the way out, and loses no file."""

import pytest


@pytest.mark.parametrize(
    ("words", "code", "way_out"),
    [
        ("quantize MODEL SAMPLES -o new.onnx", 2, "after --data"),
        ("quantize MODEL --data SAMPLES --mean 1 2 3 -o new.onnx", 2, "'2' and 1 more"),
        ("quantize MODEL --data photos/*.jpg -o new.onnx", 1, "Give the folder"),
        ("quantize MODEL --data table.json -o new.onnx", 1, "--calibration"),
        ("quantize MODEL --calibration SAMPLES -o new.onnx", 1, "--data"),
        ("quantize MODEL --calibration . -o new.onnx", 1, "--data"),
        ("calibrate MODEL --data SAMPLES -o int8.onnx", 1, "End it in .json"),
        ("calibrate MODEL --data SAMPLES --percentile 0.999 -o new.json", 1, "(--percentile) must be at least 50"),
        ("compare MODEL --report int8.onnx MODEL --data SAMPLES", 1, "End it in .html"),
    ],
)
def test_a_mistake_gets_its_way_out(words, code, way_out, cli, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = {"int8.onnx": "a model", "table.json": "{}"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    finished = cli(*({"MODEL": sample.model, "SAMPLES": sample.calibration}.get(word, word) for word in words.split()))
    assert finished.code == code and way_out in finished.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_no_layer_of_a_float_model_is_blamed(cli, sample):
    finished = cli("compare", sample.model, sample.model, "--data", sample.evaluation, "--samples", 2)
    assert "no quantized tensors" in finished.stderr and "quantize with" not in finished.stdout
