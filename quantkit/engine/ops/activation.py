"""The activations that merge into an output stage's clamp."""

from dataclasses import dataclass
from math import inf

import numpy as np

from quantkit.engine.ops.operator import require
from quantkit.numerics.affine import Affine
from quantkit.numerics.rounding import Rounding, round_half_away


@dataclass(frozen=True)
class Clamp:
    """Real bounds: Clamp(0) is ReLU, Clamp(0, 6) bounded ReLU and Clamp(-1, 1) lower-upper bounded ReLU."""

    low: float = -inf
    high: float = inf

    def __post_init__(self) -> None:
        require(self.low <= self.high, f"An activation's lower bound {self.low} is above its upper bound {self.high}.")

    def holds(self, other: "Clamp") -> bool:
        """Whether this changes nothing behind the other."""
        return self.low <= other.low and other.high <= self.high

    def levels(self, output: Affine, rounding: Rounding) -> tuple[int, int]:
        """The bounds as levels of the output. ACL rounds their halves away from zero, and ONNX to even."""
        with np.errstate(over="ignore"):
            steps = np.array([self.low, self.high], np.float32) / np.float32(output.scale)
        rounded = np.rint(steps) if rounding == "onnx" else round_half_away(steps)
        low, high = np.clip(rounded + output.zero_point, *output.levels)
        return int(low), int(high)


NO_CLAMP = Clamp()
