"""Where ranges and samples come from, what each effort reaches, and what is written."""

import json

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.calibration import large_inputs
from quantkit.errors import DataError, OptionError, QuantkitError
from quantkit.graph.load import load
from quantkit.parallel import workers
from quantkit.quantization.weights import reconstruction as fitting
from tests.quantization.networks import classifier, error_db, images, network, outputs_of, stored

PLAIN = {"headroom": False, "trims_flat_ends": False, "equalizing_rounds": 0, "upgrades": ()}
PLAIN |= {"fits": False, "feeds_errors_on": False, "corrects_bias": False}


def as_bytes(result):
    return result.model.SerializeToString()


def unseen_db(sample, count=None, **options):
    """The SQNR of the sample model on its evaluation digits."""
    proto = quantkit.quantize(sample.model, sample.calibration, samples=count, **options).model
    return error_db(sample.model, proto, [np.load(sample.evaluation)])


def test_fast_beats_plain_rounding_and_fitting_beats_fast(sample, change_effort):
    fast, default, most = (unseen_db(sample, effort=effort) for effort in ("fast", "default", "max"))
    change_effort(**PLAIN)
    assert unseen_db(sample) < fast < default < most - 0.3


@pytest.mark.parametrize(("count", "target"), [(1, "portable"), (1, "acl"), (2, "acl"), (8, "portable")])
def test_few_samples_are_no_worse_than_plain_rounding(sample, count, target, change_effort):
    ours = unseen_db(sample, count, target=target)
    change_effort(**PLAIN)
    assert ours >= unseen_db(sample, count, target=target)


@pytest.mark.parametrize("count", [16, 150])
@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "entropy", "mse"])
def test_a_method_gives_the_same_file_in_one_step_as_through_its_table(method, count, tmp_path):
    model, data = classifier(), [np.sinh(x) for x in images(count)]  # Long tails, for the methods to differ on.
    quantkit.calibrate(model, data, tmp_path / "table.json", method=method)
    direct = quantkit.quantize(model, data, method=method)
    assert as_bytes(quantkit.quantize(model, data, calibration=tmp_path / "table.json")) == as_bytes(direct)
    assert error_db(model, direct.model, data) > 20


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_a_method_that_barely_trims_few_samples_keeps_the_room_for_unseen_ones(sample, method):
    assert unseen_db(sample, 8, method=method, effort="fast") > unseen_db(sample, 8, effort="fast") - 2


def test_a_percentile_passes_over_an_outlier():
    model, data = network("y = Conv(x, point)"), images(16)
    data[3][0, 0, 0, 0] = 500
    wide, narrow = (
        error_db(model, quantkit.quantize(model, data, effort="fast", min_sqnr=-99, **options).model, data[:3])
        for options in ({"method": "minmax"}, {"method": "percentile", "percentile": 99.9})
    )
    assert narrow > wide + 10


@pytest.mark.parametrize("target", ["portable", "acl"])
def test_a_table_is_enough_and_data_adds_to_it(target):
    model = classifier()
    table = quantkit.calibrate(model, images(32))
    alone, fitted = (quantkit.quantize(model, data, calibration=table, target=target) for data in (None, images(32)))
    assert 30 < error_db(model, alone.model) < error_db(model, fitted.model)
    assert (alone.summary.sqnr_db, alone.summary.int8_share) == (None, pytest.approx(1))


def edited_table(model, folder, bounds):
    path = folder / "table.json"
    quantkit.calibrate(model, images(16), path)
    record = json.loads(path.read_text())
    for tensor, bound in bounds.items():
        record["tensors"][tensor] |= {"low": -bound, "high": bound}
    path.write_text(json.dumps(record))
    return path


