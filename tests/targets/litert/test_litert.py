"""The litert target gives each layer a form that XNNPACK runs fast, and in which LiteRT computes it rightly."""

import math

import numpy as np
import pytest

from quantkit.graph.load import load
from quantkit.graph.tflite.flatbuffer import encode
from quantkit.targets.tflite.write import to_network
from tests.graph.support import parse, run
from tests.targets.tflite.blocks import BLOCKS, GELUS, block, written
from tests.targets.tflite.cases import BETWEEN_LAYERS, channels_last, samples
from tests.targets.tflite.devices import in_litert


def layers(file, *kinds):
    return [operator for operator in file.network.operators if operator.kind in kinds]


@pytest.mark.parametrize("name", ["convnext", "transformer"])
def test_linear_layers_get_a_scale_for_each_token(name, tmp_path):
    file = written(block(BLOCKS[name]), samples(4), tmp_path, target="litert")
    linear = layers(file, "FULLY_CONNECTED")
    assert len(linear) >= 2 and {(x.inputs[0].dtype, x.inputs[1].dtype) for x in linear} == {("float32", "int8")}
    assert file.sqnr_db() > 25


def test_a_float_transposed_layer_in_groups_reads_the_scales_of_its_stored_weights():
    levels, steps = np.arange(-48, 48, dtype=np.int8).reshape(8, 3, 2, 2), np.float32([0.01, 0.02, 0.05])
    body = "w = DequantizeLinear<axis=1>(levels, steps) y = ConvTranspose<group=2, strides=[2,2]>(x, w)"
    model, (x,) = (
        parse(f"(float[1,8,12,10] x) => (float[1,6,24,20] y) {{ {body} }}", levels=levels, steps=steps),
        samples(1),
    )
    (y,) = in_litert(encode(to_network(load(model))), {"x": channels_last(x)})
    np.testing.assert_allclose(y, channels_last(run(model, {"x": x})[0]), atol=1e-4)


@pytest.mark.parametrize("spelling", GELUS)
def test_a_spelled_out_gelu_is_one_operator(spelling, tmp_path):
    file = written(block(GELUS[spelling]), samples(2), tmp_path, target="litert")
    assert [kind for kind in file.kinds if kind != "MUL"] == ["FULLY_CONNECTED", "GELU", "FULLY_CONNECTED"]
    assert file.sqnr_db() > 35


@pytest.mark.parametrize(
    ("taps", "settings"),
    [
        ((7, 7), "pads=[3,3,3,3]"),
        ((9, 9), "pads=[4,4,4,4], strides=[2,2]"),
        ((6, 5), "pads=[0,3,1,0], dilations=[2,1]"),
        ((1, 31), "pads=[0,15,0,15]"),
    ],
)
def test_a_large_depthwise_layer_is_a_sum_of_small_ones(taps, settings, tmp_path):
    model = block(f"d = Conv<group=8, {settings}>(a, large, bias) z = Relu(d)", large=(8, 1, *taps))
    file = written(model, samples(2), tmp_path, target="litert")
    pieces = [math.prod(layer.inputs[1].shape[1:3]) for layer in layers(file, "DEPTHWISE_CONV_2D")]
    assert max(pieces) <= 25 and sum(pieces) == math.prod(taps)
    assert file.sqnr_db() > 30


def test_groups_stay_groups(tmp_path):
    file = written(block(BETWEEN_LAYERS["many groups"]), samples(2), tmp_path, target="litert")
    assert (40, 1, 1, 2) in [layer.inputs[1].shape for layer in layers(file, "CONV_2D")]
    assert file.sqnr_db() > 25


def test_only_the_node_without_an_int8_form_stays_float(tmp_path):
    file = written(block("c = Conv(a, wide) e = Exp(c) z = Conv(e, wide)", wide=(8, 8, 1, 1)), samples(2), tmp_path)
    assert "EXP" in file.float_kinds
    assert {layer.inputs[1].dtype for layer in layers(file, "CONV_2D", "FULLY_CONNECTED")} == {"int8"}
    assert file.sqnr_db() > 20


@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_integer_ends_are_not_traded_for_float_layers(io_type, tmp_path):
    file = written(block(GELUS["erf"]), samples(4), tmp_path, target="litert", io_type=io_type)
    assert {tensor.dtype for tensor in (file.network.inputs | file.network.outputs).values()} == {io_type}
    assert file.sqnr_db() > 25


def test_the_layer_after_an_integer_input_gives_floats_to_a_norm(tmp_path):
    file = written(block(BLOCKS["transformer"]), samples(4), tmp_path, target="litert", io_type="int8")
    assert file.network.inputs["x"].dtype == "int8"
    assert layers(file, "CONV_2D", "FULLY_CONNECTED")[0].outputs[0].dtype == "float32"
    assert file.sqnr_db() > 25
