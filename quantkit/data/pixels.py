"""An input that takes the camera's bytes in the place of the values that the float model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.numerics.affine import Affine, Array


@dataclass(frozen=True)
class Pixels:
    """The float model takes (byte - mean) / std, with one mean and deviation or one a channel, in its own order.

    The bytes are RGB or grey, whatever that order is.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    @property
    def affine(self) -> Affine:
        """The bytes' quantizer. Where one map can stand for the float model's values, it does, to half a level."""
        if len(set(self.mean)) == len(set(self.std)) == 1 and 0 <= self.mean[0] <= 255:
            return Affine(float(np.float32(1 / self.std[0])), round(self.mean[0]), "uint8")
        return Affine(float(np.float32(1 / 255)), 0, "uint8")

    @property
    def to_real(self) -> tuple[Array, Array]:
        """The gains and offsets that take the float model's values to those that the bytes stand for."""
        scale, zero_point = self.affine.scale, self.affine.zero_point
        return np.float32(scale) * np.array(self.std, np.float32), scale * (
            np.array(self.mean, np.float32) - zero_point
        )

    @property
    def is_plain(self) -> bool:
        """Whether the bytes stand for the float model's own values."""
        gains, offsets = self.to_real
        return not self.bgr and np.allclose(gains, 1) and not offsets.any()

    def holds(self, x: Array) -> bool:
        """Whether bytes can give just these values of the float model's input."""
        real = self.as_real(x)
        return np.allclose(self.affine.dequantize(self.affine.quantize(real)), real, 0, self.affine.scale / 100)

    def as_real(self, x: Array) -> Array:
        """The float model's input, as the values that the bytes stand for."""
        axis, (gains, offsets) = channel_axis(x.shape), self.to_real
        real: Array = np.moveaxis(x, axis, -1) * gains + offsets
        return np.moveaxis(real[..., ::-1] if self.bgr else real, -1, axis)


def channel_axis(shape: Sequence[int | None]) -> int:
    """Of an image with three channels. For a grey one, any axis serves."""
    return len(shape) - (3 if shape[-1] != 3 and len(shape) > 2 else 1)
