import json

import numpy as np
import onnx
import pytest

from tests.engine.models import Dequantized, qdq_model, weights


@pytest.fixture
def model(tmp_path):
    proto = qdq_model(
        """(float[N, 4, H, W] x) => (float[] y) {
            a = QDQ<4, 100>(x)  b = Conv(a, w)  c = Clip(b, zero, six)  d = QDQ<3, 10>(c)
            e = Conv<group=2>(d, v)  y = Softmax(e)
        }""",
        w=Dequantized(np.ones((6, 4, 1, 1), np.uint8), 0.75, 7),
        v=weights(4, 3, 3, 3),
        zero=np.float32(0),
        six=np.float32(6),
    )
    first, second = (node for node in proto.graph.node if node.op_type == "Conv")
    first.name, second.name = "first\x1b[2J", "/a/very/long/name" * 7
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_json_has_the_configuration_of_each_layer(cli, model):
    found = json.loads(cli("inspect", model, "--json", "--shape", "2,4,5,7").stdout)
    first, second = found["layers"]
    # 2^-4 * 0.75 / 2^-3 = 0.75 * 2^-1, and 6 lies 48 steps above the zero point.
    expected = {"input_offset": -100, "weight_offset": [-7], "output_offset": 10, "multiplier": [3 * 2**29]}
    expected |= {"shift": [1], "clamp": [10, 58], "path": "requantize", "skips_im2col": True, "acl_accepts": True}
    expected |= {"output_shape": [2, 6, 5, 7], "macs": 70 * 24}
    assert {key: first[key] for key in expected} == expected
    assert (second["path"], second["acl_accepts"], second["clamp"]) == ("dequantize", False, [None, None])
    assert "one group" in second["acl_refusal"]
    assert [node["op_type"] for node in found["float_nodes"]] == ["Softmax"]


def test_the_text_fits_80_columns_and_names_stay_text(cli, model):
    text = cli("inspect", model).stdout
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    for part in ("input -100, weights -7, output 10", "multiplier 1610612736, shift 1", "10 to 58", "1 Softmax"):
        assert part in text
    assert "2 layers, of which ACL accepts 1" in text and "x 1x4x224x224" in text


@pytest.mark.parametrize(
    ("shape", "message"), [("1,4,a,4", "whole numbers"), ("z=1,4,4,4", "no input"), ("1,3,4,4", "must have")]
)
def test_a_wrong_shape(cli, model, shape, message):
    done = cli("inspect", model, "--shape", shape)
    assert done.code != 0 and message in done.stderr
