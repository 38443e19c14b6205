from dataclasses import replace

import numpy as np
import pytest

from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from tests.engine.kernels.harness import check_kernel, convolution, every_multiplier, levels, numbers, pick, window


def blocks(rng, shape, share):
    """A mask of blocks of 16 outputs by 4 inputs."""
    kept = rng.random((-(-shape[0] // 16), -(-shape[1] // 4), *shape[2:])) < share
    return kept.repeat(16, 0).repeat(4, 1)[: shape[0], : shape[1]]


def pruned(rng, layer, mask):
    """The layer with new weights, which are at their zero point outside the mask."""
    scale, kind = layer.weights.scale, pick(rng, "7-bit", "8-bit", "asymmetric")
    if kind == "asymmetric":
        zero_point = rng.integers(100, 156, len(mask))
        stored = np.where(mask, levels(rng, mask.shape, "uint8"), zero_point.reshape(-1, 1, 1, 1)).astype(np.uint8)
        return replace(layer, weights=Weights.of(stored, scale, zero_point))
    return replace(layer, weights=Weights.of((levels(rng, mask.shape, "int8") >> (kind == "7-bit")) * mask, scale))


def label(rng, layer, cpu, size):
    x = levels(rng, (pick(rng, 1, 2), *size, layer.input_channels), layer.input.dtype)
    return check_kernel(layer, [x], cpu, threads=pick(rng, 1, 3))


@every_multiplier
def test_pruned_layers_of_any_geometry(cpu):
    rng = np.random.default_rng(0)
    for _ in range(10):
        groups, geometry = pick(rng, 1, 1, 2), pick(rng, Window((1, 1)), window(rng, largest=2))
        outputs = pick(rng, 64, 77, 128) if groups == 1 else 128
        layer = convolution(rng, groups * int(rng.integers(40, 90)), outputs, geometry, groups, rounding="onnx")
        layer = pruned(rng, layer, blocks(rng, layer.weights.shape, pick(rng, 0, 0.03, 0.1)))
        assert label(rng, layer, cpu, numbers(rng, 8, 14, 2)).startswith("sparse")


@pytest.mark.parametrize("output", [None, "float32", "int32"])
def test_a_pruned_3x3_layer_passes_winograd_over_and_a_single_row_works(output):
    rng = np.random.default_rng(1)
    layer = convolution(rng, 64, 64, Window((3, 3)), output=output)
    layer = pruned(rng, layer, blocks(rng, layer.weights.shape, 0.1))
    assert label(rng, layer, None, (30, 30)).startswith("sparse") and label(rng, layer, None, (3, 3))


@every_multiplier
def test_1x1_layers_pruned_one_weight_at_a_time(cpu):
    rng = np.random.default_rng(3)
    for size, inputs, outputs in (((7, 9), 500, 200), ((23, 25), 250, 61), ((8, 8), 1030, 128)):
        layer = convolution(rng, inputs, outputs, Window((1, 1)), weights="7-bit", activation=Clamp())
        # Some outputs have no weight left, and no block is empty.
        mask = rng.random(layer.weights.shape) < rng.uniform(-0.01, 0.12, (outputs, 1, 1, 1))
        weights = Weights.of(layer.weights.centred().astype(np.int8) * mask, layer.weights.scale * 4)
        chosen = label(rng, replace(layer, weights=weights), cpu, size)
        assert ("of the weights" in chosen) == cpu.startswith("avx")


def test_weights_that_would_gain_nothing_run_dense():
    rng = np.random.default_rng(2)
    layer = convolution(rng, 256, 64, Window((1, 1)))
    for mask in (blocks(rng, layer.weights.shape, 0.7), rng.random(layer.weights.shape) < 0.4):
        assert label(rng, pruned(rng, layer, mask), None, (4, 4)).startswith("1x1 GEMM")
