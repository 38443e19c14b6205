"""Objects for this machine, called as a C program calls them."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantkit
from tests.engine.compiler.toolchain import STRICT, UNTIMED, Library, assert_equal, output_of
from tests.engine.models import dyadic, integers, qdq_model, residual_block, weights
from tests.engine.random_graphs import random_graph
from tests.graph.support import parse, random_feed, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The linker's flags are those of Linux.")
SIZES = {"N": 2, "H": 29, "W": 23}


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """A library for three threads, a feed, and ONNX Runtime's outputs for it."""
    model, path = residual_block(), tmp_path_factory.mktemp("block") / "net.o"
    feed = random_feed(model, **SIZES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantkit.engine.runtime.stages.CYCLES_A_THREAD", 1)
        shapes = {"x": feed["x"].shape}
        compiled = quantkit.compile(model, path, shapes=shapes, threads=3, rounding="onnx", check_program=True)
    return Library(compiled), feed, run(model, feed)


@pytest.mark.parametrize("misalignment", [0, 1, 63])
def test_an_object_equals_onnx_runtime_wherever_its_arena_starts(block, misalignment):
    library, feed, expected = block
    assert_equal(library.call(feed, misalignment=misalignment), expected)


def test_calls_with_arenas_of_their_own_run_at_once(block):
    library, feed, expected = block
    with ThreadPoolExecutor(4) as callers:
        for outputs in callers.map(library.call, [feed] * 40):
            assert_equal(outputs, expected)


@pytest.mark.parametrize("threads", [1, 2, 3, 6])
def test_any_number_of_threads_share_a_call(block, threads):
    library, feed, expected = block
    assert library.compiled.threads == 3

    def shared(arena, *buffers):
        for _ in range(5):
            ctypes.memset(buffers[-1], 0, expected[0].nbytes)
            status = library.begin(arena, *buffers)
            list(pool.map(library.work, [arena] * threads))
        return status

    with ThreadPoolExecutor(threads) as pool:
        assert_equal(library.call(feed, shared), expected)


def test_a_null_pointer_is_an_error(block):
    library, memory = block[0], ctypes.create_string_buffer(block[0].compiled.arena_bytes)
    for arguments in ((None, memory, memory), (memory, None, memory), (memory, memory, None)):
        assert library.run(*arguments) == library.begin(*arguments) == 2


def test_an_object_has_no_writable_data_and_exports_only_its_entry_points(block):
    path = block[0].compiled.object_file
    symbols = [line.split()[-2:] for line in output_of("nm", path).splitlines()]
    assert {name for kind, name in symbols if kind == "T"} == {"net_run", "net_begin", "net_work"}
    assert {name for kind, name in symbols if kind == "U"} <= {"memset", "sched_yield", "getauxval"}
    assert {kind for kind, _ in symbols} <= set("TtrU")
    (stack,) = (line for line in output_of("readelf", "-lW", path.with_suffix(".so")).splitlines() if "STACK" in line)
    assert "RWE" not in stack


def test_the_check_program_passes_and_notices_a_wrong_weight(block, tmp_path):
    compiled = block[0].compiled

    def check(code, status):
        (tmp_path / "net.o").write_bytes(code)
        output_of("cc", "-std=c99", *STRICT, UNTIMED, compiled.check_program, "net.o", cwd=tmp_path)
        return output_of(tmp_path / "a.out", status=status)

    code, scale = compiled.object_file.read_bytes(), np.float32(2.0**-4).tobytes() + np.float32(2.0**4).tobytes()
    assert "equal the engine's" in check(code, 0)
    assert "FAILED: output 0" in check(code.replace(scale, np.float32([2.0**-2, 2.0**2]).tobytes()), 1)


@pytest.mark.parametrize("layer", ["MatMul(b, w)", "Gemm<transB=1>(b, w)"])
@pytest.mark.parametrize("stored", ["DequantizeLinear<axis={axis}>(q, s)", "Mul(scaled, by_row)"])
def test_a_float_layer_keeps_the_size_of_its_int8_weights(layer, stored, tmp_path):
    levels, scale = weights(512, 512).levels, 2.0 ** -(np.arange(512, dtype=np.float32) % 3)
    model = qdq_model(
        f"""(float[1, 512] x) => (float[1, 512] y) {{
            real = Cast<to=1>(q)  scaled = Mul(real, s)  w = {stored.format(axis=int("MatMul" in layer))}
            a = QDQ<1, 128>(x)  b = Abs(a)  y = {layer}
        }}""",
        q=levels,
        s=scale,
        by_row=scale[::-1, None],
    )
    compiled, feed = quantkit.compile(model, tmp_path / "net.o", rounding="onnx"), random_feed(model)
    assert compiled.object_bytes < 1.3 * levels.nbytes
    assert_equal(Library(compiled).call(feed), run(model, feed))


def test_bytes_copies_and_constants_keep_the_models_order(tmp_path):
    model = parse(
        """(float[3] unused, int8[1, 7, 3, 5] x, uint8[3] few, float[5] real)
            => (int8[1, 7, 3, 5] y, float[2] fixed, uint8[3] same, float[1, 3, 5, 7] moved,
                float[5] again, float[5] real) {
            a = DequantizeLinear(x, s, z)  b = Relu(a)  y = QuantizeLinear(b, half, z)
            moved = Transpose<perm=[0, 2, 3, 1]>(a)
            fixed = Identity(pair)  same = Identity(few)  again = Identity(real)
        }""",
        s=np.float32(0.25),
        half=np.float32(0.5),
        z=np.int8(-4),
        pair=np.float32([1, 2]),
    )
    feed = random_feed(model) | {"x": np.arange(-50, 55, dtype=np.int8).reshape(1, 7, 3, 5) * np.int8(2)}
    compiled = quantkit.compile(model, tmp_path / "ends.o", rounding="onnx")
    assert_equal(Library(compiled).call(feed), run(model, feed))
    x, y = compiled.inputs[1], compiled.outputs[0]
    assert (x.scale, x.zero_point, y.scale, y.zero_point) == (0.25, -4, 0.5, -4)


def test_levels_are_described_past_moves_unless_their_scales_differ(tmp_path):
    model = parse(
        """(uint8[2, 3] moved, uint8[3, 2] twice) => (float[3, 2] a, float[3, 2] b, float[3, 2] c) {
            t = Transpose(moved)  a = DequantizeLinear(t, s, z)
            b = DequantizeLinear(twice, s, z)  c = DequantizeLinear(twice, half, z)
        }""",
        s=np.float32(0.25),
        half=np.float32(0.5),
        z=np.uint8(9),
    )
    compiled = quantkit.compile(model, tmp_path / "net.o")
    assert [(port.scale, port.zero_point) for port in compiled.inputs] == [(0.25, 9), (0, 0)]


def test_a_file_with_only_int8_weights_compiles_for_its_given_shape(tmp_path):
    model = qdq_model("(float[N, 3, H, 4] x) => (float[N, 4, H, 4] y) { y = Conv(x, w) }", w=weights(4, 3, 1, 1))
    feed = {"x": dyadic(1, 3, 5, 4)}
    compiled = quantkit.compile(model, tmp_path / "net.o", shapes={"x": (1, 3, 5, 4)})
    assert_equal(Library(compiled).call(feed), run(model, feed))


def test_each_rounding_equals_the_engines(tmp_path):
    model = qdq_model(
        "(float[1, 4, 9, 9] x) => (float[1, 8, 9, 9] y) { a = QDQ<4, 128>(x)  b = Conv(a, w)  y = QDQ<7, 128>(b) }",
        w=weights(8, 4, 1, 1),
    )
    feed, results = random_feed(model), set()
    for rounding in ("acl", "acl-24", "onnx"):
        outputs = Library(quantkit.compile(model, tmp_path / f"{rounding}.o", rounding=rounding)).call(feed)
        assert_equal(outputs, quantkit.Engine(model, rounding=rounding).run(None, feed))
        results.add(outputs[0].tobytes())
    assert len(results) > 1


def test_the_layout_is_the_one_that_the_convolutions_see(tmp_path):
    model = qdq_model(
        """(float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] planes, float[1, 4, 4, 4] columns, float[1, 64] flat) {
            a = Transpose<perm=[0, 3, 1, 2]>(x)  b = QDQ<4, 128>(a)  c = Conv(b, w)  planes = QDQ<3, 128>(c)
            columns = Transpose<perm=[0, 3, 1, 2]>(planes)  flat = Reshape(planes, sizes)
        }""",
        w=weights(4, 4, 1, 1),
        sizes=integers(1, 64),
    )
    compiled = quantkit.compile(model, tmp_path / "net.o")
    assert [port.layout for port in compiled.inputs + compiled.outputs] == ["NHWC", "NCHW", "NWCH", ""]


@pytest.mark.slow
def test_an_object_holds_nothing_but_the_model(block, tmp_path, monkeypatch):
    """Bytes that packing leaves unset would differ from run to run, and would leak this process's memory."""
    monkeypatch.setattr(np, "empty", lambda shape, *more, **how: np.full(shape, 0x5A, *more, **how))
    shapes = {"x": block[1]["x"].shape}
    again = quantkit.compile(residual_block(), tmp_path / "net.o", shapes=shapes, threads=3, rounding="onnx")
    assert again.object_file.read_bytes() == block[0].compiled.object_file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_equal_the_engine(seed, tmp_path):
    model = random_graph(seed)
    feed = random_feed(model, N=1 + seed % 3)
    shapes = {name: array.shape for name, array in feed.items()}
    library = Library(quantkit.compile(model, tmp_path / "net.o", shapes=shapes, threads=1 + seed % 2))
    assert_equal(library.call(feed), quantkit.Engine(model).run(None, feed))
