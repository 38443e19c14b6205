"""Windows, against the convolutions of ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

from quantkit.graph.windows import Window
from tests.graph.support import parse, run


def random_case(seed):
    """A node's type and attributes, and the size of its input."""
    rng = np.random.default_rng(seed)
    axes, op_type = 1 + seed % 2, ("Conv", "ConvTranspose")[seed // 2 % 2]
    kernel, strides = rng.integers(1, 5, axes), rng.integers(1, 4, axes)
    settings = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    if mode := (None, None, "SAME_UPPER", "SAME_LOWER", "VALID")[seed // 4 % 5]:
        settings["auto_pad"] = mode
    else:
        settings |= {"pads": rng.integers(0, 3, 2 * axes).tolist(), "dilations": rng.integers(1, 3, axes).tolist()}
    if op_type == "ConvTranspose" and not mode:
        settings["output_padding"] = rng.integers(0, strides).tolist()
    return op_type, settings, rng.integers(7, 11, axes).tolist()


def patches(op_type, settings, x):
    """[taps, *outputs]: what each tap reads, from a layer with one output channel for each tap."""
    kernel = settings["kernel_shape"]
    one_hot = np.eye(np.prod(kernel)).reshape((-1, 1, *kernel) if op_type == "Conv" else (1, -1, *kernel))
    free = ",".join("?" * x.ndim)
    model = parse(f"(float[{free}] x) => (float[{free}] y) {{ y = {op_type}(x, w) }}", w=one_hot)
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in settings.items())
    return run(model, {"x": x})[0][0]


@pytest.mark.parametrize("seed", range(40))
def test_each_tap_reads_what_it_does_in_a_real_convolution(seed):
    op_type, settings, size = random_case(seed)
    x = np.arange(1, np.prod(size) + 1, dtype=np.float32).reshape(1, 1, *size)
    expected = patches(op_type, settings, x)
    window = Window.of(ir.node(op_type, [], settings), size, expected.shape[1:])

    sources = window.read_by(np.arange(expected[0].size))
    np.testing.assert_array_equal(np.maximum(sources + 1, 0).reshape(expected.shape), expected)
    np.testing.assert_array_equal(window.sum_by_tap(x[0]), [expected.reshape(len(expected), -1).sum(axis=1)])
    by_region = np.zeros_like(expected)
    for tap, outputs, inputs in window.regions():
        by_region[tap, *outputs] = x[0, 0, *inputs]
    np.testing.assert_array_equal(by_region, expected)
