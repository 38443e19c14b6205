"""Writes the sample, each form of the writer and some random CNNs as .tflite, and compares Arm NN with the engine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import quantkit
from tests.random_models import random_model
from tests.targets.tflite.cases import BETWEEN_LAYERS, between_layers, samples

# The engine computes one node of these in float. That can round the other way, and the next layer adds such steps up.
NEARLY_EQUAL = ("constant map", "difference", "strided pool without its padding")


def write_files(folder):
    for kind in ("int8", "uint8"):
        sample = "calibration/digits.onnx", "calibration/digits-calibration.npy"
        quantkit.quantize(*sample, folder / f"digits {kind}.tflite", io_type=kind)
    models = {name: (between_layers(name), samples()) for name in BETWEEN_LAYERS}
    models |= {f"random {seed}": (random_model(seed).proto, random_model(seed).samples(8)) for seed in range(12)}
    for name, (model, data) in models.items():
        quantkit.quantize(model, data, folder / f"{name}.tflite", io_type="int8", effort="fast")
    for path in map(Path, sys.argv[1:]):
        shutil.copy(path, folder)


def expected_outputs(path):
    """The engine's outputs for random levels, which are stored beside the file."""
    engine, random = quantkit.Engine(path, rounding="acl-24"), np.random.default_rng(0)
    feed = {
        given.name: random.integers(0, 256, given.shape, np.uint8).view("uint8" if "uint8" in given.type else "int8")
        for given in engine.get_inputs()
    }
    np.savez(path.with_suffix(".in.npz"), **feed)
    return dict(zip((output.name for output in engine.get_outputs()), engine.run(None, feed), strict=True))


def agrees(path, expected):
    with np.load(path.with_suffix(".out.npz")) as real:
        pairs = [(real[name].reshape(wanted.shape), wanted) for name, wanted in expected.items()]
    steps = 2 if path.stem in NEARLY_EQUAL else 0
    return all(
        np.allclose(actual, wanted, 0, 1e-4 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps)
        for actual, wanted in pairs
    )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch))
        expected = {path: expected_outputs(path) for path in sorted(Path(scratch).glob("*.tflite"))}
        subprocess.run([*os.environ["ARM_PYTHON"].split(), ".ci/armnn_run.py", *expected], check=True)
        differing = [path.stem for path, outputs in expected.items() if not agrees(path, outputs)]
    print(f"Arm NN agrees with the engine on {len(expected) - len(differing)} of {len(expected)} files.")
    sys.exit(f"It differs on: {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
