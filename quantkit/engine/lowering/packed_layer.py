"""Float layers whose weights stay in 8 or 4 bits, and are expanded a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from quantkit.engine.lowering.constants import QuantizedConstant
from quantkit.engine.ops.operator import require
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Array

_TILE_WEIGHTS = 2**17
_BAND_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """Weights [out, depth]. Scales and zero points have a row for each of those, and a column for each block.

    `levels` is the model's own array, not a copy. With `nibbles`, it is flat and each byte holds two levels.
    """

    levels: Array
    shape: tuple[int, int]
    scale: Array
    zero_point: Array
    block: int
    nibbles: ir.DataType | None

    @classmethod
    def of(cls, weights: QuantizedConstant, output_axis: int) -> "PackedMatrix | None":
        """None for weights whose scales or bytes cannot be cut into rows of outputs."""
        stored, tensor = weights.levels.shape.numpy(), weights.levels
        packed = isinstance(tensor, ir.PackedTensor)
        if len(stored) < 2 or stored[0] != weights.shape[0] or (output_axis == 1 and (packed or len(stored) != 2)):
            return None
        by_block = weights.block > 0 and len(stored) == 2 and weights.axis != output_axis
        if not (weights.per_tensor or by_block or (not weights.block and weights.axis == output_axis)):
            return None
        rows = stored[output_axis]
        shape = rows, prod(stored) // max(rows, 1)

        def by_row(values: Array) -> Array:
            values = values.T if output_axis else values
            return values.reshape(rows, -1) if values.size > 1 else np.broadcast_to(values.reshape(()), (rows, 1))

        if isinstance(tensor, ir.PackedTensor):
            levels = tensor.numpy_packed()
        else:
            levels = tensor.numpy().T if output_axis else tensor.numpy().reshape(shape)
        block = weights.block if by_block and not weights.per_tensor else shape[1]
        nibbles = tensor.dtype if packed else None
        return cls(levels, shape, by_row(weights.scale), by_row(weights.zero_point), block, nibbles)

    def tiles(self) -> Iterator[tuple[slice, Array]]:
        """Rows of the matrix in float32."""
        count, depth = self.shape
        # An even number of rows starts on a whole byte.
        step = max(_TILE_WEIGHTS // depth // 2, 1) * 2
        for first in range(0, count, step):
            rows = slice(first, min(first + step, count))
            tile = self._levels(rows).astype(np.float32, order="C")
            if self.zero_point[rows].any():
                tile -= self._spread(self.zero_point[rows].astype(np.float32))
            tile *= self._spread(self.scale[rows])
            yield rows, tile

    def _spread(self, values: Array) -> Array:
        return values if values.shape[1] == 1 else np.repeat(values, self.block, axis=1)[:, : self.shape[1]]

    def _levels(self, rows: slice) -> Array:
        if self.nibbles is None:
            return self.levels[rows]
        first, end = rows.start * self.shape[1], rows.stop * self.shape[1]
        pairs = self.levels[first // 2 : (end + 1) // 2].astype(np.uint16)
        # Each level goes to the high half of a byte of its own, where a shift to the right extends its sign.
        spread = ((pairs << 4 | pairs << 8) & 0xF0F0).astype("<u2", copy=False)
        levels = spread.view(np.int8 if self.nibbles == ir.DataType.INT4 else np.uint8) >> 4
        return levels[: end - first].reshape(-1, self.shape[1])


def multiply(matrix: PackedMatrix, alpha: float, bias: Array | None, x: Array) -> Array:
    """alpha * x @ matrix.T + bias."""
    require(x.shape[-1:] == matrix.shape[1:], f"The weights take {matrix.shape[1]} inputs, not {list(x.shape)}.")
    y = np.empty((*x.shape[:-1], matrix.shape[0]), np.float32)
    for rows, tile in matrix.tiles():
        y[..., rows] = x @ tile.T
    y *= np.float32(alpha)
    return y if bias is None else np.asarray(y + bias)


def convolve(matrix: PackedMatrix, bias: Array | None, window: Window, x: Array) -> Array:
    """A convolution of NCHW `x` with one group. Patches are unfolded in bands of rows, so they too stay small."""
    count, depth = matrix.shape
    require(x.shape[1] * prod(window.kernel) == depth, f"The weights do not take {x.shape[1]} input channels.")
    height, width = window.output_size(*x.shape[2:])
    top, left, bottom, right = window.pads
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right))) if any(window.pads) else x
    patches = sliding_window_view(padded, (window.span(0), window.span(1)), axis=(2, 3)).transpose(0, 1, 4, 5, 2, 3)
    patches = patches[:, :, :: window.dilations[0], :: window.dilations[1], :: window.strides[0], :: window.strides[1]]
    y = np.empty((len(x), count, height * width), np.float32)
    band = max(_BAND_VALUES // (depth * width), 1)
    for sample, result in zip(patches, y, strict=True):
        for first in range(0, height, band):
            columns = sample[..., first : first + band, :].reshape(depth, -1)
            for rows, tile in matrix.tiles():
                np.matmul(tile, columns, out=result[rows, first * width : (first + band) * width])
    if bias is not None:
        y += bias[:, None]
    return y.reshape(len(x), count, height, width)
