"""The rules that scale an int32 accumulator to an 8-bit step. docs/arithmetic.md derives them."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from quantkit.numerics.affine import Array

Rounding = Literal["acl", "acl-24", "onnx"]
Rule = Literal["single", "double", "float", "quotient", "line", "line by fma"]
# ACL's vector loops take this many values at a time. A scalar loop, which may round differently, takes the rest.
ACL_BLOCK = 16
# Adding this to a float32 below 2^22 rounds it to an integer, halves to even, and leaves that in the low bits.
ROUNDER = 1.5 * 2**23


def rule_for(rounding: Rounding, depthwise: bool) -> Rule:
    """ACL 52 and later round once, except in depthwise layers; ACL 24 rounds twice everywhere."""
    if rounding == "onnx":
        return "float"
    return "double" if depthwise or rounding == "acl-24" else "single"


def round_half_away(real: Array | float) -> Array:
    """The nearest integer, as float64, with halves going away from zero."""
    real = np.asarray(real, np.float64)
    return np.asarray(np.copysign(np.floor(np.abs(real) + 0.5), real))


def fma(x: ArrayLike, factor: ArrayLike, addend: ArrayLike) -> Array:
    """x * factor + addend as a float32, without rounding the product, which float64 holds exactly."""
    return np.asarray(np.asarray(x, np.float64) * np.asarray(factor) + np.asarray(addend), np.float32)


def shift_half_up(value: Array, bits: Array | int) -> Array:
    """value / 2^bits to the nearest integer, with halves going up."""
    return np.asarray((value + (np.left_shift(1, bits, dtype=np.int64) >> 1)) >> bits)


def round_once(accumulator: Array, multiplier: Array, shift: Array) -> Array:
    """Arm's SQDMULH, which floors, then SRSHL."""
    product, right = _product(accumulator, multiplier, shift)
    return shift_half_up(product >> 31, right)


def round_twice(accumulator: Array, multiplier: Array, shift: Array) -> Array:
    """Arm's SQRDMULH, with halves going up, then a shift with halves going away from zero."""
    product, right = _product(accumulator, multiplier, shift)
    high = shift_half_up(product, 31)
    return shift_half_up(high - ((high < 0) & (right > 0)), right)


def round_in_float(accumulator: Array, scale: Array) -> Array:
    """ONNX: multiply in float32 and round halves to even. The result is float32, as it may pass any integer type."""
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(accumulator.astype(np.float32) * scale.astype(np.float32)))


def _product(accumulator: Array, multiplier: Array, shift: Array) -> tuple[Array, Array]:
    """The 64-bit product and the right shift still due. The left shift wraps in int32, as it does on Arm."""
    shift = shift.astype(np.int64)
    shifted = (accumulator.astype(np.int64) << np.clip(-shift, 0, 32)).astype(np.int32)
    return shifted.astype(np.int64) * multiplier, np.clip(shift, 0, 40)
