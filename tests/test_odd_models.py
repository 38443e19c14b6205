"""Models that are valid but seldom exported, through the public interface."""

import numpy as np
import pytest
from PIL import Image

import quantkit
from tests.graph.support import parse, run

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
