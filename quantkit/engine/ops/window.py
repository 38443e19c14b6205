"""The geometry that convolution and pooling share."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from quantkit.engine.ops.operator import supported
from quantkit.numerics.affine import Array

# Far above real use, and low enough that no product of these with a tensor's size overflows an address.
LARGEST_ATTRIBUTE = 2**24


@dataclass(frozen=True)
class Window:
    """A sliding window. Pairs are (height, width), and pads are (top, left, bottom, right), as in ONNX."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    dilations: tuple[int, ...] = (1, 1)
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        for name, length, least in (("kernel", 2, 1), ("strides", 2, 1), ("pads", 4, 0), ("dilations", 2, 1)):
            values = getattr(self, name)
            supported(
                np.shape(values) == (length,)
                and all(isinstance(value, Integral) and least <= int(value) <= LARGEST_ATTRIBUTE for value in values),
                f"{name} must be {length} whole numbers from {least} to {LARGEST_ATTRIBUTE}, not {values}.",
            )
            object.__setattr__(self, name, tuple(int(value) for value in values))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output sees just the input at its own position."""
        return self.kernel == self.strides == (1, 1) and not any(self.pads)

    def span(self, axis: int) -> int:
        """How many input positions lie between the window's first and last tap, both included."""
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """The number of window positions along each axis."""
        return self._positions(0, height), self._positions(1, width)

    def taps(self, axis: int, size: int) -> Array:
        """[output position, tap] -> input position. Those outside [0, size) are in the padding."""
        return np.asarray(self._starts(axis, size)[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis])

    def inside(self, axis: int, size: int, with_padding: bool = False) -> tuple[Array, Array]:
        """For each output position, where its first tap on the input lies, and how many taps are on the input."""
        before, after = self.pads[axis::2] if with_padding else (0, 0)
        starts, step = self._starts(axis, size), self.dilations[axis]
        first, stop = (np.clip(-((starts - edge) // step), 0, self.kernel[axis]) for edge in (-before, size + after))
        return starts + first * step, stop - first

    def slide(self, x: Array, fill: float) -> Iterator[tuple[int, int, Array]]:
        """For each tap, its row, its column and what it sees of NHWC `x` at every output position."""
        _, height, width, _ = x.shape
        bordered = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
        rows, columns = self.taps(0, height).clip(-1, height) + 1, self.taps(1, width).clip(-1, width) + 1
        for row, column in np.ndindex(*self.kernel):
            yield row, column, bordered[:, rows[:, row, None], columns[:, column]]

    def _starts(self, axis: int, size: int) -> Array:
        return np.arange(self._positions(axis, size)) * self.strides[axis] - self.pads[axis]

    def _positions(self, axis: int, size: int) -> int:
        stride, before = self.strides[axis], self.pads[axis]
        room = before + size + self.pads[axis + 2] - self.span(axis)
        count = (room + (stride - 1) * self.ceil_mode) // stride + 1
        supported(
            size > 0 and count > 0,
            f"A window that spans {self.span(axis)} does not fit an input of size {size} with pads {self.pads}.",
        )
        # Rounding up must not add a window that starts past the input.
        return count - (self.ceil_mode and (count - 1) * stride >= before + size)
