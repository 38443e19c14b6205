"""What every operator offers, and the checks that they share."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantkit.errors import ModelError
from quantkit.numerics.affine import Affine, Array

Shape = tuple[int, ...]
T = TypeVar("T")


class Operator(Protocol):
    """An immutable value that fixes every bit of an operation's result."""

    @property
    def types(self) -> tuple[str, ...]:
        """The element type of each input, then that of the output."""

    def output_shape(self, *shapes: Shape) -> Shape:
        """The result's shape. Raises ModelError for inputs that the operator cannot take."""

    def reference(self, *inputs: Array) -> Array:
        """The result in plain numpy, which every kernel must equal."""


class UnsupportedError(ModelError):
    """A valid node that the engine's own operators cannot compute. This alone sends a node to ONNX Runtime."""


def supported(condition: object, reason: str) -> None:
    """Raise an UnsupportedError with the reason unless the condition holds."""
    if not condition:
        raise UnsupportedError(reason)


def require(condition: object, message: str) -> None:
    """Raise a ModelError with the message unless the condition holds."""
    if not condition:
        raise ModelError(message)


def check_affine(*affines: Affine) -> None:
    """Refuse a type, scale or zero point that no 8-bit tensor can have."""
    for affine in affines:
        require(isinstance(affine, Affine), f"Expected Affine(scale, zero_point, dtype), not {affine!r}.")
        require(affine.dtype in ("uint8", "int8"), f"Activations are uint8 or int8, not {affine.dtype}.")
        require(1e-45 < affine.scale < 3e38, f"A scale must be a positive float32, not {affine.scale}.")
        require(
            affine.zero_point in range(affine.levels[0], affine.levels[1] + 1),
            f"The zero point {affine.zero_point} is no {affine.dtype} level.",
        )


def image_shape(shape: Shape) -> tuple[int, int, int, int]:
    """(batch, height, width, channels) of a tensor that must have four axes."""
    if len(shape) != 4:
        raise ModelError(f"Expected a tensor with 4 axes, not one of shape {list(shape)}.")
    return shape[0], shape[1], shape[2], shape[3]


@lru_cache(1024)
def broadcast(*shapes: Shape) -> Shape:
    """numpy takes microseconds for this, and a plan asks for the same few shapes thousands of times."""
    return np.broadcast_shapes(*shapes)


def frozen(values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A read-only copy, so that a caller's later edits cannot change a configured operator."""
    array = np.array(values, dtype, order="C")
    array.flags.writeable = False
    return array


def with_constants(constants: Iterable[T | None], inputs: Iterable[T]) -> list[T]:
    """The operands of an operator that holds some itself, and has None in the place of each input."""
    given = iter(inputs)
    return [next(given) if own is None else own for own in constants]
