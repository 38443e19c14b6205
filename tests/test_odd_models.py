"""Models that are valid but seldom exported, through the public interface."""

import numpy as np
import pytest
from PIL import Image

import quantkit
from tests.graph.support import parse, random_feed, run, runtime

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("given", "preparation", "axes"),
    [
        ("float[3,H,W]", "s = Sub(x, half) u = Unsqueeze(s, zero)", (2, 0, 1)),
        ("float[3,6,8]", "u = Reshape(x, sizes)", (2, 0, 1)),
        ("uint8[H,W,3]", "f = Cast<to=1>(x) t = Transpose<perm=[2,0,1]>(f) u = Unsqueeze(t, zero)", (0, 1, 2)),
    ],
)
def test_an_input_without_a_batch_axis_takes_whole_images(given, preparation, axes):
    text = f"({given} x) => (float[1,4,P,Q] y) {{ {preparation} y = Conv(u, w) }}"
    model = parse(text, w=(4, 3, 3, 3), half=0.5, zero=[0], sizes=[1, 3, 6, 8])
    arrays = [pixels.transpose(axes).astype(given.split("[")[0].replace("float", "f")) for pixels in PIXELS]
    expected = np.array([run(model, {"x": array}) for array in arrays])
    for data, options in ((np.array(arrays), {}), ([*map(Image.fromarray, PIXELS)], {"preset": "raw"})):
        table = quantkit.calibrate(model, data, **options)
        assert table.samples == 5
        assert (table.tensors["y"].low, table.tensors["y"].high) == pytest.approx((expected.min(), expected.max()))


def test_a_sample_whose_size_the_model_cannot_take_is_named():
    model = parse("(float[1,3,H,W] x) => (float[1,4,4,4] y) { c = Conv(x, w) y = Add(c, b) }", w=(4, 3, 3, 3), b=(4, 4))
    good, bad = np.ones((1, 3, 6, 6), np.float32), np.ones((1, 3, 7, 6), np.float32)
    with pytest.raises(quantkit.ModelError, match=r"first sample, of shape \[1, 3, 7, 6\].*--size"):
        quantkit.calibrate(model, [bad, good])
    for command in (quantkit.calibrate, lambda model, data: quantkit.compare(model, model, data=data)):
        with pytest.raises(quantkit.ModelError, match=r"sample data\[1\].*of shape \[1, 3, 7, 6\]"):
            command(model, [good, bad])


@pytest.mark.filterwarnings("error")
def test_an_infinite_mask_is_no_error():
    model = parse(
        "(float[N,3,6,8] x) => (float[N,4,4,6] y) { c = Conv(x, w) a = Add(c, mask) s = Softmax(a) y = Conv(s, v) }",
        w=(4, 3, 3, 3),
        v=(4, 4, 1, 1),
        mask=np.triu(np.full((4, 6), -np.inf), 1),
    )
    data = PIXELS.astype(np.float32) / 255
    result = quantkit.compare(model, quantkit.quantize(model, data, effort="fast").model, data=data)
    assert all(layer.output_sqnr_db is None or layer.output_sqnr_db > 25 for layer in result.layers)


def test_a_float_pool_that_reads_an_operator_form_layer_ahead_of_its_quantizer():
    signature = "(float[1,3,6,8] x) => (float[1,4,6,8] y)"
    weights = np.random.default_rng(0).integers(-60, 60, (4, 3, 1, 1), np.int8)
    pooled = "h = HardSwish(c) p = GlobalMaxPool(h)"
    exact = parse(f"{signature} {{ c = Conv(x, w) {pooled} y = Add(p, h) }}", w=weights / 256)
    rounded = parse(
        f"""{signature} {{ q = QuantizeLinear(x, step, zero)
            k = QLinearConv(q, step, zero, w, step, even, step, zero, b)
            c = DequantizeLinear(k, step, zero) {pooled}
            hq = QuantizeLinear(h, step, zero) hd = DequantizeLinear(hq, step, zero)
            pq = QuantizeLinear(p, step, zero) pd = DequantizeLinear(pq, step, zero) y = Add(pd, hd) }}""",
        w=weights,
        b=np.zeros(4, np.int32),
        step=1 / 256,
        zero=np.uint8(128),
        even=np.int8(0),
    )
    result = quantkit.compare(exact, rounded, data=(PIXELS.astype(np.float32) - 128) / 256)
    assert [layer.ops for layer in result.layers] == [("Conv", "HardSwish")]


