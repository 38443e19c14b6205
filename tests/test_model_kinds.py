"""Models as users bring them, from the float model to both runtimes."""

import numpy as np
import onnx
import pytest

import quantkit
from quantkit.errors import ModelError
from quantkit.graph import save
from tests.graph.support import arrays, ops, parse, random_feed, run
from tests.quantized_models import assert_close, integer_layers, quantized

pytestmark = pytest.mark.parametrize("target", ["portable", "acl"])

CONSTANTS = {"w": (4, 4, 3, 3), "v": (4, 4, 1, 1), "b": (4,), "zero": 0.0, "one": 1.0, "ten": 10.0}
TWO_LAYERS = "c = Conv(x, w, b) r = Relu(c) y = Conv(r, v)"


def network(body, inputs="float[N,4,8,8] x", outputs="float[?,?,?,?] y", **constants):
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **CONSTANTS | constants)


def feeds_for(model, count=12, **sizes):
    return [random_feed(model, seed, **{"N": 1} | sizes) for seed in range(count)]


def check(model, target, layers, feeds=None, **options):
    """The quantized model, which must be right and have at least this many layers in integers."""
    proto = quantized(model, feeds or feeds_for(model), target, **options).model
    assert integer_layers(proto) >= layers
    return proto


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("tiny", [1e-7, 0.0])
def test_a_channel_of_tiny_weights_keeps_its_large_bias(target, tiny, per_channel):
    weights = np.random.default_rng(0).normal(0, 0.3, (4, 4, 3, 3)) * np.reshape([tiny, 1, 1, 1], (4, 1, 1, 1))
    model = network("c = Conv(x, w, b) y = Relu(c)", w=weights, b=np.array([5.0, 0, 0, 0]))
    proto, feed = check(model, target, 1, per_channel=per_channel), feeds_for(model)[0]
    for y in (run(proto, feed)[0], quantkit.Engine(proto).run(None, feed)[0]):
        np.testing.assert_allclose(y[:, 0], 5, atol=0.06)


def test_a_layer_of_tiny_weights_keeps_its_large_bias(target):
    check(network("y = Conv(x, w, b)", w=np.full((4, 4, 3, 3), 1e-7), b=np.full(4, 5.0)), target, 1)


def test_a_very_deep_sum_does_not_overflow(target):
    depth = 150_000
    model = network("y = MatMul(x, w)", f"float[N,{depth}] x", "float[N,2] y", w=np.full((depth, 2), 0.01))
    check(model, target, 0, [{"x": np.full((1, depth), level, np.float32)} for level in (1, 0.9)], effort="fast")


def test_a_layer_that_met_only_zeros_stays_float_and_one_that_met_a_constant_does_not(target):
    model = network("r = Relu(x) c = Conv(r, w, b) d = Conv(x, w) y = Add(c, d)")
    assert integer_layers(check(model, target, 1, [{"x": np.full((1, 4, 8, 8), -3, np.float32)}] * 12)) == 1


def test_shared_weights_and_bias_on_inputs_that_differ_tenfold(target):
    outputs = "float[N,4,6,6] y, float[N,4,6,6] z"
    model = network("y = Conv(x, w, b) z = Conv(large, w, b)", "float[N,4,8,8] x, float[N,4,8,8] large", outputs)
    check(model, target, 2, [feed | {"large": feed["large"] * 10} for feed in feeds_for(model)])


def test_duplicate_node_names_and_tensors_named_as_ours_would_be(target):
    model = network("c = Conv(x, w, b) r = Relu(c) t = Conv(r, v) y = Conv(t, v)")
    present = {"x", "y", "r", *arrays(model)}
    ours = check(model, target, 3)
    taken = [name for name in [*(node.output[0] for node in ours.graph.node), *arrays(ours)] if name not in present]
    for name in taken:
        if name not in ("c", "t"):
            model.graph.node.append(onnx.helper.make_node("Neg", ["x"], [name]))
            model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, ["N", 4, 8, 8]))
    twins = onnx.load_from_string(model.SerializeToString())
    for node in twins.graph.node[1:]:
        node.name = "twin"
    check(twins, target, 3, reference=model)


