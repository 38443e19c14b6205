"""What a .tflite file holds, as plain objects. Operators and their options have the names of LiteRT's schema."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from quantkit.numerics.affine import Affine, Array, LevelType

Order = tuple[int, ...]
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SAME, VALID = 0, 1
_LEVEL_TYPES = ("int8", "uint8", "int16")
# The bounds of each fused activation, in the order of the schema's ActivationFunctionType.
FUSED_BOUNDS = ((-np.inf, np.inf), (0.0, np.inf), (-1.0, 1.0), (0.0, 6.0))
# Inputs that only restate the output's shape, which the file holds anyway.
_SHAPE_INPUTS = {"RESHAPE": 1, "RESIZE_BILINEAR": 1, "RESIZE_NEAREST_NEIGHBOR": 1, "TRANSPOSE_CONV": 0}


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each index of `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0

    @classmethod
    def of(cls, affine: Affine) -> "Quantization":
        return cls(np.array([affine.scale], np.float32), np.array([affine.zero_point], np.int64))


@dataclass(eq=False)
class Tensor:
    """A constant if it has `data`. One from a file has its `number` there, and the axes that it leaves `free`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    data: Array | None = None
    number: int = -1
    free: tuple[int, ...] = ()

    @property
    def affine(self) -> Affine | None:
        """The map of a tensor of 8 or 16 bits that has one scale."""
        if self.quantization is None or self.quantization.scale.size != 1 or self.dtype not in _LEVEL_TYPES:
            return None
        return Affine(self.quantization.scale.item(), self.quantization.zero_point.item(), cast(LevelType, self.dtype))


@dataclass(eq=False)
class Operator:
    """An input that is left out is None."""

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Network:
    """Operators in running order. `inputs` and `outputs` go by the names of the file's signature."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    operators: list[Operator]
    metadata: dict[str, str] = field(default_factory=dict)


def needed(operators: list[Operator], outputs: Iterable[Tensor]) -> list[Operator]:
    """Those that the outputs' values depend on. The arithmetic on shapes of a file with a free batch is not."""
    wanted, kept = set(outputs), []
    for operator in reversed(operators):
        if not wanted.isdisjoint(operator.outputs):
            kept.append(operator)
            wanted.update(t for at, t in enumerate(operator.inputs) if t and at != _SHAPE_INPUTS.get(operator.kind))
    return kept[::-1]


def inverse(order: Order) -> Order:
    """The order of axes that undoes this one."""
    return tuple(order.index(axis) for axis in range(len(order)))


def same_pads(size: int, extent: int, stride: int) -> tuple[int, int]:
    """What SAME padding puts before and after an axis, for a window that spans `extent` positions."""
    total = max((-(-size // stride) - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2