def test_an_output_that_is_always_empty_is_pointed_out():
    model = parse("(float[1,3,6,8] x) => (int64[4,K] found) { far = Greater(x, top) found = NonZero(far) }", top=2.0)
    for peak, warned in ((1, True), (3, False)):
        result = quantkit.compare(model, model, data=PIXELS.astype(np.float32) * peak / 255)
        assert any("'found' is empty" in warning for warning in result.warnings) == warned


def assert_runs_quantized(model, feeds):
    """The quantized model is near the float one in ONNX Runtime with all its optimizations, and in the engine."""
    quantized = quantkit.quantize(model, feeds, effort="fast").model
    (expected,) = run(model, feeds[0])
    for runner in (runtime(quantized, optimize=True), quantkit.Engine(quantized)):
        (actual,) = runner.run(None, feeds[0])
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "node",
    [
        'Resize<axes=[-1,2]>(r, "", scales)',
        'Resize<axes=[2,3], mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(r, region, "", sizes)',
        'Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(r, "", "", sizes)',
        'Pad<mode="reflect">(r, pads, "", axes)',
    ],
)
def test_resize_and_pad_with_axes(node):
    text = f"(float[N,3,8,W] x) => (float[?,?,?,?] y) {{ c = Conv(x, w) r = Relu(c) z = {node} y = Conv(z, v) }}"
    settings = {"scales": [2, 1.5], "sizes": [12, 10], "pads": [1, 0, 2, 1], "axes": [-1, 2]}
    model = parse(text, 18, w=(16, 3, 3, 3), v=(16, 16, 3, 3), region=[0, 0.2, 1, 0.8], **settings)
    assert_runs_quantized(model, [random_feed(model, seed, N=1, W=9) for seed in range(8)])


@pytest.mark.parametrize("sizes", ["1,3,18,17", "1,3,H,W"])
@pytest.mark.parametrize(
    "node",
    [
        'Conv<auto_pad="SAME_UPPER", strides=[6,6]>(r, u)',
        'Conv<auto_pad="SAME_LOWER", strides=[6,6]>(r, u)',
        'AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2,2], strides=[6,6]>(r)',
        'ConvTranspose<auto_pad="SAME_UPPER", strides=[3,3]>(r, u)',
    ],
)
def test_same_padding_with_a_stride_above_the_kernel(node, sizes):
    text = f"(float[{sizes}] x) => (float[?,?,?,?] y) {{ c = Conv(x, w) r = Relu(c) z = {node} y = Conv(z, v) }}"
    model = parse(text, 19, w=(16, 3, 1, 1), u=(16, 16, 2, 2), v=(4, 16, 1, 1))
    assert_runs_quantized(model, [random_feed(model, seed, H=18, W=17) for seed in range(8)])


STATEFUL = """(float[2,%s,8] state, float[%s,16] x) => (float[?,16] y) {
    hidden = Gather<axis=0>(state, first) new = MatMul(x, w) y = Concat<axis=1>(new, hidden)
}"""


@pytest.mark.parametrize("batch", ["N", "?", "1", "3"])
def test_a_state_whose_batch_is_axis_1_reaches_the_model_as_it_was_given(batch):
    model = parse(STATEFUL % (batch, batch), w=(16, 8), first=0)
    size = 3 if batch == "3" else 1
    shapes, rng = {"state": (2, size, 8), "x": (size, 16)}, np.random.default_rng(0)
    feeds = [{name: rng.standard_normal(shape, "f") for name, shape in shapes.items()} for _ in range(12)]
    x, states = np.concatenate([feed["x"] for feed in feeds]), [feed["state"] for feed in feeds]
    for data in (feeds, {"x": x, "state": np.stack(states)}, {"x": x, "state": np.concatenate(states, axis=1)}):
        np.testing.assert_equal(list(quantkit.read_samples(model, data)), feeds)
    shared = quantkit.read_samples(model, {"x": x, "state": states[0]})
    np.testing.assert_equal(list(shared), [feed | {"state": states[0]} for feed in feeds])
    assert_runs_quantized(model, feeds)


def test_the_steps_of_a_sequence_are_not_taken_for_samples():
    model = parse(
        "(float[T,N,4] x) => (float[T,1,N,3] y) { y = RNN<hidden_size=3>(x, w, r) }", w=(1, 3, 4), r=(1, 3, 3)
    )
    feeds = [random_feed(model, T=steps, N=1) for steps in (5, 7)]
    np.testing.assert_equal(list(quantkit.read_samples(model, feeds)), feeds)
