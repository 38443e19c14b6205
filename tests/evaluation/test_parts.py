import numpy as np
import pytest

from quantkit.evaluation.parts import output_parts
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.session import Session
from tests.evaluation.support import model_of, yolox


def parts_of(model, shape):
    loaded, feed = load(model), {"x": np.random.default_rng(0).standard_normal(shape, "f")}
    example = Session(loaded).run(feed)
    names = [[part.name for part in output_parts(each, example)] for each in (loaded, normalize(loaded, feed))]
    assert names[0] == names[1]
    return names[0]


def test_quantities_are_found_behind_levels_reshapes_and_a_transpose():
    assert parts_of(yolox(), (1, 3, 64, 96)) == ["y[:, :, 0:4]", "y[:, :, 4:5]", "y[:, :, 5:7]"]


@pytest.mark.parametrize(
    ("body", "rank", "names"),
    [
        ("j = Concat<axis = 1>(a, b) y = Concat<axis = -3>(j, x)", 4, ["y[:, 0:2]", "y[:, 2:4]", "y[:, 4:6]"]),
        ("j = Concat<axis = 1>(a, b) y = Transpose(j)", 4, ["y[:, :, 0:2]", "y[:, :, 2:4]"]),
        ("j = Concat<axis = 1>(a, b) y = Flatten(j)", 2, ["y"]),
        ("j = Concat<axis = 1>(a, b) y = Reshape(j, other_four)", 3, ["y"]),
        ("y = Concat<axis = 0>(a, b)", 4, ["y"]),
        ("c = Abs(a) f = Flatten(b) g = Flatten(c) y = Concat<axis = 1>(f, g)", 2, ["y"]),
        ("f = Flatten(a) g = Flatten(b) y = Concat<axis = 1>(f, g)", 2, ["y[:, 0:30]", "y[:, 30:60]"]),
    ],
    ids=["nested", "transposed", "flattened", "mixed", "batch", "levels", "unlike"],
)
def test_where_an_output_is_cut(body, rank, names):
    text = f"(float[1,2,3,5] x) => (float[{','.join('?' * rank)}] y) {{ a = Sigmoid(x) b = Abs(x) {body} }}"
    assert parts_of(model_of(text, other_four=[1, 15, 4]), (1, 2, 3, 5)) == names


def test_class_numbers_and_indices_are_no_quantities():
    body = "top = ArgMax<axis = 1>(x) number = Cast<to = 1>(top) y, places = TopK(x, k)"
    model = model_of(f"(float[1,5] x) => (float[1,1] number, float[1,2] y, int64[1,2] places) {{ {body} }}", k=[2])
    assert parts_of(model, (1, 5)) == ["y"]


def test_a_part_is_a_view():
    output = np.zeros((1, 84, 7), "f")
    output_parts(load(yolox()), {"y": output})[1].of(output)[:] = 1
    assert output.sum(axis=(0, 1)).tolist() == [0, 0, 0, 0, 84, 0, 0]
