import numpy as np
import onnx
import pytest

from quantkit import Engine
from tests.engine.models import qdq_model, residual_block, weights
from tests.graph.support import random_feed, run

MODEL = residual_block()
FEED = random_feed(MODEL, N=3, H=6, W=5)
FLOAT_ISLAND = qdq_model(
    """(float[N, 3, H, W] x) => (float[] y) {
        a = QDQ<4, 128>(x)  b = Conv(a, w)  c = QDQ<3, 128>(b)
        d = Conv(c, v)  e = Sigmoid(d)  f = QDQ<8, 0>(e)  g = Conv(f, u)  h = Identity(g)  y = GlobalAveragePool(h)
    }""",
    **{"w": weights(8, 3, 3, 3), "v": (16, 8, 3, 3), "u": (4, 16, 1, 1)},
)


def inner_names(model):
    computed = (name for node in model.graph.node for name in node.output)
    return [name for name in computed if name not in {output.name for output in model.graph.output}]


def test_inner_tensors_are_onnx_runtimes_and_leave_the_callers_model_alone():
    model, names = onnx.ModelProto.FromString(MODEL.SerializeToString()), [*inner_names(MODEL), "x"]
    actual = Engine(model, 2, "onnx", outputs=names).run(None, FEED)
    assert model == MODEL
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for ours, theirs in zip(actual, run(model, FEED)[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("model", [MODEL, FLOAT_ISLAND], ids=["integer", "float island"])
def test_watching_changes_neither_the_outputs_nor_another_watched_tensor(model):
    *everything, y = Engine(model, 1, outputs=[*inner_names(model), "y"]).run(None, FEED)
    np.testing.assert_array_equal([y], Engine(model, 1).run(None, FEED))
    watched = dict(zip(inner_names(model), everything, strict=True))
    for name in ("c_q", "f", "g"):
        np.testing.assert_array_equal(Engine(model, 1, outputs=[name]).run(None, FEED), [watched[name]])
