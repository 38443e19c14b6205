"""The summary is about the file that is written, in the runtime that it is for."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantkit
from quantkit.errors import DeviceError
from quantkit.evaluation import npu
from quantkit.evaluation.latency import Speed
from quantkit.quantization import summary as summary_module
from quantkit.quantization.checks import checker
from quantkit.targets.tflite import target as tflite_target
from tests.quantization.networks import classifier, images, network
from tests.quantization.test_transformers import encoder, tokens

PAIR = network("c = Conv(x, full) r = Relu(c) y = Conv(r, point)", "float[N,8,6,6] y")


def spoil_the_writer(monkeypatch, share):
    """The file gets biases that are so much too large."""
    convert = tflite_target.to_network

    def spoiled(*arguments, **options):
        file = convert(*arguments, **options)
        for operator in (each for each in file.operators if each.kind == "CONV_2D" and each.outputs[0].affine):
            bias = operator.inputs[2]
            bias.data = bias.data + np.int32(share * 127 * 127)
        return file

    monkeypatch.setattr(tflite_target, "to_network", spoiled)


@pytest.mark.parametrize("options", [{}, {"min_sqnr": 30}], ids=str)
def test_what_a_broken_writer_makes_is_not_written(options, monkeypatch, tmp_path):
    spoil_the_writer(monkeypatch, 1)
    with pytest.raises(DeviceError, match=r"does not compute in LiteRT.*Nothing is written"):
        quantkit.quantize(PAIR, images(16), tmp_path / "m.tflite", effort="fast", **options)
    assert not list(tmp_path.iterdir())


def test_a_slight_fault_of_the_writer_shows_in_the_figures(monkeypatch, tmp_path):
    right = quantkit.quantize(PAIR, images(32), tmp_path / "m.tflite", effort="fast").summary
    spoil_the_writer(monkeypatch, 0.03)
    summary = quantkit.quantize(PAIR, images(32), tmp_path / "m.tflite", effort="fast").summary
    found = quantkit.compare(PAIR, tmp_path / "m.tflite", images(32, seed=9), layer_samples=0)
    assert found.sqnr_db - 4 < summary.sqnr_db < min(found.sqnr_db + 0.5, right.sqnr_db - 4)
    assert "in LiteRT on one thread" in str(summary)


def test_the_inputs_and_outputs_are_those_of_the_file(tmp_path):
    summary = quantkit.quantize(PAIR, images(2), tmp_path / "m.tflite", effort="fast", io_type="int8").summary
    litert = Interpreter(str(tmp_path / "m.tflite"))
    (x,), (y,) = litert.get_input_details(), litert.get_output_details()
    for port, detail in zip((*summary.inputs, *summary.outputs), (x, y), strict=True):
        assert (port.shape, port.dtype, port.layout) == (tuple(detail["shape"]), "int8", "NHWC")
        assert (port.scale, port.zero_point) == pytest.approx(detail["quantization"])
        assert f"NHWC, with scale {port.scale:.6g} and zero point {port.zero_point}" in str(summary)
    assert "Input     'x': float32 [N, 8, 8, 8] NCHW" in str(quantkit.quantize(PAIR, images(2), effort="fast").summary)


def test_samples_of_other_shapes_are_checked_in_files_of_their_own(tmp_path):
    model = network("c = Conv(x, full) y = Conv(c, point)", inputs="float[N,8,H,W] x")
    data = [*images(1), *images(19, shape=(8, 6, 10))]
    summary = quantkit.quantize(model, data, tmp_path / "m.tflite", effort="fast").summary
    assert (summary.inputs[0].shape, summary.checked_samples, summary.grade) == ((1, 8, 8, 8), 4, "close")


def test_a_file_that_was_not_tried_on_its_device_says_so(monkeypatch):
    monkeypatch.setattr(npu, "is_installed", lambda: False)
    summary = quantkit.quantize(PAIR, images(2), target="qnn", effort="fast").summary
    assert "not tried on Qualcomm's NPU" in str(summary) and "pip install onnxruntime-qnn" in str(summary)
    assert (summary.int8_share, summary.speedup) == (1, None)


def test_close_never_stands_beside_an_estimate_that_is_broken(monkeypatch):
    assert quantkit.quantize(PAIR, images(16), effort="fast").summary.grade == "close"
    monkeypatch.setattr(checker, "sqnr_bound", lambda *_: 8.0)
    summary = quantkit.quantize(PAIR, images(16), effort="fast").summary
    assert (summary.grade, summary.sqnr_db) == ("different", 8) and "may be far off" in str(summary)


def test_repeats_of_one_sample_are_not_called_close():
    assert quantkit.quantize(classifier(), images(1) * 20, effort="fast").summary.grade == "different"


def test_in_float_names_what_takes_time_and_no_reshapes():
    summary = quantkit.quantize(encoder(), tokens(4), effort="fast").summary
    row = str(summary).partition("In float")[2]
    assert "Reshape" in {node.op_type for node in summary.float_nodes}
    assert "LayerNormalization" in row and "Reshape" not in row


@pytest.mark.parametrize("latency_ms", [0.5, 2.0])
def test_a_file_that_is_slower_than_float_is_pointed_to_compile(latency_ms, monkeypatch):
    monkeypatch.setattr(summary_module, "measure_speed", lambda *_: Speed(latency_ms, 1.0, 1.0))
    text = str(quantkit.quantize(PAIR, images(2), effort="fast").summary)
    assert ("quantkit compile" in text) == ("so slower" in text) == (latency_ms > 1)
