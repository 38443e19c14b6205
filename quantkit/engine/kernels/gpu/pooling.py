"""Max and average pools."""

from collections.abc import Sequence
from math import prod

import numpy as np

from quantkit.engine.kernels.gpu.bytewise import take_channels
from quantkit.engine.kernels.gpu.dispatch import Dispatch, Image, Shader, ceil_div, storage_offset, window_parameters
from quantkit.engine.kernels.gpu.output_stage import multipliers_and_shifts, rule_number, stage_parameters
from quantkit.engine.ops.pooling import AveragePool, MaxPool

_THREADS = 256


def pool(operator: MaxPool | AveragePool, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    (x,), channels = inputs, y.shape[3]
    if channels % 4 == 0:
        return [_pool_words(operator, x, y)]
    padded = ceil_div(channels, 4) * 4
    wide_x, wide_y = Image.new((*x.shape[:3], padded)), Image.new((*y.shape[:3], padded))
    widen = take_channels(x, wide_x, np.arange(padded) % channels)
    return [widen, _pool_words(operator, wide_x, wide_y), take_channels(wide_y, y, np.arange(channels))]


def _pool_words(operator: MaxPool | AveragePool, x: Image, y: Image) -> Dispatch:
    stage, offset, constants = None, 0, np.zeros(4, np.int32)
    if isinstance(operator, AveragePool):
        bias, stage = operator.averaging(*x.shape[1:3])
        offset = storage_offset(operator.input.dtype)
        constants = np.concatenate([bias, *multipliers_and_shifts(stage), bias * 0], axis=-1).astype(np.int32)
    taps = prod(operator.window.kernel)
    shares = 64 if taps > 1024 else 8 if taps > 32 else 1
    shader = Shader.of("requantize", "pool", SHARES=shares, IS_MAX=stage is None, RULE=rule_number(stage))
    parameters = window_parameters(operator.window, x, y) | stage_parameters(stage)
    parameters |= {"words": y.shape[3] // 4, "storage_offset": offset}
    workgroups = ceil_div(prod(y.shape) // 4 * shares, _THREADS)
    return Dispatch("pool", shader, workgroups, parameters, (x.slot,), y.slot, constants)
