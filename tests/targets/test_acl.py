"""An acl file holds only what ACL runs, and comes out of ACL's arithmetic without a bias."""

import numpy as np
import pytest

import quantkit
from tests.graph.support import run
from tests.quantized_models import sqnr_db
from tests.targets.tflite.cases import between_layers, network, samples

FORMS = ("silu", "hard-swish", "gelu", "prelu", "tanh", "pre-activation", "dense excitation", "pool with its padding")


def in_engine(model, xs, **options):
    engine = quantkit.Engine(quantkit.quantize(model, xs, target="acl", **options).model, device="reference")
    assert [(node.name, node.acl_refusal) for node in engine.inspect().nodes if not node.acl_accepts] == []
    feed = {"x": np.concatenate(xs)}
    return run(model, feed)[0], engine.run(None, feed)[0]


@pytest.mark.parametrize("name", FORMS)
def test_acl_accepts_every_node(name):
    expected, actual = in_engine(between_layers(name), samples(1), effort="fast")
    assert sqnr_db([expected], [actual]) > 28


@pytest.mark.parametrize("body", ["p = GlobalAveragePool(a)", "c = Conv(x, mixer) p = Mul(a, c)"])
def test_neither_a_pool_nor_a_product_shifts_the_result(body):
    """The last layer sums the channels, so that a bias in them adds up. Only a product's needs fitting."""
    model = network(f"a = Conv(x, first) {body} y = Conv(p, total)", total=np.ones((1, 8, 1, 1)))
    expected, actual = in_engine(model, samples(64), effort="default" if "Mul" in body else "fast")
    error = actual - expected
    assert abs(error.mean()) < 0.35 * error.std()