@pytest.mark.parametrize(
    "body",
    [
        "t = ConvTranspose<strides=[2,2]>(x, up, b3) y = Relu(t)",
        "y = ConvTranspose<strides=[2,2], group=2, pads=[1,0,0,1], output_padding=[1,0]>(x, up)",
        'y = ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, up)',
        'c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w) y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(c, w)',
        'c = Conv<auto_pad="VALID">(x, w) y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(c)',
        "c = Conv(x, v) p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c) y = Conv(p, v)",
        """c = Conv(x, v) p = AveragePool<kernel_shape=[3,3], strides=[3,3], ceil_mode=1, count_include_pad=1,
                                          pads=[1,1,1,1]>(c) y = Conv(p, v)""",
        *(
            f"c = Conv(x, v) p = AveragePool<kernel_shape=[3,3], strides=[2,2], {settings}>(c) y = Conv(p, v)"
            for settings in (
                "ceil_mode=1",
                "ceil_mode=1, count_include_pad=1",
                "ceil_mode=1, count_include_pad=1, pads=[1,1,1,1]",
                "count_include_pad=0, pads=[1,1,1,1]",
            )
        ),
    ],
)
@pytest.mark.parametrize("sizes", ["8,8", "H,W"])
def test_windows(target, body, sizes):
    uneven = np.random.default_rng(0).normal(0, 0.3, (4, 3, 3, 3)) * np.reshape([1, 0.3, 2], (3, 1, 1))
    model = network(body, f"float[N,4,{sizes}] x", up=uneven, b3=(3,))
    check(model, target, body.count("Conv(") + body.count("Conv<"), feeds_for(model, H=9, W=8))


@pytest.mark.parametrize(("spatial", "layers"), [(1, 2), (3, 0)])
def test_convolutions_of_one_and_three_dimensions(target, spatial, layers):
    shapes = f"float[N,4{',6' * spatial}] x", f"float[N,4{',4' * spatial}] y"
    check(network(TWO_LAYERS, *shapes, w=(4, 4, *[3] * spatial), v=(4, 4, *[1] * spatial)), target, layers)


@pytest.mark.parametrize(
    ("settings", "weights"), [("alpha=0.5, beta=3.0", (16, 5)), ("transB=1", (5, 16)), ("transA=1", (16, 5))]
)
def test_gemm_variants(target, settings, weights):
    model = network(f"y = Gemm<{settings}>(x, w, b)", "float[16,16] x", "float[16,5] y", w=weights, b=(1, 5))
    check(model, target, 1)


def test_relu_before_a_symmetric_quantizer_stays_a_relu(target):
    model = network("c = Conv(x, w, b) y = Relu(c)")
    proto, feed = check(model, target, 1, symmetric_activations=True), feeds_for(model)[0]
    assert run(proto, feed)[0].min() == quantkit.Engine(proto).run(None, feed)[0].min() == 0


@pytest.mark.parametrize(
    "clip", ['r = Clip(c, "", one)', "r = Clip(c, one)", "top = Abs(limit) r = Clip(c, zero, top)"]
)
def test_clip_with_one_bound_or_with_bounds_from_run_time(target, clip):
    model = network(f"c = Conv(x, w, b) {clip} y = Conv(r, v)", "float[N,4,8,8] x, float limit")
    check(
        model, target, 2, [feed | {"limit": np.array(2 + i % 3, np.float32)} for i, feed in enumerate(feeds_for(model))]
    )


def test_inner_tensors_that_are_outputs_too(target):
    check(network(TWO_LAYERS, outputs=", ".join(f"float[N,4,6,6] {name}" for name in "ycr")), target, 2)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_fixed_batch(target, batch):
    check(network(TWO_LAYERS, f"float[{batch},4,8,8] x"), target, 2)


def test_samples_of_different_sizes(target):
    model = network(f"{TWO_LAYERS} z = GlobalAveragePool(r)", "float[N,4,H,W] x", "float[N,4,?,?] y, float[N,4,1,1] z")
    check(model, target, 2, [random_feed(model, seed, N=1, H=5 + seed, W=16 - seed) for seed in range(12)])


def test_uint8_and_int64_inputs(target):
    body = """pixels = Cast<to=1>(x) scaled = Div(pixels, full) c = Conv(scaled, w, b)
              style = Gather(styles, index) a = Add(c, style) y = Conv(a, v)"""
    model = network(body, "uint8[N,4,8,8] x, int64[N] index", full=255.0, styles=(3, 4, 1, 1))
    pixels = np.random.default_rng(0).integers(0, 256, (12, 1, 4, 8, 8), np.uint8)
    check(model, target, 2, [{"x": x, "index": np.array([i % 3])} for i, x in enumerate(pixels)])


def test_empty_tensors_and_empty_optional_inputs(target):
    body = """c = Conv(x, w, "") none = Slice(c, start, start, axis) joined = Concat<axis=1>(c, none)
              large = Resize(joined, nothing, scales) larger = Resize(large, "", scales) y = Conv(larger, v)"""
    constants = {
        "start": np.array([0]),
        "axis": np.array([1]),
        "nothing": np.zeros(0),
        "scales": np.array([1, 1, 2.0, 2]),
    }
    check(network(body, outputs="float[N,4,?,?] y, float[N,0,6,6] none", **constants), target, 2)


