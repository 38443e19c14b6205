"""The summary's figures hold on new samples, and a broken model is mended or not written."""

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import BudgetError, ModelError, OptionError
from quantkit.quantization import summary as summary_module
from tests.quantization.networks import classifier, error_db, images, network, outputs_of
from tests.quantized_models import sqnr_db

FRESH = images(200, seed=99)


@pytest.mark.parametrize("target", ["portable", "acl"])
def test_the_summary_is_a_close_bound_on_what_compare_finds(target):
    model = classifier()
    result = quantkit.quantize(model, images(128), target=target)
    found, summary = quantkit.compare(model, result.model, FRESH, layer_samples=0), result.summary
    assert found.sqnr_db - 6 < summary.sqnr_db < found.sqnr_db + 0.5
    assert (summary.grade, summary.int8_share, summary.checked_samples) == (found.grade, found.int8_percent / 100, 16)
    assert found.runtime == {"portable": "onnxruntime", "acl": "engine"}[target]


def test_the_clipping_that_new_samples_meet_is_counted():
    model = network("c = Conv(x, full) r = Relu(c) y = Conv(r, point)")

    def figure(loudest):
        """One sample is louder than all others, as some new ones will be. Number 0 is held out."""
        data = [x * (3 if index == loudest else 1) for index, x in enumerate(images(32))]
        return quantkit.quantize(model, data, effort="fast").summary.sqnr_db

    without = quantkit.quantize(model, images(32)[1:], effort="fast").model
    measured = error_db(model, without, [3 * images(1)[0], *images(3, seed=5)], True)
    assert figure(loudest=0) == pytest.approx(measured, abs=4)
    assert figure(loudest=1) > measured + 10


def test_the_predicted_noise_is_the_measured_one(plans):
    model = network("c = Conv(x, full) r = Relu(c) d = Conv(r, point) s = Tanh(d) y = Conv(s, point2)")
    quantized = quantkit.quantize(model, images(128)).model
    assert -10 * np.log10(plans[-1].noise) == pytest.approx(error_db(model, quantized, FRESH, True), abs=2)


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copies_of_a_few_samples_give_no_figure(jitter):
    rng = np.random.default_rng(0)
    copies = [x + rng.normal(0, jitter, x.shape).astype(np.float32) for x in images(5) * 20]
    summary = quantkit.quantize(classifier(), copies).summary
    assert (summary.sqnr_db, summary.held_out) == (None, False)
    assert "too few to tell from 5 distinct samples" in str(summary)


def test_copies_are_held_out_together():
    summary = quantkit.quantize(classifier(), images(32) * 3).summary
    assert (summary.checked_samples, summary.held_out) == (4, True)


def test_a_quiet_output_channel_is_not_given_up_for_a_loud_one():
    sizes = np.array([1e3] * 4 + [1.0] * 4)
    split = np.kron(np.eye(2), np.ones((4, 4))) * np.random.default_rng(0).normal(size=(8, 8))
    model = network(
        "c = Conv(x, mixed) y = Conv(c, apart)", mixed=np.diag(sizes)[..., None, None], apart=split[..., None, None]
    )
    (expected,), (actual,) = (outputs_of(each, FRESH) for each in (model, quantkit.quantize(model, images(64)).model))
    assert sqnr_db([expected[:, 4:]], [actual[:, 4:]]) > 27


def chaotic(last="y = Conv(s, point2)"):
    """The first layer's error is magnified beyond what any estimate from slopes would show."""
    return network(f"[steep] a = Conv(x, large) f = Floor(a) s = Sub(a, f) {last}", large=np.full((8, 8, 1, 1), 9.0))


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_broken_result_is_mended_and_the_cost_is_told(effort):
    model = chaotic()
    assert error_db(model, quantkit.quantize(model, images(32), min_sqnr=-99, effort=effort).model, FRESH) < 8
    result = quantkit.quantize(model, images(32), effort=effort)
    assert error_db(model, result.model, FRESH, True) > 25
    assert result.summary.grade == "close"
    assert (result.summary.int8_share, result.summary.upgrades["float"]) == (0.5, 1)
    assert "The first result was broken" in result.summary.notes[0]


