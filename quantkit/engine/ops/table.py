"""Any function of one 8-bit value and its channel, as a look-up."""

from dataclasses import dataclass

import numpy as np

from quantkit.engine.ops.operator import Shape, frozen, image_shape, require
from quantkit.numerics.affine import Affine, Array, LevelType


@dataclass(frozen=True, eq=False)
class Table:
    """entries[level - lowest level], or entries[channel, level - lowest level]. The entries' type is the output's."""

    entries: Array
    input_type: LevelType

    def __post_init__(self) -> None:
        entries = self.entries
        require(
            entries.ndim in (1, 2) and entries.shape[-1] == 256 and entries.dtype.name in ("uint8", "int8"),
            f"A table has 256 8-bit entries, or 256 a channel, not {entries.dtype} of shape {list(entries.shape)}.",
        )
        object.__setattr__(self, "entries", frozen(entries))

    @classmethod
    def rescaling(cls, source: Affine, target: Affine) -> "Table":
        """DequantizeLinear, then QuantizeLinear."""
        levels = np.arange(source.levels[0], source.levels[1] + 1)
        return cls(target.quantize(source.dequantize(levels)), source.dtype)

    @property
    def per_channel(self) -> bool:
        return self.entries.ndim == 2

    @property
    def types(self) -> tuple[str, ...]:
        return self.input_type, self.entries.dtype.name

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = image_shape(*shapes)
        require(
            not self.per_channel or len(self.entries) == shape[3],
            f"A table for {len(self.entries)} channels cannot take {shape[3]}.",
        )
        return shape

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        index = x.astype(np.intp) - np.iinfo(self.input_type).min
        return np.asarray(self.entries[np.arange(x.shape[-1]), index] if self.per_channel else self.entries[index])
