"""Qualcomm's simulator of its NPU, opened without quantkit, and with the fall back to the CPU switched off."""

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


def on_npu(model, samples):
    """Each output, with the samples along axis 0. It fails if the NPU does not take every node."""
    import onnxruntime_qnn as qnn

    if all(device.ep_name != qnn.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices[:1], settings)
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    by_sample = [session.run(None, {session.get_inputs()[0].name: x}) for x in samples]
    return [np.concatenate(parts) for parts in zip(*by_sample, strict=True)]


def npu_error_db(model, quantized, samples):
    """The worst output's SQNR on the NPU, against the float model."""
    pairs = zip(outputs_of(model, samples), on_npu(quantized, samples), strict=True)
    return min(sqnr_db([expected], [actual]) for expected, actual in pairs)


def widths(model):
    """The bits of each quantizer in a file, by the tensor that it reads."""
    return {name: 8 * zero_point.itemsize for name, (_, zero_point) in quantizers(model).items()}
