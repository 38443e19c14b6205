"""Keeps Arm NN from computing the parts of a concatenation in place.

It does so where nothing else reads them, but ACL's elementwise kernels then ignore the gaps between a part's rows and
give wrong values. One part from an operator that Arm NN never computes in place is enough to stop it.
"""

import math
from collections import Counter
from collections.abc import Collection

from quantkit.graph.tflite.network import VALID, Operator, Tensor
from quantkit.targets.tflite.emitter import Emitter

_NEVER_IN_PLACE = ("CONV_2D", "DEPTHWISE_CONV_2D", "DEQUANTIZE", "MAX_POOL_2D", "MEAN", "QUANTIZE")
_POINT = {"strideH": 1, "strideW": 1, "filterHeight": 1, "filterWidth": 1, "padding": VALID}


def with_safe_concatenations(state: Emitter, operators: list[Operator], outputs: Collection[Tensor]) -> list[Operator]:
    """The same function, with a copy before each concatenation that needs one."""
    readers = Counter([*outputs, *(tensor for operator in operators for tensor in operator.inputs)])
    kinds = {tensor: operator.kind for operator in operators for tensor in operator.outputs}
    state.operators = []
    for operator in operators:
        if operator.kind == "CONCATENATION":
            parts, (result,) = [tensor for tensor in operator.inputs if tensor], operator.outputs
            axis, rank, state.stem = operator.options["axis"], len(result.shape), result.name
            in_place = math.prod(result.shape[:axis]) > 1 and all(readers[x] == 1 and x in kinds for x in parts)
            # Arm NN looks at what made the parts only for the last two axes.
            in_place = in_place and (result.affine is not None or result.dtype == "float32")
            plain = rank in (3, 4) and axis >= rank - 2
            if in_place and not (plain and any(kinds[x] in _NEVER_IN_PLACE for x in parts)):
                operator = _with_a_copy(state, parts, result, axis, plain and result.affine is not None)
        state.operators.append(operator)
    return state.operators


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
