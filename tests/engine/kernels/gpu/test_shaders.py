"""The shaders against ACL's golden vectors and the numpy references."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit.engine.kernels.gpu import convolution as gpu_convolution
from quantkit.engine.kernels.gpu.dispatch import Image, stored
from quantkit.engine.kernels.gpu.packing import packed
from quantkit.engine.kernels.gpu.schedule import GpuStep, has_shader, schedule
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.movement import Concat, GatherChannels, Pad, Transpose
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.table import Table
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.errors import DeviceError
from quantkit.numerics.affine import Affine
from tests.engine.golden import golden_cases
from tests.engine.kernels.harness import affine, convolution, levels


def on_gpu(device, operator, inputs):
    from quantkit.engine.kernels.gpu.program import GpuProgram

    images = tuple(Image.new(x.shape) for x in inputs)
    dtype = np.dtype(operator.types[-1])
    y = Image.new(operator.output_shape(*(x.shape for x in inputs)), dtype.itemsize)
    (dispatches,) = schedule([GpuStep(operator, images, y)], [y.slot])
    (data,) = GpuProgram(device, dispatches, [x.slot for x in images], [y.slot]).run(list(map(stored, inputs)))
    if dtype.itemsize == 4:
        return operator.output_stage.apply(data.view(np.int32).reshape(y.shape))
    return (data.astype(int) + np.iinfo(dtype).min).astype(dtype).reshape(y.shape)


def check(device, operator, *shapes):
    rng = np.random.default_rng(0)
    inputs = [levels(rng, shape, dtype) for shape, dtype in zip(shapes, operator.types, strict=False)]
    np.testing.assert_array_equal(on_gpu(device, operator, inputs), operator.reference(*inputs), strict=True)


@pytest.mark.parametrize(("rounding", "count"), [("acl", 160), ("acl-24", 150)])
def test_golden_vectors(gpu, rounding, count):
    cases = [case for case in golden_cases(rounding) if case.inputs[0].dtype != np.float32]
    assert len(cases) == count
    for case in cases:
        case.check(on_gpu(gpu, case.operator, case.inputs))


def test_onnx_rounding_on_a_sample_of_the_golden_layers(gpu):
    for case in list(golden_cases("acl-24"))[::4]:
        if has_shader(case.operator):
            operator = replace(case.operator, rounding="onnx")
            np.testing.assert_array_equal(
                on_gpu(gpu, operator, case.inputs), operator.reference(*case.inputs), case.name
            )


@pytest.mark.parametrize("tile", gpu_convolution.TILES, ids=str)
def test_each_tile_with_ragged_edges(gpu, tile, monkeypatch):
    monkeypatch.setattr(gpu_convolution, "choose_tile", lambda *_: tile)
    layer = convolution(np.random.default_rng(1), 26, 2 * 70, Window((3, 2), (2, 1), (1, 0, 2, 1), (1, 2)), groups=2)
    check(gpu, layer, (2, 13, 12, 26))


def test_weights_are_packed_in_zero_padded_blocks():
    weights = np.arange(1, 1 + 2 * 5 * 2 * 3, dtype=np.int8).reshape(10, 3, 1, 2)
    scale = Affine(1.0, 0, "int8")
    form = packed(Convolution(scale, Weights.of(weights, 1.0), None, scale, Window((1, 2)), groups=2))
    tiles = form.constants[form.blocks * 16 :].view(np.int8).reshape(2, 2, 1, 1, 2, 4, 4)
    assert tiles[1, 1, 0, 0, 1].tolist() == [[*weights[9, :, 0, 1], 0], [0] * 4, [0] * 4, [0] * 4]
    assert tiles[0, 0, 0, 0, 0, :, :3].tolist() == weights[:4, :, 0, 0].tolist()


@pytest.mark.parametrize("rounding", ["acl", "acl-24", "onnx"])
def test_sums_near_the_ends_of_int32_under_every_shift(gpu, rounding):
    rng = np.random.default_rng(2)
    scales = np.float32(2.0) ** np.arange(-44, 36).repeat(8) * rng.uniform(0.5, 1, 640).astype(np.float32)
    bias = np.clip(rng.uniform(-150, 150, 640) / scales, -(2**31) + 70000, 2**31 - 70000).astype(np.int32)
    unit = Affine(1.0, 3, "int8")
    layer = Convolution(
        unit,
        Weights.of(levels(rng, (640, 4, 1, 1), "int8") >> 5, scales),
        bias,
        unit,
        Window((1, 1)),
        rounding=rounding,
    )
    check(gpu, layer, (1, 4, 8, 4))


def other_operators():
    rng = np.random.default_rng(3)
    a, b, c = affine(rng, dtype="int8"), affine(rng, dtype="uint8"), affine(rng, 0.2)
    image = (2, 7, 5, 6)
    yield (
        convolution(rng, 6, 10, Window((3, 2), (2, 3), (1, 0, 0, 1)), 2, make=ConvTranspose, output_padding=(1, 0)),
        image,
    )
    yield convolution(rng, 6, 3, Window((1, 1)), output="int32"), image
    yield convolution(rng, 6, 6, Window((1, 17), pads=(0, 8, 0, 8)), groups=6), image
    yield Table(levels(rng, (6, 256), "uint8"), "int8"), image
    yield Mul(a, b, c), (2, 7, 5, 8), (2, 1, 1, 8)
    yield Add(a, b, c, rounding="onnx"), (1, 7, 1, 6), image
    yield MaxPool("int8", Window((3, 2), (2, 2), (1, 0, 1, 1), ceil_mode=True)), image
    yield AveragePool(a, c, Window((40, 33))), (2, 40, 33, 4)
    yield AveragePool(a, b, Window((3, 3), pads=(1, 1, 1, 1)), count_include_pad=True), image
    yield AveragePool(a, Affine(a.scale / 2, 9, a.dtype), Window((2, 2), pads=(1, 1, 0, 0))), (2, 7, 5, 22)
    yield AveragePool(a, Affine(a.scale / 3, 9, a.dtype), Window((6, 1)), is_reduction=True), (2, 6, 9, 22)
    yield Concat((a, b, c), c), image, (2, 7, 5, 1), (2, 7, 5, 4)
    yield Concat((a, a), a, axis=1), image, (2, 3, 5, 6)
    yield GatherChannels("uint8", (5, 0, 3)), image
    yield Pad("int8", (1, 0, 0), (2, 1, 0), (1, -2, 3, -4, 5, -6)), image
    yield Transpose("uint8", True), image
    yield Resize(a, b, (11, 3), "nearest"), image


@pytest.mark.parametrize("case", list(other_operators()), ids=lambda case: type(case[0]).__name__)
def test_other_operators(gpu, case):
    check(gpu, *case)


def test_more_workgroups_than_a_dispatch_is_wide(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "widest_dispatch", 4)
    rng = np.random.default_rng(4)
    check(gpu, convolution(rng, 3, 6, Window((3, 3))), (1, 27, 25, 3))
    check(gpu, convolution(rng, 8, 8, Window((3, 3)), groups=8), (1, 40, 37, 8))
    check(gpu, MaxPool("uint8", Window((2, 2))), (1, 40, 37, 4))


def test_a_tensor_over_the_buffer_limit_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "largest_buffer", 4096)
    with pytest.raises(DeviceError, match=r"needs 6,400 bytes.*holds 4,096.*device='cpu'"):
        check(gpu, MaxPool("uint8", Window((2, 2))), (1, 40, 40, 4))
