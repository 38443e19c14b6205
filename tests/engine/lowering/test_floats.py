"""Every valid model runs, with as little of it in ONNX Runtime as can be."""

import numpy as np
import onnx
import pytest

from quantkit import Engine
from tests.engine.models import check, dyadic, integers, qdq_model, sessions, steps, weights
from tests.graph.support import parse, random_feed, run

LAYER = "a = QDQ<4, 128>(x) b = Conv(a, w) c = QDQ<3, 128>(b)"


def with_tail(tail, outputs="float[] y", inputs="", **constants):
    text = f"(float[N, 3, H, 4] x{inputs}) => ({outputs}) {{ {LAYER} {tail} }}"
    return qdq_model(text, w=weights(4, 3, 1, 1), v=weights(2, 4, 1, 1), **constants)


def test_a_float_model_is_one_session(sample):
    found = check(onnx.load(sample.model), tolerance=1e-4)
    assert (sessions(found), found.layers, found.other_steps) == (1, [], [])


def test_heads_at_different_depths_share_a_session():
    tail = "y = Hardmax(c) d = Hardmax<axis=1>(c) e = QDQ<8, 0>(d) f = Conv(e, v) g = QDQ<3, 128>(f) z = Hardmax(g)"
    found = check(with_tail(tail + " early = Sin(x)", "float[] y, float[] z, float[] early"), tolerance=1e-6)
    assert (sessions(found), len(found.layers)) == (2, 2)


def test_bodies_read_quantized_tensors_from_outside():
    tail = """y = If(flag) <
        then_branch = yes () => (float[] p) { p = Neg(c) },
        else_branch = no () => (float[] q) {
            q = Loop(three, , c) <body = again (int64 i, bool go, float[] t) => (bool more, float[] u) {
                more = Identity(go)  u = Add(t, c)
            }>
        }
    >"""
    model = with_tail(tail, inputs=", bool flag", three=np.int64(3))
    for flag in (True, False):
        assert len(check(model, random_feed(model) | {"flag": np.array(flag)}).layers) == 1


@pytest.mark.parametrize("threshold", [0.0, 99.0])
def test_a_tail_whose_shapes_depend_on_the_data(threshold):
    tail = """
        boxes = Reshape(c, as_boxes)  best = ReduceMax<keepdims=0>(boxes, last)  scores = Unsqueeze(best, zero)
        y = NonMaxSuppression(boxes, scores, most, overlap, threshold)
        picked = Gather<axis=1>(y, two)  kept = Gather<axis=1>(boxes, picked)  z = QDQ<1, 128>(kept)
    """
    constants = {"as_boxes": integers(1, -1, 4), "last": integers(-1), "zero": integers(0), "two": np.int64(2)}
    constants |= {"most": integers(5), "overlap": np.float32([0.5]), "threshold": np.float32([threshold])}
    found = check(with_tail(tail, "int64[] y, float[] z", **constants))
    assert (len(found.layers), sessions(found)) == (1, 1)


FLOAT_BLOCK = """
    d = Mul(c, k)  e = HardSwish(d)  f = Conv<group=4, pads=[1, 1, 1, 1]>(e, depthwise, bias)  g = Sub(k, f)
    h = ReduceMean(g, image_axes)  i = Conv(h, pointwise)  j = HardSigmoid(i)  l = Mul(j, g)
    m = Add(l, e)  n = Clip(m, , high)  o = QDQ<4, 128>(n)  p = Conv(o, pointwise)  q = {last}(p)  r = Add(q, g)
    s = QDQ<4, 128>(r)  t = Conv(s, v)  y = QDQ<3, 128>(t)
"""


@pytest.mark.parametrize(("last", "in_sessions"), [("Relu", 0), ("Sigmoid", 0), ("Atan", 1)])
def test_float_layers_stay_in_the_engine(last, in_sessions):
    constants = {"k": (4, 1, 1), "depthwise": (4, 1, 3, 3), "pointwise": (4, 4, 1, 1), "bias": (4,)}
    model = with_tail(FLOAT_BLOCK.format(last=last), image_axes=integers(2, -1), high=np.float32(2), **constants)
    found = check(model, H=5)
    assert sessions(found) == in_sessions and steps(found)["conv"] == 3 and not steps(found)["layout"]
    assert [node.op_type for node in found.float_nodes if node.session] == ["Atan"] * in_sessions


def test_nodes_that_only_copy_do_not_leave_the_engine():
    assert not check(with_tail("d = Sum(c) e = Identity(d) f = Conv(e, v) y = QDQ<3, 128>(f)")).float_nodes


def test_an_empty_batch():
    check(with_tail("y = Relu(c)"), N=0)


def test_outputs_that_are_inner_tensors_inputs_constants_or_shapes():
    tail = "d = Conv(c, v) y = QDQ<3, 128>(d) size = Shape(y) k = Neg(table)"
    outputs = "float[] y, float[] b, uint8[] c_q, float[] c, float[N, 3, H, 4] x, int64[] size, float[] k"
    assert len(check(with_tail(tail, outputs, table=dyadic(3))).layers) == 2


def test_a_size_that_enters_the_arithmetic_is_that_of_the_whole_batch():
    tail = "shape = Shape<end=1>(c) count = Cast<to=1>(shape) d = Mul(c, count) y = QDQ<1, 128>(d)"
    check(with_tail(tail), N=3)


def test_a_float_pool_that_rounds_its_size_up():
    tail = "d = Sin(c) e = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(d) f = Cos(e)"
    model = with_tail(tail + " g = QDQ<6, 128>(f) y = Conv(g, v)")
    assert len(check(model, H=5).layers) == 2


def test_sixteen_bit_and_float16_quantizers():
    model = parse(
        """(float[2, 3] x, float16[2, 3] h) => (float[] y, float16[] z) {
            a = QuantizeLinear(x, s, wide)  y = DequantizeLinear(a, s, wide)
            b = QuantizeLinear(h, t, narrow)  z = DequantizeLinear(b, t, narrow)
        }""",
        21,
        **{"s": np.float32(0.001), "wide": np.int16(5), "t": np.float16(0.1), "narrow": np.int8(1)},
    )
    assert steps(check(model))["quantizelinear"] == 2


def test_a_sequence_as_output():
    model = with_tail("y = SplitToSequence(c)", "seq(float[]) y")
    feed = random_feed(model)
    np.testing.assert_array_equal(Engine(model, 1, "onnx").run(None, feed), run(model, feed))
