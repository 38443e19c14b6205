"""Activations, norms and quantizers as formulas. A NaN stays a NaN, except where it is quantized."""

from collections.abc import Sequence
from math import e, factorial, log2, pi, sqrt

import numpy as np

from quantkit.engine.ops.formula import Formula, Term, apply
from quantkit.numerics.affine import Affine

# Minimax polynomials, highest power first. 2^x on [-1/2, 1/2], with a relative error of 1e-7:
_EXP2 = (0.00132647436, 0.00967151858, 0.0555073358, 0.240222424, 0.693147004, 1.0)
# log2 of the normal distribution's tail beyond x, on [0, 6], fitted so that GELU and erf are within 1e-6:
_LOG2_TAIL = (-0.00051215681, 0.00735595776, -0.0524943173, -0.45929423, -1.15108466, -1.0)
_TAIL_END = 6.0
# Shorter ones, for values that are about to be rounded to 8 bits. 2^x with a relative error of 1e-4:
_SHORT_EXP2 = (0.0550087885, 0.242211825, 0.693283038, 1.0)
# The eighth root of the tail, on [0, 5], fitted so that GELU is within 7e-5:
_ROOT_OF_TAIL = (0.000640884598, 0.00189239967, -0.0344583446, -0.0906837843, 0.917004043)
_ROOT_END = 5.0


def clamp(x: Formula, low: Term | None, high: Term | None) -> Formula:
    raised = x if low is None else apply("max", low, x)
    return raised if high is None else apply("min", high, raised)


def exp(x: Formula) -> Formula:
    return _exp2(clamp(x * log2(e), -126, 129))


def log(x: Formula) -> Formula:
    """x is a power of two times a factor near 1. A first power brings it within the range of the second."""
    shift = apply("if negative", x - 1, 32, -32)
    scaled = x * apply("half power of two", shift + 1)
    exponent = clamp(apply("round", apply("fma", apply("bits", scaled), 2**-23, -127)), -120, 120)
    factor = scaled * apply("half power of two", exponent * -1 + 1)
    finite = apply("fma", exponent - shift, 1 / log2(e), _log_of_ratio((factor - 1) / (factor + 1)))
    positive = apply("if negative", x * 0.5 - 2e38, finite, x)
    return apply("if negative", x * -1, positive, apply("divide", -1, apply("sqrt", x) + 0))


def softplus(x: Formula) -> Formula:
    power = exp(apply("abs", x) * -1)
    return clamp(x, 0, None) + _log_of_ratio(power / (power + 2))


def elu(x: Formula, alpha: Term, width: Term = 1) -> Formula:
    return apply("if negative", x, (exp(x / width) - 1) * alpha, x)


def sine(x: Formula, quarter_turns: int = 0) -> Formula:
    """One quarter turn gives the cosine."""
    half_turns = nearest(apply("fma", x, 1 / pi, quarter_turns / 2))
    rest, coarse_pi, multiple = x, float(np.float32(pi)), half_turns - quarter_turns / 2
    for part in (coarse_pi, pi - coarse_pi):
        rest = apply("fma", multiple, -part, rest)
    rest, odd = clamp(rest, -2, 2), apply("abs", half_turns - nearest(half_turns * 0.5) * 2)
    series = _polynomial(rest * rest, [(-1) ** n / factorial(2 * n + 1) for n in range(6, -1, -1)])
    return rest * series * apply("fma", odd, -2, 1)


def sigmoid(x: Formula) -> Formula:
    return apply("divide", 1, _exp2(clamp(x * -log2(e), -126, 129)) + 1)


def tanh(x: Formula) -> Formula:
    """Near zero the quotient would cancel, so the series takes over."""
    series = x * _polynomial(x * x, (-17 / 315, 2 / 15, -1 / 3, 1))
    return apply("if negative", apply("abs", x) - 0.2, series, apply("fma", sigmoid(x + x), 2, -1))


def erf(x: Formula) -> Formula:
    size = apply("fma", _tail(clamp(apply("abs", x) * sqrt(2), None, _TAIL_END)), -2, 1)
    return apply("if negative", x, size * -1, size)


def gelu(x: Formula) -> Formula:
    """Relu, less |x| times the tail beyond |x|."""
    distance = clamp(apply("abs", x), None, _TAIL_END)
    return clamp(x, 0, None) - distance * _tail(distance)


def short_gelu(x: Formula) -> Formula:
    """Half the instructions of `gelu`."""
    distance = clamp(apply("abs", x), None, _ROOT_END)
    tail = _polynomial(distance, _ROOT_OF_TAIL)
    for _ in range(3):
        tail = tail * tail
    return apply("fma", distance * -1, tail, apply("max", x, 0))


def gelu_by_tanh(x: Formula) -> Formula:
    return x * sigmoid(x * _polynomial(x * x, (0.044715 * sqrt(8 / pi), sqrt(8 / pi))))


def softmax(x: Formula, short: bool = False) -> Formula:
    powers = _exp2(clamp((x - apply("largest", x)) * log2(e), -126, None), _SHORT_EXP2 if short else _EXP2)
    return powers * apply("divide", 1, apply("sum", powers))


def log_softmax(x: Formula) -> Formula:
    shifted = x - apply("largest", x)
    return shifted - log(apply("sum", exp(shifted)))


def mean(x: Formula, count: int) -> Formula:
    return apply("sum", x) / Formula.constant(count)


def standardized(x: Formula, count: int, epsilon: float, centres: bool = True) -> Formula:
    """LayerNorm before its gain and bias."""
    centred = x - mean(x, count) if centres else x
    return centred * apply("divide", 1, apply("sqrt", mean(centred * centred, count) + Formula.constant(epsilon)))


def nearest(x: Formula) -> Formula:
    """The nearest integer, halves to even. From 2^23 on, every float32 is one."""
    coarse = apply("round", x * 2**-12) * 2**12
    return apply("if negative", apply("abs", x) - 2**23, coarse + apply("round", x - coarse), x)


def floor(x: Formula) -> Formula:
    whole = nearest(x)
    return apply("if negative", x - whole, whole - 1, whole)


def quantized(x: Formula, affine: Affine, divides: bool) -> Formula:
    """ONNX divides by the scale, and ACL multiplies by its reciprocal."""
    scale = np.float32(affine.scale)
    steps = x / Formula.constant(float(scale)) if divides else x * Formula.constant(float(1 / scale))
    return apply("level", steps, Formula.constant(affine.zero_point), *affine.levels)


def dequantized(levels: Formula, affine: Affine) -> Formula:
    return (levels - Formula.constant(affine.zero_point)) * Formula.constant(affine.scale)


def _exp2(x: Formula, near_zero: Sequence[float] = _EXP2) -> Formula:
    """For x from -126, which gives 0, to 129, which gives infinity."""
    return _polynomial(x - apply("round", x), [2 * own for own in near_zero]) * apply("half power of two", x)


def _log_of_ratio(x: Formula) -> Formula:
    """log((1 + x) / (1 - x)), for x up to 1/3 in size."""
    return x * _polynomial(x * x, [2 / power for power in range(13, 0, -2)])


def _tail(distance: Formula) -> Formula:
    return _exp2(_polynomial(distance, _LOG2_TAIL))


def _polynomial(x: Formula, coefficients: Sequence[float]) -> Formula:
    value = apply("fma", x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        value = apply("fma", value, x, coefficient)
    return value
