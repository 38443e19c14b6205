from dataclasses import replace

import numpy as np
import pytest

from quantkit.engine.kernels.code.cpus import CPUS
from quantkit.engine.kernels.plans.fitted_output import fits
from quantkit.engine.kernels.plans.output import finishes
from quantkit.engine.ops.activation import Clamp
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.weights import Weights
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Affine
from quantkit.numerics.rounding import fma
from tests.engine.kernels.harness import check_kernel, every_cpu, every_multiplier


def counting_layer(multipliers, rounding, bias=0):
    """Its accumulator is bias + x0 + 64 * x1 - 8256, so that two inputs count through every value near the bias."""
    weights = Weights.of(np.tile(np.array([1, 64], np.int8).reshape(2, 1, 1), (len(multipliers), 1, 1, 1)), multipliers)
    bias, unit = np.broadcast_to(bias, len(multipliers)).astype(np.int32), Affine(1, 127, "uint8")
    return Convolution(unit, weights, bias, unit, Window((1, 1)), rounding=rounding)


COUNTING = np.stack(np.meshgrid(np.arange(64), np.arange(256)), -1).astype(np.uint8)[None]


@every_cpu
@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
def test_every_accumulator_under_multipliers_that_make_ties(cpu, rounding):
    rng = np.random.default_rng(0)
    for bits in (1, 6, 10, 14, 24):
        fractions = (rng.integers(2 ** (bits - 1), 2**bits, 64) | 1) / 2**bits
        check_kernel(counting_layer(np.ldexp(fractions, -rng.integers(1, 8, 64)), rounding), [COUNTING], cpu)


@every_multiplier
@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
def test_results_on_both_sides_of_int16_saturate(cpu, rounding):
    """The accumulator reaches 8320 past its bias. Each panel of 64 channels has a bias of its own."""
    ends = np.array([32400, 32700, 32900, 65700]).repeat(64)
    for sign in (1, -1):
        bias = sign * (ends / 0.3123 - 8320)
        check_kernel(counting_layer(np.full(len(ends), 0.3123), rounding, bias), [COUNTING[:, ::15]], cpu)


@every_cpu
@pytest.mark.parametrize("rounding", ["acl", "acl-24", "onnx"])
def test_multipliers_and_biases_of_any_size(cpu, rounding):
    rng = np.random.default_rng(1)
    multipliers = np.sort(np.append(np.exp2(rng.uniform(-40, 36, 255)), 0))
    # These biases put a step of the output within the accumulator's reach.
    bias = ((rng.integers(-100, 100, 256) + 0.5) / multipliers.clip(1e-30)).clip(-(2**31) + 9000, 2**31 - 9000)
    check_kernel(counting_layer(multipliers, rounding, bias), [COUNTING[:, 120:136]], cpu)


@pytest.mark.parametrize("rounding", ["acl", "acl-24"])
def test_the_float_form_is_refused_only_where_it_would_be_wrong(rounding):
    layer = counting_layer([0.0123, 0.25, 0.7], rounding)
    *_, (shortcut, exact), _ = finishes(layer, CPUS[0])
    assert shortcut.form.endswith("by fma")
    assert exact.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("rounding", "activation", "fmas"), [("acl", Clamp(), 1), ("acl-24", Clamp(0), 1), ("acl-24", Clamp(), 2)]
)
def test_arms_fitted_stage_takes_most_channels_and_moves_no_step(rounding, activation, fmas):
    multipliers = np.exp2(np.random.default_rng(2).uniform(-9, -3, 32))
    stage = replace(counting_layer(multipliers, rounding), activation=activation).output_stage
    sums = np.arange(-70_000, 70_000)[:, None].repeat(32, 1)
    fit = fits(stage, stage.zero_point, sums[0], sums[-1])[fmas - 1]
    real = (sums + fit.offset).astype(np.int32).view(np.float32)
    for factor, addend in zip(fit.parameters[::2], fit.parameters[1::2], strict=True):
        real = fma(real, factor, addend)
    levels = real.view(np.int32).astype(np.int16).clip(stage.low, stage.high)
    assert fit.exact.sum() >= 30
    np.testing.assert_array_equal(levels[:, fit.exact], stage.apply(sums)[:, fit.exact])
