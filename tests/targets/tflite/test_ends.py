"""Inputs and outputs as the summary and the file state them, and the tails of real kinds of model."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.errors import ModelError
from quantkit.graph.fixing import with_fixed_shapes
from quantkit.graph.load import load
from quantkit.graph.rescaling import METADATA_KEY
from quantkit.graph.tflite.flatbuffer import decode, encode
from quantkit.graph.tflite.layouts import LAYOUTS_KEY
from quantkit.graph.tflite.network import Operator
from quantkit.targets.tflite.images import image_layouts
from tests.graph.support import parse
from tests.targets.tflite.cases import SHAPE, network, samples
from tests.targets.tflite.devices import in_micro
from tests.targets.tflite.shipped import Shipped
from tests.targets.tflite.single_operators import integers

_SHUFFLED = "c = Conv(a, grown) r = Reshape(c, six_axes) t = Transpose<perm=[0,1,4,2,5,3]>(r) y = Reshape(t, doubled)"
_TOKENS = "s = Reshape(a, signal) t = Transpose<perm=[0,2,1]>(s) m = MatMul(t, dense)"
_SHAPES = {
    "six_axes": np.int64([1, 8, 2, 2, 12, 10]),
    "doubled": np.int64([1, 8, 24, 20]),
    "grid": np.int64([1, 12, 10, 8]),
    "anchors": np.int64([1, 4, 2, 120]),
    "picture": np.int64([1, 3, 16, 20]),
}


@pytest.mark.parametrize(
    ("body", "layout"),
    [
        (_SHUFFLED, "NCHW"),
        (f"{_TOKENS} u = Transpose<perm=[0,2,1]>(m) y = Reshape(u, full)", "NCHW"),
        (f"{_TOKENS} y = Reshape(m, grid)", "NHWC"),
        ("y = Transpose<perm=[0,2,3,1]>(a)", "NHWC"),
        ("m = ArgMax<axis=1, keepdims=0>(a) y = Unsqueeze(m, channel)", "NCHW"),
        ("f = Flatten(a) y = Reshape(f, picture)", "NCHW"),
        ("y = Reshape(a, anchors)", None),
        ("r = Reshape(a, anchors) t = Transpose<perm=[0,1,3,2]>(r) y = MatMul(t, r)", None),
    ],
)
def test_an_output_is_an_image_by_where_its_axes_come_from(body, layout):
    model = with_fixed_shapes(load(network(f"a = Conv(x, first) {body}", **_SHAPES)), {"x": (1, *SHAPE)})
    assert image_layouts(model.graph).get("y") == layout


def test_an_input_is_an_image_by_how_a_convolution_reads_it():
    """By its shape, this one would have four channels first."""
    model = network("t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, first)", "float[1,4,12,8] x")
    assert image_layouts(with_fixed_shapes(load(model), {}).graph)["x"] == "NHWC"


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    """A model whose input and first output have the same shape in both layouts, and its file."""
    text = "(float[1,8,8,8] x) => (y, z) { y = Conv(x, mixer) z = Conv<strides=[2,2]>(y, mixer) }"
    model, path = parse(text, mixer=(8, 8, 1, 1)), tmp_path_factory.mktemp("cubes") / "m.tflite"
    return model, path, Shipped(model, (1, 8, 8, 8), path, io_type="int8")


def test_every_image_has_its_channels_last_and_the_file_says_so(cubes):
    model, path, file = cubes
    ports = (*file.summary.inputs, *file.summary.outputs)
    assert [(port.shape[1], port.layout) for port in ports] == [(8, "NHWC"), (8, "NHWC"), (4, "NHWC")]
    assert file.sqnr_db() > 28
    for runtime in ("litert", "engine"):
        assert quantkit.compare(model, path, samples(2, (8, 8, 8)), runtime=runtime, layer_samples=0).sqnr_db > 20


def test_a_file_without_the_record_has_such_images_as_the_model_has_them(cubes, tmp_path):
    """That is how quantkit 0.2 wrote them: here with a transpose after the input and one before the first output."""
    model, path, _ = cubes
    old = decode(path.read_bytes(), "m.tflite")
    del old.metadata[LAYOUTS_KEY]
    for side, name, order in ((old.inputs, "x", (0, 2, 3, 1)), (old.outputs, "y", (0, 3, 1, 2))):
        inner, outer = side[name], replace(side[name])
        inner.name, side[name] = f"{name}_inside", outer
        source, result, place = (outer, inner, 0) if name == "x" else (inner, outer, len(old.operators))
        old.operators.insert(place, Operator("TRANSPOSE", [source, integers(*order)], [result]))
    (tmp_path / "old.tflite").write_bytes(encode(old))
    assert quantkit.compare(model, tmp_path / "old.tflite", samples(2, (8, 8, 8)), layer_samples=0).sqnr_db > 20


@pytest.mark.parametrize("record", ['{#y": 1}', '{"y": 1}', "[]"])
def test_a_damaged_record_is_called_so(record, cubes, tmp_path):
    model, path, _ = cubes

    def compared(key):
        damaged = decode(path.read_bytes(), "m.tflite")
        damaged.metadata[key] = record
        (tmp_path / "bad.tflite").write_bytes(encode(damaged))
        return quantkit.compare(model, tmp_path / "bad.tflite", samples(2, (8, 8, 8)), layer_samples=1)

    for key in METADATA_KEY, LAYOUTS_KEY:
        with pytest.raises(ModelError, match="damaged"):
            compared(key)


_HEAD = """a = Conv(x, first) r = Relu(a) c = Conv(r, head) f = Reshape(c, rows) boxes, raw = Split<axis=1>(f, sizes)
    scores = Sigmoid(raw)"""
_HEAD_CONSTANTS = {"head": (5, 8, 1, 1), "rows": np.int64([1, 5, 120]), "sizes": np.int64([4, 1]), "k": np.int64([10])}


def test_a_detector_keeps_its_best_boxes(tmp_path):
    tail = """v, i = TopK<axis=2>(scores, k) t = Tile(i, four) g = GatherElements<axis=2>(boxes, t)
        y = Concat<axis=1>(g, v)"""
    model = network(f"{_HEAD} {tail}", four=np.int64([1, 4, 1]), **_HEAD_CONSTANTS)
    file = Shipped(model, (1, *SHAPE), tmp_path / "m.tflite")
    gaps = np.abs(file.expected[0][0, :, :, None] - file.in_litert()[0][0, :, None]).max(axis=0)
    assert (gaps.min(axis=1) < 0.05).sum() >= 9


def test_a_detector_keeps_its_suppression_and_counts_its_boxes(tmp_path):
    tail = "t = Transpose<perm=[0,2,1]>(boxes) y = NonMaxSuppression(t, scores, many, overlap, least)"
    constants = {"many": np.int64([50]), "overlap": np.float32([0.5]), "least": np.float32([0.6])}
    model = network(f"{_HEAD} {tail}", **constants, **_HEAD_CONSTANTS)
    file = Shipped(model, (1, *SHAPE), tmp_path / "m.tflite")
    (found, (count,)), wanted = file.in_litert(), file.expected[0][:, 2]
    assert "'y_count' says how much of it counts" in " ".join(file.summary.notes)
    assert 5 < len(wanted) < 45
    assert len({*wanted} & {*found[:count, 2]}) > 0.8 * max(len(wanted), count)
    assert (found[count:] == -1).all()


ONCE_REFUSED = {
    "only dark pixels change": "c = Conv(a, mixer) b = Add(x, c) d = Less(x, minus) y = Where(d, b, x)",
    "power": "p = Pow(x, three) y = Add(p, a)",
    "spelled gelu": "d = Div(a, root) e = Erf(d) s = Add(e, one) m = Mul(a, s) z = Mul(m, half) y = Conv(z, last)",
    "pixel shuffle": _SHUFFLED,
    "gru": "s = Reshape(a, steps) o, h = GRU<hidden_size=8>(s, wGRU, rGRU) y = MatMul(h, dense)",
    "lstm": "s = Reshape(a, steps) o, h = LSTM<hidden_size=8>(s, wLSTM, rLSTM) y = MatMul(h, dense)",
}


@pytest.mark.parametrize("name", ONCE_REFUSED)
def test_an_ordinary_model_has_a_right_file_in_litert_and_litert_micro(name, tmp_path):
    constants = {"three": 3.0, "root": 2**0.5, "one": 1.0, "half": 0.5, "steps": np.int64([12, 8, 10])}
    constants |= {"wGRU": (1, 24, 10), "rGRU": (1, 24, 8), "wLSTM": (1, 32, 10), "rLSTM": (1, 32, 8)}
    file = Shipped(
        network(f"a = Conv(x, first) {ONCE_REFUSED[name]}", **constants, **_SHAPES),
        (1, *SHAPE),
        tmp_path / "m.tflite",
        target="acl",
    )
    assert file.sqnr_db() > 25
    assert file.runs_in("LiteRT Micro")
    assert file.sqnr_db(in_micro(file.contents, file.feed)[0]) > 25


def test_a_large_global_pool_does_not_clip_its_partial_means(tmp_path):
    """Upright stripes make the means of the columns far larger than the mean of all."""
    model = network("a = Conv(x, first) p = GlobalAveragePool(a) y = Conv(p, last)", "float[1,8,67,67] x")
    xs = [np.repeat(x, 67, axis=2) for x in samples(8, (8, 1, 67))]
    quantkit.quantize(model, xs, tmp_path / "m.tflite", effort="fast")
    assert quantkit.compare(model, tmp_path / "m.tflite", xs, layer_samples=0).sqnr_db > 28
