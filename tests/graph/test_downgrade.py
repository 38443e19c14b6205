"""Opsets that ONNX Runtime lacks in part or in whole, against ONNX's reference implementation."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantkit
from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from tests.graph.support import parse, random_feed, run

NEWEST = onnx.defs.onnx_opset_version()
CONSTANTS = {"boxes": np.array([[0.5, 1, 3, 3]]), "first": [0], "narrow": np.int32([[0, 1]]), "new": (1, 4, 4), "n": 4}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (22, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, first)"),
        (24, "s = Swish<alpha=2.0>(x) y = RoiAlign<output_height=2, output_width=2>(s, boxes, first)"),
        (28, "y = ReduceLogSumExp(x)"),
        (25, "y = Swish(x)"),
        (28, 'y = SpaceToDepth<blocksize=2, mode="DCR">(x)'),
        (28, 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)'),
        (28, "c = Cos(x) y = Mod(x, c)"),
        (28, "c = Cos(x) y = SwiGLU(x, c)"),
        (29, "c = Cos(x) y = GeGLU(x, c)"),
        (29, "a = Abs(x) l = Log1p(a) y = Expm1(l)"),
        (29, "y = GatherND(x, narrow)"),
        (29, "y = ScatterND(x, narrow, new)"),
        (29, "y = MeanVarianceNormalization<epsilon=0.5>(x)"),
        (29, "h = HammingWindow(n) y = Mul(x, h)"),
        (29, "f = Flatten(x) y = Gemm<transB=1>(f, f)"),
    ],
)
def test_ops_keep_their_meaning(opset, body):
    model = parse(f"(float[1,2,4,4] x) => (float[] y) {{ {body} }}", opset, **CONSTANTS)
    feed = random_feed(model)
    expected = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(run(to_proto(load(model)), feed), expected, rtol=1e-4, atol=1e-5)


def test_an_opset_that_runs_is_kept():
    assert load(parse("(float[2] x) => (float[2] y) { y = Mish(x) }", 23)).opset_imports[""] == 23


@pytest.mark.parametrize("opset", [28, NEWEST])
def test_the_newest_opsets_are_quantized_and_run_in_integers(opset):
    text = """(float[1,3,6,6] x) => (float[1,5] y) {
        c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, dense)
    }"""
    model = parse(text, opset, w=(8, 3, 3, 3), dense=(8, 5))
    feeds = [random_feed(model, seed) for seed in range(12)]
    result = quantkit.quantize(model, feeds, effort="fast")
    assert result.summary.int8_share == 1
    expected = ReferenceEvaluator(model).run(None, feeds[0])
    np.testing.assert_allclose(run(result.model, feeds[0]), expected, atol=0.1)
    np.testing.assert_allclose(quantkit.Engine(result.model).run(None, feeds[0]), expected, atol=0.1)
