"""Sums of floats without rounding, which therefore do not depend on the order of their terms."""

from dataclasses import dataclass, field

import numpy as np

from quantkit.numerics.affine import Array

_DIGIT_BITS = 24


@dataclass
class ExactSum:
    """A vector of sums in base 2^24. Digits are int64 and never carry, which leaves room for 2^39 terms."""

    size: int
    digits: dict[int, Array] = field(default_factory=dict)

    def add(self, rows: Array) -> None:
        """Add each row of a finite [terms, size] array."""
        rest = rows.astype(np.float64)
        while largest := np.abs(rest).max(initial=0):
            place = (int(np.frexp(largest)[1]) - 1) // _DIGIT_BITS
            unit = 2.0 ** (place * _DIGIT_BITS)
            digit = (rest / unit).astype(np.int64)
            rest -= digit * unit
            self.digits[place] = self.digits.get(place, 0) + digit.sum(axis=0)

    def merge(self, other: "ExactSum") -> None:
        """Add all the terms of `other`."""
        for place, digit in other.digits.items():
            self.digits[place] = self.digits.get(place, 0) + digit

    def total(self) -> Array:
        """The sums, rounded to float64."""
        places = sorted(self.digits)
        return sum((self.digits[place] * 2.0 ** (place * _DIGIT_BITS) for place in places), np.zeros(self.size))
