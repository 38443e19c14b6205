"""Notices a few pictures in other units than the rest: 0..255 among normalized ones, or the reverse.

One such sample would set every range of the model. But sounds, depths and temperatures may well differ a hundredfold
in one unit, so size alone is no evidence: both kinds must be pictures, with three colours or with 8-bit steps.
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
_LEVEL_QUANTILE, _LARGEST_NORMALIZED, _PIXEL_LEVEL = 0.9, 3, 16
# What bytes are divided by lies between these.
_DIVISORS = (40, 260)
_FEWEST_VALUES, _MOST_VALUES = 16, 4096
_NAMES_SHOWN = 3


class _Look(Enum):
    PIXELS = auto()  # A picture in 0..255.
    NORMALIZED = auto()  # A picture in 0..1, -1..1, or less a mean and over a deviation.
    DARK = auto()  # Constant, or a picture that is at home in either unit.
    OTHER = auto()


def _look_of(sample: Array) -> _Look:
    low, high = sample.min(), sample.max()
    if not low < high:
        return _Look.DARK
    channels = _channels(sample)
    channels = channels[:, :: channels.shape[1] // _MOST_VALUES | 1]
    level = np.quantile(np.abs(channels), _LEVEL_QUANTILE)
    has_colours = len(channels) == 3 and not np.array_equal(channels[0], channels[1])
    # Bytes stay whole steps apart when a mean is taken off, but not when they are resized as floats.
    are_bytes = max(-low, high) <= 255 and (low >= 0 or has_colours) and _are_whole(np.diff(channels))
    if are_bytes or (has_colours and low >= 0 and high <= 255 and level >= _PIXEL_LEVEL):
        return _Look.PIXELS if level >= _PIXEL_LEVEL else _Look.DARK
    if max(-low, high) <= _LARGEST_NORMALIZED and (has_colours or _are_divided_bytes(channels[0])):
        return _Look.NORMALIZED if low < -0.25 or 0.25 < high <= 1 else _Look.DARK
    return _Look.OTHER


def _channels(sample: Array) -> Array:
    """As [3, pixels] if it has three channels, first or last, and else as one row."""
    sample = sample.squeeze()
    if sample.ndim == 3 and 3 in (sample.shape[0], sample.shape[2]):
        return sample.reshape(3, -1) if sample.shape[0] == 3 else sample.reshape(-1, 3).T
    return sample.reshape(1, -1)


def _are_divided_bytes(values: Array) -> bool:
    gaps = np.diff(np.unique(values))
    return len(gaps) > 0 and _DIVISORS[0] < 1 / gaps.min() < _DIVISORS[1] and _are_whole(gaps / gaps.min())


def _are_whole(steps: Array) -> bool:
    return bool(np.allclose(steps, steps.round(), rtol=0, atol=0.01))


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
        units = {_Look.PIXELS: "in 0..255 units", _Look.NORMALIZED: "normalized"}
        for name in sorted({name for name, _ in self.counts}):
            odd, usual = sorted(units, key=lambda look: self.counts[name, look])
            few, many, others = (self.counts[name, look] for look in (odd, usual, _Look.OTHER))
            # Data whose scale varies by nature fills the gap between the two units, or goes beyond them.
            if 0 < 4 * few <= many and others <= few // 4:
                shown = self.names[name, odd]
                which = ", ".join(shown) + (f" and {few - len(shown)} more" if few > len(shown) else "")
                subject = f"Sample {which} seems" if few == 1 else f"Samples {which} seem"
                raise DataError(
                    f"{subject} to be {units[odd]}, and {many} are {units[usual]}, for input {name!r}. Preprocess "
                    "every sample in the same way, or take the odd ones out of the data. If all are right as they "
                    "are, give --no-check-units."
                )