@pytest.mark.parametrize("data", [None, images(16)], ids=["alone", "with data"])
@pytest.mark.parametrize("tensor", ["c", "m"])
@pytest.mark.parametrize("bound", [0.5, 40.0])
def test_a_range_edited_by_hand_is_where_values_saturate(bound, tensor, data, tmp_path):
    body = "c = Conv(x, same) m = MaxPool<kernel_shape=[2,2]>(c) y = MatMul(m, columns)"
    model = network(body, same=2 * np.eye(8).reshape(8, 8, 1, 1), columns=np.eye(7))
    table = edited_table(model, tmp_path, {"x": 100, tensor: bound})
    proto = quantkit.quantize(model, data, calibration=table, effort="fast", min_sqnr=data and -99).model
    (y,) = outputs_of(proto, [np.full((1, 8, 8, 8), level, np.float32) for level in (-100, 100)])
    np.testing.assert_allclose(y[0], -bound, rtol=0.1)
    np.testing.assert_allclose(y[1], bound, rtol=0.1)


def test_sources_that_cannot_serve_are_refused():
    model = classifier()
    table = quantkit.calibrate(model, images(2))
    with pytest.raises(OptionError, match=r"--data.*--calibration"):
        quantkit.quantize(model)
    with pytest.raises(OptionError, match="already chosen"):
        quantkit.quantize(model, calibration=table, method="mse")
    with pytest.raises(DataError, match="another model"):
        quantkit.quantize(classifier(b=np.ones(8)), calibration=table)
    del table.tensors["r"]
    for weights_only in (False, True):
        with pytest.raises(DataError, match="no range for tensor 'r'"):
            quantkit.quantize(model, calibration=table, weights_only=weights_only)


@pytest.mark.parametrize("options", [{}, {"effort": "fast"}, {"weights_only": True}, {"min_sqnr": 20}], ids=str)
def test_a_stream_that_allows_one_pass_and_reuses_its_buffer_gives_what_a_list_does(options):
    model, data = classifier(), images(12)

    def stream():
        buffer = np.empty_like(data[0])
        for x in data:
            buffer[:] = x
            yield buffer

    assert as_bytes(quantkit.quantize(model, stream(), **options)) == as_bytes(
        quantkit.quantize(model, data, **options)
    )


def test_ranges_come_from_all_samples_though_few_are_kept():
    model, data = network("y = Conv(x, point)"), images(40)
    for loud in (1, 39):
        louder = [x * (8 if index == loud else 1) for index, x in enumerate(data)]
        assert error_db(model, quantkit.quantize(model, iter(louder), effort="fast").model, [louder[loud]]) > 30


@pytest.mark.parametrize("options", [{}, {"target": "acl", "method": "mse"}, {"weights_only": True}], ids=str)
def test_the_bytes_do_not_depend_on_the_number_of_threads(options, monkeypatch):
    files = set()
    for cores in (1, 5):
        monkeypatch.setattr(workers.os, "sched_getaffinity", lambda _, cores=cores: range(cores), raising=False)
        files.add(as_bytes(quantkit.quantize(classifier(), images(20), **options)))
    assert len(files) == 1


def test_the_callers_model_and_samples_are_left_as_they_were():
    model, data = classifier(), images(8)
    quantkit.quantize(model, data, target="acl")
    assert model == classifier()
    np.testing.assert_array_equal(data, images(8))


@pytest.mark.parametrize("name", ["model.onnx", "link.onnx", "weights.bin", "data.npy", "table.json"])
def test_no_input_is_ever_written_over(name, tmp_path):
    model, data, table = (tmp_path / file for file in ("model.onnx", "data.npy", "table.json"))
    onnx.save(classifier(), model, save_as_external_data=True, location="weights.bin")
    (tmp_path / "link.onnx").symlink_to(model)
    np.save(data, np.concatenate(images(2)))
    quantkit.calibrate(model, data, table)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(QuantkitError, match="input"):
        quantkit.quantize(model, data, tmp_path / name, calibration=table)
    with pytest.raises(QuantkitError, match="input"):
        quantkit.quantize(model, data, calibration=table, effort="fast").save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_sample_in_a_folder_is_never_written_over(tmp_path):
    for index, x in enumerate(images(2)):
        np.save(tmp_path / f"{index}.npy", x)
    with pytest.raises(QuantkitError, match="among the samples"):
        quantkit.quantize(classifier(), tmp_path, tmp_path / "1.npy", effort="fast")
    np.testing.assert_array_equal(np.load(tmp_path / "1.npy"), images(2)[1])


