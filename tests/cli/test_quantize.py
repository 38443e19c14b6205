"""`quantkit quantize`, on the sample model."""

import re

import numpy as np
import onnx
import pytest

import quantkit
from tests.quantization.networks import error_db, outputs_of


@pytest.fixture
def quantize(cli, sample, tmp_path):
    return lambda *options: cli("quantize", sample.model, "-o", tmp_path / "q.onnx", *options)


def test_the_default_keeps_the_answers_and_ends_with_a_true_summary(quantize, sample, tmp_path):
    done, output, unseen = quantize("--data", sample.calibration), tmp_path / "q.onnx", [np.load(sample.evaluation)]
    assert done.code == 0
    lines = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in done.stdout.splitlines())
    assert lines["Size"].startswith(f"{output.stat().st_size / 1e3:.1f} kB")
    assert (lines["In int8"], lines["In float"]) == ("100.0% of the multiply-adds", "nothing")
    measured = error_db(sample.model, output, unseen, optimize=True)
    assert measured > 35
    assert measured - 3 < float(lines["Error"].split()[0]) < measured + 0.5
    before, after = (outputs_of(path, unseen, optimize=True)[0].argmax(axis=1) for path in (sample.model, output))
    assert (before == after).mean() > 0.99


@pytest.mark.parametrize("shape", ["3,1,8,8", "image=3,1,8,8"])
def test_a_shape_keeps_its_commas(quantize, sample, tmp_path, shape):
    assert quantize("--data", sample.calibration, "--samples", 6, "--effort", "fast", "--shape", shape).code == 0
    assert onnx.load(tmp_path / "q.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3


def test_the_summary_says_what_stayed_float_and_why(quantize, sample):
    done = quantize("--data", sample.calibration, "--samples", 4, "--exclude", "stem", "--exclude-ops", "Gemm")
    assert "'stem', 'logits': excluded" in done.stdout


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--target acl --effort fast --no-per-channel", {"target": "acl", "effort": "fast", "per_channel": False}),
        ("--no-symmetric-weights --method mse", {"symmetric_weights": False, "method": "mse"}),
        ("--symmetric-activations --activations int8", {"symmetric_activations": True, "activations": "int8"}),
        ("--weights-only --weight-bits 4", {"weights_only": True, "weight_bits": 4}),
    ],
)
def test_flags_mean_what_the_python_options_do(quantize, sample, tmp_path, flags, options):
    assert quantize("--data", sample.calibration, "--samples", 4, *flags.split()).code == 0
    expected = quantkit.quantize(sample.model, sample.calibration, samples=4, **options).model
    assert (tmp_path / "q.onnx").read_bytes() == expected.SerializeToString()


def test_a_table_or_weights_only_need_no_data(cli, quantize, sample, tmp_path):
    assert cli("calibrate", sample.model, "--data", sample.calibration, "-o", tmp_path / "table.json").code == 0
    for options in (["--calibration", tmp_path / "table.json"], ["--weights-only"]):
        done = quantize(*options)
        assert (done.code, "not measured" in done.stdout) == (0, True)
        assert error_db(sample.model, tmp_path / "q.onnx", [np.load(sample.evaluation)], optimize=True) > 30


def test_max_drop_reports_the_drop(quantize, sample):
    done = quantize("--data", sample.evaluation, "--labels", sample.labels, "--max-drop", 1, "--effort", "fast")
    assert done.code == 0
    figures = re.search(r"Top-1 is (\S+)% against (\S+)% in float, on 500 samples", done.stdout)
    assert float(figures[2]) - float(figures[1]) <= 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--min-sqnr 150", "meets the budget"), ("--exclude stme", "Did you mean 'stem'"), ("--min-sqnr nan", "min-sqnr")],
)
def test_a_failure_exits_non_zero_and_leaves_the_earlier_file(quantize, sample, tmp_path, flags, message):
    (tmp_path / "q.onnx").write_bytes(b"earlier")
    done = quantize("--data", sample.calibration, "--samples", 2, "--effort", "fast", *flags.split())
    assert done.code != 0
    assert message in " ".join(done.stderr.split())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_another_process_writes_the_same_bytes_whatever_its_hash_seed_and_threads(cli_process, sample, tmp_path):
    output, env = tmp_path / "q.onnx", {"PYTHONHASHSEED": "7", "OPENBLAS_NUM_THREADS": "3"}
    done = cli_process("quantize", sample.model, "--data", sample.calibration, "--samples", 32, "-o", output, env=env)
    assert done.code == 0
    assert (
        output.read_bytes() == quantkit.quantize(sample.model, sample.calibration, samples=32).model.SerializeToString()
    )
