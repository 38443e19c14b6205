"""Each kind of model input, from files through quantize, run and compare."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(4, 3)).astype(np.float32)
PIXELS = RNG.integers(0, 256, (11, 3, 6, 6), np.uint8)
X = PIXELS / 255 - 0.5
GAINS = RNG.integers(1, 4, (11, 1, 1, 1))
SIZED = [X[:5], X[5:, :, :4, :5]]


def save_model(path, inputs, body):
    """A mean over the pixels of `real`, times WEIGHTS."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        net ({inputs}) => (float[?, 4] y) <float full = {{255}}, float half = {{0.5}}> {{
            {body}
            mixed = Conv(real, weights)
            pooled = GlobalAveragePool(mixed)
            y = Flatten(pooled)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[:, :, None, None], "weights"))
    onnx.save(model, path)


def scores(x):
    return x.mean(axis=(2, 3)) @ WEIGHTS.T


AS_IS = "real = Identity(x)"
KINDS = {
    "batch of 1": ("float[1, 3, 6, 6] x", AS_IS, [{"x": X}], scores(X)),
    "batch of 8": ("float[8, 3, 6, 6] x", AS_IS, [{"x": X}], scores(X)),
    "free size": ("float[N, 3, H, W] x", AS_IS, [{"x": x} for x in SIZED], np.vstack([scores(x) for x in SIZED])),
    "float16": ("float16[N, 3, 6, 6] x", "real = Cast<to = 1>(x)", [{"x": X}], scores(X)),
    "uint8": (
        "uint8[N, 3, 6, 6] x",
        "cast = Cast<to = 1>(x) unit = Div(cast, full) real = Sub(unit, half)",
        [{"x": PIXELS}],
        scores(X),
    ),
    "int64 beside float": (
        "float[8, 3, 6, 6] x, int64[8, 1, 1, 1] gain",
        "cast = Cast<to = 1>(gain) real = Mul(x, cast)",
        [{"x": X, "gain": GAINS}],
        scores(X * GAINS),
    ),
    "an empty input": (
        "float[1, 3, 6, 6] x, float[1, 3, rows, 6] more",
        "real = Concat<axis = 2>(x, more)",
        [{"x": X, "more": np.zeros((11, 3, 0, 6))}],
        scores(X),
    ),
}


def succeeds(cli, *arguments):
    finished = cli(*arguments)
    assert finished.code == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_input(cli, tmp_path, monkeypatch, kind):
    inputs, body, files, expected = KINDS[kind]
    monkeypatch.chdir(tmp_path)
    save_model("float.onnx", inputs, body)
    (tmp_path / "data").mkdir()
    for index, arrays in enumerate(files):
        np.savez(f"data/{index}.npz", **arrays)
    succeeds(cli, "quantize", "float.onnx", "--data", "data", "-o", "int8.onnx")
    succeeds(cli, "run", "int8.onnx", "--data", "data", "-o", "out.npz")
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], expected, atol=0.05 * np.abs(expected).max())
    assert json.loads(succeeds(cli, "compare", "float.onnx", "int8.onnx", "--data", "data", "--json"))["samples"] == 11


def test_class_folders_of_images_score_as_labelled_arrays_do(cli, sample, tmp_path):
    images, labels = np.load(sample.evaluation)[:40, 0], np.loadtxt(sample.labels, int)[:40]
    labels[:4] = (labels[:4] + 1) % 10  # The model is right on all 40, so these are its only misses.
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 240).astype(np.uint8)).save(tmp_path / f"photos/{label}/{index}.png")
    np.savez(tmp_path / "arrays.npz", image=images, labels=labels)
    quantized = tmp_path / "int8.onnx"
    succeeds(cli, "quantize", sample.model, "--data", sample.calibration, "--recipe", sample.recipe, "-o", quantized)
    for data in ([tmp_path / "arrays.npz"], [tmp_path / "photos", "--std", 240]):
        result = json.loads(succeeds(cli, "compare", sample.model, quantized, "--json", "--data", *data))
        assert result["classification"]["top1"]["float_percent"] == 90
