"""Checked spans of memory, which are the only source of a kernel's addresses."""

from copy import copy
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantkit.engine.kernels.code.runner import FIRST_MEMORY, SCRATCH
from quantkit.engine.kernels.plans.sizes import round_up
from quantkit.engine.kernels.steps import ALIGNMENT, LARGEST_TENSOR_BYTES, SLACK, Tensor, allocate
from quantkit.engine.ops.operator import require
from quantkit.numerics.affine import Array

# An offset counts from one of the runner's bases, or from the start of a constant: one program's own, or a shared one.
OWN, SHARED = -1, -2


class Span(NamedTuple):
    """Bytes that a kernel may touch. A constant has its data in `owner`, less any slack."""

    base: int
    offset: int
    size: int
    owner: Array | None = None

    def at(self, start: int) -> "Span":
        """The bytes from `start` on."""
        self.holding(start)
        return Span(self.base, self.offset + start, self.size - start, self.owner)

    def first(self, size: int) -> "Span":
        """The start of a constant, with slack. An object file then holds no more of it than that."""
        assert self.owner is not None and self.offset == 0
        self.holding(size + SLACK)
        return Span(self.base, 0, size + SLACK, self.owner[:size])

    def holding(self, size: int) -> "Span":
        """This span, once it is known to have `size` bytes. Every call states its kernel's reach through this."""
        if not 0 <= size <= self.size:
            raise IndexError(f"A kernel would reach {size} bytes into a span of {self.size}.")
        return self


def readable(tensor: Tensor) -> Span:
    """A tensor and the slack after it."""
    return Span(FIRST_MEMORY + tensor.memory, tensor.offset, tensor.nbytes + SLACK * tensor.dtype.endswith("int8"))


def writable(tensor: Tensor) -> Span:
    """A tensor, to the byte."""
    return Span(FIRST_MEMORY + tensor.memory, tensor.offset, tensor.nbytes)


def scratch(size: int, after: Span | None = None) -> Span:
    """Working space, with slack, that lasts for one task. It lies behind `after`, if that is in scratch too."""
    require(size <= LARGEST_TENSOR_BYTES, "A layer needs over 2 GiB of working space. Check its pads and dilations.")
    start = after.offset + after.size if after and after.base == SCRATCH else 0
    return Span(SCRATCH, round_up(start, ALIGNMENT), size + SLACK)


def constant(values: Array, base: int = OWN) -> Span:
    """An aligned copy, with slack."""
    block = allocate(values.nbytes + SLACK)[: values.nbytes]
    block.view(values.dtype).reshape(values.shape)[...] = values
    return Span(base, 0, values.nbytes + SLACK, block)


def adopted(block: Array, base: int = SHARED) -> Span:
    """A contiguous array as it is. It goes into object files, so none of its bytes may be left unset."""
    return Span(base, 0, block.nbytes, block)


def terms(*numbers: float) -> Span:
    """Python's ints as int32 and its floats as float32, in a row."""
    return constant(np.array([np.float32(x).view(np.int32) if isinstance(x, float) else x for x in numbers], np.int32))


class Offsets:
    """A table of byte offsets that knows how far they reach."""

    def __init__(self, values: ArrayLike, base: int = OWN) -> None:
        values = np.ravel(values)
        self._furthest = np.maximum.accumulate(values)
        require(values.min() >= 0 and self._furthest[-1] < 2**31, "A layer spans over 2 GiB. Check its attributes.")
        self.span, self.count = constant(values.astype(np.int32), base), len(values)

    def first(self, count: int) -> "Offsets":
        """A shorter table in the same memory."""
        shorter = copy(self)
        shorter._furthest, shorter.span, shorter.count = self._furthest[:count], self.span.first(4 * count), count
        return shorter

    def reach(self, count: int | None = None) -> int:
        """The largest of the first `count` offsets, or of all."""
        return int(self._furthest[(count or self.count) - 1])


def evenly(pitch: int, count: int) -> Offsets:
    """Offsets that are `pitch` apart. All programs share them."""
    spare = 1 << (count - 1).bit_length()
    shared = spare <= 2**15 and spare * pitch < 2**31
    return _evenly(pitch, spare).first(count) if shared else Offsets(np.arange(count) * pitch)


@lru_cache(maxsize=512)
def _evenly(pitch: int, count: int) -> Offsets:
    return Offsets(np.arange(count) * pitch, SHARED)
