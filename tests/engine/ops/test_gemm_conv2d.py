import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from scipy.signal import correlate

from quantkit import Affine, DepthwiseConv2d, FullyConnected, GemmConv2d
from quantkit.errors import ModelError, OptionError
from tests.engine.kernels.harness import levels

RNG = np.random.default_rng(0)
X, W = levels(RNG, (2, 3, 7, 8), "uint8"), levels(RNG, (5, 3, 3, 3), "int8")
UINT8, INT8 = Affine(0.5, 10, "uint8"), Affine(0.5, -3, "int8")
PLAIN = {"weights": W, "input": UINT8, "output": Affine(40.0, 100, "uint8"), "weight_scale": 0.25}


def test_sums_in_both_layouts():
    conv = GemmConv2d.configure(**PLAIN | {"output": "int32"}, bias=np.arange(5, dtype=np.int32), pads=1)
    padded = np.pad(X.astype(int) - 10, ((0, 0), (0, 0), (1, 1), (1, 1)))
    expected = np.array([[correlate(image, W[c].astype(int), "valid")[0] + c for c in range(5)] for image in padded])
    for run in (conv.run, conv.reference):
        np.testing.assert_array_equal(run(X), expected)
        np.testing.assert_array_equal(run(X.transpose(0, 2, 3, 1), layout="NHWC"), expected.transpose(0, 2, 3, 1))
    assert conv.run(X[:0]).shape == (0, 5, 7, 8)


def test_the_configuration_is_an_immutable_value():
    weights = W.copy()
    conv = GemmConv2d.configure(**PLAIN | {"weights": weights}, weight_zero_point=2, activation=(-100, 140))
    layer, stage, before = conv.layer, conv.layer.output_stage, conv.reference(X)
    assert (layer.input_offset, layer.weight_offset.tolist(), layer.skips_im2col) == (-10, [-2], False)
    assert (stage.rule, stage.multiplier[0], stage.shift[0], stage.low, stage.high) == (
        "single",
        1717986944,
        8,
        97,
        104,
    )
    weights[:] = 0
    np.testing.assert_array_equal(conv.run(X), before)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(conv)).run(X), before)
    with pytest.raises(FrozenInstanceError):
        layer.groups = 3


def test_numpy_scalars_and_lists_mean_what_python_numbers_do():
    source = Affine(np.float32(0.5), np.uint8(10), "uint8")
    conv = GemmConv2d.configure(**PLAIN | {"input": source}, bias=[900] * 5, strides=np.int64(2), groups=np.int64(1))
    expected = GemmConv2d.configure(**PLAIN, bias=np.full(5, 900, np.int32), strides=(2, 2)).reference(X)
    np.testing.assert_array_equal([conv.run(X), conv.reference(X)], [expected, expected])


def test_weights_at_run_time():
    conv = GemmConv2d.configure(**PLAIN | {"weights": W.shape})
    for weights in (W, W[::-1]):
        expected = GemmConv2d.configure(**PLAIN | {"weights": weights}).reference(X)
        np.testing.assert_array_equal(conv.run(X, weights), expected)
    with pytest.raises(ModelError, match="has no weights"):
        conv.run(X)
    with pytest.raises(ModelError, match="configured for int8 weights of shape"):
        conv.run(X, W[1:])


