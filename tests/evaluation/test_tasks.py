"""Each kind of output is recognized, and its metric is the one worked out by hand."""

import numpy as np
import pytest

from quantkit.errors import OptionError
from quantkit.evaluation.scorer import Scorer
from quantkit.graph.load import load
from quantkit.graph.session import Session
from tests.evaluation.support import evaluate, model_of, passing, yolov8, yolox

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shape", "body", "kind"),
    [
        ((1, 10), "y = Neg(x)", "classification"),
        ((1, 128), "y = Softmax(x)", "classification"),
        ((1, 128), "y = Neg(x)", "embedding"),
        ((1, 10), "n = ReduceL2<axes = [1]>(x) y = Div(x, n)", "embedding"),
        ((1, 10), "t = ArgMax<axis = 1>(x) y = Cast<to = 1>(t)", "classification"),
        (
            (1, 10),
            "k = Constant<value_ints = [1]>() p = Softmax(x) v, t = TopK(p, k) y = Cast<to = 1>(t)",
            "classification",
        ),
        ((1, 4, 16, 16), "t = ArgMax<axis = 1>(x) y = Cast<to = 1>(t)", "segmentation"),
        ((1, 16, 16, 21), "y = Softmax<axis = 3>(x)", "segmentation"),
        ((1, 16, 16, 1), "y = Sigmoid(x)", "segmentation"),
        ((1, 17, 16, 16), "y = Sigmoid(x)", "values"),
        ((1, 4, 16, 16), "y = Softmax<axis = 3>(x)", "values"),
        ((1, 1, 16, 16), "y = Relu(x)", "values"),
        ((1, 3, 16, 16), "y = Neg(x)", "image"),
        ((1, 17, 2), "y = Sigmoid(x)", "keypoints"),
        ((1, 17, 2), "y = Softmax(x)", "values"),
        ((1, 40, 12), "y = Softmax(x)", "values"),
        ((1, 4, 100), "a = Abs(x) y = Concat<axis = 1>(a, x)", "values"),
        ((1, 4, 100), "a = Abs(x) s = Sigmoid(x) y = Concat<axis = 1>(a, s)", "detection"),
    ],
)
def test_a_kind_is_guessed_only_on_clear_signs(shape, body, kind):
    model = model_of(f"(float{list(shape)} x) => (float[{','.join('?' * len(shape))}] y) {{ {body} }}")
    outputs = [Session(load(model)).run({"x": RNG.standard_normal(shape, "f")})] * 2
    result = evaluate(model, outputs, outputs)
    assert (result.metric.kind, result.grade, bool(result.classification)) == (kind, "close", kind == "classification")


def test_labels_or_the_task_overrule_the_guess_but_not_the_shape():
    model, example = load(passing((1, 128))), {"y": np.ones((1, 128), "f")}
    assert Scorer.of(model, example).classes is None
    assert (
        Scorer.of(model, example, labelled=True).classes == Scorer.of(model, example, "classification").classes == 128
    )
    with pytest.raises(OptionError, match=r"--task detection needs .* 'y' \[1, 128\]"):
        Scorer.of(model, example, "detection")


def test_ties_go_to_the_first_class_and_unsigned_scores_do_not_wrap():
    expected = np.uint8([[[0, 9, 8, 7, 6, 5, 4]], [[0, 1, 2, 3, 4, 5, 6]]])
    result = evaluate(passing((1, 7)), expected, np.uint8([[[0, 9, 9, 0, 0, 0, 0]], [[9] * 7]]), [1, 6])
    classes = result.classification
    assert (classes.agreement_percent, classes.top1.drop, classes.top5.quantized_percent) == (50, 50, 50)
    assert (result.metric.name, result.metric.drop, result.worst_samples[0].name) == ("top-1", 50, "1")


