"""Whole models on the GPU path."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantkit import Engine
from quantkit.errors import DeviceError, OptionError
from tests.engine.lowering.test_native_floats import FLOAT_NODES, behind_a_layer
from tests.engine.models import check, qdq_model, residual_block, weights
from tests.engine.random_graphs import random_graph
from tests.graph.support import random_feed


def test_it_equals_the_cpu_from_several_threads_and_within_the_buffer_limit(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "largest_buffer", 2**17)
    model = residual_block()
    on_cpu, on_gpu = Engine(model, 1), Engine(model, 2, device="gpu")
    feeds = [random_feed(model, seed, N=31, H=28, W=21) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for feed, actual in zip(feeds, pool.map(lambda feed: on_gpu.run(None, feed), feeds), strict=True):
            np.testing.assert_array_equal(actual, on_cpu.run(None, feed))
    found = on_gpu.inspect()
    assert all(layer.kernel.startswith("WGSL") for layer in found.layers)
    assert [step.operator for step in found.other_steps if not step.kernel.startswith(("WGSL", "fused"))] == [
        "Quantize"
    ]
    assert ("software adapter" in found.device) == (gpu.native.adapter.info["adapter_type"] == "CPU")


def test_work_on_the_host_between_two_trips(gpu):
    model = qdq_model(
        """(float[N, 3, 4, 4] x) => (float[] y, int8[] e_q) {
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = Mul(b, half)  d = QDQ<3, -2>(c)
            r = Resize<mode="linear">(d, , scales)  e = QDQ<3, -2>(r)  f = Conv(e, w)  y = Abs(f)
        }""",
        **{"w": weights(3, 3, 1, 1), "scales": np.float32([1, 1, 2, 2]), "half": np.float32(0.5)},
    )
    check(model, devices=("gpu",))


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(gpu, seed):
    check(random_graph(seed), devices=("gpu",))


def test_a_float_model_is_not_run_on_the_cpu_in_silence(gpu, sample):
    with pytest.raises(OptionError, match="no quantized activations"):
        Engine(sample.model, device="gpu")


def test_no_adapter_is_an_error(gpu, monkeypatch):
    from quantkit.engine.kernels.gpu import device

    monkeypatch.setattr(device.wgpu.gpu, "enumerate_adapters_sync", list)
    monkeypatch.setattr(device, "open_device", device.open_device.__wrapped__)
    with pytest.raises(DeviceError, match=r"No GPU adapter.*device='cpu'"):
        Engine(residual_block(), device="gpu")


@pytest.mark.parametrize("nodes", [*FLOAT_NODES, "y = Conv<group=2, pads=[1, 0, 1, 2], strides=[2, 1]>(b, grouped)"])
def test_float_nodes_between_layers_stay_on_the_device(gpu, nodes):
    # The last product stands in for a layer, and keeps every float.
    model = behind_a_layer(
        f"{nodes.replace('y = ', 'inner = ')}  rows = Reshape(inner, one_column)  y = MatMul(rows, one)"
    )
    found = check(model, tolerance=2e-5, devices=("gpu",))
    assert [step.operator for step in found.other_steps if not step.kernel.startswith("WGSL")] == ["Quantize"]


def test_attention_and_dynamic_layers(gpu):
    nodes = """c = QDQ<2, -4>(b)  d = Transpose<perm=[0, 1, 3, 2]>(b)  e = QDQ<1, 100>(d)  f = MatMul(c, e)
        q, s, z = DynamicQuantizeLinear(f)  sums = MatMulInteger(q, levels, z)  y = Cast<to=1>(sums)"""
    check(behind_a_layer(nodes), devices=("gpu",))
