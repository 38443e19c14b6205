"""Qualcomm's simulator of its NPU, opened without quantkit."""

import platform
import sys

import numpy as np
import pytest

from quantkit.graph.session import ort
from tests.quantization.networks import outputs_of, quantizers
from tests.quantized_models import sqnr_db

needs_simulator = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the simulator runs only on x86-64 Linux"
)
# By Qualcomm's numbers: the Snapdragon 8 Elite, the 8 Gen 1, and the QCS6490, which has no float16.
NEW_CHIP, OLD_CHIP, CHIP_WITHOUT_FLOATS = 69, 36, 93


def on_npu(model, samples, chip=NEW_CHIP, whole=True):
    """Each output, with the samples along axis 0. With `whole`, it fails if the NPU does not take every node."""
    import _cffi_backend  # noqa: F401 - before the simulator's own libffi, for the tests that need wgpu
    import onnxruntime_qnn as qnn

    if all(device.ep_name != qnn.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(chip)})
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    parts = (part for part in session.get_provider_graph_assignment_info() if part.ep_name != qnn.EP_NAME)
    left = {node.op_type for part in parts for node in part.get_nodes()} - {"QuantizeLinear", "DequantizeLinear"}
    assert not (whole and left), f"The NPU leaves {left} to the CPU."
    by_sample = [session.run(None, {session.get_inputs()[0].name: x}) for x in samples]
    return [np.concatenate(parts) for parts in zip(*by_sample, strict=True)]


def npu_error_db(model, quantized, samples, chip=NEW_CHIP, whole=True):
    """The worst output's SQNR on the NPU, against the float model."""
    pairs = zip(outputs_of(model, samples), on_npu(quantized, samples, chip, whole), strict=True)
    return min(sqnr_db([expected], [actual]) for expected, actual in pairs)


def widths(model):
    """The bits of each quantizer in a file, by the tensor that it reads."""
    return {name: 8 * zero_point.itemsize for name, (_, zero_point) in quantizers(model).items()}