@pytest.mark.parametrize("form", ["first", "last", "mask", "numbers", "swapped"])
def test_the_miou_of_a_map_in_each_form(form):
    maps = np.zeros((2, 1, 20, 20), int)
    maps[0, 0, :10], maps[1, 0, :8] = 1, 1
    scores = np.eye(2, dtype="f")[maps]
    forms = {"first": np.moveaxis(scores, 4, 2), "last": scores, "mask": scores[..., 1:], "numbers": maps}
    expected, actual = forms.get(form, 1 - maps)
    result = evaluate(passing(expected.shape), [expected], [actual], task="segmentation")
    assert result.metric.value == pytest.approx(100 * (8 / 10 + 10 / 12) / 2)
    assert "90.00% of the pixels" in result.metric.text


def test_a_small_foreground_that_is_lost_is_not_hidden_by_the_background():
    expected = np.zeros((1, 1, 256, 256), "f")
    expected[..., :10, :10] = 1
    result = evaluate(passing(expected.shape, "Sigmoid"), [expected], [0 * expected])
    assert (round(result.metric.value), result.grade) == (50, "broken")


def test_cosine_and_psnr():
    turned = evaluate(
        passing((1, 2)), np.float32([[[1, 0]], [[0, 9]]]), np.float32([[[3, 4]], [[0, 9]]]), task="embedding"
    )
    assert (turned.metric.value, turned.metric.drop) == pytest.approx((0.8, 20))
    image = RNG.uniform(0, 255, (2, 1, 3, 16, 16))
    shifted = evaluate(passing(image.shape[1:]), image, image + 2.55)
    assert (shifted.metric.value, shifted.metric.drop, shifted.grade) == (pytest.approx(40), pytest.approx(1), "close")


# Centre, size, score and class. The second is a duplicate of the first.
FOUND = [(20, 20, 10, 10, 0.9, 0), (21, 20, 10, 10, 0.8, 0), (50, 20, 8, 8, 0.51, 1), (20, 50, 8, 8, 0.7, 0)]
FOUND += [(50, 50, 8, 8, 0.7, 1), (35, 35, 6, 6, 0.7, 1), (5, 5, 4, 4, 0.4, 0)]
# Shifted, a little fainter, moved off, of another class, lost and a little surer: 2 of 5 are kept, and 2 are new.
CHANGED = [(21, 21, 10, 10, 0.9, 0), (50, 20, 8, 8, 0.47, 1), (26, 50, 8, 8, 0.7, 0), (50, 50, 8, 8, 0.7, 0)]
CHANGED += [(35, 35, 6, 6, 0.2, 1), (5, 5, 4, 4, 0.6, 0)]
MATCHED = pytest.approx(100 * 2 / 7)


def v8_head(boxes):
    head = np.zeros((1, 6, 100), "f")
    head[0, 2:4] = 1
    for anchor, (*box, score, label) in enumerate(boxes):
        head[0, :4, anchor], head[0, 4 + label, anchor] = box, score
    return head


def test_matched_boxes_of_a_yolov8_head():
    metric = evaluate(yolov8(), [v8_head(FOUND)], [v8_head(CHANGED)]).metric
    assert (metric.value, metric.units) == (MATCHED, 7)


def test_matched_boxes_of_a_yolov5_head():
    def head(boxes):
        rows = v8_head(boxes)[0].T
        return np.insert(rows / np.float32([1, 1, 1, 1, 0.95, 0.95]), 4, 0.95, axis=1)[None]

    body = "s = Sigmoid(x) a, b, c = Split<axis = 2>(s, sizes) xy = Exp(a) wh = Exp(b) y = Concat<axis = 2>(xy, wh, c)"
    model = model_of(f"(float[1,100,7] x) => (float[1,100,7] y) {{ {body} }}", sizes=[2, 2, 3])
    assert evaluate(model, [head(FOUND)], [head(CHANGED)]).metric.value == MATCHED


