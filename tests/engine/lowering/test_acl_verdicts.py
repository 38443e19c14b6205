"""The refusals come from ACL's `validate` functions, and from running it."""

import numpy as np
import pytest

from quantkit import Engine
from quantkit.graph.record import TARGET_KEY
from tests.engine.models import Dequantized, dyadic, integers, qdq_model, weights

CONSTANTS = {
    "gains": dyadic(4, 1, 1),
    "levels": Dequantized(np.arange(4, dtype=np.int8).reshape(4, 1, 1), 0.25),
    "by_channel": weights(5, 144),
    "one_scale": Dequantized(np.ones((5, 144), np.int8), 0.25),
    "pointwise": Dequantized(np.ones((5, 4, 1, 1), np.int8), 0.25),
    "size": integers(1, 4, 9, 9),
}


def refused(body, rounding=None):
    model = qdq_model(f"(float[1, 4, 6, 6] x) => (float[] y) {{ a = QDQ<4, -2>(x) {body} }}", **CONSTANTS)
    return {node.op_type: node.acl_refusal for node in Engine(model, 1, rounding).inspect().nodes if node.acl_refusal}


@pytest.mark.parametrize("rounding", [None, "acl", "onnx"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Sigmoid(a) c = QDQ<8, -128>(b) d = Mul(a, c) y = QDQ<4, -9>(d)", {}),
        ("b = Sigmoid(a) d = Mul(a, b) y = QDQ<4, -9>(d)", {"Sigmoid": "table", "Mul": "table"}),
        ("b = Sigmoid(a) y = QDQ<7, -128>(b)", {"Sigmoid": "1/256"}),
        ("b = Tanh(a) y = QDQ<7, -2>(b)", {"Tanh": "middle zero point"}),
        ("b = HardSigmoid(a) y = QDQ<8, -128>(b)", {"HardSigmoid": "no 8-bit"}),
        ("b = Mul(a, gains) y = QDQ<4, -2>(b)", {"Mul": "each channel"}),
        ("b = Mul(a, levels) c = Relu(b) y = QDQ<4, -2>(c)", {}),
        ("b = HardSwish(a) y = QDQ<4, 2>(b)", {"HardSwish": "signedness"}),
        ("b = Flatten(a) y = Gemm<transB=1>(b, one_scale)", {"Gemm": "no float32 output"}),
        ("b = Flatten(a) c = Gemm<transB=1>(b, by_channel) y = QDQ<1, -2>(c)", {"Gemm": "per-channel"}),
        ("b = Conv(a, pointwise) c = Relu(b) y = Softmax(c)", {}),
        ("y = Erf(a)", {"Erf": "no Erf"}),
        (
            "b = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a) y = QDQ<4, -2>(b)",
            {"AveragePool": "padding"},
        ),
        ('b = Resize<nearest_mode="round_prefer_ceil">(a, , , size) y = QDQ<4, -2>(b)', {}),
        ('b = Resize<nearest_mode="ceil">(a, , , size) y = QDQ<4, -2>(b)', {"Resize": "positions"}),
    ],
)
def test_each_node_is_judged(body, expected, rounding):
    found = refused(body, rounding)
    assert found.keys() == expected.keys() and all(expected[op_type] in found[op_type] for op_type in found)


def test_only_a_file_for_acl_gets_its_biased_pool_by_default():
    model = qdq_model(
        "(float[1, 4, 2, 2] x) => (float[] y) { a = QDQ<4, 7>(x) b = GlobalAveragePool(a) y = QDQ<1, 0>(b) }"
    )

    def mean_of_zeros(rounding=None):
        return Engine(model, 1, rounding).run(None, {"x": np.zeros((1, 4, 2, 2), np.float32)})[0].max()

    # ACL cuts the zero point, 7/8 of an output step, to 0, which leaves one step of 1/2.
    assert (mean_of_zeros(), mean_of_zeros("acl")) == (0, 0.5)
    model.metadata_props.add(key=TARGET_KEY, value="acl")
    assert (mean_of_zeros(), mean_of_zeros("onnx")) == (0.5, 0)
