"""An output stage in the form that kernels run: the cheapest that provably gives the same levels."""

from dataclasses import dataclass

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.finish import Form
from quantkit.engine.kernels.code.vectors import ROUNDER
from quantkit.engine.kernels.plans.calls import Span, terms
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.output_stage import OutputStage, Requantize, ToFloat
from quantkit.numerics.affine import Array
from quantkit.numerics.rounding import round_once, round_twice

_MOST_CHANNELS_TO_TRY = 64


@dataclass(frozen=True, eq=False)
class Finish:
    """`parameters` are the int32 or float32 arrays, by channel, that the form reads."""

    form: Form
    parameters: tuple[Array, ...]
    bounds: Span


def stored(level: int, dtype: str) -> int:
    """A level as kernels hold it, from 0 to 255."""
    return int(level) + 128 * (dtype == "int8")


def finish_of(stage: OutputStage) -> Finish:
    """The stage as it is defined."""
    if isinstance(stage, ToFloat):
        return Finish("float32", (stage.scale, stage.bias), terms(0, stage.low, stage.high))
    if not isinstance(stage, Requantize):
        return Finish("int32", (), terms(0, 0, 0))
    bounds = terms(*(stored(level, stage.dtype) for level in (stage.zero_point, stage.low, stage.high)))
    if stage.rule == "float":
        return Finish("float", (stage.scale,), bounds)
    # A shift of 32 bits or more, either way, leaves nothing; vector shifts are not defined that far.
    multiplier = np.where(np.abs(stage.shift) > 31, 0, stage.multiplier)
    left, right = np.clip(-stage.shift, 0, 31), np.clip(stage.shift, 0, 31)
    half = np.left_shift(1, right, dtype=np.int64) >> 1
    return Finish(stage.rule, tuple(x.astype(np.int32) for x in (multiplier, left, right, half)), bounds)


def fastest_finish(layer: Convolution, cpu: Cpu) -> Finish:
    """A layer's stage, by fused multiply-adds in float32 if they round every possible accumulator as ACL does."""
    stage, plain = layer.output_stage, finish_of(layer.output_stage)
    if not isinstance(stage, Requantize) or stage.rule == "float" or not cpu.has_fma or stage.shift.min() < 1:
        return plain
    if stage.rule == "single":
        shortcut = Finish("single by fma", (stage.scale,), plain.bounds)
    else:
        # The slightest excess over the power of two sends halves away from zero.
        factors = stage.multiplier / 2**31, np.ldexp(1 + 2**-23, -stage.shift)
        shortcut = Finish("double by fma", tuple(x.astype(np.float32) for x in factors), plain.bounds)
    return shortcut if _agrees(stage, shortcut, *layer.accumulator_range) else plain


def _agrees(stage: Requantize, shortcut: Finish, least: Array, greatest: Array) -> bool:
    """docs/arithmetic.md proves most channels; the rest are tried on both sides of every step of the output."""
    if (np.maximum(-least, greatest) * stage.scale).max() >= 2**21:
        return False
    odd_part = stage.multiplier // np.maximum(stage.multiplier & -stage.multiplier, 1)
    if stage.rule == "single":
        proven = (odd_part > 2**9) & (stage.shift <= 14)
    else:
        proven = (odd_part > np.exp2(stage.shift.clip(0, 32) + 10.0)) & (stage.shift <= 12)
    doubtful = np.flatnonzero(~proven & (stage.multiplier > 0))
    if not 0 < len(doubtful) <= _MOST_CHANNELS_TO_TRY:
        return len(doubtful) == 0
    steps = np.floor((np.arange(-256, 257)[:, None] - 0.5) / stage.scale[doubtful].astype(np.float64))
    sums = np.clip(steps + np.arange(-2, 4)[:, None, None], least[doubtful], greatest[doubtful]).astype(np.int64)
    rule = round_once if stage.rule == "single" else round_twice
    exact = rule(sums, stage.multiplier[doubtful], stage.shift[doubtful])
    # float64 holds the product of two float32 values exactly, as the fused instruction does.
    real, factors = sums.astype(np.float32).astype(np.float64), [x[doubtful] for x in shortcut.parameters]
    if stage.rule == "double":
        real = ((real * factors[0] + ROUNDER).astype(np.float32) - np.float32(ROUNDER)).astype(np.float64)
    return np.array_equal(exact.clip(-255, 255), np.rint(real * factors[-1]).clip(-255, 255))