def test_the_summary_gives_the_true_sizes_and_on_few_samples_only_a_ceiling(tmp_path):
    model = network("c = Conv(x, full) y = Relu(c) z = Conv(y, point)", "float[N,8,6,6] y, float[N,8,6,6] z")
    onnx.save(model, tmp_path / "float.onnx")
    result = quantkit.quantize(tmp_path / "float.onnx", images(3), tmp_path / "q.onnx", effort="fast")
    assert (tmp_path / "q.onnx").read_bytes() == as_bytes(result)
    assert result.summary.quantized_bytes == (tmp_path / "q.onnx").stat().st_size
    assert result.summary.float_bytes == pytest.approx((tmp_path / "float.onnx").stat().st_size, rel=0.05)
    assert f"below the {error_db(model, result.model, images(3), optimize=True):.1f} dB" in str(result.summary)
    assert (result.summary.checked_samples, result.summary.held_out) == (3, False)


def test_progress_is_reported_up_to_its_totals(sample):
    last = {}
    quantkit.quantize(sample.model, sample.calibration, samples=9, progress=lambda s, *at: last.update({s: at}))
    assert last["Fitting layers"] == (7, 7)
    assert (9, 9) in last.values()


@pytest.mark.parametrize(
    ("given", "options", "read"),
    [(list, {}, 64), (list, {"samples": 70}, 70), (iter, {}, 80), (list, {"min_sqnr": 0}, 80)],
)
def test_fast_reads_a_part_of_the_data_unless_it_must_read_more(given, options, read):
    counts, model = [], network("y = Conv(x, point)")

    def progress(stage, done, total):
        counts.extend([done] * (stage == "Calibrating"))

    quantkit.quantize(model, given(images(80)), effort="fast", progress=progress, **options)
    assert counts[-1] == read


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("with_data", [True, False])
def test_a_pool_whose_last_window_runtimes_drop_gives_a_file_that_runs(pool, with_data):
    body = f"""a = Conv(x, point) p = {pool}<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(a)
               c = Conv(p, uneven) s = Sigmoid(c) m = Mul(c, s) y = Conv(m, evening)"""
    sizes = np.geomspace(0.05, 20, 8)
    weights = {"uneven": np.diag(sizes)[..., None, None], "evening": np.diag(1 / sizes)[..., None, None]}
    model, data = network(body, inputs="float[1,8,7,7] x", **weights), images(16, shape=(8, 7, 7))
    result = quantkit.quantize(model, data if with_data else None, calibration=quantkit.calibrate(model, data))
    onnx.checker.check_model(result.model, full_check=True)
    assert error_db(model, result.model, data, optimize=True) > 25


@pytest.mark.parametrize("options", [{}, {"per_channel": False}, {"target": "acl"}])
def test_a_tensor_of_zeros_leaves_the_next_bias_exact(options):
    bias = np.linspace(-0.1, 0.1, 8)
    model = network("a = Conv(x, point, low) r = Relu(a) y = Conv(r, full, fine)", low=np.full(8, -99.0), fine=bias)
    result = quantkit.quantize(model, images(8), **options)
    (actual,) = quantkit.Engine(result.model).run(None, {"x": images(1)[0]})
    np.testing.assert_allclose(actual[0, :, 0, 0], bias, atol=0.001)


@pytest.mark.parametrize(("count", "last"), [(63, "GlobalAveragePool"), (64, "GlobalAveragePool"), (64, "Sigmoid")])
def test_by_default_only_inner_unclamped_results_that_get_averaged_are_trimmed_and_only_after_many_samples(count, last):
    body = f"a = Conv(x, point) s = Add(a, x) c = Conv(s, point2) r = Relu(c) y = Conv(r, full) z = {last}(y)"
    model = network(body, "float[N,8,?,?] z")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 512
    data = np.random.default_rng(0).laplace(size=(count, 8, 512, 8)).astype(np.float32)
    default, extremes, mse = (quantkit.calibrate(model, data, method=m).tensors for m in (None, "minmax", "mse"))
    assert all(mse[name].high < extremes[name].high for name in "xascry")
    for name in "xascry":
        expected = mse if name in "as" and count == 64 and last != "Sigmoid" else extremes
        assert (default[name].low, default[name].high) == (expected[name].low, expected[name].high)


