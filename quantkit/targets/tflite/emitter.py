"""Adds operators to a network, and holds each ONNX tensor in whichever order of axes is cheapest."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import mul
from typing import Any

import numpy as np

from quantkit.graph.names import Names
from quantkit.graph.tflite.network import CHANNELS_LAST, Operator, Order, Quantization, Tensor, inverse
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.tflite.runtimes import DeviceRuntime

Shape = tuple[int, ...]
MOST_AXES = 4


class NoForm(Exception):
    """A rule's reason why no builtin operators compute its node."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoForm(reason)


@dataclass(frozen=True)
class Held:
    """An ONNX tensor. Axis `i` of `tensor` is its axis `order[i]`."""

    tensor: Tensor
    order: Order

    @classmethod
    def plain(cls, tensor: Tensor) -> "Held":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> Shape:
        """The shape in ONNX."""
        return tuple(self.tensor.shape[axis] for axis in inverse(self.order))

    @property
    def affine(self) -> Affine | None:
        return self.tensor.affine

    def axis(self, axis: int) -> int:
        """Where an ONNX axis is."""
        return self.order.index(axis % len(self.order))

    def transposed(self, permutation: Sequence[int]) -> "Held":
        """ONNX's Transpose, which moves nothing here."""
        return Held(self.tensor, tuple(list(permutation).index(axis) for axis in self.order))


