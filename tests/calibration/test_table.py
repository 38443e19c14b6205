import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantkit
from quantkit import CalibrationTable
from quantkit.errors import DataError, OptionError

# Written by format version 1 and never to be written again: every later release must open and match it.
STORED_TABLE = Path(__file__).with_name("stored_table_v1.json")
STORED_DATA = np.sin(np.arange(96, dtype=np.float32)).reshape(3, 4, 4, 2)


@pytest.fixture
def model():
    return onnx.parser.parse_model(Path(__file__).with_name("stored_model.txt").read_text())


def edited(tmp_path, change):
    record = json.loads(STORED_TABLE.read_text())
    change(record)
    (tmp_path / "table.json").write_text(json.dumps(record))
    return tmp_path / "table.json"


def test_a_stored_table_still_fits_its_model_name_by_name(model):
    stored, fresh = CalibrationTable.load(STORED_TABLE), quantkit.calibrate(model, STORED_DATA)
    stored.check(model)
    stored.require(fresh.tensors)
    for name, entry in fresh.tensors.items():
        assert entry.shape == stored.tensors[name].shape
        np.testing.assert_allclose(entry.channel_mean, stored.tensors[name].channel_mean, rtol=1e-4, atol=1e-6)


def test_a_table_reads_back_bit_for_bit(sample, tmp_path):
    written = quantkit.calibrate(sample.model, sample.calibration, tmp_path / "table.json", percentile=99.9)
    read = CalibrationTable.load(tmp_path / "table.json")
    assert (read.method, read.percentile, read.to_json()) == ("percentile", 99.9, written.to_json())
    for name, entry in written.tensors.items():
        np.testing.assert_equal(vars(read.tensors[name]), vars(entry))


def test_another_models_table_is_refused(model):
    table = CalibrationTable.load(STORED_TABLE)
    model.doc_string = "Only the description has changed."
    table.check(model)
    model.graph.initializer[0].float_data[0] = 1.001
    with pytest.raises(DataError, match="another model"):
        table.check(model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "table.json").write_text(f"\n{STORED_TABLE.read_text()}\n", encoding, newline="\r\n")
    assert CalibrationTable.load(tmp_path / "table.json").to_json() == STORED_TABLE.read_text()


def test_a_range_typed_by_hand(tmp_path):
    path = edited(tmp_path, lambda table: table["tensors"].update(image={"high": 2, "low": -1, "shape": [1, 4, 4, 2]}))
    entry = CalibrationTable.load(path).tensors["image"]
    assert (entry.low, entry.high, entry.channel_low) == (-1, 2, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"low": 5}, "'low' 5 above 'high'"),
        ({"high": "0,5"}, "'high' of tensor 'image' holds \"0,5\""),
        ({"high": float("nan")}, "holds NaN"),
        ({"high": 1e39}, "finite number"),
        ({"high": True}, "holds true"),
        ({"hihg": 1}, "Did you mean 'high'"),
        ({"shape": [1, -4]}, "not a list of sizes"),
        ({"channel_mean": [0]}, "has 1 values"),
        ({"channel_low": [9, 9, 9, 9]}, "'channel_low' above 'channel_high' in channel 0"),
        ({"channel_variance": [1, -1, 1, 1]}, "negative 'channel_variance' in channel 1"),
    ],
)
def test_a_damaged_entry_is_named(change, message, tmp_path):
    with pytest.raises(DataError, match=message):
        CalibrationTable.load(edited(tmp_path, lambda table: table["tensors"]["image"].update(change)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:400], "not valid JSON.*line"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: '{"input": [0, 1]}', "not one of quantkit's"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*later quantkit"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "'version' cannot be \"1\""),
        (lambda text: text.replace('"tensors"', '"tensor"'), "Did you mean 'tensors'"),
        (lambda text: text.replace('"low"', '"high": 1, "low"', 1), "'high' appears 2 times"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    (tmp_path / "table.json").write_text(damage(STORED_TABLE.read_text()))
    with pytest.raises(DataError, match=message):
        CalibrationTable.load(tmp_path / "table.json")


def test_a_misspelt_tensor_is_pointed_out(tmp_path):
    path = edited(tmp_path, lambda table: table["tensors"].update(imgae=table["tensors"].pop("image")))
    with pytest.raises(DataError, match=r"no range for tensor 'image'.*'imgae'"):
        CalibrationTable.load(path).require(["scores", "image"])


def test_a_table_never_replaces_its_model(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(OptionError, match="overwrite"):
        quantkit.calibrate(tmp_path / "model.onnx", STORED_DATA, tmp_path / "model.onnx")
