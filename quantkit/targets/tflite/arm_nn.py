"""Copies that keep Arm NN from two optimizations with which it gives wrong results."""

import math
from collections import Counter
from collections.abc import Collection

from quantkit.graph.tflite.network import VALID, Operator, Tensor
from quantkit.targets.tflite.emitter import Emitter

_NEVER_IN_PLACE = ("CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE", "MAX_POOL_2D", "MEAN", "QUANTIZE")
_WINDOWS = ("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
_POINT = {"strideH": 1, "strideW": 1, "filterHeight": 1, "filterWidth": 1, "padding": VALID}


def with_safeguards(state: Emitter, operators: list[Operator], outputs: Collection[Tensor]) -> list[Operator]:
    """The same function, with a copy before each operator that needs one."""
    readers = Counter([*outputs, *(tensor for operator in operators for tensor in operator.inputs)])
    makers = {tensor: operator for operator in operators for tensor in operator.outputs}
    state.operators = []
    for operator in operators:
        operands, result = [tensor for tensor in operator.inputs if tensor], operator.outputs[0]
        state.stem = result.name
        if operands[0] in makers and _misreads_padding(operator, makers[operands[0]]):
            operator.inputs[0] = state.copy(operands[0], operands[0].shape)
        elif operator.kind == "CONCATENATION" and (result.affine or result.dtype == "float32"):
            # Arm NN computes the parts in place where nothing else reads them, but ACL's elementwise kernels then
            # ignore the gaps between a part's rows. One part from an operator that is never in place stops it.
            axis, rank = operator.options["axis"], len(result.shape)
            in_place = math.prod(result.shape[:axis]) > 1 and all(readers[x] == 1 and x in makers for x in operands)
            # It looks at what made the parts only for the last two axes.
            plain = rank in (3, 4) and axis >= rank - 2
            if in_place and not (plain and any(makers[x].kind in _NEVER_IN_PLACE for x in operands)):
                operator = _with_a_copy(state, operands, result, axis, plain and result.affine is not None)
        state.operators.append(operator)
    return state.operators


def _misreads_padding(operator: Operator, before: Operator) -> bool:
    """A window takes in the padding before it as zeros, even a mirrored one, and even where ACL then refuses it."""
    if before.kind == "MIRROR_PAD":
        return operator.kind in (*_WINDOWS, "PAD")
    if before.kind != "PAD" or operator.kind not in _WINDOWS:
        return False
    if weights := next(iter(operator.inputs[1:]), None):
        return operator.kind == "CONV_2D" and weights.shape[1:3] == (1, 1)
    widths, window = before.inputs[1], (operator.options["filterHeight"], operator.options["filterWidth"])
    return widths is not None and widths.data is not None and bool((widths.data[1:3].max(axis=1) >= window).any())


def _with_a_copy(state: Emitter, parts: list[Tensor], result: Tensor, axis: int, as_it_is: bool) -> Operator:
    """The last operator of those that make the result."""
    rows = math.prod(result.shape[:axis])
    parts = parts if as_it_is else [state.view(x, (1, 1, rows, math.prod(x.shape[axis:]))) for x in parts]
    least = min(parts, key=lambda x: math.prod(x.shape))
    kind, options = ("QUANTIZE", {}) if least.affine else ("MAX_POOL_2D", _POINT)
    parts[parts.index(least)] = state.move(kind, least, [], least.shape, **options)
    if as_it_is:
        return Operator("CONCATENATION", list(parts), [result], {"axis": axis})
    whole = state.move("CONCATENATION", parts[0], parts[1:], (1, 1, rows, sum(x.shape[3] for x in parts)), axis=3)
    return Operator("RESHAPE", [whole, state.integers(result.shape)], [result], {"newShape": list(result.shape)})
