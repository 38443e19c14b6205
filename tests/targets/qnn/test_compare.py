"""`compare` on files with 16-bit tensors, on the CPU and on the simulator."""

import json
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import DeviceError, ModelError, OptionError
from quantkit.evaluation.npu import Npu
from quantkit.graph.load import load
from tests.quantization.networks import classifier, images, network
from tests.targets.qnn.simulator import CHIP_WITHOUT_FLOATS, needs_simulator, npu_error_db, widths
from tests.targets.qnn.test_widths import chain, for_npu, mixed_chain


@pytest.fixture(scope="module")
def mixed():
    return chain(4), mixed_chain(4).model


def test_each_layer_has_the_width_of_its_result(mixed):
    result = quantkit.compare(*mixed, images(4))
    bits = {tensor.name: tensor.bits for layer in result.layers for tensor in layer.quantized_tensors}
    assert len(bits) == 13 and {name for name in bits if bits[name] == 16} == {"t4"}
    assert result.tensor_bits == widths(mixed[1])
    assert any("--runtime qnn" in note for note in result.notes) and not result.warnings


def test_a_spoiled_16_bit_range_is_blamed_on_its_layer(mixed):
    model, spoiled = mixed[0], onnx.load_from_string(mixed[1].SerializeToString())
    (quantizer,) = (node for node in spoiled.graph.node if node.input[0] == "t4")
    (scale,) = (tensor for tensor in spoiled.graph.initializer if tensor.name == quantizer.input[1])
    scale.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) / np.float32(4), scale.name))
    worst = quantkit.compare(model, spoiled, images(4)).layers[0]
    assert worst.tensor == "t4" and worst.clipped_percent > 50


@needs_simulator
def test_the_simulator_gives_its_own_figures_and_no_speed(mixed):
    result = quantkit.compare(*mixed, images(4), runtime="qnn", layer_samples=0)
    assert result.sqnr_db == pytest.approx(npu_error_db(*mixed, images(4)), abs=0.3)
    assert result.sqnr_db != quantkit.compare(*mixed, images(4), layer_samples=0).sqnr_db
    assert (result.runtime, result.simulated, result.on_cpu, result.int8_percent) == ("qnn", True, (), 100)
    assert result.latency_ms is None and result.speedup is None


@needs_simulator
@pytest.mark.slow
def test_the_command_says_that_it_simulated_and_what_stayed_on_the_cpu(cli, cli_process, tmp_path):
    model = network("c = Conv(x, point) [odd] e = Sinh(c) y = Conv(e, point2)")
    paths, data = [tmp_path / "float.onnx", tmp_path / "npu.onnx"], tmp_path / "data.npy"
    onnx.save(model, paths[0])
    for_npu(model, output=paths[1])
    np.save(data, np.concatenate(images(4)))
    arguments = ["compare", *paths, "--data", data, "--runtime", "qnn"]
    said = " ".join(cli(*arguments, "--report", tmp_path / "page.html").stdout.split())
    assert "simulator" in said and "leaves 1 Sinh to the CPU" in said and "as fast" not in said
    assert "simulator of Qualcomm" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert json.loads(cli_process(*arguments, "--json", "--layer-samples", 0).stdout)["on_cpu"] == ["odd"]


@needs_simulator
def test_a_worker_gets_a_model_to_compile_for_itself(mixed):
    npu, feed = Npu(load(mixed[1])), {"x": images(1)[0]}
    np.testing.assert_array_equal(npu.run(feed)["y"], pickle.loads(pickle.dumps(npu)).run(feed)["y"])


@needs_simulator
def test_the_simulator_acts_as_the_chosen_chip():
    model = network("c = Conv(x, point) [odd] e = Selu(c) y = Conv(e, point2)")
    compare = partial(quantkit.compare, model, for_npu(model).model, images(2), runtime="qnn", layer_samples=0)
    assert "odd" not in compare().on_cpu and "odd" in compare(soc_model=CHIP_WITHOUT_FLOATS).on_cpu
    with pytest.raises(DeviceError, match=r"--soc-model 999\) takes no node"):
        compare(soc_model=999)


@needs_simulator
def test_a_file_that_does_not_open_is_not_blamed_on_the_samples():
    model = network("c = Conv(x, point) [kept] y = Conv(c, full)")
    proto = for_npu(model, exclude=["kept"]).model
    with pytest.raises(DeviceError, match=r"^The simulator .* does not open the model.*kept") as caught:
        quantkit.compare(model, proto, images(2), runtime="qnn", soc_model=CHIP_WITHOUT_FLOATS)
    assert "sample" not in str(caught.value)


def test_free_shapes_and_a_missing_extra_are_explained(mixed, monkeypatch):
    with pytest.raises(ModelError, match=r"fixed shapes.*--target qnn"):
        quantkit.compare(classifier(), quantkit.quantize(classifier(), images(4)).model, images(4), runtime="qnn")
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    assert for_npu(mixed[0]).summary.grade == "close"
    with pytest.raises(OptionError, match="pip install onnxruntime-qnn"):
        quantkit.compare(*mixed, images(4), runtime="qnn")


@needs_simulator
def test_wgpu_still_loads_after_the_simulator(mixed, tmp_path):
    onnx.save(mixed[1], tmp_path / "npu.onnx")
    script = """from quantkit.evaluation.npu import Npu
from quantkit.graph.load import load
assert not Npu(load("npu.onnx")).on_cpu
import wgpu.backends.wgpu_native"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
