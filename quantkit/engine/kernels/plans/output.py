"""An output stage in the form that kernels run: the cheapest that provably gives the same levels."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.finish import Form
from quantkit.engine.kernels.plans.fitted_output import fits
from quantkit.engine.kernels.plans.sharing import once
from quantkit.engine.kernels.plans.spans import Span, terms
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.output_stage import OutputStage, Requantize, ToFloat
from quantkit.numerics.affine import Array
from quantkit.numerics.rounding import ROUNDER, round_once, round_twice

_MOST_CHANNELS_TO_TRY = 32


@dataclass(frozen=True, eq=False)
class Finish:
    """`parameters` are the int32 or float32 arrays, by channel, that the form reads. It wants `offset` in the bias."""

    form: Form
    parameters: tuple[Array, ...]
    bounds: Span
    offset: Array | int = 0

    def columns(self, bias: Array) -> list[Array]:
        """The bias, then the parameters, as int32. They repeat if the bias has several pixels' channels."""
        parameters = (np.resize(values.view(np.int32), len(bias)) for values in self.parameters)
        return [bias.view(np.int32) + np.resize(self.offset, len(bias)).astype(np.int32), *parameters]


UNFINISHED = Finish("int32", (), terms(0, 0, 0))


def stored(level: int, dtype: str) -> int:
    """A level as kernels hold it, from 0 to 255."""
    return int(level) + 128 * (dtype == "int8")


def finish_of(stage: OutputStage) -> Finish:
    """The stage as it is defined."""
    if isinstance(stage, ToFloat):
        form: Form = "float32, clamped" if np.isfinite([stage.low, stage.high]).any() else "float32"
        return Finish(form, (stage.scale, stage.bias), terms(0, stage.low, stage.high))
    if not isinstance(stage, Requantize):
        return UNFINISHED
    bounds = terms(*(stored(level, stage.dtype) for level in (stage.zero_point, stage.low, stage.high)))
    if stage.rule in ("float", "quotient"):
        return Finish(stage.rule, (stage.scale,), bounds)
    if stage.rule in ("line", "line by fma"):
        return Finish(stage.rule, (stage.scale, np.full_like(stage.scale, stage.offset)), bounds)
    # A shift of 32 bits or more, either way, leaves nothing; vector shifts are not defined that far.
    multiplier = np.where(np.abs(stage.shift) > 31, 0, stage.multiplier)
    left, right = np.clip(-stage.shift, 0, 31), np.clip(stage.shift, 0, 31)
    half = np.left_shift(1, right, dtype=np.int64) >> 1
    return Finish(stage.rule, tuple(x.astype(np.int32) for x in (multiplier, left, right, half)), bounds)


def finishes(layer: Convolution, cpu: Cpu) -> list[tuple[Finish, Array]]:
    """The forms of a layer's stage, fastest first, each with a mask of the channels that it is exact for.

    Fused multiply-adds in float32 take half the instructions of ACL's fixed point, and mostly round alike.
    """
    stage, plain = layer.output_stage, finish_of(layer.output_stage)
    always = plain, np.ones(layer.output_channels, bool)
    if not isinstance(stage, Requantize) or stage.rule == "float" or not cpu.has_fma:
        return [always]
    if cpu.family == "arm":
        return [*once(_fitted, layer), always]
    if stage.rule == "single":
        shortcut = Finish("single by fma", (stage.scale,), plain.bounds)
    else:
        # The slightest excess over the power of two sends halves away from zero.
        factors = stage.multiplier / 2**31, np.ldexp(1 + 2**-23, -stage.shift.clip(0))
        shortcut = Finish("double by fma", tuple(x.astype(np.float32) for x in factors), plain.bounds)
    agreeing = _agreeing(stage, shortcut, *layer.accumulator_range)
    forms = [(shortcut, agreeing), always]
    # AVX-512 takes the low halves of two vectors in one instruction, and packing those is all the clamp there is.
    if cpu.has_masks and stage.high - stage.low == 255:
        least, greatest = layer.accumulator_range
        fits = np.maximum(-least, greatest) * stage.scale < 2**15 - 257
        # The zero point joins the sum before it is rounded, and an odd one would send a half the other way.
        no_halves = (_odd_part(stage) > 2**9) | (stage.rule == "double")
        rounds_alike = no_halves | (stored(stage.zero_point, stage.dtype) % 2 == 0)
        form: Form = "single in int16" if stage.rule == "single" else "double in int16"
        forms.insert(0, (replace(shortcut, form=form), agreeing & fits & rounds_alike))
    return forms


def _fitted(layer: Convolution) -> list[tuple[Finish, Array]]:
    stage = layer.output_stage
    assert isinstance(stage, Requantize)
    forms: tuple[Form, Form] = "one fma", "two fmas"
    if stage.high - stage.low < 255:
        forms = "one fma, clamped", "two fmas, clamped"
    found, bounds = (
        fits(stage, stored(stage.zero_point, stage.dtype), *layer.accumulator_range),
        finish_of(stage).bounds,
    )
    return [
        (Finish(form, fit.parameters, bounds, fit.offset), fit.exact) for form, fit in zip(forms, found, strict=False)
    ]


def _odd_part(stage: Requantize) -> Array:
    return np.asarray(stage.multiplier // np.maximum(stage.multiplier & -stage.multiplier, 1))


def _agreeing(stage: Requantize, shortcut: Finish, least: Array, greatest: Array) -> Array:
    """docs/arithmetic.md proves most channels by their multiplier alone; a few more are worth trying."""
    possible = (stage.shift >= 1) & (np.maximum(-least, greatest) * stage.scale < 2**21) & (stage.multiplier > 0)
    odd_part = _odd_part(stage)
    if stage.rule == "single":
        agreeing = possible & (odd_part > 2**9) & (stage.shift <= 14)
    else:
        agreeing = possible & (odd_part > np.exp2(stage.shift + 10.0)) & (stage.shift <= 12)
    doubtful = np.flatnonzero(possible & ~agreeing)[:_MOST_CHANNELS_TO_TRY]
    if len(doubtful):
        agreeing[doubtful] = _tried(stage, shortcut, doubtful, least[doubtful], greatest[doubtful])
    return np.asarray(agreeing)


def _tried(stage: Requantize, shortcut: Finish, channels: Array, least: Array, greatest: Array) -> Array:
    """Both forms rise with the accumulator, so they are equal if they are on both sides of every step."""
    steps = np.floor((np.arange(-256, 257)[:, None] - 0.5) / stage.scale[channels].astype(np.float64))
    sums = np.clip(steps + np.arange(-2, 4)[:, None, None], least, greatest).astype(np.int64)
    rule = round_once if stage.rule == "single" else round_twice
    exact = rule(sums, stage.multiplier[channels], stage.shift[channels])
    # float64 holds the product of two float32 values exactly, as the fused instruction does.
    real, factors = sums.astype(np.float32).astype(np.float64), [x[channels] for x in shortcut.parameters]
    if stage.rule == "double":
        real = ((real * factors[0] + ROUNDER).astype(np.float32) - np.float32(ROUNDER)).astype(np.float64)
    return np.asarray((exact.clip(-255, 255) == np.rint(real * factors[-1]).clip(-255, 255)).all((0, 1)))
