from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from quantkit.engine.kernels.plans import factory
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.table import Table
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.harness import (
    affine,
    check_kernel,
    convolution,
    every_cpu,
    every_multiplier,
    levels,
    numbers,
    pick,
    placed,
    run_steps,
    window,
)

POINTWISE, THREE = Window((1, 1)), Window((3, 3), pads=(1, 1, 1, 1))
SLIDING = (3, 1, 1), (3, 2, 1), (3, 1, 3), (5, 1, 1), (5, 2, 1)


def check(rng, layer, size, cpu, batch=None):
    x = levels(rng, (batch or pick(rng, 1, 2), *size, layer.input_channels), layer.input.dtype)
    return check_kernel(layer, [x], cpu, threads=pick(rng, 1, 2, 3))


@every_cpu
def test_any_geometry(cpu):
    rng = np.random.default_rng(1)
    for _ in range(40):
        groups = pick(rng, 1, 1, 2, 8)
        inputs, outputs = (groups * n for n in numbers(rng, 1, 70 // groups, 2))
        layer = convolution(rng, inputs, outputs, pick(rng, POINTWISE, window(rng), window(rng)), groups)
        check(rng, layer, numbers(rng, 10, 24, 2), cpu)


@every_multiplier
def test_stems_whose_rows_end_in_padding(cpu):
    """Lines of whole cache lines, so that no spare bytes stand in for the padding."""
    rng = np.random.default_rng(10)
    for inputs, side, stride in ((3, 3, 2), (1, 5, 1), (3, 7, 2)):
        layer = convolution(
            rng, inputs, 16, Window((side, side), (stride, stride), (0, 0, side - 2, side - 2)), 1, "7-bit"
        )
        check(rng, layer, (8, 64), cpu)


@every_cpu
def test_layers_that_take_several_bands_or_share_their_channels(cpu):
    rng = np.random.default_rng(7)
    check(rng, convolution(rng, 64, 64, POINTWISE, weights="7-bit"), (61, 67), cpu)
    check(rng, convolution(rng, 64, 64, THREE, 64, weights="7-bit"), (61, 67), cpu)
    check(rng, convolution(rng, 16, 64, THREE, weights="7-bit"), (5, 900), cpu)
    for groups in (1, 640):
        layer = convolution(rng, 640, 640, Window((5, 1), pads=(2, 0, 2, 0)), groups, weights="7-bit")
        check_kernel(layer, [levels(rng, (1, 7, 7, 640), layer.input.dtype)], cpu, threads=2)


@every_cpu
def test_chains_at_the_edge_of_int16(cpu):
    """Each int16 lane's six weights have sizes that add up to 257 or 258, and meet their worst inputs."""
    rng = np.random.default_rng(8)
    for total in (257, 258):
        sizes = np.broadcast_to(np.array([43, 43, 43, 43, 43, total - 215]).reshape(3, 1, 2), (16, 3, 2, 2))
        signs = rng.choice([-1, 1], (16, 12))
        signs[:2] = [[1], [-1]]
        weights = Weights.of((sizes.reshape(16, 12) * signs).astype(np.int8)[..., None, None], 1)
        x = np.concatenate([signs > 0, signs < 0]).astype(np.uint8) * 255
        check_kernel(Convolution(Affine(1, 0, "uint8"), weights, None, "int32", POINTWISE), [x[None, None]], cpu)


@every_multiplier
def test_depthwise_layers_that_slide_along_the_image(cpu):
    """Channels that fill no whole strip, and images smaller than a window, a turn of the loop or a stack of rows."""
    rng = np.random.default_rng(9)
    for _ in range(24):
        channels, (side, stride, dilation) = pick(rng, 16, 40, 88, 144), pick(rng, *SLIDING)
        geometry = Window((side, side), (stride,) * 2, numbers(rng, 0, 3, 4), (dilation,) * 2)
        layer = convolution(rng, channels, channels, geometry, channels, "7-bit", activation=Clamp())
        least = [max(1, geometry.span(axis) - sum(geometry.pads[axis::2])) for axis in (0, 1)]
        check(rng, layer, np.add(least, numbers(rng, 0, 9, 2)).tolist(), cpu)


@every_multiplier
def test_depthwise(cpu):
    rng = np.random.default_rng(2)
    for _ in range(30):
        channels = int(rng.integers(2, 100))
        layer = convolution(rng, channels, channels, window(rng, largest=6), groups=channels)
        assert check(rng, layer, numbers(rng, 16, 40, 2), cpu).startswith("depthwise")


@every_cpu
def test_transposed(cpu):
    rng = np.random.default_rng(3)
    for _ in range(15):
        groups = pick(rng, 1, 1, 3)
        more = {"make": ConvTranspose, "output_padding": numbers(rng, 0, 1, 2)}
        layer = convolution(rng, groups * pick(rng, 1, 5), groups * pick(rng, 1, 6), window(rng), groups, **more)
        check(rng, layer, numbers(rng, 5, 30, 2), cpu)
    for outputs, side in ((1, 2), (3, 2), (24, 2), (2, 3), (70, 2)):
        upscaling = Window((side, side), (side, side))
        check(rng, convolution(rng, 9, outputs, upscaling, weights="7-bit", make=ConvTranspose), (2, 7), cpu)


@every_cpu
@pytest.mark.parametrize(("output", "rounding"), [("int32", "acl"), ("float32", "acl"), (None, "onnx")])
def test_other_output_stages(cpu, output, rounding):
    rng = np.random.default_rng(4)
    check(rng, convolution(rng, 9, 61, POINTWISE, weights="7-bit", output=output, rounding=rounding), (6, 6), cpu)
    check(rng, convolution(rng, 61, 61, THREE, 61, weights="7-bit", output=output, rounding=rounding), (6, 6), cpu)


@every_cpu
@pytest.mark.parametrize("side", [2, 4])
def test_winograd(cpu, side, monkeypatch):
    monkeypatch.setattr(factory, "winograd_side", lambda *_: side)
    rng = np.random.default_rng(5)
    for output in (None, None, None, None, None, "float32"):
        padded = Window((3, 3), pads=numbers(rng, 0, 2, 4))
        layer = convolution(rng, int(rng.integers(8, 70)), pick(rng, 61, 128), padded, output=output)
        assert check(rng, layer, numbers(rng, 3, 40, 2), cpu).startswith(f"Winograd F({side}")


@every_cpu
@pytest.mark.parametrize("weight", [-128, -65, -64, 64, 65, 127])
def test_extreme_sums_neither_saturate_nor_wrap(cpu, weight):
    for groups, channels, geometry in ((1, 16, POINTWISE), (64, 64, THREE), (1, 64, THREE), (1, 256, THREE)):
        weights = Weights.of(np.full((64, channels // groups, *geometry.kernel), weight, np.int8), 1)
        layer = Convolution(Affine(1, 0, "uint8"), weights, None, "int32", geometry, groups)
        # Where inputs are made signed, it is the level 0 that becomes the largest in size.
        check_kernel(layer, [np.repeat(np.uint8([255, 0]), 72 * channels).reshape(1, 12, 12, channels)], cpu)


@every_multiplier
def test_two_weights_of_minus_128_at_any_distance(cpu):
    """Arm without a dot product sums two products in int16, and which two depends on the length of the rows."""
    for inputs, apart in product((12, 24, 32), (1, 2, 3, 4, 8)):
        weights = np.ones((16, inputs, 1, 1), np.int8)
        weights[:, [0, apart]] = -128
        layer = Convolution(Affine(1, 0, "uint8"), Weights.of(weights, 1), None, "int32", POINTWISE)
        check_kernel(layer, [np.zeros((1, 1, 1, inputs), np.uint8)], cpu)


def test_winograd_is_chosen_only_within_its_bound():
    def label(weight):
        weights = Weights.of(np.full((64, 128, 3, 3), weight, np.int8), 1)
        layer = Convolution(Affine(1, 0, "uint8"), weights, None, "int32", THREE)
        return check_kernel(layer, [np.full((1, 28, 28, 128), 255, np.uint8)], "portable")

    # 255 * 1152 * weight passes 2^25 between these two.
    assert label(114).startswith("Winograd F(4x4")
    assert label(115).startswith("Winograd F(2x2")


@every_cpu
def test_epilogues_are_fused_and_exact(cpu):
    rng = np.random.default_rng(6)
    shapes = (POINTWISE, 1, 24, 45), (POINTWISE, 1, 250, 7), (THREE, 1, 128, 9), (THREE, 1, 64, 30), (THREE, 72, 72, 33)
    for geometry, groups, channels, side in shapes:
        layer = convolution(rng, 72, channels, geometry, groups, weights="7-bit")
        batch, after = pick(rng, 1, 2), affine(rng)
        x, y = levels(rng, (batch, side, side, 72), layer.input.dtype), (batch, side, side, channels)
        skip, gate = levels(rng, y, "uint8"), levels(rng, (batch, 1, 1, channels), "uint8")
        table = Table(levels(rng, (channels, 256), after.dtype), layer.output.dtype)
        add, mul = Add(affine(rng, dtype="uint8"), after, after), Mul(after, Affine(1 / 255, 0, "uint8"), after)
        source, skipped, gated = (placed(a.shape, a.dtype, memory) for memory, a in enumerate((x, skip, gate)))
        summed = placed(y, layer.output.dtype, 3)
        target = replace(summed, dtype=after.dtype)
        steps = [
            Step(layer, (source,), summed),
            Step(table, (summed,), target),
            Step(add, (skipped, target), target),
            Step(mul, (target, gated), target),
        ]
        expected = mul.reference(add.reference(skip, table.reference(layer.reference(x))), gate)
        for threads in (1, 3):
            actual, program = run_steps(steps, {source: x, skipped: skip, gated: gate}, cpu, threads)
            assert program.kernels[1:] == ["fused"] * 3
            np.testing.assert_array_equal(actual, expected)
