import re

import numpy as np
import onnx
import pytest

import quantkit
from tests.engine.compiler.toolchain import Library, assert_equal
from tests.engine.models import qdq_model, weights
from tests.graph.support import parse

TEXT = "(float[N, 3, H, 8] x) => (float[N, 4, H, 8] y) { a = QDQ<4, 128>(x)  b = Conv(a, w)  y = QDQ<3, 128>(b) }"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(qdq_model(TEXT, w=weights(4, 3, 1, 1)), "model.onnx")
    return tmp_path / "model.onnx"


def test_it_prints_the_size_the_arena_and_the_speed(cli, model, tmp_path):
    done = cli("compile", model, "-o", "net.o", "--shape", "1,3,5,8")
    arena = re.search(r"NET_ARENA_BYTES (\d+)", (tmp_path / "net.h").read_text())[1]
    assert f"Size      {(tmp_path / 'net.o').stat().st_size / 1000:.2f} kB" in done.stdout
    assert f"Arena     {int(arena) / 1000:.2f} kB" in done.stdout
    assert "'x': float32 [1, 3, 5, 8] NCHW" in done.stdout
    assert re.search(r"Speed     about [\d.]+x float", done.stdout)


def test_a_tflite_file_keeps_its_own_layout_and_type(cli, tmp_path):
    in_float = parse("(float[1, 3, 5, 7] x) => (float[1, 4, 5, 7] y) { y = Conv(x, w) }", w=(4, 3, 1, 1))
    path, rng = tmp_path / "model.tflite", np.random.default_rng(0)
    onnx.save(in_float, tmp_path / "float.onnx")
    quantkit.quantize(in_float, rng.normal(size=(8, 3, 5, 7)).astype(np.float32), path, io_type="int8", effort="fast")
    done = cli("compile", path, "-o", tmp_path / "net.o", "--reference", tmp_path / "float.onnx")
    assert re.search(r"Speed     [\d.]+x float", done.stdout)
    compiled, feed = quantkit.compile(path, tmp_path / "net.o"), {"x": rng.integers(-128, 128, (1, 5, 7, 3), np.int8)}
    assert_equal(Library(compiled).call(feed), quantkit.Engine(path).run(None, feed))
    litert = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path))
    stated = litert.get_input_details() + litert.get_output_details()
    for port, details in zip(compiled.inputs + compiled.outputs, stated, strict=True):
        assert (port.shape, port.dtype, port.layout) == (tuple(details["shape"]), "int8", "NHWC")
        assert (port.scale, port.zero_point) == details["quantization"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o net.o", "Input 'x' has the shape [N,3,H,8], but an object is for one size. Give that with --shape."),
        ("-o net.o --shape 1,3,5,9", "cannot be [1, 3, 5, 9]"),
        ("-o net.c", "must end in .o or .obj"),
        ("-o missing/net.o", "does not exist"),
        ("-o mine.o", "mine.h would be replaced, but quantkit did not write it"),
        ('-o a"b.o --check-program', "could not include"),
        ("-o net.o --platform linux-arm", "linux-arm64"),
        ("-o net.o --platform linux-arm64 --cpu avx2", "but not 'avx2'. Choose another with --platform."),
        ("-o net.o --platform ios-arm64 --cpu neon_dot", "Did you mean 'neon-dot'?"),
        ("-o net.o --reference model.onnx", "model.onnx is quantized"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(cli, model, tmp_path, arguments, message):
    (tmp_path / "mine.h").write_text("int mine;")
    done = cli("compile", model, *arguments.split())
    assert done.code and message in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "mine.h"}


def test_a_float_model_is_sent_to_quantize(sample, tmp_path):
    with pytest.raises(quantkit.ModelError, match="quantkit quantize"):
        quantkit.compile(sample.model, tmp_path / "net.o")


def test_a_node_that_needs_onnx_runtime_is_named_with_the_way_out(tmp_path):
    model = qdq_model("(float[2, 3, 3] x) => (float[2] y) { a = QDQ<4, 128>(x)  [odd] b = Det(a)  y = Relu(b) }")
    with pytest.raises(quantkit.ModelError, match=r"(?s)'odd' \(Det\).*--outputs") as error:
        quantkit.compile(model, tmp_path / "net.o")
    assert "Relu" not in str(error.value)


def test_a_failed_write_leaves_the_old_pair(model, tmp_path, monkeypatch):
    quantkit.compile(model, "net.o", shapes={"x": (1, 3, 5, 8)})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        quantkit.compile(model, "net.o", shapes={"x": (1, 3, 50, 8)})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