def test_matched_boxes_of_an_undecoded_yolox_head():
    def head(boxes, first, columns, stride):
        rows = np.zeros((1, 8 * 12 + 4 * 6 + 2 * 3, 7), "f")
        for cell, (x, y, width, height, score, label) in enumerate(boxes, 3):
            offset = x / stride - cell % columns, y / stride - cell // columns
            rows[0, first + cell, :5] = *offset, np.log(width / stride), np.log(height / stride), score
            rows[0, first + cell, 5 + label] = 1
        return rows

    result = evaluate(yolox(), [head(FOUND, 0, 12, 8)], [head(CHANGED, 96, 6, 16)], image=(64, 96))
    assert result.metric.value == MATCHED


@pytest.mark.parametrize(
    "columns",
    [
        {"y": [0, 1, 2, 3, 4, 5]},
        {"y": [5, 4, 0, 1, 2, 3]},
        {"y": [6, 0, 1, 2, 3, 5, 4]},
        {"y": [0, 1, 2, 3], "a": 5, "b": 4},
    ],
    ids=["corners-first", "class-first", "batch-first", "three-outputs"],
)
def test_matched_boxes_of_a_list_in_any_order_that_starts_empty(columns):
    def outputs(boxes):
        rows = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2, score, label, 0) for x, y, w, h, score, label in boxes]
        return {name: np.float32(rows).reshape(-1, 7)[:, chosen] for name, chosen in columns.items()}

    declared = ", ".join(f"float[{'K,C' if name == 'y' else 'K'}] {name}" for name in columns)
    body = "i = NonMaxSuppression(x, s) y = Cast<to = 1>(i) a = ReduceMax<axes = [1], keepdims = 0>(y) b = Neg(a)"
    model = model_of(f"(float[1,9,4] x, float[1,2,9] s) => ({declared}) {{ {body} }}")
    result = evaluate(
        model,
        [outputs([]), outputs(FOUND[:1] + FOUND[2:])],
        [outputs([]), outputs(CHANGED[:0:-1] + CHANGED[:1] + [(9, 9, 1, 1, 0.1, 0)])],
    )
    assert (result.metric.value, result.shape_changes) == (MATCHED, 1)


def test_the_users_metric_leads():
    def share_of_signs(expected, actual):
        return 100 * np.mean(np.sign(expected["y"]) == np.sign(actual["y"]))

    expected = np.ones((20, 1, 4, 5), "f")
    actual = expected * [9, 9, 9, 9, -1]
    result = evaluate(passing((1, 4, 5)), expected, actual, metric=share_of_signs)
    assert (result.metric.value, result.metric.drop, result.grade, result.sqnr_db < 0) == (80, 20, "different", True)
    for metric in ("miou", lambda expected, actual: [1], lambda expected, actual: None):
        with pytest.raises(OptionError, match="metric="):
            evaluate(passing((1, 4, 5)), expected, actual, metric=metric)


def test_one_value_that_is_always_the_largest_does_not_vouch_for_the_others():
    expected = [np.float32([[10, *RNG.uniform(-9, 9, 3)]]) for _ in range(100)]
    result = evaluate(passing((1, 4)), expected, [each * np.float32([1, 0, 0, 0]) for each in expected])
    assert (result.metric.value, result.grade) == (100, "broken")


@pytest.mark.parametrize(("found", "agreement", "grade"), [([7, 1, 0], 0, "broken"), ([8, 0, 1], 100, "close")])
def test_the_best_few_classes_are_numbers_and_not_scores(found, agreement, grade):
    model = model_of("(float[1,9] x) => (float[1,3] best, int64[1,3] y) { p = Softmax(x) best, y = TopK(p, k) }", k=[3])
    expected, actual = ([{"best": np.float32([[0.5, 0.2, 0.1]]), "y": np.array([y])}] * 50 for y in ([8, 1, 0], found))
    result = evaluate(model, expected, actual)
    assert (result.metric.value, result.grade) == (agreement, grade)


