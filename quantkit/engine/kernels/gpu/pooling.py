"""Max and average pools."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from quantkit.engine.kernels.gpu.bytewise import take_channels
from quantkit.engine.kernels.gpu.dispatch import (
    Dispatch,
    Image,
    Shader,
    ceil_div,
    storage_offset,
    stored,
    window_parameters,
)
from quantkit.engine.kernels.gpu.output_stage import RULES, multipliers_and_shifts, rule_number, stage_parameters
from quantkit.engine.ops.output_stage import Requantize
from quantkit.engine.ops.pooling import AveragePool, MaxPool
from quantkit.numerics.affine import Array

_THREADS = 256


def pool(operator: MaxPool | AveragePool, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    (x,), channels = inputs, y.shape[3]
    if channels % 4 == 0:
        return [_pool_words(operator, x, y, channels)]
    padded = ceil_div(channels, 4) * 4
    wide_x, wide_y = Image.new((*x.shape[:3], padded)), Image.new((*y.shape[:3], padded))
    widen = take_channels(x, wide_x, np.arange(padded) % channels)
    return [widen, _pool_words(operator, wide_x, wide_y, channels), take_channels(wide_y, y, np.arange(channels))]


def _pool_words(operator: MaxPool | AveragePool, x: Image, y: Image, channels: int) -> Dispatch:
    stage, offset, constants = None, 0, np.zeros(4, np.int32)
    thresholds, searched = [constants], {"search_from": y.shape[3], "last_from": y.shape[3], "last_rows": 0}
    if isinstance(operator, AveragePool):
        bias, stages = operator.averaging(x.shape[1], x.shape[2], channels)
        offset, rows = storage_offset(operator.input.dtype), bias * 0
        stage = next((own for own in stages.values() if own.rule in RULES), None)
        if inexact := {covered: _thresholds(own) for covered, own in stages.items() if own is not stage}:
            (first, *_), (*_, last) = inexact, inexact
            thresholds, rows = [table for table, _ in inexact.values()], inexact[last][1]
            searched = {"search_from": first.start // 4, "last_from": last.start // 4}
            searched["last_rows"] = sum(map(len, thresholds[:-1]))
        terms = multipliers_and_shifts(stage) if stage else (rows, rows)
        constants = np.concatenate([bias, *terms, rows], axis=-1).astype(np.int32)
    taps = prod(operator.window.kernel)
    shares = 64 if taps > 1024 else 8 if taps > 32 else 1
    shader = Shader.of(
        "requantize", "pool", SHARES=shares, IS_MAX=isinstance(operator, MaxPool), RULE=rule_number(stage)
    )
    parameters = window_parameters(operator.window, x, y) | stage_parameters(stage)
    parameters |= {"words": y.shape[3] // 4, "storage_offset": offset} | searched
    workgroups = ceil_div(prod(y.shape) // 4 * shares, _THREADS)
    return Dispatch("pool", shader, workgroups, parameters, (x.slot,), y.slot, constants, np.concatenate(thresholds))


def _thresholds(stage: Requantize) -> tuple[Array, Array]:
    """For each distinct scale, the least sum that gives each level or a higher one; and each position's row of those.

    A GPU may divide inexactly and fuse what it likes, so the shader searches these.
    """
    shape = stage.shift.shape
    _, firsts, rows = np.unique(stage.scale, return_index=True, return_inverse=True)
    stage = replace(stage, multiplier=stage.multiplier.flat[firsts][:, None], shift=stage.shift.flat[firsts][:, None])
    below = np.full((len(firsts), 256), -(2**31))
    for bit in reversed(range(32)):
        below += (stored(stage.apply(below + 2**bit)) < np.arange(256)) * 2**bit
    return np.minimum(below + 1, 2**31 - 1).astype(np.int32), rows.reshape(shape)