class Emitter:
    """New tensors are named after `stem`. An operator that no output needs is dropped at the end."""

    def __init__(self, names: Names, runtimes: Collection[DeviceRuntime]) -> None:
        self.operators: list[Operator] = []
        self.stem, self.names, self._runtimes = "", names, frozenset(runtimes)
        # The tensors that have the name of an ONNX tensor, by which `compare` finds them.
        self.named: set[Tensor] = set()
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._before_reshape: dict[Tensor, Tensor] = {}

    def serves(self, *runtimes: DeviceRuntime) -> bool:
        """Whether the file is for any of these."""
        return not self._runtimes.isdisjoint(runtimes)

    def constant(self, array: Array, quantization: Quantization | None = None) -> Tensor:
        name = self.names.fresh(f"{self.stem}/constant")
        return Tensor(name, array.shape, array.dtype.name, quantization, np.asarray(array, order="C"))

    def integers(self, numbers: Any) -> Tensor:
        return self.constant(np.array(numbers, np.int32))

    def levels(self, real: Array, affine: Affine | None) -> Tensor:
        """A constant under this quantizer, or in float32."""
        if affine is None:
            return self.constant(np.asarray(real, np.float32))
        return self.constant(affine.quantize(real), Quantization.of(affine))

    def bias(self, real: Array, x: Tensor, weight_scale: Array | None) -> Tensor:
        """A layer's bias, in the type that goes with its input: float32, int32 for int8, and int64 for int16."""
        if x.affine is None or weight_scale is None:
            return self.levels(real, None)
        unit = np.float32(x.affine.scale) * weight_scale
        # The kernels for int16 keep 48 bits of a sum.
        dtype, limit = (np.int64, 2**46) if x.dtype == "int16" else (np.int32, 2**31)
        levels = np.clip(np.rint(np.asarray(real, float) / unit), -limit, limit - 1).astype(dtype)
        return self.constant(levels, Quantization(unit, np.zeros(unit.shape, np.int64)))

    def emit(
        self, kind: str, inputs: Sequence[Tensor | None], shape: Sequence[int], result: Affine | str, **options: Any
    ) -> Tensor:
        """The output of a new operator. `result` is its quantizer, or else its type."""
        return self.emit_several(kind, inputs, [(shape, result)], **options)[0]

    def emit_several(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        results: Sequence[tuple[Sequence[int], Affine | str]],
        **options: Any,
    ) -> list[Tensor]:
        """The same for an operator with several outputs."""
        outputs = []
        for shape, result in results:
            dtype, levels = (result, None) if isinstance(result, str) else (result.dtype, Quantization.of(result))
            outputs.append(Tensor(self.names.fresh(f"{self.stem}/{kind}"), tuple(map(int, shape)), dtype, levels))
        self.operators.append(Operator(kind, list(inputs), outputs, options))
        return outputs

    def move(self, kind: str, x: Tensor, rest: Sequence[Tensor], shape: Sequence[int], **options: Any) -> Tensor:
        """The same for an operator whose output is quantized as its input is."""
        return self.emit(kind, [x, *rest], shape, x.affine or x.dtype, **options)

    def converted(self, x: Tensor, affine: Affine | None) -> Tensor:
        """The tensor under this quantizer, or without one."""
        if x.affine == affine:
            return x
        if x.data is not None:
            return self.levels(x.affine.dequantize(x.data) if x.affine else x.data, affine)
        if (x, affine) not in self._copies:
            self._copies[x, affine] = self.emit(
                "QUANTIZE" if affine else "DEQUANTIZE", [x], x.shape, affine or "float32"
            )
        return self._copies[x, affine]

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """For a tensor that is not quantized."""
        if x.dtype == dtype:
            return x
        return self.emit("CAST", [x], x.shape, dtype) if x.data is None else self.constant(x.data.astype(dtype))

    def copy(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """A RESHAPE, even where nothing changes. An empty shape would not count as a constant, so it is left out."""
        return self.move("RESHAPE", x, [self.integers(shape)] if len(shape) else [], shape, newShape=list(shape))

    def view(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """The same elements in the same order."""
        x = x if x in self.named and len(x.shape) <= MOST_AXES else self._before_reshape.get(x, x)
        if x.shape == tuple(shape):
            return x
        if x.data is not None:
            return self.constant(x.data.reshape(shape), x.quantization)
        if (key := (x, "RESHAPE", *shape)) not in self._copies:
            self._copies[key] = self.copy(x, shape)
            self._before_reshape[self._copies[key]] = x
        return self._copies[key]

    def permuted(self, x: Tensor, permutation: Order) -> Tensor:
        """Runtimes transpose four axes at most, so those that stay together are taken as one."""
        shape = tuple(x.shape[axis] for axis in permutation)
        if x.data is not None:
            return self.constant(x.data.transpose(permutation), x.quantization)
        long = [axis for axis in range(len(x.shape)) if x.shape[axis] > 1]
        places = [long.index(axis) for axis in permutation if axis in long]
        runs = [[long[p] for _, p in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
        if len(runs) <= 1:
            return self.view(x, shape)
        if (x, permutation) not in self._copies:
            source, order = x, permutation
            if len(shape) > MOST_AXES:
                source = self.view(x, [math.prod(x.shape[axis] for axis in run) for run in sorted(runs)])
                order = tuple(sorted(runs).index(run) for run in runs)
            self._copies[x, permutation] = self.view(self._transposed(source, order), shape)
        return self._copies[x, permutation]

    def _transposed(self, x: Tensor, order: Order) -> Tensor:
        if len(order) <= MOST_AXES:
            return self.move("TRANSPOSE", x, [self.integers(order)], [x.shape[axis] for axis in order])
        # Bringing one axis to its place takes four, and leaves fewer for the rest.
        place = next(at for at, axis in enumerate(order) if at != axis)
        step = (*order[: place + 1], *sorted(order[place + 1 :]))
        return self.permuted(self.permuted(x, step), tuple(map(step.index, order)))

    def arranged(self, x: Held, order: Sequence[int]) -> Tensor:
        """The tensor with its ONNX axes in this order."""
        return x.tensor if tuple(order) == x.order else self.permuted(x.tensor, tuple(map(x.order.index, order)))

    def with_axis_last(self, x: Held, axis: int) -> Held:
        order = tuple(sorted(x.order, key=lambda own: own == axis % len(x.order)))
        return Held(self.arranged(x, order), order)

    def aligned(self, operands: Sequence[Held]) -> tuple[list[Tensor], list[int], Order]:
        """Operands that broadcast, with the rank and the order of the largest; and their result's shape and order."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = [
            x if len(x.shape) == len(shape) else self.reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
            for x in operands
        ]
        order = max(operands, key=lambda x: (x.tensor.data is None, math.prod(x.shape))).order
        return [self.arranged(x, order) for x in operands], [shape[axis] for axis in order], order

    def image(self, x: Held) -> Tensor:
        """As [batch, height, width, channels]. A matrix or a signal gets the axes that it lacks."""
        batch, channels, *sizes = x.shape
        require(len(sizes) <= 2, "it has more than two image axes")
        tensor = self.arranged(x, channels_last(len(x.order)))
        return tensor if len(sizes) == 2 else self.view(tensor, (batch, *(1, 1, *sizes)[-2:], channels))

    def from_image(self, image: Tensor, rank: int) -> Held:
        """The inverse of `image`."""
        shape = (image.shape[0], *image.shape[5 - rank :])
        return Held(image if rank == 4 else self.view(image, shape), channels_last(rank))

    def reshaped(self, x: Held, shape: Shape) -> Held:
        """ONNX's Reshape, without a transpose where the axes that it joins are neighbours as they are held."""
        sources, targets = _blocks(x.shape, shape)
        held = [axis for axis in x.order if x.shape[axis] > 1]
        blocks = sorted(zip(sources, targets, strict=True), key=lambda pair: held.index(pair[0][0]))
        if [axis for source, _ in blocks for axis in source] != held:
            return Held.plain(self.view(self.arranged(x, range(len(x.order))), shape))
        long = [axis for _, target in blocks for axis in target]
        is_image = len(shape) == 4 and (shape[1] > 1 or min(shape[2:]) > 1)
        usual = [*([CHANNELS_LAST] if is_image else []), tuple(range(len(shape)))]
        fitting = (order for order in usual if [axis for axis in order if axis in long] == long)
        order = next(fitting, (*(axis for axis in range(len(shape)) if axis not in long), *long))
        return Held(self.view(x.tensor, [shape[axis] for axis in order]), order)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _blocks(source: Shape, target: Shape) -> tuple[list[list[int]], ...]:
    """The axes longer than 1 of two shapes, cut into the shortest runs that hold the same elements."""
    cuts = sorted(set(accumulate(source, mul)) & set(accumulate(target, mul)))

    def runs(shape: Shape) -> list[list[int]]:
        ends = [
            (np.searchsorted(cuts, end), axis) for axis, end in enumerate(accumulate(shape, mul)) if shape[axis] > 1
        ]
        return [[axis for _, axis in run] for _, run in groupby(ends, lambda pair: pair[0])]

    return runs(source), runs(target)
