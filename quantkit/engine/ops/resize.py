"""Nearest and linear Resize of height and width, at ONNX's positions. Linear Resize blends as its rounding says."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require, supported
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Affine, Array
from quantkit.numerics.rounding import ACL_BLOCK, Rounding, fma, round_half_away

Mode = Literal["nearest", "linear"]
Coordinates = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@dataclass(frozen=True)
class Resize:
    """`size` is the output's (height, width). `scales` are the model's own, or None where it gives sizes."""

    input: Affine
    output: Affine
    size: tuple[int, int]
    mode: Mode
    scales: tuple[float, float] | None = None
    coordinates: Coordinates = "half_pixel"
    nearest: Nearest = "round_prefer_floor"
    rounding: Rounding = "onnx"

    def __post_init__(self) -> None:
        check_affine(self.input, self.output)
        for value, choices in ((self.mode, Mode), (self.coordinates, Coordinates), (self.nearest, Nearest)):
            supported(value in get_args(choices), f"Integer Resize has {get_args(choices)}, but not {value!r}.")
        supported(all(0 < x < 2**31 for x in (*self.size, *(self.scales or ()))), "Resize needs positive sizes.")
        supported(self.input.scale / self.output.scale < 1e30, "input scale / output scale overflows float32.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, self.output.dtype

    @property
    def ratio(self) -> float:
        """input scale / output scale, in float32."""
        return float(np.float32(self.input.scale) / np.float32(self.output.scale))

    @property
    def follows_acl(self) -> bool:
        """Arm NN gives ACL only a Resize that keeps its input's scale and zero point."""
        return self.rounding != "onnx" and self.input == self.output

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(height and width, "An empty image cannot be resized.")
        return batch, *self.size, channels

    def nearest_sources(self, axis: int, size: int) -> Array:
        """The input position that each output position copies."""
        exact = self.positions(axis, size)
        rounded = {
            "round_prefer_floor": np.ceil(exact - 0.5),
            "round_prefer_ceil": np.floor(exact + 0.5),
            "floor": np.floor(exact),
            "ceil": np.ceil(exact),
        }
        return np.asarray(rounded[self.nearest], np.intp)

    def linear_sources(self, axis: int, size: int) -> tuple[Array, Array, Array]:
        """The input positions before and after each output position, and the float32 share of the one after."""
        exact = self._acl_positions(axis, size) if self.follows_acl else self.positions(axis, size)
        before = np.floor(exact).astype(np.intp)
        return before.clip(0, size - 1), (before + 1).clip(0, size - 1), exact - np.floor(exact)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        _, height, width, _ = x.shape
        if self.mode == "nearest":
            y = x[:, self.nearest_sources(0, height)[:, None], self.nearest_sources(1, width)]
            return y if self.input == self.output else Table.rescaling(self.input, self.output).reference(y)
        if self.follows_acl:
            return self._blended_as_acl(x)
        centred = x.astype(np.float32) - self.input.zero_point
        left, right, share = self.linear_sources(1, width)
        wide = centred[:, :, left] + (centred[:, :, right] - centred[:, :, left]) * share[:, None]
        top, bottom, share = self.linear_sources(0, height)
        blended = wide[:, top] + (wide[:, bottom] - wide[:, top]) * share[:, None, None]
        levels = np.rint(blended * np.float32(self.ratio)) + self.output.zero_point
        return np.asarray(np.clip(levels, *self.output.levels), self.output.dtype)

    def _blended_as_acl(self, x: Array) -> Array:
        """ACL weighs four levels, and rounds halves away from zero."""
        (*rows, down), (*columns, across) = self.linear_sources(0, x.shape[1]), self.linear_sources(1, x.shape[2])
        down, across = down[:, None, None], across[:, None]
        corners = [x[:, row[:, None], column] for row in rows for column in columns]
        weights = [vertical * horizontal for vertical in (1 - down, down) for horizontal in (1 - across, across)]
        # Its vector loop rounds each product, and the scalar loop behind it does not.
        plain = fused = corners[1] * weights[1]
        for corner in (0, 2, 3):
            plain, fused = plain + corners[corner] * weights[corner], fma(corners[corner], weights[corner], fused)
        in_blocks = np.arange(x.shape[3]) < x.shape[3] - x.shape[3] % ACL_BLOCK
        return round_half_away(np.where(in_blocks, plain, fused)).astype(self.output.dtype)

    def _acl_positions(self, axis: int, size: int) -> Array:
        """ACL knows only the two sizes, so where the model's scale is not their ratio, ONNX's positions hold."""
        count, aligned = self.size[axis], self.coordinates == "align_corners"
        if count == 1 or (self.scales and self.scales[axis] != np.float32(count / size)):
            return self.positions(axis, size)
        ratio = np.float32(size - aligned) / np.float32(count - aligned)
        return fma(np.arange(count), ratio, (ratio - 1) / 2 if "half_pixel" in self.coordinates else 0)

    def positions(self, axis: int, size: int) -> Array:
        """Where each output position lies in the input, in float32 as ONNX Runtime has it."""
        count = self.size[axis]
        index = np.arange(count, dtype=np.float32)
        scale = np.float32(self.scales[axis] if self.scales else count / size)
        if self.coordinates == "asymmetric":
            exact = index / scale
        elif self.coordinates == "align_corners":
            exact = index * (size - 1) / max(count - 1, 1)
        else:
            exact = index if self.coordinates == "pytorch_half_pixel" and count == 1 else (index + 0.5) / scale - 0.5
        return np.asarray(np.clip(exact, 0, size - 1))
