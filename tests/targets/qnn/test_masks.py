"""A mask before an integer Softmax costs no accuracy, however deep it is."""

import numpy as np
import pytest

import quantkit
from tests.quantization.networks import error_db, network
from tests.quantization.test_transformers import tokens

pytestmark = pytest.mark.usefixtures("without_trial")


def attention(mask, masking="m = Add(s, causal)"):
    """Each token sees only those before it."""
    body = f"""q = MatMul(x, w1) k = MatMul(x, w2) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) {masking}
        p = Softmax(m) a = MatMul(p, k) r = Add(x, a) y = MatMul(r, w1)"""
    weights = dict(zip(("w1", "w2"), np.random.default_rng(0).normal(0, 0.12, (2, 16, 16)), strict=True))
    causal = np.triu(np.full((12, 12), mask), 1)
    return network(body, "float[1,12,16] y", "float[1,12,16] x", causal=causal, **weights)


def quantized(model):
    return quantkit.quantize(model, tokens(16), target="qnn", effort="fast", activations="uint8")


@pytest.mark.parametrize("mask", [-100, -1e9, -np.inf])
def test_a_constant_mask_stays_in_integers(mask):
    result = quantized(model := attention(float(mask)))
    assert result.summary.float_nodes == ()
    assert error_db(model, result.model, tokens(4, seed=1)) > 28


def test_a_computed_mask_is_added_in_float():
    model = attention(-1e9, "g = Sigmoid(s) d = Mul(g, causal) [masking] m = Add(s, d)")
    result = quantized(model)
    assert "mask" in next(node.reason for node in result.summary.float_nodes if node.name == "masking")
    assert error_db(model, result.model, tokens(4, seed=1)) > 28
