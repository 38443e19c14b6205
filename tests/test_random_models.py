"""Random CNNs, from the float model to both runtimes."""

import pytest

import quantkit
from tests.graph.support import run
from tests.quantized_models import assert_close, integer_layers, quantized
from tests.random_models import random_model


@pytest.mark.parametrize("seed", range(24))
def test_random_cnn_is_quantized_well_and_the_engine_agrees_with_onnx_runtime(seed):
    model = random_model(seed)
    feeds = [{"x": x} for x in model.samples(16)]
    target, effort = ("portable", "acl")[seed % 2], ("default", "fast")[seed // 2 % 2]
    proto = quantized(model.proto, feeds, target, least_db=20, effort=effort).model
    assert integer_layers(proto) > 0
    engine = quantkit.Engine(proto, threads=1, rounding="onnx")
    # Float and integer arithmetic round a rare value to different levels, which later layers spread.
    expected, actual = [run(proto, feed) for feed in feeds[:4]], [engine.run(None, feed) for feed in feeds[:4]]
    assert_close(expected, actual, 35, "between the runtimes")
