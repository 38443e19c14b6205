"""How far one tensor is from another, summed over any number of samples."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from quantkit.numerics.affine import Array

# Values widened to float64 at a time, which then stay in the cache.
_BLOCK = 1 << 16
# The logarithm of a tiny probability underflows now and then, in one model or the other.
_MOST_STRAY_SHARE = 0.01


def _dot(a: Array, b: Array) -> float:
    # Unlike BLAS, einsum sums in the same order whatever the number of threads.
    return float(np.einsum("i,i", a, b))


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies: infinite without noise, and minus infinite for noise alone."""
    if noise == 0:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal > 0 else -math.inf


def _padded_alike(first: Array, second: Array) -> tuple[Array, Array]:
    if first.ndim != second.ndim:
        first, second = first.ravel(), second.ravel()
    shape = np.maximum(first.shape, second.shape)
    first, second = (np.pad(side, [(0, gap) for gap in shape - side.shape]) for side in (first, second))
    return first, second


@dataclass
class ErrorEnergy:
    """Sums of squares, kept as exact fractions so that the order of adding and merging does not matter.

    The sums leave out the `infinities`, which are the values that are infinite on either side. If more than a few of
    those are `stray`, on one side only, every figure is the worst possible. So it is for any NaN on one side only.
    """

    signal: Fraction = Fraction(0)
    noise: Fraction = Fraction(0)
    product: Fraction = Fraction(0)
    largest_finite_error: float = 0.0
    values: int = 0
    infinities: int = 0
    stray: int = 0

    @classmethod
    def of(cls, expected: Array, actual: Array) -> "ErrorEnergy":
        """The error of one pair. Where their shapes differ, what is missing counts as zero."""
        energy = cls()
        energy.add(*((expected, actual) if expected.shape == actual.shape else _padded_alike(expected, actual)))
        return energy

    def add(self, expected: Array, actual: Array) -> None:
        """Count one pair of tensors of the same shape."""
        if np.shape(expected) != np.shape(actual):
            raise ValueError(f"Shapes differ: {np.shape(expected)} and {np.shape(actual)}.")
        wanted, got = np.ravel(expected), np.ravel(actual)
        for start in range(0, wanted.size, _BLOCK):
            self._add_block(*(side[start : start + _BLOCK].astype(np.float64) for side in (wanted, got)))

    def _add_block(self, wanted: Array, got: Array) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            error = got - wanted
        sums = _dot(wanted, wanted), _dot(error, error), _dot(wanted, got)
        if all(map(math.isfinite, sums)):
            largest = max(float(error.max(initial=0)), -float(error.min(initial=0)))
            self.merge(ErrorEnergy(Fraction(sums[0]), Fraction(sums[1]), Fraction(sums[2]), largest, wanted.size))
            return
        finite = np.isfinite(wanted) & np.isfinite(got)
        if finite.all() or not np.array_equal(np.isnan(wanted), np.isnan(got)):
            self.largest_finite_error = math.inf
            return
        infinite = np.isinf(wanted) | np.isinf(got)
        count, stray = int(infinite.sum()), int((wanted != got)[infinite].sum())
        self.merge(ErrorEnergy(values=count, infinities=count, stray=stray))
        self._add_block(wanted[finite], got[finite])

    def merge(self, other: "ErrorEnergy") -> None:
        """Count all that `other` has counted."""
        self.signal += other.signal
        self.noise += other.noise
        self.product += other.product
        self.largest_finite_error = max(self.largest_finite_error, other.largest_finite_error)
        self.values += other.values
        self.infinities += other.infinities
        self.stray += other.stray

    @property
    def is_ruined(self) -> bool:
        """Whether the error is past measuring."""
        return math.isinf(self.largest_finite_error) or self.stray > _MOST_STRAY_SHARE * self.values

    @property
    def largest_error(self) -> float:
        """The largest difference between two values."""
        return math.inf if self.is_ruined else self.largest_finite_error

    @property
    def sqnr_db(self) -> float:
        """Signal to quantization noise: 10 log10(sum of expected^2 / sum of error^2)."""
        return -math.inf if self.is_ruined else decibels(float(self.signal), float(self.noise))

    @property
    def cosine(self) -> float:
        """The cosine of the angle between all expected values and all actual ones."""
        if self.is_ruined:
            return -1.0
        if self.noise == 0:
            return 1.0
        actual = max(self.noise - self.signal + 2 * self.product, Fraction(0))
        length = math.sqrt(self.signal) * math.sqrt(actual)
        return max(-1.0, min(1.0, float(self.product) / length)) if length else 0.0
