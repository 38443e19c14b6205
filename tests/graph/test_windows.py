"""Windows, against the convolutions of ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

from quantkit.graph.windows import Window, pads_of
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


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("op_type", "more"),
    [("Conv", {}), ("ConvTranspose", {}), ("AveragePool", {}), ("AveragePool", {"ceil_mode": 1})],
)
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(1, 2, 1), (1, 6, 1), (2, 7, 1), (2, 6, 2), (3, 2, 2)])
def test_same_pads_are_those_of_onnx_runtime_for_any_stride(mode, op_type, more, kernel, stride, dilation):
    dilation = 1 if op_type == "Conv" else dilation  # ONNX Runtime refuses any other.
    settings = {"auto_pad": mode, "kernel_shape": [kernel], "strides": [stride], "dilations": [dilation], **more}
    operands = "x" if op_type == "AveragePool" else "x, w"
    text = f"(float[1,1,N] x) => (float[1,1,M] y) {{ y = {op_type}({operands}) }}"
    model = parse(text, opset=19, w=np.ones((1, 1, kernel)))
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in settings.items())
    node = ir.node(op_type, [], settings)
    for size in range(13, 14 + stride):
        x = np.arange(1, size + 1, dtype=np.float32)
        expected = run(model, {"x": x[None, None]})[0].ravel()
        (sources,) = Window.of(node, [size], [len(expected)]).sources
        sums = np.where(sources < 0, 0, x[sources]).sum(axis=0)
        np.testing.assert_allclose(sums / (sources >= 0).sum(axis=0) if operands == "x" else sums, expected)

        total, extent = sum(pads_of(node, [kernel], [size])), (kernel - 1) * dilation + 1
        if op_type == "ConvTranspose":
            assert (size - 1) * stride + extent - total == len(expected)
        elif not more:
            assert (size + total - extent) // stride + 1 == len(expected)