def test_one_scale_for_a_layer_gains_from_clipping_a_weight_that_others_can_stand_in_for(monkeypatch):
    weights = np.random.default_rng(0).normal(size=(4096, 8, 3, 3))
    weights[0, 0, 0, 0] = 12
    model, scores = network("y = Conv(x, large)", large=weights), []
    data = [x.mean(axis=1, keepdims=True) + x / 20 for x in images(40)]
    for narrowings in (fitting._NARROWINGS, fitting._NARROWINGS[:0]):
        monkeypatch.setattr(fitting, "_NARROWINGS", narrowings)
        result = quantkit.quantize(model, data[:32], per_channel=False, weights_only=True)
        scores.append(error_db(model, result.model, data[32:]))
    assert scores[0] > scores[1] + 1


@pytest.mark.parametrize("options", [{}, {"effort": "fast"}, {"target": "acl"}, {"weights_only": True}], ids=str)
def test_the_zeros_of_a_pruned_layer_stay_zero(options):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=shape) * (rng.random(shape) < 0.3) for shape in ((32, 8, 3, 3), (8, 32, 1, 1)))
    model = network("[one] c = Conv(x, first) r = Relu(c) [two] y = Conv(r, second)", first=first, second=second)
    proto = quantkit.quantize(model, images(32), **options).model
    for weights, (levels, _, zero) in zip((first, second), stored(proto, 1).values(), strict=True):
        assert (levels[weights == 0] == zero.ravel()[0]).all()
    assert error_db(model, proto, images(8, seed=9)) > 33


def test_large_samples_give_as_good_a_model_in_less_memory(monkeypatch):
    model = network("c = Conv(x, full) r = Relu(c) y = Conv(r, point)", inputs="float[N,8,H,W] x")
    data, fresh = images(6, shape=(8, 12, 700)), images(2, seed=9, shape=(8, 12, 700))
    usual = error_db(model, quantkit.quantize(model, data).model, fresh)
    monkeypatch.setattr(large_inputs, "_LARGE_BYTES", 0)
    monkeypatch.setattr(large_inputs, "_BYTES_AT_ONCE", 0)
    assert error_db(model, quantkit.quantize(model, data).model, fresh) == pytest.approx(usual, abs=0.5)
    assert large_inputs.cropped(load(model), [{"x": data[0]}])[0]["x"].shape == (1, 8, 12, 444)


def test_a_layer_is_refitted_to_make_up_for_an_earlier_error(change_effort):
    """Clipping shrinks the first layer's result, and larger weights in the second give some of that back."""
    model = network("c = Conv(x, full) y = MatMul(c, columns)", columns=(6, 4))

    def reached():
        result = quantkit.quantize(model, images(80), percentile=80, min_sqnr=0)
        return error_db(model, result.model, images(8, seed=9))

    refitted = reached()
    change_effort(refits=False)
    assert refitted > reached() + 1


def test_an_error_that_a_relu_discards_is_not_put_into_the_bias(change_effort):
    """Spikes drive the layer far below zero, clipped or not. The other positions have no error to correct."""
    change_effort(refits=False)
    weights = np.zeros((8, 8, 1, 1), np.float32)
    weights[:, 0], weights[:, 1] = -1, 0.1
    model = network("c = Conv(x, inhibit) r = Relu(c) y = Conv(r, point)", inhibit=weights)
    random = np.random.default_rng(0)
    samples = random.uniform(1, 5, (40, 1, 8, 8, 8)).astype(np.float32)
    samples[:, :, 0] = 20 * (random.random((40, 1, 8, 8)) < 0.02)
    result = quantkit.quantize(model, list(samples[:32]), percentile=99, min_sqnr=0)
    assert error_db(model, result.model, samples[32:]) > 30


@pytest.mark.parametrize("target", ["portable", "acl", "qnn"])
def test_a_split_may_have_an_unused_output(target):
    body = "c = Conv(x, full, b) kept, unused = Split<axis=1>(c) y = Conv(kept, half)"
    model = network(body, half=(8, 4, 1, 1))
    result = quantkit.quantize(model, images(24), target=target)
    assert result.summary.int8_share > 0.95 and error_db(model, result.model) > 30
