"""Transposed convolution, with the accumulator and output stage of a convolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.operator import require, supported
from quantkit.numerics.affine import Array

MOST_PHASES = 1024


@dataclass(frozen=True, eq=False)
class ConvTranspose(Convolution):
    """Input position i adds to output position i * stride + tap * dilation - pad.

    The weights are [out, in / groups, height, width], as for a convolution; `output_first` reorders ONNX's.
    """

    output_padding: tuple[int, ...] = (0, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            len(self.output_padding) == 2 and min(self.output_padding) >= 0,
            f"output_padding must be 2 numbers from 0 up, not {self.output_padding}.",
        )
        supported(
            prod(self.window.strides) <= MOST_PHASES,
            f"Strides {self.window.strides} make more than the {MOST_PHASES} phases that ConvTranspose may have.",
        )

    @property
    def skips_im2col(self) -> bool:
        return False

    def _output_size(self, height: int, width: int) -> tuple[int, int]:
        window = self.window
        rows, columns = (
            (size - 1) * window.strides[axis] + window.span(axis) + extra - window.pads[axis] - window.pads[axis + 2]
            for axis, (size, extra) in enumerate(zip((height, width), self.output_padding, strict=True))
        )
        supported(min(height, width, rows, columns) > 0, f"Pads {window.pads} leave no output of {height}x{width}.")
        return rows, columns

    def _slide(self, centred: Array) -> Iterator[tuple[int, int, Array]]:
        _, height, width, _ = centred.shape
        output_height, output_width = self._output_size(height, width)
        bordered = np.pad(centred, ((0, 0), (0, 1), (0, 1), (0, 0)))
        for row, column in np.ndindex(*self.window.kernel):
            rows, columns = self._sources(0, row, height, output_height), self._sources(1, column, width, output_width)
            yield row, column, bordered[:, rows[:, None], columns]

    def _sources(self, axis: int, tap: int, size: int, output_size: int) -> Array:
        """For each output position, the input position that reaches it through this tap, or `size` if none does."""
        reach = np.arange(output_size) + self.window.pads[axis] - tap * self.window.dilations[axis]
        source, remainder = np.divmod(reach, self.window.strides[axis])
        return np.where((remainder == 0) & (source >= 0) & (source < size), source, size)


def output_first(levels: Array, groups: int) -> Array:
    """ONNX's ConvTranspose weights, [in, out / groups, h, w], as [out, in / groups, h, w]."""
    inputs, _, height, width = levels.shape
    by_group = levels.reshape(groups, inputs // groups, -1, height, width)
    return by_group.swapaxes(1, 2).reshape(-1, inputs // groups, height, width)
