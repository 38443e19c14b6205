"""Nodes with random shapes and attributes that are not quantized, against ONNX Runtime."""

import numpy as np
import pytest

from tests.engine.kernels.harness import numbers, pick
from tests.engine.models import check, dyadic, integers, qdq_model, sessions, weights


def transposed_convolution(rng, shape):
    axes, groups = len(shape) - 2, pick(rng, 1, 2, 4)
    kernel, strides, dilations = (list(numbers(rng, low, high, axes)) for low, high in ((3, 4), (1, 3), (1, 2)))
    window = f"strides={strides}, dilations={dilations}, pads={list(numbers(rng, 0, 1, 2 * axes))}"
    extra, outputs = [int(rng.integers(stride)) for stride in strides], pick(rng, 1, 3)
    constants = {"k": dyadic(4, outputs, *kernel), "bias": dyadic(groups * outputs)}
    return f"y = ConvTranspose<{window}, output_padding={extra}, group={groups}>(b, k, bias)", constants


def pool(rng, shape):
    kernel, strides = (list(numbers(rng, low, 3, len(shape) - 2)) for low in (2, 1))
    window = f"kernel_shape={kernel}, strides={strides}, pads={list(numbers(rng, 0, 1, 2 * len(kernel)))}"
    op = pick(rng, "MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
    return f"y = {op}{window}, ceil_mode={pick(rng, 0, 1)}>(b)", {}


def reduction(rng, shape):
    axes = rng.permutation(len(shape))[: rng.integers(1, len(shape))]
    op = pick(rng, "Max", "Min", "Mean", "Sum", "L1", "L2", "SumSquare")
    return f"y = Reduce{op}<keepdims={pick(rng, 0, 1)}>(b, axes)", {"axes": axes}


def norm(rng, shape):
    op = pick(rng, "Softmax", "LogSoftmax", "LpNormalization")
    return f"y = {op}<axis={rng.integers(-2, len(shape))}>(b)", {}


def ranking(rng, shape):
    axis = rng.integers(-1, len(shape))
    nodes = (
        f"v, i = TopK<axis={axis}, largest={pick(rng, 0, 1)}>(b, k)  c = Neg(b)  d = GatherElements<axis={axis}>(c, i)"
    )
    return f"{nodes}  y = Sub(v, d)", {"k": integers(rng.integers(1, shape[axis] + 1))}


def gather_by_best(rng, shape):
    axis = rng.integers(len(shape))
    return f"i = ArgMax<axis={axis}, keepdims={pick(rng, 0, 1)}>(b)  y = Gather<axis={axis}>(b, i)", {}


def selection(rng, shape):
    limits, others = (dyadic(*[pick(rng, 1, size) for size in shape[rng.integers(3) :]]) for _ in range(2))
    return "c = Less(b, limits)  y = Where(c, others, b)", {"limits": limits, "others": others}


def moved_integers(rng, shape):
    order, kind = rng.permutation(len(shape)).tolist(), pick(rng, 5, 6, 7, 9)
    nodes = f"c = Cast<to={kind}>(b)  d = Transpose<perm={order}>(c)  e = Tile(d, counts)  y = Cast<to=1>(e)"
    return nodes, {"counts": rng.integers(1, 3, len(shape))}


def padding(rng, shape):
    return "y = Pad(b, widths)", {"widths": rng.integers(-1, 3, (2, len(shape))).clip([[-1], [0]], 2).ravel()}


KINDS = [transposed_convolution, pool, reduction, norm, ranking, gather_by_best, selection, moved_integers, padding]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_random_nodes(kind):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        shape = 2, 4, *numbers(rng, 3, 7, pick(rng, 1, 2))
        nodes, constants = kind(rng, shape)
        text = f"(float{list(shape)} x) => (y) {{ a = QDQ<4, 128>(x)  b = Conv(a, w)  {nodes} }}"
        model = qdq_model(text, 22, w=weights(4, 4, *[1] * len(shape[2:]), bits=8), **constants)
        assert sessions(check(model, tolerance=1e-4)) == 0, nodes
