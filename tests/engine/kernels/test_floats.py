import numpy as np

from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.floats import FloatBinary, FloatConvolution, FloatMean, FloatUnary
from quantkit.engine.ops.window import Window
from tests.engine.kernels.harness import check_kernel, clamp, every_cpu, numbers, pick, placed, run_steps, window


def reals(rng, *shape):
    return rng.normal(0, 2, shape).astype(np.float32)


@every_cpu
def test_convolution(cpu):
    rng = np.random.default_rng(0)
    for _ in range(20):
        groups, depth, outputs = pick(rng, (1, 7, 61), (1, 3, 16), (3, 2, 15), (61, 1, 61), (5, 1, 5))
        own = pick(rng, Window((1, 1)), window(rng), window(rng))
        layer = FloatConvolution(reals(rng, outputs, depth, *own.kernel), reals(rng, outputs), own, groups)
        x = reals(rng, pick(rng, 1, 2), *numbers(rng, 10, 24, 2), groups * depth)
        check_kernel(layer, [x], cpu, pick(rng, 1, 3))


@every_cpu
def test_elementwise_and_mean(cpu):
    rng = np.random.default_rng(1)
    for _ in range(15):
        x, threads = reals(rng, pick(rng, 1, 3), *numbers(rng, 1, 40, 3)), pick(rng, 1, 3)
        check_kernel(FloatMean(), [x], cpu, threads)
        x.flat[:3] = np.nan, 1e6, -1e6
        gain, offset = (tuple(reals(rng, pick(rng, 1, x.shape[3]))) for _ in range(2))
        check_kernel(FloatUnary(gain, offset, clamp(rng), *map(bool, numbers(rng, 0, 1, 2))), [x], cpu, threads)
        second = reals(rng, *pick(rng, x.shape, (len(x), 1, 1, x.shape[3])))
        check_kernel(FloatBinary(pick(rng, False, True)), [x, second], cpu, threads)


def test_a_unary_op_is_fused_into_its_convolution():
    rng = np.random.default_rng(2)
    layer = FloatConvolution(reals(rng, 250, 64, 1, 1), reals(rng, 250), Window((1, 1)))
    unary, x = FloatUnary(tuple(reals(rng, 250)), (0.5,), Clamp(0, 1), gated=True), reals(rng, 2, 3, 3, 64)
    source, target = placed(x.shape, x.dtype, 0), placed((2, 3, 3, 250), x.dtype, 1)
    actual, program = run_steps(
        [Step(layer, (source,), target), Step(unary, (target,), target)], {source: x}, threads=2
    )
    assert program.kernels[1] == "fused"
    np.testing.assert_array_equal(actual, unary.reference(layer.reference(x)))