@pytest.mark.parametrize("one_pass", [False, True])
def test_with_no_target_named_a_broken_int8_tflite_file_gives_way_to_litert(tmp_path, one_pass):
    """The third layer takes out a common term that leaves 8 bits no room for the signal."""
    body, turn = "r = Conv(x, point) s = Conv(r, turn, common) t = Conv(s, centring) y = Conv(t, point2)", np.eye(8)
    shared = {"turn": turn[..., None, None], "centring": (turn - 1 / 8)[..., None, None]}
    mild, ruinous = (network(body, common=np.full(8, common), **shared) for common in (1.0, 5000.0))
    data, path = images(32), tmp_path / "q.tflite"
    assert quantkit.quantize(mild, data, path, effort="fast").summary.target == "acl"
    assert quantkit.quantize(ruinous, data, path, effort="fast", target="acl").summary.target == "acl"
    mended = quantkit.quantize(ruinous, iter(data) if one_pass else data, path, effort="fast").summary
    assert (mended.target, mended.grade) == ("litert", "close")


def test_where_8_bits_cannot_carry_a_model_only_its_weights_are_quantized():
    model = chaotic("y = Identity(s)")
    result = quantkit.quantize(model, images(32), effort="fast")
    assert error_db(model, result.model, FRESH[:32], True) > 25
    assert result.summary.int8_share == 0 and "At most the weights are quantized" in str(result.summary)


def test_where_the_estimate_misses_the_harm_the_measurement_finds_it():
    """No slope shows what rounding does to the Floor, which comes late in a long chain."""
    chain = " ".join(f"t{index + 1} = Conv(t{index}, turn)" for index in range(14))
    body = f"t0 = Identity(x) {chain} [steep] a = Conv(x, large) f = Floor(a) s = Sub(a, f) y = Add(s, t14)"
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0].reshape(8, 8, 1, 1)
    model = network(body, turn=turn, large=np.full((8, 8, 1, 1), 9.0))
    result = quantkit.quantize(model, images(32), effort="fast")
    assert [node.name for node in result.summary.float_nodes if node.has_weights] == ["steep"]
    assert error_db(model, result.model, FRESH[:32], True) > 22


def test_a_result_that_cannot_be_mended_is_not_written(cli, tmp_path):
    steeper = np.random.default_rng(0).normal(0, 1e5, (8, 8, 1, 1))
    onnx.save(network("a = Conv(x, large) f = Floor(a) y = Sub(a, f)", large=steeper), tmp_path / "float.onnx")
    np.save(tmp_path / "data.npy", np.concatenate(images(32)))
    done = cli("quantize", tmp_path / "float.onnx", "--data", tmp_path / "data.npy", "-o", tmp_path / "q.onnx")
    assert (done.code, "broken" in done.stderr, (tmp_path / "q.onnx").exists()) == (1, True, False)


def test_the_users_own_metric_grades_and_budgets():
    def exact(expected, actual):
        return 100.0 * np.array_equal(expected["y"], actual["y"])

    def near(expected, actual):
        return 100 - 100 * float(np.abs(expected["y"] - actual["y"]).max() / np.abs(expected["y"]).max())

    model = network("c = Conv(x, full) y = Conv(c, point)")
    with pytest.raises(BudgetError, match="broken"):
        quantkit.quantize(model, images(32), metric=exact, effort="fast")
    assert 0 < quantkit.quantize(model, images(32), metric=near, max_drop=5).summary.metric.drop <= 5


@pytest.mark.parametrize("options", [{}, {"weights_only": True}], ids=str)
def test_a_model_with_nothing_to_quantize_is_an_error(options):
    with pytest.raises(ModelError, match=r"nothing to quantize. It has no layers"):
        quantkit.quantize(network("y = Relu(x)"), images(2), **options)
    with pytest.raises(ModelError, match=r"nothing to quantize.*excluded"):
        quantkit.quantize(classifier(), images(2), exclude_ops=["Conv", "Gemm"], **options)