@pytest.mark.parametrize(("lost", "grade"), [(8, "close"), (12, "different"), (20, "different"), (35, "broken")])
def test_a_detector_is_graded_by_the_share_of_boxes_that_it_loses(lost, grade):
    boxes = [(10 + 20 * column, 20, 8, 8, 0.55, 0) for column in range(100)]
    fainter = [(*box[:4], 0.44, 0) for box in boxes[:lost]] + boxes[lost:]
    result = evaluate(yolov8(), [v8_head(boxes)] * 10, [v8_head(fainter)] * 10)
    assert (result.metric.drop, result.grade) == (pytest.approx(lost), grade)


def on_a_face(shape):
    return model_of(f"(float[1,3,192,192] x, float{list(shape)} z) => (float{list(shape)} y) {{ y = Neg(z) }}")


@pytest.mark.parametrize("shape", [(1, 60), (1, 60, 1, 1), (1, 20, 3)])
@pytest.mark.parametrize(("shift", "grade"), [(0.1, "close"), (0.4, "different"), (2, "broken")])
def test_landmarks_are_graded_by_how_far_they_move(shape, shift, grade):
    points = np.column_stack([np.linspace(60, 120, 20), RNG.permutation(np.linspace(50, 130, 20)), np.zeros(20)])
    expected, actual = ([(points + np.array([3, 4, 0]) * moved).reshape(shape)] * 8 for moved in (0, shift))
    result = evaluate(on_a_face(shape), expected, actual)
    assert (result.metric.kind, result.metric.drop, result.grade) == ("keypoints", pytest.approx(5 * shift), grade)


def test_heatmaps_count_only_the_points_that_the_float_model_finds():
    expected, actual = np.zeros((2, 1, 3, 40, 30), "f")
    expected[0, (0, 1, 2), (5, 20, 9), (5, 10, 9)] = actual[0, (0, 1, 2), (5, 23, 30), (5, 14, 2)] = 1, 0.8, 0.1
    assert evaluate(passing(expected.shape), [expected], [actual], task="keypoints").metric.drop == pytest.approx(5)


def read(line, blank=0):
    """Probabilities that spell a line of 12 steps, where "-" is the blank."""
    characters = [blank if character == "-" else ord(character) - ord("a") + 1 for character in line.ljust(12, "-")]
    return np.eye(28, dtype="f")[characters][None]


@pytest.mark.parametrize("blank", [0, 27])
@pytest.mark.parametrize("steps_first", [False, True])
def test_text_is_compared_once_it_is_decoded(blank, steps_first):
    pairs = ("he-l-lo", "-hhel-lloo"), ("kit-ten", "sit-ting"), ("ab", "b"), ("", "")
    sides = ([read(line, blank).swapaxes(0, steps_first) for line in side] for side in zip(*pairs, strict=True))
    metric = evaluate(passing((12, 1, 28) if steps_first else (1, 12, 28), "Softmax"), *sides).metric
    assert (metric.kind, metric.value) == ("text", pytest.approx(100 / 3))
    assert metric.text.startswith(f"1 of 3 lines read the same, and {100 * 4 / 14:.1f}% of the characters differ.")


@pytest.mark.parametrize(
    ("line", "changed", "grade"), [("abcdefgh", 1, "close"), ("abcdefgh", 6, "different"), ("z", 8, "broken")]
)
def test_a_reader_whose_lines_change_is_not_close(line, changed, grade):
    expected = [read("abcdefghi")] * 32
    result = evaluate(passing((1, 12, 28), "Softmax"), expected, [read(line)] * changed + expected[changed:])
    assert result.grade == grade


@pytest.mark.parametrize(("score", "grade"), [(0.26, "different"), (0.9, "broken")])
def test_a_padded_list_that_loses_a_box_is_broken_only_if_that_was_a_confident_one(score, grade):
    body = "i = NonMaxSuppression(x, s) c = Cast<to = 1>(i) y = Abs(c)"
    model = model_of(f"(float[1,9,4] x, float[1,2,9] s) => (float[K,C] y) {{ {body} }}")
    expected, actual = np.zeros((2, 30, 6), "f")
    expected[0] = 10, 10, 50, 50, score, 1
    assert evaluate(model, [expected] * 8, [actual] * 8).grade == grade
