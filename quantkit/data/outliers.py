"""Notices a few samples in other units than the rest: 0..255 among normalized ones, or the reverse.

One such sample would set every range of the model. The test is for these two units and not for any odd scale, since
sounds and sensor readings may well differ a hundredfold.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from quantkit.data.dataset import Batch
from quantkit.errors import DataError
from quantkit.numerics.affine import Array

# A sample's level is the size that a tenth of its values exceed, which a small bright object does not move.
# ImageNet's normalization reaches 2.64, and a photo in 0..255 that stays below 16 is all but black.
_LEVEL_QUANTILE, _NORMALIZED_LEVEL, _PIXEL_LEVEL = 0.9, 3, 16
_FEWEST_VALUES, _MOST_VALUES = 16, 4096
_NAMES_SHOWN = 3


class _Look(Enum):
    PIXELS = auto()  # At the level of pixels, and within 0..255.
    LARGE = auto()  # At that level or above, with other values.
    BETWEEN = auto()
    NORMALIZED = auto()
    SMALL = auto()  # Normalized, or else very dark pixels.
    BLANK = auto()  # Constant, or small whole numbers: at home in either unit.


def _look_of(sample: Array) -> _Look:
    values = sample.ravel()[:: sample.size // _MOST_VALUES | 1]
    low, high, level = sample.min(), sample.max(), np.quantile(np.abs(values), _LEVEL_QUANTILE)
    if level >= _PIXEL_LEVEL:
        return _Look.PIXELS if low >= 0 and high <= 255 else _Look.LARGE
    if level > _NORMALIZED_LEVEL:
        return _Look.BETWEEN
    if low == high or np.array_equal(values, values.round()):
        return _Look.BLANK
    return _Look.NORMALIZED if low < -0.25 or 0.25 < high <= 1 else _Look.SMALL


@dataclass
class UnitCheck:
    """How many samples of each float input look each way, and a few of their names. Merging is exact in any order."""

    counts: Counter[tuple[str, _Look]] = field(default_factory=Counter)
    names: dict[tuple[str, _Look], list[str]] = field(default_factory=dict)

    def see(self, batch: Batch) -> None:
        """Count the samples of a batch."""
        for input_name, array in batch.feed.items():
            by_row = array.shape[:1] == (batch.count + batch.filler,)
            for name, sample in zip(batch.names, array if by_row else [array], strict=False):
                if sample.dtype.kind == "f" and sample.size >= _FEWEST_VALUES:
                    self._add((input_name, _look_of(sample)), 1, [name])

    def merge(self, other: "UnitCheck") -> None:
        """Count all that `other` has counted."""
        for key, count in other.counts.items():
            self._add(key, count, other.names[key])

    def _add(self, key: tuple[str, _Look], count: int, names: list[str]) -> None:
        self.counts[key] += count
        self.names[key] = sorted(self.names.get(key, []) + names, key=lambda name: (len(name), name))[:_NAMES_SHOWN]

    def check(self) -> None:
        """Raise a DataError that names the samples in the wrong units, if there are any."""
        for name in sorted({name for name, _ in self.counts}):
            count = Counter({look: self.counts[name, look] for look in _Look})
            small, large = count[_Look.NORMALIZED] + count[_Look.SMALL], count[_Look.PIXELS] + count[_Look.LARGE]
            # Data whose scale varies by nature fills the gap between the two, unless there is very little of it.
            if large and small >= 4 * large + 4 * bool(count[_Look.LARGE]) and count[_Look.BETWEEN] <= large // 4:
                raise self._error(name, [_Look.PIXELS, _Look.LARGE], f"in 0..255 units, and {small} are normalized")
            if 0 < 4 * count[_Look.NORMALIZED] <= count[_Look.PIXELS] and count[_Look.LARGE] <= large // 4:
                raise self._error(name, [_Look.NORMALIZED], f"normalized, and {large} are in 0..255 units")

    def _error(self, input_name: str, looks: list[_Look], finding: str) -> DataError:
        names = [name for look in looks for name in self.names.get((input_name, look), [])]
        count = sum(self.counts[input_name, look] for look in looks)
        which = ", ".join(names) + (f" and {count - len(names)} more" if count > len(names) else "")
        subject = f"Sample {which} seems" if count == 1 else f"Samples {which} seem"
        return DataError(
            f"{subject} to be {finding}, for input {input_name!r}. "
            "Preprocess every sample in the same way, or take the odd ones out of the data."
        )