def test_a_tail_that_selects_boxes(target):
    body = """c = Conv(x, v) flat = Reshape(c, rows) boxes = Transpose<perm=[0,2,1]>(flat)
              s = Conv(x, first) row = Reshape(s, rows1) scores = Sigmoid(row)
              kept = NonMaxSuppression(boxes, scores, most, one, threshold) y = Gather<axis=1>(kept, last)"""
    constants = {
        "rows": np.array([1, 4, 64]),
        "rows1": np.array([1, 1, 64]),
        "most": np.array([5]),
        "last": np.array(2),
    }
    model = network(
        body, "float[1,4,8,8] x", "int64[?] y", first=np.eye(1, 4).reshape(1, 4, 1, 1), threshold=0.9, **constants
    )
    feeds = [{"x": np.clip(feed["x"], -1, 1)} for feed in feeds_for(model)]
    for index, feed in enumerate(feeds[1:], 1):
        feed["x"][0, 0, 0, index % 8] = 4
    proto = check(model, target, 2, feeds, least_db=100)
    assert [run(proto, feed)[0].tolist() for feed in feeds[:3]] == [[], [1], [2]]


def test_float16(target):
    constants = {name: array.astype(np.float16) for name, array in arrays(network(TWO_LAYERS)).items()}
    check(network(TWO_LAYERS, "float16[N,4,8,8] x", "float16[N,4,6,6] y", **constants), target, 2)


def test_local_functions(target):
    text = """(float[N,4,8,8] x) => (float[N,4,6,6] y) { t = com.example.Block(x, w) y = com.example.Block(t, v) }
        <domain: "com.example", opset_import: ["": 17]> Block (a, k) => (r) { c = Conv(a, k) r = Relu(c) }"""
    check(parse(text, **CONSTANTS), target, 2)


def test_bodies_stay_float_and_are_reported(target):
    body = """c = Conv(x, w, b) r = Relu(c) d = Conv(r, v)
        [choice] chosen = If(flag) <then_branch = a () => (float[?,?,?,?] p) { p = Conv(r, v) },
                                    else_branch = b () => (float[?,?,?,?] q) { q = Add(c, d) }>
        [repeat] y = Loop(steps, "", chosen) <body = loop (int64 i, bool go, float[?,?,?,?] t) =>
            (bool again, float[?,?,?,?] next) { again = Identity(go) next = Add(t, d) }>"""
    model = network(body, "float[N,4,8,8] x, bool flag", steps=np.array(2))
    feeds = [feed | {"flag": np.array(index % 2 == 0)} for index, feed in enumerate(feeds_for(model))]
    result = quantized(model, feeds, target)
    assert integer_layers(result.model) == 2
    assert {"choice", "repeat"} <= {node.name for node in result.summary.float_nodes}


def test_sparse_weights(target):
    dense = network(TWO_LAYERS, v=np.diag([1.0, -2, 3, 0.5]).reshape(4, 4, 1, 1))
    model = onnx.load_from_string(dense.SerializeToString())
    del model.graph.initializer[1]
    values = onnx.numpy_helper.from_array(np.array([1, -2, 3, 0.5], np.float32), "v")
    positions = onnx.numpy_helper.from_array(np.array([0, 5, 10, 15]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, positions, [4, 4, 1, 1]))
    check(model, target, 2, reference=dense)


def test_external_data_in_and_out(target, tmp_path, monkeypatch):
    model, stored = (network("y = Conv(x, w)", w=(64, 4, 3, 3)) for _ in range(2))
    onnx.save(stored, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    monkeypatch.setattr(save, "MAX_INLINE_BYTES", 1000)
    feeds, output = feeds_for(model), tmp_path / "q.onnx"
    quantkit.quantize(tmp_path / "m.onnx", feeds, output, target=target)
    assert len(list(tmp_path.glob("q.onnx.*.data"))) == 1
    for outputs in (run(output, feeds[0]), quantkit.Engine(output).run(None, feeds[0])):
        assert_close([run(model, feeds[0])], [outputs], 25, "with external data")


def test_an_op_that_nothing_can_run_is_refused(target, tmp_path):
    model = network("c = Conv(x, w) [odd] y = com.example.Odd(c)")
    with pytest.raises(ModelError, match=r"'odd'.*rewrite_rule"):
        quantkit.quantize(model, feeds_for(model), tmp_path / "q.onnx", target=target)
    assert not list(tmp_path.iterdir())


def test_a_quantized_model_is_refused(target):
    model = network(TWO_LAYERS)
    proto = check(model, target, 2)
    assert "QuantizeLinear" in ops(proto)
    with pytest.raises(ModelError, match="already quantized"):
        quantkit.quantize(proto, feeds_for(model), target=target)
