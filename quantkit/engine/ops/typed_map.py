"""Comparisons, selection, casts and integer arithmetic: the elementwise work that float32 cannot do exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.engine.ops.operator import Shape, image_shape, require, with_constants
from quantkit.numerics.affine import Array

TYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32")


def _remainder(a: Array, b: Array) -> Array:
    return np.asarray(np.fmod(a, np.where(b == -1, 1, b)))


def _whole(x: Array) -> Array:
    """Towards zero. A NaN gives 0, and what int64 cannot hold gives its nearest end."""
    return np.where(x >= 2.0**63, np.iinfo(np.int64).max, np.nan_to_num(x).clip(min=-(2.0**63)).astype(np.int64))


# By ONNX's names. Integers are computed in 64 bits, and wrap. A quotient or remainder by zero is zero.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.bitwise_and,
    "Cast": np.asarray,
    "Div": lambda a, b: (a - _remainder(a, b)) // b,
    "Equal": np.equal,
    "FMod": _remainder,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.bitwise_or,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.bitwise_xor,
}


@dataclass(frozen=True, eq=False)
class TypedMap:
    """One operation on operands that broadcast. An operand is a constant with four axes, or None for the next input."""

    operation: str
    constants: tuple[Array | None, ...]
    types: tuple[str, ...]

    def __post_init__(self) -> None:
        require(self.operation in OPERATIONS and set(self.types) <= set(TYPES), f"There is no {self}.")

    def output_shape(self, *shapes: Shape) -> Shape:
        given = (own.shape for own in self.constants if own is not None)
        return np.broadcast_shapes(*map(image_shape, (*shapes, *given)))

    def reference(self, *inputs: Array) -> Array:
        operands = (x if x.dtype == np.float32 else x.astype(np.int64) for x in with_constants(self.constants, inputs))
        with np.errstate(all="ignore"):
            result: Array = OPERATIONS[self.operation](*operands)
            truncates = result.dtype == np.float32 and "int" in self.types[-1]
            return (_whole(result) if truncates else result).astype(self.types[-1])
