"""Normalizations, in float or in 16-bit integers.

One scale cannot hold the variances of both loud and quiet tokens, since a square doubles the range in bits. In integers
a tensor is therefore normalized twice. The first time brings every token near a variance of 1, however coarsely, and
the second is then precise. Every scale follows from a bound, so nothing inside a norm needs calibration.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, is_used
from quantkit.numerics.affine import Affine
from quantkit.targets.qdq.widths import widened
from quantkit.targets.tflite.conversion import Conversion, Rule
from quantkit.targets.tflite.elementwise import applied, combined
from quantkit.targets.tflite.emitter import Held, require
from quantkit.targets.tflite.reductions import mean

_TOP_LEVEL = 32767
# RSQRT is a table with 256 straight pieces over the positive levels, and is right from the second on.
_PIECES = 256
# Room for what rounding and that table add to a bound.
_SPARE = 1.1
# Past so many standard deviations values are clipped, or the squares of the usual ones would be too coarse.
_MOST_DEVIATIONS = 45
_TINY = 1e-30


def normalization(state: Conversion, node: ir.Node) -> None:
    """LayerNormalization, RMSNormalization or InstanceNormalization."""
    require(not any(map(is_used, node.outputs[1:])), "its statistics are used")
    x, by_channel = state.operand(node.inputs[0]), is_op(node, "InstanceNormalization")
    result = state.ending(node.outputs[0], [x]).affine if _has_constant_terms(state, node) else None
    axes = range(2 if by_channel else attribute(node, "axis", -1) % len(x.shape), len(x.shape))
    x = _normalized(state, x, axes, attribute(node, "epsilon", 1e-5), not is_op(node, "RMSNormalization"), result)
    gain, bias = (state.real(state.operand(value)) if value else None for value in (*node.inputs[1:], None)[:2])
    for kind, term in (("MUL", gain), ("ADD", bias)):
        if term is not None:
            shaped = state.reshaped(term, term.shape + (1,) * len(axes)) if by_channel else term
            x = _with_term(state, kind, x, shaped, result if term is (bias or gain) else None)
    state.define(node.outputs[0], Held(state.converted(x.tensor, result), x.order))


def unit_length(state: Conversion, node: ir.Node) -> None:
    """LpNormalization. A vector of zeros stays as it is."""
    (x, ending), axis = state.begin(node), attribute(node, "axis", -1)
    count = x.shape[axis]
    if attribute(node, "p", 2) == 1:
        x = state.real(x)
        x = combined(state, "DIV", x, combined(state, "ADD", mean(state, applied(state, "ABS", x), [axis]), _TINY))
        factor = 1 / count
    else:
        x, factor = _normalized(state, x, [axis], _TINY, False, ending.affine), count**-0.5
    x = _with_term(state, "MUL", x, Held.plain(state.levels(np.array(factor), None)), ending.affine)
    state.define(node.outputs[0], Held(state.converted(x.tensor, ending.affine), x.order))


def _has_constant_terms(state: Conversion, node: ir.Node) -> bool:
    return not any(value in state.held for value in node.inputs[1:])


def _normalized(
    state: Conversion, x: Held, axes: Sequence[int], epsilon: float, centres: bool, result: Affine | None
) -> Held:
    """With a mean square of 1 along the axes: in 16 bits if the result is to be quantized, and else in float."""
    if result is None or x.affine is None:
        x = state.real(x)
        x = combined(state, "SUB", x, mean(state, x, axes)) if centres else x
        variance = mean(state, combined(state, "MUL", x, x), axes)
        return combined(state, "MUL", x, applied(state, "RSQRT", combined(state, "ADD", variance, epsilon)))
    # Taking off the mean can double a value, for which a tensor of 16 bits has room.
    span = x.affine if x.affine.bits > 8 else _wide(x.affine.steps * x.affine.scale)
    x = Held(state.converted(x.tensor, span), x.order)
    x = combined(state, "SUB", x, mean(state, x, axes, span), span) if centres else x
    largest = min(math.sqrt(math.prod(x.shape[axis] for axis in axes)), _MOST_DEVIATIONS)

    rough = _inverse_root(state, _mean_square(state, x, axes, _bound(x) ** 2), epsilon)
    x = combined(state, "MUL", x, rough, _wide(_SPARE * largest))
    variance, unit = _mean_square(state, x, axes, _SPARE**2), _wide(_SPARE**2)
    # The first factor has scaled the variance, so it scales epsilon too.
    if epsilon * _bound(rough) ** 2 > unit.scale / 2:
        floor = combined(state, "MUL", rough, epsilon, _wide(epsilon * _bound(rough)))
        variance = combined(state, "ADD", variance, combined(state, "MUL", floor, rough, unit), unit)
    return combined(state, "MUL", x, _table_root(state, variance), _wide(_SPARE * largest))


def _mean_square(state: Conversion, x: Held, axes: Sequence[int], bound: float) -> Held:
    return mean(state, combined(state, "MUL", x, x, _wide(_bound(x) ** 2)), axes, _wide(bound))


def _inverse_root(state: Conversion, variance: Held, epsilon: float) -> Held:
    """About 1 / sqrt(variance + epsilon) down to the lowest level, and never much more.

    The table is asked for a value that is raised out of its first piece, and then for what that left undone.
    """
    whole = _wide(_SPARE * (_bound(variance) + epsilon))
    # Rounding has lowered the variance by less than this.
    least = epsilon + 1.5 * whole.scale
    variance = combined(state, "ADD", variance, least, whole)
    first = _table_root(state, combined(state, "ADD", variance, _bound(variance) / _PIECES, whole))
    deviation = combined(state, "MUL", variance, first, _wide(math.sqrt(_bound(variance))))
    left = combined(state, "MUL", deviation, first, _wide(_SPARE))
    return combined(state, "MUL", first, _table_root(state, left), _wide(_SPARE / math.sqrt(least)))


def _table_root(state: Conversion, x: Held) -> Held:
    """RSQRT, which saturates within the table's first piece."""
    return applied(state, "RSQRT", x, _wide(math.sqrt(_PIECES / _bound(x))))


def _with_term(state: Conversion, kind: str, x: Held, term: Held, result: Affine | None) -> Held:
    """Times a gain or plus a bias. The last such step is given the norm's `result`, and has the range of that."""
    if x.affine is None or term.tensor.data is None:
        return combined(state, kind, x, term)
    size = float(np.abs(term.tensor.data).max())
    bound = _bound(x) * size if kind == "MUL" else _bound(x) + size
    affine = _wide(bound) if result is None else result if result.bits > 8 else widened(result)
    return combined(state, kind, x, term, affine)


def _wide(bound: float) -> Affine:
    return Affine.covering(-bound, bound, "int16", symmetric=True)


def _bound(x: Held) -> float:
    assert x.affine
    return x.affine.scale * _TOP_LEVEL


RULES: dict[str, Rule] = {
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization", "RMSNormalization"), normalization),
    "LpNormalization": unit_length,
}
