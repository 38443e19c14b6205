"""The affine map between real values and integer levels: real = scale * (level - zero_point)."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LevelType = Literal["uint8", "int8", "uint16", "int16"]
_SCALE_OF_ZEROS = 2.0**-12


@cache
def level_range(dtype: LevelType) -> tuple[int, int]:
    """The lowest and highest level of a type."""
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def steps_of(dtype: LevelType) -> int:
    """The number of steps from the lowest level to the highest: 255 for 8 bits."""
    first, last = level_range(dtype)
    return last - first


@dataclass(frozen=True)
class Affine:
    """One scale and zero point for a whole tensor."""

    scale: float
    zero_point: int
    dtype: LevelType

    def __post_init__(self) -> None:
        # Numpy's scalars would wrap around when a uint8 zero point is negated.
        object.__setattr__(self, "scale", float(self.scale))
        object.__setattr__(self, "zero_point", operator.index(self.zero_point))
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)

    @classmethod
    def covering(cls, low: float, high: float, dtype: LevelType, symmetric: bool = False) -> "Affine":
        """The finest map that holds [low, high] and represents zero exactly. No runtime gives int16 a zero point."""
        low, high, symmetric = min(float(low), 0.0), max(float(high), 0.0), symmetric or dtype == "int16"
        first, steps = level_range(dtype)[0], steps_of(dtype)
        scale = max(-low, high) / (steps // 2) if symmetric else (high - low) / steps
        # An all-zero tensor is exact under any scale, but its readers count their bias in steps of that scale.
        scale = float(np.float32(scale)) if scale > 1e-20 else _SCALE_OF_ZEROS
        return cls(scale, first + (steps // 2 + 1 if symmetric else round(-low / scale)), dtype)

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and highest level."""
        return level_range(self.dtype)

    @property
    def steps(self) -> int:
        """The number of steps from the lowest level to the highest."""
        return steps_of(self.dtype)

    @property
    def bits(self) -> int:
        """The width of a level."""
        return self.steps.bit_length()

    @property
    def bounds(self) -> tuple[float, float]:
        """The real values of the lowest and highest level."""
        first, last = self.levels
        return self.scale * (first - self.zero_point), self.scale * (last - self.zero_point)

    def quantize(self, real: Array) -> Array:
        """ONNX QuantizeLinear: divide in float32, round halves to even, saturate."""
        level = np.rint(np.asarray(real, np.float32) / np.float32(self.scale)) + self.zero_point
        return np.asarray(np.clip(level, *self.levels), self.dtype)

    def dequantize(self, level: Array) -> Array:
        """ONNX DequantizeLinear."""
        return np.asarray((np.asarray(level, np.float32) - self.zero_point) * np.float32(self.scale))
