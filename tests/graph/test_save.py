import numpy as np
import onnx
import pytest

from quantkit.errors import ModelError, OptionError
from quantkit.graph import save as saving
from quantkit.graph.load import load
from quantkit.graph.normalize import normalize
from quantkit.graph.save import save, saved_bytes, to_proto
from tests.graph.support import parse, random_feed, run

TEXT = "(float[1,8,7,7] x) => (float[1,8,3,3] y) { c = Conv(x, w) y = Conv(c, v) }"


@pytest.fixture
def model():
    return parse(TEXT, w=(8, 8, 3, 3), v=(8, 8, 3, 3))


def test_a_saved_model_has_the_oldest_ir_version_for_its_opset(model, tmp_path):
    model.ir_version = onnx.IR_VERSION
    save(load(model), tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == to_proto(load(model))
    assert onnx.load(tmp_path / "m.onnx").ir_version == 8
    assert saved_bytes(load(model)) == pytest.approx((tmp_path / "m.onnx").stat().st_size, abs=10)


def test_a_model_too_large_for_one_file_gets_external_data(model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 3000)
    path, feed = tmp_path / "m.onnx", random_feed(model)
    save(load(model), path)
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(run(path, feed), run(model, feed))
    with pytest.raises(ModelError, match="Save it to a file"):
        to_proto(load(path))


def test_an_earlier_large_model_stays_whole_when_saving_over_it_fails(model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 3000)
    path, feed = tmp_path / "m.onnx", random_feed(model)
    save(load(model), path)
    files = sorted(tmp_path.iterdir())

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(saving, "_message", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(load(parse(TEXT, w=np.ones((8, 8, 3, 3)), v=(8, 8, 3, 3))), path)
    np.testing.assert_array_equal(run(path, feed), run(model, feed))
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("name", ["m.onnx", "weights.bin"])
def test_the_source_and_its_external_data_are_never_overwritten(model, tmp_path, name):
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(OptionError, match="overwrite"):
        save(normalize(load(tmp_path / "m.onnx")), tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
