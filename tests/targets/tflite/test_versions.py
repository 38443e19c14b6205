"""The versions in a file are those that LiteRT's converter gives, as its op_version.cc has them."""

import pytest
from ai_edge_litert import schema_py_generated as schema

from quantkit.graph.tflite.flatbuffer import encode
from tests.targets.tflite.single_operators import conversions, integers, network, of_each_type, tensor, weights

_SINGLE = of_each_type() | conversions()


def version(each):
    return schema.Model.GetRootAs(encode(each)).OperatorCodes(0).Version()


@pytest.mark.parametrize(
    ("kind", "versions"),
    [
        ("ADD", (1, 2, 3)),
        ("DIV", (1, 1, 1)),
        ("GELU", (1, 2, 1)),
        ("LEAKY_RELU", (1, 1, 2)),
        ("MUL", (1, 2, 4)),
        ("RESIZE_BILINEAR", (1, 2, 4)),
        ("SUB", (1, 2, 5)),
        ("TRANSPOSE", (1, 2, 5)),
        ("TRANSPOSE_CONV", (3, 3, 3)),
    ],
)
def test_by_type(kind, versions):
    assert tuple(version(_SINGLE[f"{kind} {dtype}"]) for dtype in ("float32", "int8", "int16")) == versions


def test_by_scales_axes_and_options():
    x, five = tensor("float32"), (1, 2, 2, 2, 2)
    assert version(network("MUL", [tensor("int8"), tensor("int8")], tensor("int8", scale=1e-4))) == 3
    assert version(network("CONV_2D", [x, *weights("float32", (8, 1, 1, 8), stored="int8")], tensor("float32"))) == 5
    assert version(network("CONV_2D", [tensor("int8"), *weights("int8", (8, 1, 1, 4))], tensor("int8"))) == 6
    assert version(network("SLICE", [tensor("int8", five), integers(0), integers(*five)], tensor("int8", five))) == 5
    assert version(network("GATHER", [x, tensor("int32")], tensor("float32"), axis=3, batchDims=3)) == 5
    assert [version(_SINGLE[f"QUANTIZE float32 to {dtype}"]) for dtype in ("int8", "int16")] == [1, 2]
