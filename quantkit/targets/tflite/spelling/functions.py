"""Elementwise functions and reductions for which LiteRT has no operator."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, scalar
from quantkit.graph.patterns import clip_bounds, integers
from quantkit.targets.tflite.conversion import known
from quantkit.targets.tflite.emitter import NoForm, require
from quantkit.targets.tflite.spelling.term import Formula, Term

# Erf(x) is Tanh(x * p(x * x)) within 3e-6, for this polynomial from a weighted fit. Past the limit it is 1.
_ERF_POLYNOMIAL, _ERF_LIMIT = (3.2246121e-05, -0.00041515415, -0.00049678695, 0.1029329, 1.1283582), 3.6
_LARGEST_WHOLE_POWER = 8


def _erf(node: ir.Node, x: Term) -> Term:
    x = x.at_least(-_ERF_LIMIT).at_most(_ERF_LIMIT)
    square, (highest, *rest, lowest) = x * x, _ERF_POLYNOMIAL
    total = square * highest
    for coefficient in rest:
        total = (total + coefficient) * square
    return ((total + lowest) * x).op("Tanh")


def gelu(node: ir.Node, x: Term) -> Term:
    """For the runtimes that lack GELU."""
    if attribute(node, "approximate") == "tanh":
        return x * (((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).op("Tanh") * 0.5 + 0.5)
    return x * ((x * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5)


def _power(node: ir.Node, x: Term, exponent: Term) -> Term | None:
    """Products and roots where they do, since neither XNNPACK nor LiteRT Micro has POW."""
    number = scalar(exponent.value) if len(exponent.shape) <= len(x.shape) else None
    if number is None or not 0 < abs(number) <= _LARGEST_WHOLE_POWER or number % 0.5:
        return None if exponent.dtype == x.dtype else x.op("Pow", exponent.cast(x.dtype))
    factors = [x] * int(abs(number)) + ([x.op("Sqrt")] if number % 1 else [])
    product = reduce(Term.__mul__, factors)
    return product if number > 0 else 1 / product


def _of_many(node: ir.Node, *operands: Term) -> Term | None:
    if is_op(node, "Max", "Min"):
        return None if len(operands) == 2 else reduce(lambda a, b: a.op(node.op_type, b), operands)
    total = reduce(Term.__add__, operands)
    return total / len(operands) if is_op(node, "Mean") else total


def _clip(node: ir.Node, x: Term, low: Term | None = None, high: Term | None = None) -> Term | None:
    """Of integers, or between computed bounds."""
    if clip_bounds(node) is not None:
        return None
    x = x if low is None else x.at_least(low)
    return x if high is None else x.at_most(high)


def _exponential_unit(x: Term, alpha: float, slope: float = 1.0) -> Term:
    return x.op("Relu") + ((x.at_most(0) * slope).op("Exp") - 1) * alpha


def _shrink(node: ir.Node, x: Term) -> Term:
    bias, limit = float(attribute(node, "bias", 0.0)), float(attribute(node, "lambd", 0.5))
    return (x - x.op("Sign") * bias).where(x.op("Abs") > limit, 0)


def _is_infinite(node: ir.Node, x: Term) -> Term:
    signs = [sign for sign, name in ((1, "positive"), (-1, "negative")) if attribute(node, f"detect_{name}", 1)]
    return (x.op("Abs") if len(signs) == 2 else x * sum(signs)).equals(np.inf)


def _axes(node: ir.Node, x: Term) -> tuple[int, ...]:
    if (axes := integers(node, 1, "axes")) is None:
        raise NoForm("its axes are computed at run time")
    require(axes or not attribute(node, "noop_with_empty_axes"), "it has no axes")
    return axes or tuple(range(len(x.shape)))


def _summed(node: ir.Node, x: Term) -> Term:
    return x.reduced("ReduceSum", _axes(node, x), attribute(node, "keepdims", 1))


def _log_sum_exp(node: ir.Node, x: Term, *_: Term) -> Term:
    """Less the largest value, so that nothing overflows."""
    largest = x.reduced("ReduceMax", _axes(node, x))
    total = _summed(node, (x - largest).op("Exp")).op("Log")
    return total + largest.reshaped(*total.shape)


def _hardmax(node: ir.Node, x: Term) -> Term:
    axis = attribute(node, "axis", -1)
    return x.op("ArgMax", axis=axis).equals(x.positions(axis)).cast(x.dtype)


def _last_of_equals(node: ir.Node, x: Term) -> Term | None:
    if not attribute(node, "select_last_index"):
        return None
    axis: int = attribute(node, "axis", 0)
    backwards = x.part(axis, -1, -x.shape[axis] - 1, -1)
    return x.shape[axis] - 1 - backwards.op(node.op_type, axis=axis, keepdims=attribute(node, "keepdims", 1))


def _group_norm(node: ir.Node, x: Term, gain: Term, bias: Term) -> Term:
    """Before opset 21, the gain and the bias have one number for each group."""
    groups = attribute(node, "num_groups")
    grouped = x.reshaped(x.shape[0], groups, x.shape[1] // groups, -1)
    centred = grouped - grouped.reduced("ReduceMean", (2, 3))
    variance = (centred * centred).reduced("ReduceMean", (2, 3)) + float(attribute(node, "epsilon", 1e-5))
    factor = gain.reshaped(1, groups, -1, 1) / variance.op("Sqrt")
    return (centred * factor + bias.reshaped(1, groups, -1, 1)).reshaped(*x.shape)


def _local_response_norm(node: ir.Node, x: Term) -> Term:
    size, channels = attribute(node, "size"), x.shape[1]
    pads = np.zeros((2, len(x.shape)), np.int64)
    pads[:, 1] = (size - 1) // 2, math.ceil((size - 1) / 2)
    squares = (x * x).op("Pad", pads.ravel())
    total = reduce(Term.__add__, (squares.part(1, start, start + channels) for start in range(size)))
    base: Term = total * (attribute(node, "alpha", 1e-4) / size) + attribute(node, "bias", 1.0)
    return x * (base.op("Log") * -float(attribute(node, "beta", 0.75))).op("Exp")


def _one_hot(node: ir.Node, indices: Term, depth: Term, values: Term) -> Term:
    count, (off, on) = int(known(depth.value).item()), known(values.value)
    axis = attribute(node, "axis", -1) % (len(indices.shape) + 1)
    indices = indices.cast(np.int64).op("Unsqueeze", [axis])
    places = np.arange(count).reshape(-1, *(1,) * (len(indices.shape) - 1 - axis))
    return values.like(on).where(indices.equals(places).op("Or", indices.equals(places - count)), off)


def _triangle(node: ir.Node, x: Term, diagonal: Term | None = None) -> Term:
    offset, ones = 0 if diagonal is None else known(diagonal.value).item(), np.ones(x.shape[-2:], bool)
    return x.where(x.constant(np.triu(ones, offset) if attribute(node, "upper", 1) else np.tril(ones, offset)), 0)


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _last_of_equals),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _of_many),
    "Abs": lambda _, x: None if x.dtype.kind == "f" else x.at_least(0 - x),
    "Celu": lambda node, x: _exponential_unit(x, attribute(node, "alpha", 1.0), 1 / attribute(node, "alpha", 1.0)),
    "Clip": _clip,
    "Cosh": lambda _, x: (x.op("Exp") + (x * -1).op("Exp")) * 0.5,
    "Erf": _erf,
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "IsInf": _is_infinite,
    "IsNaN": lambda _, x: x.equals(x).op("Not"),
    "LRN": _local_response_norm,
    "Mod": lambda node, a, b: a.op("Abs").op("Mod", b.op("Abs")) * a.op("Sign") if attribute(node, "fmod") else None,
    "Neg": lambda _, x: None if x.dtype.kind == "f" else 0 - x,
    "OneHot": _one_hot,
    "Pow": _power,
    "ReduceL1": lambda node, x, *_: _summed(node, x.op("Abs")),
    "ReduceLogSum": lambda node, x, *_: _summed(node, x).op("Log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": lambda node, x, *_: _summed(node, x * x),
    "Selu": lambda node, x: (
        _exponential_unit(x, attribute(node, "alpha", 1.6732632)) * attribute(node, "gamma", 1.050701)
    ),
    "Shrink": _shrink,
    "Sign": lambda _, x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "Sinh": lambda _, x: (x.op("Exp") - (x * -1).op("Exp")) * 0.5,
    "Softsign": lambda _, x: x / (x.op("Abs") + 1),
    "Swish": lambda node, x: x * (x * attribute(node, "alpha", 1.0)).op("Sigmoid"),
    "Tan": lambda _, x: x.op("Sin") / x.op("Cos"),
    "ThresholdedRelu": lambda node, x: x.where(x > attribute(node, "alpha", 1.0), 0),
    "Trilu": _triangle,
}
