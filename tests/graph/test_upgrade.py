import numpy as np
import onnx
import pytest

from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.graph.upgrade import upgrade
from tests.graph.support import normalized, ops, parse, random_feed, run

CONSTANTS = {
    "up": np.array([1, 1, 1.7, 2.5]),
    "down": np.array([1, 1, 0.7, 0.4]),
    "both": np.array([1, 1, 0.7, 2.5]),
    "nothing": np.zeros(0),
    "size": np.array([1, 4, 7, 9]),
    "b": np.full(4, 0.5),
    "where": np.ones((1, 1, 1, 1), np.int64),
    "what": (1, 1, 1, 1),
    "grid": (1, 3, 3, 2),
    "boxes": np.array([[0.5, 1, 4, 4]]),
    "first": np.array([0]),
}


@pytest.mark.parametrize("target", [14, 21])
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = BatchNormalization<spatial=1>(x, b, b, b, b)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Upsample(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, 'y = Resize<mode="linear">(x, down)'),
        (10, "y = Resize(x, both)"),
        (10, 'y = Resize<mode="linear">(x, both)'),
        (10, "computed = Abs(both) y = Resize(x, computed)"),
        (11, "y = Resize(x, nothing, nothing, size)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y = Slice<starts=[0,1], ends=[1,3]>(x)"),
        (9, "y, i = TopK<k=2, axis=1>(x)"),
        (9, "y = Scatter<axis=2>(x, where, what)"),
        (10, "y = Clip<max=0.5>(x)"),
        (10, "y = Pad<pads=[0,0,1,0,0,0,0,2], value=3.0>(x)"),
        (10, "y = Dropout<ratio=0.3>(x)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax<axis=-1>(x)"),
        (11, "s = ReduceSum<axes=[1]>(x) q = Squeeze<axes=[1]>(s) y = Unsqueeze<axes=[3]>(q)"),
        (11, "y, z = Split<axis=1, split=[1,3]>(x)"),
        (11, "y, z = Split<axis=1>(x)"),
        (11, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, first)"),
        (13, "y = ReduceMax<axes=[2]>(x)"),
        (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    ],
)
def test_ops_keep_their_meaning(opset, body, target):
    model = parse(f"(float[1,4,5,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **CONSTANTS)
    loaded, feed = load(model), random_feed(model)
    upgrade(loaded, target)
    upgraded = to_proto(loaded)
    onnx.checker.check_model(upgraded, full_check=True)
    assert upgraded.opset_import[0].version == max(opset, target)
    np.testing.assert_allclose(run(upgraded, feed), run(model, feed), atol=1e-6, strict=True)


@pytest.mark.parametrize("sizes", ["N,10", "N,10,1,1"])
def test_an_old_softmax_over_classes_stays_one_node(sizes):
    assert ops(normalized(parse(f"(float[{sizes}] x) => (float[{sizes}] y) {{ y = Softmax(x) }}", 11))) == "Softmax"


def test_bodies_are_upgraded_too():
    text = """(float[2,3] x, bool flag) => (float[2,3] y) {
        y = If(flag) <then_branch = a () => (float[2,3] p) { p = Clip<min=0.0, max=1.0>(x) },
                      else_branch = b () => (float[2,3] q) { q = Softmax<axis=0>(x) }>
    }"""
    model = parse(text, 9)
    for flag in (True, False):
        assert ops(normalized(model, random_feed(model) | {"flag": np.array(flag)})) == "If"
