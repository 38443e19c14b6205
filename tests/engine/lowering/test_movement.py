"""Movement, pooling and Resize between two convolutions, so that they see the packed layout."""

import numpy as np
import pytest

from tests.engine.models import check, integers, qdq_model, steps, weights

CONSTANTS = {
    "zero": integers(0),
    "one": integers(1),
    "two": integers(2),
    "last": integers(-1),
    "far": integers(-99),
    "picks": integers(5, -1, 0),
    "parts": integers(3, 5),
    "pads": integers(0, 0, 1, 2, 0, 0, 2, 0),
    "channel_pads": integers(0, 1, 0, 0, 0, 2, 1, 0),
    "image_axes": integers(2, 3),
    "across": integers(0, 0, 6, 4),
    "sizes": integers(2, 8, 7, 3),
    "scales": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
}


def after_a_convolution(nodes, opset=19):
    text = f"a = QDQ<4, 128>(x) b = Conv(a, w) c = QDQ<3, 128>(b) {nodes} y = QDQ<3, 128>(d)"
    return qdq_model(f"(float[2, 3, 4, 6] x) => (float[] y) {{ {text} }}", opset, w=weights(8, 3, 1, 1), **CONSTANTS)


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Identity(c)",
        "d = Flatten<axis=2>(c)",
        "e = Transpose<perm=[0, 1, 3, 2]>(c) d = Reshape(e, across)",
        "e = Reshape(c, across) d = Transpose(e)",
        "e = Unsqueeze(c, last) f = Unsqueeze(e, one) d = Squeeze(f)",
        "d = Slice(c, last, far, one, last)",
        "d = Slice(c, far, far, two, last)",
        "d = Gather<axis=1>(c, picks)",
        "e, f = Split<axis=1>(c, parts) d = Concat<axis=1>(f, e)",
        "e, f, g = Split<axis=1, num_outputs=3>(c) d = Concat<axis=-3>(g, e)",
        "e = Relu(c) f = QDQ<5, -100>(e) d = Concat<axis=0>(c, f)",
        "d = DepthToSpace<blocksize=2>(c)",
        'd = DepthToSpace<blocksize=2, mode="CRD">(c)',
        "d = SpaceToDepth<blocksize=2>(c)",
        "d = Pad(c, channel_pads, half)",
        *(f'd = Pad<mode="{mode}">(c, pads)' for mode in ("constant", "edge", "reflect", "wrap")),
        "d = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1>(c)",
        'd = MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(c)',
        "d = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0], count_include_pad=1>(c)",
        "d = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(c)",
        "d = Resize(c, , , sizes)",
        'd = Resize<mode="linear">(c, , scales)',
        'd = Resize<coordinate_transformation_mode="align_corners", nearest_mode="ceil">(c, , scales)',
    ],
)
def test_it_stays_in_the_engine(nodes):
    assert not check(after_a_convolution(nodes)).float_nodes


@pytest.mark.parametrize("node", ["GlobalAveragePool(c)", "ReduceMean<keepdims=0>(c, image_axes)"])
def test_a_mean_over_the_image_is_a_pool(node):
    assert steps(check(after_a_convolution(f"d = {node}"), tolerance=1 / 8))["AveragePool"] == 1


@pytest.mark.parametrize(
    "nodes",
    [
        'd = Resize<mode="linear">(c, scales)',
        "d = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 1], value=0.5>(c)",
        "e = Clip<min=-1.0>(c) d = Unsqueeze<axes=[1]>(e)",
    ],
)
def test_the_spellings_of_old_opsets(nodes):
    model = qdq_model(
        f"(float[2, 3, 4, 6] x) => (float[] y) {{ c = QDQ<3, 128>(x) {nodes} y = QDQ<3, 128>(d) }}", 10, **CONSTANTS
    )
    assert not check(model).float_nodes


def test_a_channel_shuffle_with_computed_shapes_is_one_copy():
    model = qdq_model(
        """(float[N, 3, H, W] x) => (float[] y) {
            a = QDQ<4, 128>(x)  b = Conv(a, w)  c = QDQ<3, 128>(b)
            shape = Shape(c)  batch = Slice(shape, zero, one)  image = Gather(shape, image_axes)
            groups = Concat<axis=0>(batch, two, last, image)
            d = Reshape(c, groups)  e = Transpose<perm=[0, 2, 1, 3, 4]>(d)  f = Reshape(e, shape)
            g = Conv(f, v)  y = QDQ<3, 128>(g)
        }""",
        **{"w": weights(8, 3, 1, 1), "v": weights(4, 8, 1, 1), **CONSTANTS},
    )
    assert steps(check(model, N=1, H=3, W=5)) == {"Quantize": 1, "convolution": 2, "GatherChannels": 1, "Dequantize": 1}


def test_rows_too_long_for_a_gather_need_no_index_for_each_value(monkeypatch):
    monkeypatch.setattr("quantkit.engine.lowering.rearrangement._LONGEST_ROW", 4)
    assert steps(check(after_a_convolution("d = DepthToSpace<blocksize=2>(c)")))["Gather"] == 1
