"""What a program is made of: operators, and the places of their tensors in memory."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from quantkit.engine.ops.operator import Operator, Shape
from quantkit.errors import ModelError
from quantkit.numerics.affine import Array

ALIGNMENT = 64
# Kernels load whole vectors, so they may read, but never write, this many bytes past an 8-bit tensor.
SLACK = 256
LARGEST_TENSOR_BYTES = 2**31 - 2**20
# An empty view at an offset into an array, which must be contiguous, writable and that long.
view_at: Callable[..., Any] = (ctypes.c_char * 0).from_buffer


@dataclass(unsafe_hash=True, slots=True)
class Tensor:
    """A dense tensor with four axes, at a byte offset in one of the memories that a run is given.

    Kernels know one 8-bit type: an int8 level is stored plus 128. `write` and `read` do that for the caller.
    """

    shape: Shape
    dtype: str
    offset: int = 0
    memory: int = 0
    nbytes: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.nbytes = prod(self.shape) * np.dtype(self.dtype).itemsize
        if min(self.offset, self.memory, *self.shape) < 0:
            raise ModelError(f"{self} has a negative size or place.")
        if self.nbytes > LARGEST_TENSOR_BYTES:
            raise ModelError(
                f"A tensor of shape {list(self.shape)} is over the limit of 2 GiB. Use a smaller batch or image."
            )

    @property
    def pixel_size(self) -> int:
        """Bytes along the last axis."""
        return self.shape[-1] * np.dtype(self.dtype).itemsize

    def overlaps(self, other: "Tensor") -> bool:
        """Whether the two share a byte."""
        last_start = max(self.offset, other.offset)
        return self.memory == other.memory and last_start < min(self.offset + self.nbytes, other.offset + other.nbytes)

    def write(self, memories: Sequence[Array], values: Array) -> None:
        """Store values of this tensor's type and shape."""
        self._stored(memories)[...] = values.view(np.uint8) ^ 128 if self.dtype == "int8" else values

    def read(self, memories: Sequence[Array]) -> Array:
        """A copy of the values."""
        stored = self._stored(memories)
        return (stored ^ 128).view(np.int8) if self.dtype == "int8" else stored.copy()

    def take(self, memories: Sequence[Array]) -> Array:
        """The values without a copy, from a memory that will not be used again."""
        stored = self._stored(memories)
        return np.bitwise_xor(stored, 128, out=stored).view(np.int8) if self.dtype == "int8" else stored

    def _stored(self, memories: Sequence[Array]) -> Array:
        dtype = "uint8" if self.dtype == "int8" else self.dtype
        return np.ndarray(self.shape, dtype, memories[self.memory], self.offset)


@dataclass(unsafe_hash=True, slots=True)
class Step:
    """One operator. An elementwise one may write over an input of the output's shape; no other overlap is allowed."""

    operator: Operator
    inputs: tuple[Tensor, ...]
    output: Tensor

    def __post_init__(self) -> None:
        types = (*[tensor.dtype for tensor in self.inputs], self.output.dtype)
        if types != self.operator.types:
            raise ModelError(f"The operator takes and gives {self.operator.types}, not {types}.")
        if (shape := self.operator.output_shape(*[tensor.shape for tensor in self.inputs])) != self.output.shape:
            raise ModelError(f"The operator gives shape {list(shape)}, not {list(self.output.shape)}.")


def address_of(array: Array) -> int:
    """Of a contiguous and writable array. numpy's own way takes several times as long."""
    return ctypes.addressof(view_at(array))


def allocate(size: int) -> Array:
    """Bytes that start on a cache line, and hold anything."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(block) % ALIGNMENT
    return block[start : start + size]
