"""Computes only the tokens that a model keeps.

A vision transformer ends by taking its class token. All that comes after the last attention treats each token by
itself, so the SLICE can move up to there. That saves a twentieth of the work, and changes no value.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quantkit.graph.tflite.network import Operator, Tensor
from quantkit.targets.tflite.emitter import Emitter

_LAYERS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
_ELEMENTWISE = "ADD", "DEQUANTIZE", "GELU", "LOGISTIC", "MUL", "QUANTIZE", "RELU", "RSQRT", "SUB", "TANH"


def with_early_slices(state: Emitter, operators: list[Operator], outputs: Collection[Tensor]) -> list[Operator]:
    """The operators that a SLICE has passed are still there, but no output needs them."""
    readers = defaultdict[Tensor | None, set[Operator]](set)
    for operator in operators:
        for x in operator.inputs:
            readers[x].add(operator)
    result = []
    for place, operator in enumerate(operators):
        passed = [operator]
        if rows := _kept_rows(operator):
            for earlier in reversed(operators[:place]):
                y = earlier.outputs[0]
                if y not in outputs and readers[y].issubset(passed) and _works_by_row(earlier):
                    passed.append(earlier)
        if rows and any(each.kind in _LAYERS for each in passed):
            result += _on_rows(state, passed[:0:-1], operator, rows)
        else:
            result.append(operator)
    return result


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _kept_rows(operator: Operator) -> range | None:
    """Those that a SLICE takes, if they are whole and follow each other."""
    if operator.kind != "SLICE":
        return None
    (x, start, _), (y,) = operator.inputs, operator.outputs
    if not (x and start) or start.data is None or len(x.shape) < 2 or x.shape[-1] != y.shape[-1]:
        return None
    corners = np.array([start.data, start.data + y.shape - 1])[:, :-1]
    first, last = np.ravel_multi_index(tuple(corners.T), x.shape[:-1]).tolist()
    return range(first, last + 1) if last + 1 - first == _rows(y) else None


def _works_by_row(operator: Operator) -> bool:
    """Whether each row of the result depends on that row of the inputs alone."""
    kind, (x, *rest), y = operator.kind, filter(None, operator.inputs), operator.outputs[0]
    if kind in _ELEMENTWISE:
        return all(_rows(each) == (_rows(y) if each.data is None else 1) for each in (x, *rest))
    if _rows(x) != _rows(y) or len(y.shape) < 2:
        return False
    if kind.endswith("CONV_2D"):
        return rest[0].shape[1:3] == (1, 1)
    if kind in ("MEAN", "SUM"):
        return y.shape == (*x.shape[:-1], 1)
    return kind in ("FULLY_CONNECTED", "RESHAPE")


def _on_rows(state: Emitter, passed: list[Operator], selection: Operator, rows: range) -> list[Operator]:
    """The same operators on these rows of their inputs, ending in the SLICE's result."""
    known, parts = len(state.operators), dict[Tensor, Tensor]()
    state.stem = selection.outputs[0].name

    def shape(x: Tensor) -> tuple[int, ...]:
        return (*[1] * (len(x.shape) - 2), len(rows), x.shape[-1])

    def part(x: Tensor) -> Tensor:
        if x not in parts:
            size = len(rows), x.shape[-1]
            matrix, bounds = state.copy(x, (_rows(x), x.shape[-1])), map(state.integers, ((rows.start, 0), size))
            parts[x] = state.view(state.move("SLICE", matrix, list(bounds), size), shape(x))
        return parts[x]

    for operator in passed:
        inputs, (y,) = [part(x) if x and x.data is None else x for x in operator.inputs], operator.outputs
        if operator.kind == "RESHAPE" and inputs[0]:
            parts[y] = state.view(inputs[0], shape(y))
        else:
            parts[y] = state.emit(operator.kind, inputs, shape(y), y.affine or y.dtype, **operator.options)
    state.copy(parts[passed[-1].outputs[0]], selection.outputs[0].shape)
    return [*state.operators[known:-1], replace(state.operators[-1], outputs=selection.outputs)]
