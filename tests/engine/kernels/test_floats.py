import numpy as np
import pytest

from quantkit.engine.kernels.code.cpus import CPUS
from quantkit.engine.kernels.plans.floats import float_scheme
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops import functions
from quantkit.engine.ops.floats import FloatBlend, FloatConcat, FloatConvolution, FloatMap, FloatMean
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.movement import Gather
from quantkit.engine.ops.products import FloatMatMul, MatMul
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from tests.engine.kernels.emulator import TESTED_CPUS
from tests.engine.kernels.harness import (
    affine,
    check_kernel,
    every_cpu,
    levels,
    numbers,
    pick,
    placed,
    run_kernel,
    run_steps,
    window,
)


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
@pytest.mark.parametrize(("groups", "depth", "outputs", "side"), [(1, 700, 203, 1), (3, 9, 75, 3), (203, 1, 203, 5)])
def test_a_convolution_keeps_integer_weights_small(cpu, groups, depth, outputs, side):
    rng, window = np.random.default_rng(5), Window((side, side), pads=(side // 2,) * 4)
    by_output, by_input = (rng.uniform(0.01, 0.1, shape).astype(np.float32) for shape in ((outputs, 1), (1, depth)))
    x = reals(rng, 1, 3, 4, groups * depth)

    def share_of_size(dtype, scales, stated=None):
        weights = levels(rng, (outputs, depth, side, side), dtype)
        for scale in scales:
            weights = weights * scale[..., None, None]
        layer = FloatConvolution(weights, reals(rng, outputs), window, groups, stated or scales)
        check_kernel(layer, [x], cpu, 3)
        (product,) = float_scheme(layer, next(own for own in CPUS if own.name == cpu)).products
        return sum(panels.data.size for panels in product.panels) / layer.weights.nbytes

    assert share_of_size("int8", (by_output,)) < 0.5
    assert share_of_size("int8", (by_output, by_input)) < 0.5
    assert share_of_size("int16", (by_input, by_output)) < 0.8
    assert share_of_size("int8", (by_output,), stated=(by_output * 3,)) > 1


@every_cpu
def test_mean_product_concat_and_gather(cpu):
    rng = np.random.default_rng(1)
    for _ in range(12):
        x, threads = reals(rng, pick(rng, 1, 2), 3, *numbers(rng, 1, 70, 2)), pick(rng, 1, 3)
        check_kernel(FloatMean(), [x], cpu, threads)
        right = reals(rng, pick(rng, 1, 2), pick(rng, 1, 3), x.shape[3], pick(rng, 5, 64, 81))
        check_kernel(FloatMatMul(), [x, right], cpu, threads)
        product = MatMul(affine(rng), pick(rng, affine(rng), Affine(0.5, 0, "int8")))
        check_kernel(
            product,
            [levels(rng, x.shape, product.left.dtype), levels(rng, right.shape, product.right.dtype)],
            cpu,
            threads,
        )
        ends = rng.integers(x.shape[2], size=(2, 9))
        check_kernel(FloatBlend(*ends, rng.random(9, np.float32)), [pick(rng, x, x[:1, :1])], cpu, threads)
        rows = x.reshape(-1, 1, 1, x.shape[3])
        check_kernel(FloatConcat((None, reals(rng, len(rows), 3), None)), [rows, rows[..., :2] * 2], cpu, threads)
        places = (
            np.arange(x.size)
            .reshape(x.shape)
            .transpose(pick(rng, (0, 1, 3, 2), (2, 0, 1, 3), (3, 2, 1, 0), (0, 2, 3, 1)))
        )
        gather = places[..., 0].ravel(), places[0, 0, 0]
        for values in (x, x.view(np.uint8)[..., ::4]):
            check_kernel(Gather(values.dtype.name, *gather), [values.copy()], cpu, threads)


# Formulas use none of the instructions that set the other CPUs apart.
every_width = pytest.mark.parametrize("cpu", list({(x.family, x.width): x.name for x in TESTED_CPUS}.values()))
X, Y = Formula.input(0), Formula.input(1)


@every_width
def test_formulas_with_any_broadcast(cpu):
    rng = np.random.default_rng(3)
    for _ in range(20):
        shape = pick(rng, 1, 2), *numbers(rng, 1, 6, 2), pick(rng, 1, 3, 16, 40, 64, 197)
        x, y, constant = reals(rng, *shape), *(reals(rng, *(pick(rng, 1, size) for size in shape)) for _ in range(2))
        x.flat[:3] = (np.nan, 1e6, -1e6)[: x.size]
        formula = functions.gelu(X) * Formula.constant(constant) + Y
        check_kernel(FloatMap(formula, ("float32",) * 3), [x, y], cpu, pick(rng, 1, 3))


@every_width
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_rows_that_are_reduced_between_quantizers(cpu, dtype):
    rng, own = np.random.default_rng(4), Affine(0.02, 3, dtype)
    for columns in (1, 5, 16, 40, 197):
        real, x = functions.dequantized(X, own), levels(rng, (2, 1, 7, columns), dtype)
        rows = functions.standardized(real, columns, 1e-5) + functions.softmax(real)
        check_kernel(FloatMap(functions.quantized(rows, own, False), (dtype, dtype)), [x], cpu, 2)
        check_kernel(FloatMap(apply("least", real), (dtype, "float32")), [x], cpu, 2)


@every_width
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("uint8", 77), ("int8", -128), ("int8", 127)])
def test_levels_saturate_and_round_halves_to_even(cpu, dtype, zero_point):
    own, halves = Affine(1.0, zero_point, dtype), np.arange(-300, 300, 0.5)
    x = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23, -(2**24), *halves], np.float32).reshape(1, 1, 1, -1)
    actual, _ = run_kernel(FloatMap(functions.quantized(X, own, False), ("float32", dtype)), [x], cpu)
    np.testing.assert_array_equal(actual, own.quantize(np.where(np.isnan(x), -np.inf, x)), strict=True)


@pytest.mark.parametrize("channels", [1, 250])
def test_a_formula_is_fused_into_its_convolution(channels):
    rng = np.random.default_rng(2)
    layer = FloatConvolution(reals(rng, channels, 64, 1, 1), reals(rng, channels), Window((1, 1)))
    gate = FloatMap(X * functions.sigmoid(X * Formula.constant(reals(rng, channels))), ("float32", "float32"))
    x = reals(rng, 2, 3, 3, 64)
    source, target = placed(x.shape, x.dtype, 0), placed((2, 3, 3, channels), x.dtype, 1)
    steps = [Step(layer, (source,), target), Step(gate, (target,), target)]
    actual, program = run_steps(steps, {source: x}, threads=2)
    assert program.kernels[1] == "fused"
    np.testing.assert_array_equal(actual, gate.reference(layer.reference(x)))
