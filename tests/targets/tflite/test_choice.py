"""With no target named, a model that is all int8 gets the file that every runtime takes, and any other LiteRT's own."""

import numpy as np
import pytest

import quantkit
from quantkit.graph.record import TARGET_KEY
from tests.targets.tflite.blocks import BLOCKS, GELUS, block, written
from tests.targets.tflite.cases import network, samples
from tests.targets.tflite.devices import in_micro, left_to_the_cpu

LARGE = "z = Conv<group=8, pads=[3,3,3,3]>(a, large)"


@pytest.mark.parametrize(
    ("body", "options", "target"),
    [
        (BLOCKS["attention"], {}, "acl"),
        (GELUS["erf"], {}, "acl"),
        (GELUS["tanh"], {}, "acl"),
        ("p = Pow(a, two) z = Add(p, a)", {}, "acl"),
        ('z = Resize<mode="cubic">(a, , by2)', {}, "acl"),
        (LARGE, {"io_type": "int8"}, "acl"),
        (LARGE, {}, "litert"),
        (BLOCKS["transformer"], {}, "litert"),
        ("z = Relu(a)", {"activations": "uint16"}, "ethos-u"),
    ],
)
def test_the_model_decides(body, options, target, tmp_path):
    file = written(block(body), samples(4), tmp_path, **options)
    assert file.network.metadata[TARGET_KEY] == target
    assert bool(file.float_kinds) == (target == "litert")
    assert file.sqnr_db() > 22


def test_acl_keeps_only_its_norms_in_float(tmp_path):
    file = written(block(BLOCKS["transformer"]), samples(4), tmp_path, target="acl")
    assert {"BATCH_MATMUL", "SOFTMAX"} <= set(file.kinds)
    assert "RSQRT" in file.float_kinds and not {"BATCH_MATMUL", "CONV_2D", "SOFTMAX"} & set(file.float_kinds)
    assert file.sqnr_db() > 20


def test_a_target_that_writes_onnx_is_refused(tmp_path):
    with pytest.raises(quantkit.OptionError, match="litert, acl, ethos-u"):
        quantkit.quantize(block(LARGE), samples(1), tmp_path / "m.tflite", target="qnn")


@pytest.mark.parametrize("size", [(67, 67), (64, 64), (1, 4099)])
@pytest.mark.parametrize("target", ["acl", "ethos-u"])
def test_a_large_global_pool_does_not_clip(size, target, tmp_path):
    """Upright stripes, so that the mean of a column lies far outside the range of the whole mean."""
    body = "a = Conv(x, first) r = Relu(a) p = GlobalAveragePool(r) y = Conv(p, last)"
    xs = [np.broadcast_to(x, (1, 8, *size)).copy() for x in samples(3, (8, 1, size[1]))]
    file = written(network(body, f"float[1,8,{size[0]},{size[1]}] x"), xs, tmp_path, target=target, io_type="int8")
    assert min(file.sqnr_db(), file.sqnr_db(in_micro(file.contents, file.feed)[0])) > 33
    assert left_to_the_cpu(file.contents, "ethos-u55-128") == []
