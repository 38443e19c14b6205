"""Operators that only other tools write are read as LiteRT computes them."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import ModelError
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.graph.tflite.network import SAME, Network, Operator, Quantization, Tensor
from quantkit.numerics.affine import Affine
from tests.targets.tflite.cases import in_litert

RANDOM = np.random.default_rng(0)
SHAPE = 1, 6, 5, 8
INPUT, OTHER = Affine(0.0625, 7, "int8"), Affine(0.046875, -20, "int8")


def integers(*numbers):
    return Tensor(f"integers {numbers}", np.shape(numbers), "int32", data=np.int32(numbers))


def weights(*shape):
    scales = Quantization(RANDOM.uniform(2e-4, 1e-3, shape[0]).astype(np.float32), np.zeros(shape[0], np.int64))
    return Tensor("weights", shape, "int8", scales, RANDOM.integers(-127, 128, shape, np.int8))


SLOPES = Tensor("slopes", (1, 1, 8), "int8", Quantization.of(Affine(0.004, 0, "int8")), np.int8([[range(0, 80, 10)]]))
GROUPED = weights(4, 3, 3, 4)
UNITS = Quantization(GROUPED.quantization.scale * np.float32(INPUT.scale), GROUPED.quantization.zero_point)
BIAS = Tensor("bias", (4,), "int32", UNITS, np.int32([9000, -9000, 0, 30000]))
STRIDES = {"padding": SAME, "strideH": 2, "strideW": 2}
# The other inputs, the options, and the output's shape and quantizer.
OPERATORS = {
    "FULLY_CONNECTED": ([weights(4, 240), None], {"fusedActivationFunction": 1}, (1, 4), OTHER),
    "CONV_2D": ([GROUPED, BIAS], STRIDES, (1, 3, 3, 4), OTHER),
    "MEAN": ([integers(1, 2)], {"keepDims": False}, (1, 8), OTHER),
    "HARD_SWISH": ([], {}, SHAPE, OTHER),
    "RELU6": ([], {}, SHAPE, OTHER),
    "PRELU": ([SLOPES], {}, SHAPE, OTHER),
    "AVERAGE_POOL_2D": ([], STRIDES | {"filterHeight": 3, "filterWidth": 3}, (1, 3, 3, 8), INPUT),
    "RESIZE_BILINEAR": ([integers(9, 13)], {"halfPixelCenters": True}, (1, 9, 13, 8), INPUT),
    "RESIZE_NEAREST_NEIGHBOR": ([integers(9, 13)], {"halfPixelCenters": True}, (1, 9, 13, 8), INPUT),
    "DEPTH_TO_SPACE": ([], {"blockSize": 2}, (1, 12, 10, 2), INPUT),
    "GATHER": ([integers(5, 0, 3)], {"axis": 3}, (1, 6, 5, 3), INPUT),
    "STRIDED_SLICE": (
        [integers(0, 2, -1, 1), integers(0, 3, 0, 7), integers(1, 1, -2, 2)],
        {"endMask": 0b0101, "shrinkAxisMask": 0b0010},
        (1, 3, 3),
        INPUT,
    ),
}


def one_operator(kind, others, options, shape, affine, path):
    x, y = Tensor("x", SHAPE, "int8", Quantization.of(INPUT)), Tensor("y", shape, "int8", Quantization.of(affine))
    path.write_bytes(encode(Network({"x": x}, {"y": y}, [Operator(kind, [x, *others], [y], options)])))
    return path


@pytest.mark.parametrize("kind", OPERATORS)
def test_the_engine_is_within_a_step_of_litert(kind, tmp_path):
    path = one_operator(kind, *OPERATORS[kind], tmp_path / "m.tflite")
    x = np.random.default_rng(1).integers(-128, 128, SHAPE, np.int8)
    (actual,), expected = quantkit.Engine(path, device="reference").run(None, {"x": x}), in_litert(path, x=x)["y"]
    assert actual.shape == expected.shape
    assert np.ptp(expected.astype(int)) > 10
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_an_unknown_operator_is_named(tmp_path):
    with pytest.raises(ModelError, match="has the operator L2_POOL_2D"):
        quantkit.Engine(one_operator("L2_POOL_2D", [], {}, SHAPE, OTHER, tmp_path / "m.tflite"))


def test_a_shape_that_the_operator_cannot_give_is_damage(tmp_path):
    with pytest.raises(ModelError, match="damaged"):
        quantkit.Engine(one_operator("TANH", [], {}, (1, 6, 5, 9), OTHER, tmp_path / "m.tflite"))