def test_int4_needs_data():
    with pytest.raises(OptionError, match="--data"):
        quantkit.quantize(classifier(), weights_only=True, weight_bits=4)


def test_the_class_names_are_never_written_over(sample, tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("\n".join("abcdefghij"))
    with pytest.raises(OptionError, match="overwrite"):
        quantkit.quantize(sample.model, sample.calibration, names, class_names=names)


def test_a_float_layer_keeps_small_weights():
    model = network(
        "c = Conv(x, wide) y = ConvTranspose(c, up)", "float[N,40,?,?] y", wide=(64, 8, 1, 1), up=(64, 40, 2, 2)
    )
    result = quantkit.quantize(model, images(32))
    assert result.summary.quantized_bytes < 0.35 * result.summary.float_bytes
    assert error_db(model, result.model, FRESH, True) > 32
    (found,) = quantkit.Engine(result.model).run(None, {"x": FRESH[0]})
    assert sqnr_db(outputs_of(model, FRESH[:1]), [found]) > 30


def test_a_quiet_channel_is_found_in_a_map_with_more_channels_than_columns():
    sizes = np.array([300.0] * 2 + [1.0] * 22)[:, None, None, None]
    weights = np.random.default_rng(0).normal(size=(24, 8, 1, 1)) * sizes
    model = network("y = Conv(x, head)", "float[N,24,?,?] y", head=weights)
    (expected,), (actual,) = (outputs_of(each, FRESH) for each in (model, quantkit.quantize(model, images(64)).model))
    assert expected.shape[2] == expected.shape[3] < 24
    assert sqnr_db([expected[:, 2:]], [actual[:, 2:]]) > 30


def test_held_out_samples_without_any_object_give_no_figure():
    model = network("c = Conv(x, point) s = Sub(c, high) y = Relu(s)", high=9.0)
    data = [x * (5 if index == 1 else 1) for index, x in enumerate(images(32))]
    summary = quantkit.quantize(model, data).summary
    assert summary.sqnr_db is None
    assert "zero on all held-out samples" in str(summary)


def test_speed_is_measured_against_the_model_that_the_user_gave(monkeypatch):
    timed, measure = [], summary_module.measure_speed
    monkeypatch.setattr(summary_module, "measure_speed", lambda one, *rest: timed.append(one) or measure(one, *rest))
    quantkit.quantize(network("c = Conv(x, full) d = Mul(c, two) y = Conv(d, point)", two=2.0), images(4))
    assert [node.op_type for node in timed[0].graph] == ["Conv", "Mul", "Conv"]


def test_the_grade_shows_the_samples_that_have_boxes():
    body = """c = Conv(x, head) f = Reshape(c, flat) p, l = Split<axis=1>(f, sizes) boxes = Add(p, middle)
        logits = Sub(l, high) scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores)"""
    constants = {"head": (6, 8, 1, 1), "flat": [0, 6, -1], "sizes": [4, 2], "middle": 50.0, "high": 6.0}
    data = [x * (8 if index == 1 else 1) for index, x in enumerate(images(32))]
    summary = quantkit.quantize(network(body, "float[N,6,?] y", **constants), data).summary
    assert (summary.held_out, summary.metric.name) == (False, "matched boxes")
    assert summary.metric.value > 90


def test_one_loud_sample_does_not_hide_that_selected_rows_are_ruined():
    body = "c = Conv(x, point) r = Reshape(c, rows) y, i = TopK(r, ten)"
    model, data = network(body, "float[1,8,10] y", rows=[1, 8, 64], ten=[10]), images(64)
    data[1] *= 3000
    assert error_db(model, quantkit.quantize(model, data, check_units=False).model, FRESH[:8]) > 20


def test_a_low_bound_alone_costs_the_fast_effort_no_second_file(monkeypatch):
    monkeypatch.setattr("quantkit.quantization.checks.checker.sqnr_bound", lambda *_: 2.0)
    said = []
    summary = quantkit.quantize(
        classifier(), images(32), effort="fast", progress=lambda *step: said.append(step[0])
    ).summary
    assert summary.grade == "different" and not any("trying" in step for step in said)
