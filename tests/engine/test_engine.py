from dataclasses import replace

import numpy as np
import pytest

from quantkit import Engine
from quantkit.engine.kernels.code.cpus import available_cpus
from quantkit.errors import DataError, ModelError, OptionError
from tests.engine.models import check, integers, qdq_model, residual_block, weights
from tests.graph.support import parse, random_feed, run, runtime

MODEL = residual_block()


def feed_of(seed=0, batch=1, size=6):
    return random_feed(MODEL, seed, N=batch, H=size, W=5)


def test_inputs_and_outputs_read_like_onnx_runtimes():
    engine, session = Engine(MODEL), runtime(MODEL)
    for ours, theirs in ((engine.get_inputs(), session.get_inputs()), (engine.get_outputs(), session.get_outputs())):
        assert [(i.name, i.type, i.shape) for i in ours] == [(i.name, i.type, i.shape) for i in theirs]


@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
@pytest.mark.parametrize("cpu", [available_cpus()[0].name, "portable"])
def test_the_kernels_equal_the_references(rounding, cpu):
    expected = Engine(MODEL, 1, rounding, "reference").run(None, feed_of())
    np.testing.assert_array_equal(Engine(MODEL, 2, rounding, cpu=cpu).run(None, feed_of()), expected)
    assert not np.array_equal(expected, run(MODEL, feed_of()))


@pytest.mark.parametrize(("threads", "batch", "size"), [(1, 7, 6), (2, 7, 6), (4, 3, 6), (2, 5, 3000)])
def test_a_batch_in_slices(threads, batch, size):
    feed = feed_of(batch=batch, size=size)
    np.testing.assert_array_equal(Engine(MODEL, threads, "onnx").run(None, feed), run(MODEL, feed))


@pytest.mark.parametrize(
    "node",
    [
        "Softmax<axis=0>(c)",
        "Gather(c, backwards)",
        "Transpose(c)",
        "MatMul(c, c)",
        "Reshape(c, square)",
        "Add(c, rows)",
    ],
)
def test_samples_that_depend_on_each_other_stay_together(node):
    model = qdq_model(
        f"(float[4, 4] x) => (float[] y) {{ a = QDQ<4, 128>(x) b = MatMul(a, w) c = QDQ<3, 128>(b) y = {node} }}",
        **{"w": weights(4, 4, axis=1), "backwards": integers(3, 2, 1, 0), "square": integers(4, 2, 2), "rows": (4, 1)},
    )
    feed = random_feed(model)
    np.testing.assert_allclose(Engine(model, 2, "onnx").run(None, feed), run(model, feed), atol=1e-6)


def test_results_share_memory_with_nothing():
    model = qdq_model(
        """(uint8[1, 4] u, float[1, 2, 2, 1] x)
        => (float[] y, uint8[] y_q, uint8[] v, uint8[1, 4] u, float[] k, float[] w) {
            y = QDQ<4, 128>(x)  v = Identity(u)  k = Neg(c)  t = Transpose<perm=[0, 3, 1, 2]>(x)  w = Identity(t)
        }""",
        c=(2,),
    )
    engine, feed = Engine(model, 1), random_feed(model)
    arrays = [*feed.values(), *engine.run(None, feed), *engine.run(["y", "y", "k"], feed), *engine.run(None, feed)]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


def test_strided_read_only_and_list_feeds():
    engine, x = Engine(MODEL, 1), feed_of()["x"]
    frozen = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (np.asfortranarray(x), np.repeat(x, 2, axis=3)[..., ::2], frozen, x.tolist()):
        np.testing.assert_array_equal(engine.run(None, {"x": given}), engine.run(None, {"x": x}))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"lacks the inputs \['x'\]"),
        ({"xx": 0}, "no input 'xx'. Did you mean 'x'"),
        (np.zeros(3), "a dict of arrays"),
        ({"x": np.zeros((1, 3, 4, 4))}, "must be float32, not float64"),
        ({"x": np.zeros((3, 4, 4), np.float32)}, "Add the batch axis"),
        ({"x": np.zeros((1, 4, 4, 3), np.float32)}, r"not \[1, 4, 4, 3\].*order of axes"),
        ({"x": [[1], [2, 3]]}, "no array of float32"),
    ],
)
def test_a_wrong_feed_is_named(feed, message):
    with pytest.raises(DataError, match=message):
        Engine(MODEL, 1).run(None, feed)


def test_an_image_smaller_than_the_window_is_an_error_and_the_engine_lives_on():
    model = qdq_model(
        "(float[N, 3, H, W] x) => (float[] y) { a = QDQ<4, 128>(x) y = Conv(a, w) }", w=weights(2, 3, 5, 5)
    )
    engine = Engine(model, 2, "onnx")
    with pytest.raises(ModelError, match="Conv"):
        engine.run(None, random_feed(model))
    feed = random_feed(model, H=5, W=6)
    np.testing.assert_array_equal(engine.run(None, feed), run(model, feed))


@pytest.mark.parametrize("options", [{"rounding": "tflite"}, {"threads": 0}, {"cpu": "z80"}, {"outputs": ["yy"]}])
def test_wrong_options(options):
    with pytest.raises(OptionError):
        Engine(MODEL, **options)


@pytest.mark.parametrize("names", [["z"], "y"])
def test_wrong_output_names(names):
    with pytest.raises(OptionError, match="output"):
        Engine(MODEL, 1).run(names, feed_of())


def test_an_op_that_nothing_can_run_is_named():
    model = parse("(float[2] x) => (float[2] y) { y = com.example.Mystery(x) }")
    with pytest.raises(ModelError, match="Mystery"):
        Engine(model).run(None, random_feed(model))


def test_the_integer_share_counts_multiply_adds():
    model = qdq_model(
        "(float[N, 4, 3, 3] x) => (float[] y) { a = QDQ<4, 128>(x) b = Conv(a, w) y = Conv(b, v) }",
        **{"w": weights(3, 4, 1, 1), "v": (12, 3, 1, 1)},
    )
    assert Engine(model).integer_share(random_feed(model)) == 12 / (12 + 36)
    assert Engine(MODEL).integer_share(feed_of()) == 1


def test_a_deep_network_runs_in_an_arena_of_a_few_tensors():
    layers = " ".join(
        f"b{i} = Conv(a{i}, w) c{i} = QDQ<3, 128>(b{i}) d{i} = Add(a{i}, c{i}) a{i + 1} = QDQ<3, 128>(d{i})"
        for i in range(60)
    )
    model = qdq_model(
        f"(float[1, 16, 8, 8] x) => (float[] a60) {{ a0 = QDQ<3, 128>(x) {layers} }}", w=weights(16, 16, 1, 1, bits=10)
    )
    check(model, devices=("cpu",))
    engine = Engine(model, 1)
    engine.run(None, random_feed(model))
    assert engine._workers._arenas[0].size < 3 * 1024


def test_inspect_shows_a_pruned_layers_share_of_blocks():
    dense = weights(32, 64, 1, 1)
    model = qdq_model(
        "(float[1, 64, 5, 5] x) => (float[] y) { a = QDQ<4, 128>(x) b = Conv(a, w) y = QDQ<3, 128>(b) }",
        w=replace(dense, levels=dense.levels * (np.arange(64) < 16).reshape(-1, 1, 1)),
    )
    assert check(model).layers[0].kernel.startswith("sparse 1x1 GEMM (25% of the blocks)")
