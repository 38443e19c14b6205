"""Nearest and linear Resize of height and width, by ONNX's definitions."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from quantkit.engine.ops.operator import Shape, check_affine, image_shape, require
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Affine, Array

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

    def __post_init__(self) -> None:
        check_affine(self.input, self.output)
        for value, choices in ((self.mode, Mode), (self.coordinates, Coordinates), (self.nearest, Nearest)):
            require(value in get_args(choices), f"Integer Resize has {get_args(choices)}, but not {value!r}.")
        require(all(0 < x < 2**31 for x in (*self.size, *(self.scales or ()))), "Resize needs positive sizes.")
        require(self.input.scale / self.output.scale < 1e30, "input scale / output scale overflows float32.")

    @property
    def types(self) -> tuple[str, ...]:
        return self.input.dtype, self.output.dtype

    @property
    def ratio(self) -> float:
        """input scale / output scale, in float32."""
        return float(np.float32(self.input.scale) / np.float32(self.output.scale))

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(height and width, "An empty image cannot be resized.")
        return batch, *self.size, channels

    def nearest_sources(self, axis: int, size: int) -> Array:
        """The input position that each output position copies."""
        exact = self._positions(axis, size)
        rounded = {
            "round_prefer_floor": np.ceil(exact - 0.5),
            "round_prefer_ceil": np.floor(exact + 0.5),
            "floor": np.floor(exact),
            "ceil": np.ceil(exact),
        }
        return np.asarray(rounded[self.nearest], np.intp)

    def linear_sources(self, axis: int, size: int) -> tuple[Array, Array, Array]:
        """The input positions before and after each output position, and the float32 share of the one after."""
        exact = self._positions(axis, size)
        before = exact.astype(np.intp)
        return before, np.minimum(before + 1, size - 1), exact - np.floor(exact)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        _, height, width, _ = x.shape
        if self.mode == "nearest":
            y = x[:, self.nearest_sources(0, height)[:, None], self.nearest_sources(1, width)]
            return y if self.input == self.output else Table.rescaling(self.input, self.output).reference(y)
        centred = x.astype(np.float32) - self.input.zero_point
        left, right, share = self.linear_sources(1, width)
        wide = centred[:, :, left] + (centred[:, :, right] - centred[:, :, left]) * share[:, None]
        top, bottom, share = self.linear_sources(0, height)
        blended = wide[:, top] + (wide[:, bottom] - wide[:, top]) * share[:, None, None]
        levels = np.rint(blended * np.float32(self.ratio)) + self.output.zero_point
        return np.asarray(np.clip(levels, *self.output.levels), self.output.dtype)

    def _positions(self, axis: int, size: int) -> Array:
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
