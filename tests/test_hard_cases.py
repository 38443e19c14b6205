"""Models on which one figure for the whole output, or one range for a tensor, used to hide a broken result."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import OptionError
from tests import hard_cases as cases
from tests.graph.support import parse, runtime
from tests.quantization.networks import float_kernels
from tests.quantized_models import sqnr_db


def outputs(model, feeds):
    session = runtime(model, True)
    return [session.run(None, feed) for feed in feeds]


def fresh_db(model, quantized, feeds, part=...):
    expected, actual = ([each[0][part] for each in outputs(side, feeds)] for side in (model, quantized))
    return sqnr_db(expected, actual)


def float_layers(result):
    return {node.name for node in result.summary.float_nodes if node.has_weights}


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_rare_confident_score_is_kept(effort):
    model, feeds, fresh = cases.rare_confident_score()
    quantized = quantkit.quantize(model, feeds, effort=effort, samples=100).model
    assert min(y[0, 1, 20, 20] for (y,) in outputs(model, fresh)) > 0.9
    assert min(y[0, 1, 20, 20] for (y,) in outputs(quantized, fresh)) > 0.8


def test_a_head_after_a_threshold_is_right_wherever_the_count_agrees():
    model, feeds, fresh = cases.head_after_threshold()
    pairs = zip(outputs(model, fresh), outputs(quantkit.quantize(model, feeds).model, fresh), strict=True)
    alike = [(wanted, got) for (wanted,), (got,) in pairs if wanted.shape == got.shape]
    assert len(alike) > 30
    assert sqnr_db(*map(list, zip(*alike, strict=True))) > 40


def test_a_head_after_top_k_is_right_row_by_row():
    model, feeds, fresh = cases.head_after_top_k()
    expected, actual, quantized = [], [], quantkit.quantize(model, feeds).model
    for (y, chosen), (found, picked) in zip(outputs(model, fresh), outputs(quantized, fresh), strict=True):
        _, rows, found_rows = np.intersect1d(chosen, picked, return_indices=True)
        expected.append(y[rows])
        actual.append(found[found_rows])
    assert sqnr_db(expected, actual) > 30


def test_a_state_may_have_its_batch_on_the_second_axis():
    model, feeds, fresh = cases.state_with_batch_on_second_axis()
    assert fresh_db(model, quantkit.quantize(model, feeds).model, fresh) > 30


def test_scores_beside_boxes_decide_the_summary_and_the_budget():
    model, feeds, fresh = cases.scores_beside_boxes()
    result, scores = quantkit.quantize(model, feeds), np.s_[:, 4:]
    measured = fresh_db(model, result.model, fresh, scores)
    assert measured - 5 < result.summary.sqnr_db < measured + 1
    assert "y[:, 4:6]" in str(result.summary)
    assert fresh_db(model, quantkit.quantize(model, feeds, min_sqnr=40).model, fresh, scores) > 40


def test_a_list_that_changes_its_length_is_reported_and_needs_float_for_a_budget():
    model, feeds, _ = cases.detections_that_change_in_number()
    summary = quantkit.quantize(model, feeds).summary
    assert summary.shape_changes > summary.checked_samples / 2
    assert f"changed its length in {summary.shape_changes}" in str(summary)
    mended = quantkit.quantize(model, feeds, min_sqnr=40).summary
    assert (mended.shape_changes, mended.int8_share) == (0, 0)


def test_a_class_map_gets_one_figure_however_its_classes_are_numbered():
    summaries = []
    for background_first in (True, False):
        model, feeds, _ = cases.class_map_output(background_first=background_first)
        summaries.append(quantkit.quantize(model, feeds).summary)
        with pytest.raises(OptionError, match="--max-drop"):
            quantkit.quantize(model, feeds, min_sqnr=20)
    assert [(summary.sqnr_db, summary.metric.name, summary.grade) for summary in summaries] == [
        (None, "mIoU", "close")
    ] * 2
    # The foreground has a few dozen pixels, so each one is a point or two of mIoU.
    assert min(summary.metric.value for summary in summaries) > 94


@pytest.mark.parametrize("batch", ["1", "N"])
def test_the_share_in_int8_of_a_linear_layer_on_tokens_is_the_runtimes(batch):
    model, feeds, _ = cases.linear_layer_on_fixed_tokens(batch=batch)
    result = quantkit.quantize(model, feeds)
    assert result.summary.int8_share == (not float_kernels(result.model))


@pytest.mark.parametrize("target", ["portable", "acl"])
def test_the_work_of_an_lstm_counts(target):
    model, feeds, fresh = cases.most_work_in_an_lstm()
    result = quantkit.quantize(model, feeds, target=target)
    assert result.summary.int8_share == pytest.approx(640 / 369_280)
    assert quantkit.compare(model, result.model, fresh, layer_samples=0).int8_percent == pytest.approx(64_000 / 369_280)


def test_a_fourier_front_end_stays_float():
    model, feeds, fresh = cases.log_spectrum_front_end()
    result = quantkit.quantize(model, feeds)
    assert float_layers(result) == {"dft"}
    assert fresh_db(model, result.model, fresh) > 42


def test_transposed_convolutions_lose_nothing_to_a_quantization_that_gains_no_speed():
    model, feeds, fresh = cases.upsampling_vocoder()
    default, spared = (quantkit.quantize(model, feeds, exclude_ops=ops).model for ops in ([], ["ConvTranspose"]))
    assert fresh_db(model, default, fresh) > max(fresh_db(model, spared, fresh) - 0.1, 35.3)


def test_an_output_may_hold_infinities():
    model, feeds, fresh = cases.log_of_tiny_probabilities()
    result = quantkit.quantize(model, feeds, calibration=quantkit.calibrate(model, feeds))
    expected, actual = (np.concatenate([y for (y,) in outputs(side, fresh)]) for side in (model, result.model))
    finite = np.isfinite(expected) & np.isfinite(actual)
    assert not finite.all()
    assert result.summary.sqnr_db == pytest.approx(sqnr_db([expected[finite]], [actual[finite]]), abs=3)


@pytest.mark.parametrize(
    ("front", "kept"),
    [
        ("[dft] c = Conv<strides=[32]>(x, cosines) p = Abs(c)", {"dft", "mel"}),
        (
            "s = Transpose<perm=[0,2,1]>(x) c = STFT(s, hop, window) q = Mul(c, c) "
            "t = ReduceSum<keepdims=0>(q, last) p = Transpose<perm=[0,2,1]>(t)",
            {"mel"},
        ),
    ],
    ids=["magnitudes", "operator"],
)
def test_whatever_makes_a_log_spectrum_stays_float(front, kept):
    _, feeds, fresh = cases.log_spectrum_front_end()
    cosines = np.cos(2 * np.pi * np.outer(np.arange(1, 33), np.arange(64)) / 64)[:, None] * np.hanning(64)
    bank = np.maximum(1 - abs(np.arange(32) - np.linspace(1, 30, 12)[:, None]) / 3, 0)[..., None]
    body = f"{front} [mel] m = Conv(p, bank) f = Add(m, floor) l = Log(f) y = Conv(l, w)"
    constants = {"cosines": cosines, "bank": bank, "window": np.hanning(62), "hop": 32, "last": [-1], "floor": 1e-6}
    model = parse(f"(float[N,1,1024] x) => (float[N,8,T] y) {{ {body} }}", opset=17, w=(8, 12, 3), **constants)
    result = quantkit.quantize(model, feeds[:32])
    assert (float_layers(result), result.summary.notes) == (kept, ())
    assert fresh_db(model, result.model, fresh) > 35


def test_a_model_that_only_ends_in_a_logarithm_is_no_front_end():
    body = "c = Conv(x, w) a = Abs(c) s = Add(a, one) y = Log(s)"
    model = parse(f"(float[N,3,8,8] x) => (float[N,4,8,8] y) {{ {body} }}", w=(4, 3, 1, 1), one=1.0)
    assert (
        quantkit.quantize(model, np.random.default_rng(0).standard_normal((16, 3, 8, 8), "f")).summary.int8_share == 1
    )
