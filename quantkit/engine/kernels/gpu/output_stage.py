"""An output stage as the shaders take it."""

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import storage_offset
from quantkit.engine.ops.output_stage import OutputStage, Requantize
from quantkit.numerics.affine import Array

RULES = ("single", "double", "float", "keep sums")


def rule_number(stage: OutputStage | None) -> int:
    """A float32 output leaves the device as int32 sums, which the host scales exactly as the CPU kernels do."""
    return RULES.index(stage.rule if isinstance(stage, Requantize) else "keep sums")


def stage_parameters(stage: OutputStage | None) -> dict[str, int]:
    if not isinstance(stage, Requantize):
        return {"low": 0, "high": 0, "output_zero": 0}
    offset = storage_offset(stage.dtype)
    return {"low": stage.low + offset, "high": stage.high + offset, "output_zero": stage.zero_point + offset}


def multipliers_and_shifts(stage: OutputStage) -> tuple[Array, Array]:
    if not isinstance(stage, Requantize):
        return np.zeros(1, np.int32), np.zeros(1, np.int32)
    if stage.rule == "float":
        return stage.scale.view(np.int32), stage.shift
    # A left shift by 32 or more leaves nothing, but WGSL would take it modulo 32.
    return np.where(stage.shift <= -32, 0, stage.multiplier), stage.shift
