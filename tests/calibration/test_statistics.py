import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import DataError, ModelError, OptionError

METHODS = ("auto", "minmax", "percentile", "entropy", "mse")


def model_of(signature, body, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {signature} {{ {body} }}')


def wave(shape="N, 3, H, W", opset=17):
    return model_of(f"(float[{shape}] x) => (float[N, K] y)", "s = Sin(x) p = GlobalMaxPool(s) y = Flatten(p)", opset)


def samples(count, *shape):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, *shape)) * rng.lognormal(size=(count, shape[0], 1, 1))).astype(np.float32)


def assert_describes(entry, values):
    by_channel = np.moveaxis(values, 1, 0).reshape(values.shape[1], -1).astype(np.float64)
    assert (entry.low, entry.high) == pytest.approx((values.min(), values.max()), rel=1e-5)
    for figure, reduce in (("low", np.min), ("high", np.max), ("mean", np.mean), ("variance", np.var)):
        np.testing.assert_allclose(getattr(entry, f"channel_{figure}"), reduce(by_channel, 1), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("opset", [14, 18])
def test_figures_are_numpys(opset):
    x = samples(37, 3, 5, 6)
    table = quantkit.calibrate(wave("N, 3, 5, 6", opset), x)
    assert (table.samples, table.tensors["s"].shape) == (37, (1, 3, 5, 6))
    assert_describes(table.tensors["x"], x)
    assert_describes(table.tensors["s"], np.sin(x))
    assert_describes(table.tensors["y"], np.sin(x).max(axis=(2, 3)))


def test_the_repeats_that_fill_a_fixed_batch_do_not_count():
    model, x = model_of("(float[8, 3, 4, 4] x) => (float[8, 3, 4, 4] y)", "y = Sin(x)"), samples(11, 3, 4, 4)
    assert_describes(quantkit.calibrate(model, x).tensors["y"], np.sin(x))
    median = quantkit.calibrate(model, x, percentile=75).tensors["x"]
    assert (median.low, median.high) == pytest.approx(np.percentile(x, [25, 75]), abs=0.01)


def test_samples_of_different_sizes_count_by_their_values():
    small, large = samples(1, 3, 2, 2), samples(1, 3, 4, 8) + 1
    entry = quantkit.calibrate(wave(), [small, large, small]).tensors["x"]
    assert entry.shape == (1, 3, 4, 8)
    assert_describes(entry, np.concatenate([part.reshape(1, 3, -1) for part in (small, large, small)], axis=2))


@pytest.mark.parametrize("method", METHODS)
def test_order_and_division_of_the_work_leave_no_trace(method, tmp_path):
    x = samples(70, 3, 5, 6)
    np.save(tmp_path / "x.npy", x)
    expected = quantkit.calibrate(wave(), x, method=method).to_json()
    assert quantkit.calibrate(wave(), iter(x[::-1]), method=method).to_json() == expected
    with ThreadPoolExecutor(3) as pool:
        for data in (tmp_path / "x.npy", iter(x)):
            assert quantkit.calibrate(wave(), data, method=method, executor=pool).to_json() == expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0.0, 2.5, -1e-40, 3e38])
def test_constant_tensors(method, value):
    entry = quantkit.calibrate(wave(), np.full((3, 3, 2, 2), value, np.float32), method=method).tensors["x"]
    assert entry.low == entry.high == np.float32(value)
    if value < 1e19:
        assert entry.channel_mean.tolist() == [np.float32(value)] * 3 and not entry.channel_variance.any()


@pytest.mark.parametrize("method", METHODS)
def test_a_tensor_that_is_nearly_always_zero_keeps_a_range(method):
    x = np.zeros((8, 3, 100, 100), np.float32)
    x[3, 1, 5, 5] = 4
    entry = quantkit.calibrate(wave(), x, method=method).tensors["x"]
    assert (entry.low, entry.high) == pytest.approx((0, 4), rel=0.02)


@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_tensors_without_steady_channels(method):
    model = model_of(
        "(float[1, 4, 2, 2] x) => (float[1, A, 2, 2] some, float[1, 0, 2, 2] none, float[4] means, float all)",
        """means = ReduceMean<axes = [0, 2, 3], keepdims = 0>(x)
           all = ReduceMax<keepdims = 0>(x)
           zero = Constant<value_float = 0.0>()
           positive = Greater(means, zero)
           some = Compress<axis = 1>(x, positive)
           never = Greater(means, means)
           none = Compress<axis = 1>(x, never)""",
    )
    x = np.float32([[1, 2, -3, -4], [-1, -1, -1, -1], [5, 6, 7, -8]])[:, :, None, None] * np.ones((2, 2), np.float32)
    tensors = quantkit.calibrate(model, x, method=method).tensors
    expected = {"some": (1, 7), "none": (0, 0), "means": (-8, 7), "all": (-1, 7)}
    for name, ends in expected.items():
        assert (tensors[name].low, tensors[name].high) == pytest.approx(ends, rel=0.02)
        assert tensors[name].channel_mean is None
    assert "positive" not in tensors


@pytest.mark.parametrize(("value", "kind"), [(-1, "NaN"), (0, "an infinity")])
@pytest.mark.parametrize("batch", ["N", "4"])
def test_a_nan_or_infinity_names_its_sample_and_first_tensor(value, kind, batch, tmp_path):
    model = model_of(
        f"(float[{batch}, 2, 9, 9] x) => (float[{batch}, 2, 9, 9] y)", "logged = Log(x) y = MatMul(logged, x)"
    )
    for index in range(40):
        x = np.ones((1, 2, 9, 9), np.float32)
        x[0, 1, 4, 7] = value if index in (22, 38) else 1
        np.save(tmp_path / f"s{index:02}.npy", x)
    with pytest.raises(DataError, match=f"Sample s22.npy puts {kind} in tensor 'logged'"):
        quantkit.calibrate(model, tmp_path, tmp_path / "table.json")
    assert not (tmp_path / "table.json").exists()


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        stream = (np.full((1, 3, 8, 8), index, np.float32) for index in range(count))
        tracemalloc.start()
        quantkit.calibrate(wave(), stream, method="mse")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1600) < peak(160) + 4e6


def test_progress_ends_at_the_total():
    calls = []
    quantkit.calibrate(wave(), samples(40, 3, 2, 2), progress=lambda *call: calls.append(call))
    assert len(calls) > 2 and calls[-1] == ("Calibrating", 40, 40)


def test_a_percentile_for_another_method_is_refused():
    with pytest.raises(OptionError, match="--method percentile"):
        quantkit.calibrate(wave(), samples(1, 3, 2, 2), method="mse", percentile=99)


def test_a_quantized_model_is_refused():
    body = "s = Constant<value_float = 0.1>() q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)"
    with pytest.raises(ModelError, match="already quantized"):
        quantkit.calibrate(model_of("(float[N, 2] x) => (float[N, 2] y)", body), np.ones((1, 2), np.float32))
