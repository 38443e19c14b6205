import numpy as np
import pytest

from quantkit.data.dataset import Batch
from quantkit.evaluation.scorer import Scorer
from quantkit.graph.load import load
from tests.evaluation.support import evaluate, model_of, passing, yolov8

RNG = np.random.default_rng(0)


def heads(count, top_score):
    """YOLOv8 outputs with three boxes each, among faint scores."""
    head = RNG.uniform(10, 300, (count, 1, 6, 100)).astype("f")
    head[:, :, 4:] = RNG.uniform(0, 1e-4, (count, 1, 2, 100))
    head[:, :, 4, :3] = top_score
    return head


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize(("top_score", "has_boxes"), [(0.9, True), (0.2, False)])
def test_a_detector_without_scores_is_broken_however_good_its_boxes(count, top_score, has_boxes):
    expected = heads(count, top_score)
    result = evaluate(yolov8(), expected, expected * np.float32([1, 1, 1, 1, 0, 0])[:, None])
    assert (result.grade, result.sqnr_db, result.worst_part.name) == ("broken", 0, "y[:, 4:6]")
    assert result.outputs[0].sqnr_db > 60 and bool(result.metric.units) == has_boxes


def test_samples_with_nothing_to_find_do_not_make_a_detector_broken():
    expected = heads(4, 1e-4)
    result = evaluate(yolov8(), expected, expected + np.float32([0, 0, 0, 0, 2e-3, 2e-3])[:, None])
    assert (result.grade, result.metric.drop, result.sqnr_db < -20) == ("close", None, True)


@pytest.mark.parametrize(
    ("samples", "flips", "grade"),
    [
        (1, 1, "different"),
        (4, 1, "different"),
        (4, 4, "broken"),
        (16, 1, "close"),
        (200, 40, "different"),
        (200, 100, "broken"),
    ],
)
def test_a_classifier_is_graded_by_agreement_whatever_its_sqnr(samples, flips, grade):
    expected = np.tile(np.float32([100.1, 100, 0]), (samples, 1, 1))
    actual = expected.copy()
    actual[:flips, 0, 1] += 0.2
    result = evaluate(passing((1, 3)), expected, actual)
    assert (result.grade, result.metric.drop, result.sqnr_db > 50) == (grade, 100 * flips / samples, True)