def test_fully_connected_and_depthwise():
    rows, matrix = X[0, 0], levels(RNG, (4, 8), "int8")
    dense = FullyConnected.configure(matrix, input=UINT8, output="int32", weight_scale=1)
    np.testing.assert_array_equal(dense.run(rows), (rows.astype(int) - 10) @ matrix.T)
    # 1 * 0.25 is where rounding twice gives 1 and rounding once gives 0.
    one = {"weights": np.ones((1, 1, 1, 1), np.int8), "input": UINT8, "output": UINT8, "weight_scale": 0.25}
    x = np.full((1, 1, 1, 1), 11, np.uint8)
    assert (DepthwiseConv2d.configure(**one).run(x), GemmConv2d.configure(**one).run(x)) == (11, 10)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"weights": None}, "has no weights"),
        ({"weights": W.astype(np.float32)}, "Quantize them first"),
        ({"weights": W[0]}, "Weights have the shape"),
        ({"weight_scale": [1, 2]}, "one for each of 5"),
        ({"weight_scale": np.nan}, "finite"),
        ({"weight_zero_point": 128}, "no int8 level"),
        ({"input": Affine(0.0, 0, "uint8")}, "positive"),
        ({"input": Affine(1.0, -1, "uint8")}, "no uint8 level"),
        ({"output": "float16"}, "The output is"),
        ({"bias": np.zeros(4, np.int32)}, "one value for each of 5"),
        ({"bias": np.zeros(5, np.float32)}, "The bias is int32"),
        ({"bias": np.full(5, 2**31 - 9, np.int32)}, "can overflow"),
        ({"weights": np.full((1, 70000, 1, 1), 127, np.int8)}, "can overflow"),
        ({"strides": 0}, "strides must be"),
        ({"strides": 1.5}, "strides must be"),
        ({"pads": (1, 1)}, "pads must be 4"),
        ({"pads": -1}, "pads must be"),
        ({"dilations": 2**40}, "dilations must be"),
        ({"groups": 2}, "cannot be split"),
        ({"activation": "gelu"}, "The activation is"),
        ({"activation": (6, 0)}, "above its upper bound"),
        ({"rounding": "tflite"}, "rounding is one of"),
    ],
)
def test_validate_says_why(change, reason):
    assert GemmConv2d.validate(**PLAIN) is None
    assert reason in GemmConv2d.validate(**PLAIN | change)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (X.astype(np.float32), "must be a uint8 array"),
        (X[0], "4 axes"),
        (X.transpose(0, 2, 3, 1), "Check its layout"),
        (X[:, :, :2], "does not fit"),
    ],
)
def test_unusable_inputs(x, reason):
    with pytest.raises(ModelError, match=reason):
        GemmConv2d.configure(**PLAIN).run(x)


def test_sizes_past_the_limit_are_refused_before_any_allocation():
    with pytest.raises(ModelError, match="2 GiB"):
        GemmConv2d.configure(**PLAIN, pads=2**20).run(X)
    with pytest.raises(ModelError, match="2 GiB"):
        GemmConv2d.configure(**PLAIN, pads=2**24, dilations=2**24).run(X)


def test_an_unknown_cpu_lists_the_known_ones():
    with pytest.raises(OptionError, match="portable"):
        GemmConv2d.configure(**PLAIN).run(X, cpu="z80")


@pytest.mark.parametrize(
    ("operator", "change", "reason"),
    [
        (GemmConv2d, {"weights": W[:4], "groups": 2}, "one group"),
        (GemmConv2d, {"weights": W.view(np.uint8), "weight_scale": [1] * 5}, "per-channel weights must be int8"),
        (GemmConv2d, {"weights": W.view(np.uint8), "input": INT8, "output": INT8}, "needs int8 weights"),
        (GemmConv2d, {"output": INT8}, "signedness"),
        (GemmConv2d, {"output": "float32"}, "needs an int8 input"),
        (GemmConv2d, {"input": INT8, "output": "float32", "weight_scale": [1] * 5}, "one weight scale"),
        (GemmConv2d, {"input": INT8, "output": "float32", "bias": np.ones(5, np.int32)}, "float32 bias"),
        (DepthwiseConv2d, {"weights": W[:, :1], "groups": 5}, "the input's type"),
        (FullyConnected, {"weights": W[:, :, 0, 0], "weight_scale": [1] * 5}, "cannot have per-channel"),
    ],
)
def test_layers_that_acl_refuses(operator, change, reason):
    assert reason in operator.configure(**PLAIN | change).acl_refusal
