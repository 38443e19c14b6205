"""What holds for every normalized model, checked on random CNNs."""

import numpy as np
import onnx
import pytest

from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import to_proto
from tests.graph.support import arrays, attributes, normalized, ops, run
from tests.random_models import random_model

GONE = {"BatchNormalization", "Div", "Identity", "MatMul", "Max", "Min", "ReduceMean", "Reshape", "Sub", "Sum"}


def inner_tensors(model, names, feed):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return run(exposed, feed)


@pytest.mark.parametrize("seed", range(100))
def test_random_cnn_keeps_its_function_in_normal_form(seed):
    model = random_model(seed)
    feed = {"x": model.samples(1)[0]}
    before = model.proto.SerializeToString()
    normal = normalized(model.proto, feed)
    assert model.proto.SerializeToString() == before
    assert (normal.graph.input, normal.graph.output) == (model.proto.graph.input, model.proto.graph.output)
    assert normal.opset_import[0].version == max(14, model.proto.opset_import[0].version)
    assert not (GONE | {"Transpose"}) & set(ops(normal).split())

    layers = [node for node in normal.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]
    constants = [name for node in layers for name in node.input[1:]]
    assert len(set(constants) & set(arrays(normal))) == 2 * len(layers)
    for node in layers:
        stated = {"transB"} if node.op_type == "Gemm" else {"dilations", "group", "kernel_shape", "pads", "strides"}
        assert set(attributes(node)) == stated

    kept = sorted({node.output[0] for node in normal.graph.node} & {node.output[0] for node in model.proto.graph.node})
    for actual, expected in zip(inner_tensors(normal, kept, feed), inner_tensors(model.proto, kept, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_normalizing_is_repeatable_and_idempotent(seed):
    once = to_proto(normalize(load(random_model(seed).proto)))
    assert to_proto(normalize(load(random_model(seed).proto))) == once
    assert to_proto(normalize(load(once))) == once
