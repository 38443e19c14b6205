"""Quantized convolution weights."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from quantkit.engine.ops.operator import Shape, frozen, require, supported
from quantkit.errors import ModelError
from quantkit.numerics.affine import Array, LevelType


@dataclass(frozen=True, eq=False)
class Weights:
    """8-bit weights [out, in / groups, height, width], with one scale and zero point or one for each output channel.

    Make them with `Weights.of`, or with `Weights.deferred` when the levels arrive at run time.
    """

    shape: Shape
    dtype: LevelType
    scale: Array
    zero_point: Array
    levels: Array | None

    def __post_init__(self) -> None:
        require(self.dtype in ("uint8", "int8"), f"Weights are uint8 or int8, not {self.dtype}. Quantize them first.")
        require(
            len(self.shape) == 4 and min(self.shape) > 0,
            f"Weights have the shape [out, in / groups, height, width], not {list(self.shape)}.",
        )
        for name, values in (("scale", self.scale), ("zero point", self.zero_point)):
            require(
                values.shape in ((1,), self.shape[:1]),
                f"Weights have one {name} or one for each of {self.shape[0]} output channels, not {values.size}.",
            )
        supported(np.all(np.isfinite(self.scale) & (self.scale >= 0)), "Weight scales must be finite and not negative.")
        require(
            np.array_equal(self.zero_point, self.zero_point.astype(self.dtype)),
            f"A weight zero point is no {self.dtype} level.",
        )

    @classmethod
    def deferred(cls, shape: Shape, dtype: LevelType, scale: ArrayLike, zero_point: ArrayLike = 0) -> "Weights":
        """Weights whose levels are still to come."""
        return cls(tuple(shape), dtype, frozen(np.ravel(scale), np.float32), frozen(np.ravel(zero_point)), None)

    @classmethod
    def of(cls, levels: Array, scale: ArrayLike, zero_point: ArrayLike = 0) -> "Weights":
        """Constant weights."""
        return cls.deferred(levels.shape, cast(LevelType, levels.dtype.name), scale, zero_point).filled(levels)

    def filled(self, levels: Array) -> "Weights":
        """These weights with the given levels."""
        require(
            (levels.shape, levels.dtype.name) == (self.shape, self.dtype),
            f"The layer was configured for {self.dtype} weights of shape {list(self.shape)}, "
            f"not {levels.dtype} of shape {list(levels.shape)}.",
        )
        return Weights(self.shape, self.dtype, self.scale, self.zero_point, frozen(levels))

    @property
    def per_channel(self) -> bool:
        """Whether each output channel has its own scale."""
        return self.scale.size > 1

    def centred(self) -> Array:
        """levels - zero_point, as int16."""
        if self.levels is None:
            raise ModelError("The layer has no weights. Give them when you configure it, or to each run.")
        return np.asarray(self.levels - self.zero_point.astype(np.int16).reshape(-1, 1, 1, 1))
