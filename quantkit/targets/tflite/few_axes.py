"""Gives operators four axes at most, by taking neighbours as one. Arm NN has no more, and other runtimes often not."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import Any

from quantkit.graph.tflite.network import Tensor
from quantkit.numerics.affine import Affine
from quantkit.targets.tflite.emitter import MOST_AXES, Emitter

_REDUCING = ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
_BROADCASTING = (
    *("ADD", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "MUL", "POW", "PRELU", "SELECT_V2", "SUB"),
    *("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "LOGICAL_AND", "LOGICAL_OR", "NOT_EQUAL"),
    "SQUARED_DIFFERENCE",
)


class FewAxes(Emitter):
    """Rules that compute may emit tensors of any rank. Those that move values go `along` one axis at a time."""

    def emit(
        self, kind: str, inputs: Sequence[Tensor | None], shape: Sequence[int], result: Affine | str, **options: Any
    ) -> Tensor:
        operands = [x for x in inputs if x]
        if len(shape) <= MOST_AXES or not (runs := _runs(kind, operands, shape)):
            return super().emit(kind, inputs, shape, result, **options)
        narrow = _joined(shape, runs)
        if kind in _REDUCING:
            x = self.view(operands[0], _joined(operands[0].shape, runs))
            operands = [x, self.integers([at for at, size in enumerate(x.shape) if size != narrow[at]] or [0])]
        else:
            operands = [self.view(x, _joined((1,) * (len(shape) - len(x.shape)) + x.shape, runs)) for x in operands]
        return self.view(super().emit(kind, operands, narrow, result, **options), shape)

    def along(self, x: Tensor, axis: int, operation: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Apply what changes only the size of one axis."""
        if len(x.shape) <= MOST_AXES:
            return operation(x, axis)
        narrow, place = self.around(x, axis)
        result = operation(narrow, place)
        return self.view(result, (*x.shape[:axis], result.shape[place], *x.shape[axis + 1 :]))

    def around(self, x: Tensor, axis: int) -> tuple[Tensor, int]:
        """With all that is before an axis joined, and all that is after it; and where the axis then is."""
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        if after == 1:
            return self.view(x, (1, 1, before, x.shape[axis])), 3
        return self.view(x, (1, before, x.shape[axis], after)), 2


def _runs(kind: str, operands: list[Tensor], shape: Sequence[int]) -> list[list[int]] | None:
    """Four runs of neighbouring axes that the operator treats alike, if there are such."""
    rank = len(shape)
    sizes = [(1,) * (rank - len(x.shape)) + x.shape for x in operands]
    keys: list[Hashable]
    if kind in _BROADCASTING:
        keys = [tuple(own[axis] > 1 for own in sizes) if shape[axis] > 1 else None for axis in range(rank)]
    elif kind in _REDUCING:
        keys = [shape[axis] > 1 if sizes[0][axis] > 1 else None for axis in range(rank)]
    elif (kind == "BATCH_MATMUL" and sizes[0][:-2] == sizes[1][:-2]) or (kind != "RESHAPE" and len(operands) == 1):
        keys = [max(axis, rank - 3) for axis in range(rank)]
    else:
        return None
    counted = (axis for axis in range(rank) if keys[axis] is not None)
    runs = [list(run) for _, run in groupby(counted, keys.__getitem__)]
    return [[]] * (MOST_AXES - len(runs)) + runs if len(runs) <= MOST_AXES else None


def _joined(shape: Sequence[int], runs: list[list[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in run) for run in runs]