@pytest.mark.parametrize(("samples", "grade"), [(2, "different"), (200, "close")])
def test_the_sqnr_decides_only_what_the_metric_leaves_open(samples, grade):
    expected = np.tile(np.float32([[[2, 1, 0]], [[0, 1, 2]]]), (samples // 2, 1, 1))
    assert evaluate(passing((1, 3)), expected, 1.2 * expected, task="classification").grade == grade


def test_close_never_stands_beside_a_broken_sqnr_or_on_one_sample():
    expected = np.tile(np.float32([[[2, 1, 0]], [[0, 1, 2]]]), (100, 1, 1))
    assert evaluate(passing((1, 3)), expected, 3 * expected, task="classification").grade == "different"
    alone = evaluate(passing((1, 3)), expected[:1], expected[:1])
    assert alone.grade == "different" and "One sample is too few" in alone.metric.text


@pytest.mark.parametrize(("sqnr_db", "grade"), [(8, "broken"), (15, "different"), (25, "close")])
@pytest.mark.parametrize("form", ["angles", "depth", "features"])
def test_a_guessed_kind_is_never_kinder_than_the_sqnr(form, sqnr_db, grade):
    """The error scales the values about the point at which the guessed metric would decide, so it finds nothing."""
    resized = "(float[1,6,8,8] x) => (float[1,6,16,16] y) { a = Add(x, x) y = Resize(a, , twice) }"
    model, expected, centre = {
        "angles": (passing((1, 3)), RNG.normal(size=(60, 1, 3)), 0),
        "depth": (passing((1, 1, 16, 16), "Sigmoid"), RNG.uniform(0.2, 0.8, (60, 1, 1, 16, 16)), 0.5),
        "features": (model_of(resized, twice=[1.0, 1, 2, 2]), RNG.normal(size=(60, 1, 6, 16, 16)), 0),
    }[form]
    sqnr_db -= 6 * (form == "depth")  # Probabilities have lower limits.
    error = (expected - centre) * np.linalg.norm(expected) / np.linalg.norm(expected - centre) / 10 ** (sqnr_db / 20)
    result = evaluate(model, expected, expected + error)
    assert (result.metric.drop, result.grade) == (0, grade)


def test_scores_with_clear_and_changing_winners_bear_the_guess_out():
    expected = RNG.normal(size=(40, 1, 50)) + 8 * np.eye(50)[:40, None]
    result = evaluate(passing((1, 50)), expected, 1.2 * expected)
    assert (round(result.sqnr_db), result.grade) == (14, "close")


def test_an_output_beside_the_metrics_still_counts():
    model = model_of("(float[1,3] x) => (float[1,3] y, float[1,3] z) { y = Softmax(x) z = Neg(x) }")
    row = np.float32([[0.7, 0.2, 0.1]])
    assert evaluate(model, [{"y": row, "z": row}] * 50, [{"y": row, "z": -row}] * 50).grade == "broken"


def test_rows_that_change_places_or_number_are_counted_but_not_broken():
    model = model_of("(float[1,4] x, bool[4] keep) => (float[K] y) { y = Compress(x, keep) }")
    expected, actual = [np.float32([1, 90, 2])] * 3, [np.float32(row) for row in ([1, 90, 2], [90, 2], [2, 1, 90])]
    result = evaluate(model, expected, actual)
    assert (result.samples, result.shape_changes, result.grade) == (3, 1, "different")
    assert result.per_sample[:, 0].tolist() == [[8105, 0], [8105, 89**2 + 88**2 + 4], [8105, 1 + 89**2 + 88**2]]
    assert evaluate(model, expected[2:], actual[2:]).grade == "different"
    assert evaluate(model, expected, [np.zeros(0, "f")] * 3).grade == "broken"


def test_a_few_infinities_are_counted_and_left_out_but_a_nan_is_not():
    expected = np.full((2, 1, 20, 20), 10, "f")
    actual = expected + 0.1
    expected[..., 0, :2] = actual[..., 0, 1:3] = -np.inf
    result = evaluate(passing((1, 20, 20)), expected, actual)
    assert (result.sqnr_db, result.outputs[0].infinities, result.grade) == (pytest.approx(40, 1e-4), 6, "close")
    actual[..., 5, 5] = np.nan
    assert evaluate(passing((1, 20, 20)), expected, actual).grade == "broken"


def test_batches_filler_and_merging_do_not_show():
    expected = RNG.standard_normal((6, 5), "f")
    actual = expected + RNG.standard_normal((6, 5), "f")
    scorer = Scorer.of(load(passing((4, 5))), {"y": expected[:4]})
    first, second = scorer.new_score(), scorer.new_score()
    first.add(Batch({}, tuple("0123"), 4), {"y": expected[:4]}, {"y": actual[:4]})
    second.add(Batch({}, tuple("45"), 2, filler=2), {"y": expected[[4, 5, 5, 5]]}, {"y": actual[[4, 5, 5, 5]]})
    first.merge(second)
    assert first.result() == evaluate(passing((1, 5)), expected[:, None], actual[:, None])


@pytest.mark.parametrize(("changed", "grade"), [(0, "close"), (3, "different"), (8, "broken")])
def test_a_model_that_gives_only_indices_is_graded_by_those_that_it_keeps(changed, grade):
    model = model_of("(float[1,40,4] x, float[1,1,40] s) => (int64[K,3] y) { y = NonMaxSuppression(x, s) }")
    boxes = np.pad(np.arange(10)[:, None], [(0, 0), (2, 0)])
    others = boxes + np.outer(np.arange(10) < changed, [0, 0, 20])
    result = evaluate(model, [boxes] * 8, [others[::-1]] * 8)
    assert (result.metric.drop, result.grade) == (10 * changed, grade)
