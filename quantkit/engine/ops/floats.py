"""Operators for what a quantized model leaves in float32, so that they need not leave the engine.

Each fixes the order of its roundings, so every CPU gives the same result.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import ClassVar

import numpy as np

from quantkit.engine.ops.formula import REDUCTIONS, Formula
from quantkit.engine.ops.operator import Shape, broadcast, frozen, image_shape, require
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Array

MAP_TYPES = ("float32", "uint8", "int8", "uint16", "int16", "int32")


@dataclass(frozen=True, eq=False)
class FloatConvolution:
    """Weights [out, in / groups, height, width]. A sum starts at the bias and takes one fused multiply-add a weight.

    If the file has the weights as integers, `scales` are what it multiplies them by in turn, each [out, 1] or [1, in].
    They change no result, but let the kernels keep integers too.
    """

    weights: Array
    bias: Array
    window: Window
    groups: int = 1
    scales: tuple[Array, ...] = ()
    types = ("float32", "float32")

    def __post_init__(self) -> None:
        shape = self.weights.shape
        require(
            shape[2:] == self.window.kernel and self.weights.size and self.bias.shape == shape[:1],
            f"Weights of shape {list(shape)} do not go with the bias or with {self.window}.",
        )
        require(self.groups > 0 and shape[0] % self.groups == 0, f"{shape[0]} channels make no {self.groups} groups.")
        # The weights are not copied, as the model holds them too, and kernels pack them once more.
        object.__setattr__(self, "weights", np.asarray(self.weights, np.float32))
        object.__setattr__(self, "bias", frozen(self.bias, np.float32))

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(channels == self.weights.shape[1] * self.groups, f"The weights do not take {channels} channels.")
        return batch, *self.window.output_size(height, width), len(self.weights)

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        outputs, depth = self.weights.shape[:2]
        sums = np.broadcast_to(self.bias, self.output_shape(x.shape))
        first_inputs = np.arange(outputs) // (outputs // self.groups) * depth
        for row, column, seen in self.window.slide(x.astype(np.float64), fill=0):
            for index in range(depth):
                sums = (seen[..., first_inputs + index] * self.weights[:, index, row, column] + sums).astype(np.float32)
        return sums


@dataclass(eq=False)
class FloatMap:
    """A formula of inputs that broadcast. Integers are read as floats.

    A result of 8 or 16 bits must be whole and fit, and none has 32. Maps that are spelled alike are equal.
    """

    # A kernel has room for this many inputs and constants that differ along more than the last axis.
    MOST_TENSORS: ClassVar[int] = 5

    formula: Formula
    types: tuple[str, ...]
    reduces: bool = field(init=False)
    constant_shapes: list[Shape] = field(init=False)

    def __post_init__(self) -> None:
        parts = self.formula.parts
        self.reduces = not {node.op for node in parts}.isdisjoint(REDUCTIONS)
        self.constant_shapes = [node.leaf.shape for node in parts if node.op == "constant"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FloatMap) and (self._spelling, self.types) == (other._spelling, other.types)

    def __hash__(self) -> int:
        return hash(self._spelling)

    @cached_property
    def _spelling(self) -> tuple[Hashable, ...]:
        """An array of constants counts as itself, whatever it holds."""
        numbers = {node: number for number, node in enumerate(self.formula.parts)}
        return tuple(
            (node.op, node.leaf, *map(numbers.get, node.operands))
            if node.op != "constant"
            else (node.leaf.tobytes() if node.leaf.size == 1 else node)
            for node in numbers
        )

    def output_shape(self, *shapes: Shape) -> Shape:
        full = broadcast(*map(image_shape, shapes), *self.constant_shapes)
        if not self.reduces:
            return full
        wide: set[Formula] = set()
        for node in self.formula.parts:
            own = shapes[node.leaf] if node.op == "input" else node.leaf.shape if node.op == "constant" else (1,)
            if own[-1] > 1 or (node.op not in REDUCTIONS and not wide.isdisjoint(node.operands)):
                wide.add(node)
        return full if self.formula in wide else (*full[:3], 1)

    def reference(self, *inputs: Array) -> Array:
        return self.formula.evaluate(inputs).astype(self.types[-1])


@dataclass(frozen=True, eq=False)
class FloatConcat:
    """Rows side by side. A part is a constant matrix, or None for the next input, which is [rows, 1, 1, columns].

    Values are only copied, so any type of four or eight bytes will do.
    """

    parts: tuple[Array | None, ...]
    dtype: str = "float32"

    @property
    def types(self) -> tuple[str, ...]:
        return (self.dtype,) * (1 + sum(part is None for part in self.parts))

    def output_shape(self, *shapes: Shape) -> Shape:
        sizes = [*shapes, *(part.shape for part in self.parts if part is not None)]
        require(all(prod(size[:-1]) == sizes[0][0] for size in sizes), f"Shapes {sizes} cannot be joined.")
        return sizes[0][0], 1, 1, sum(size[-1] for size in sizes)

    def reference(self, *inputs: Array) -> Array:
        given = iter(inputs)
        return np.concatenate([next(given) if part is None else part[:, None, None] for part in self.parts], 3)


@dataclass(frozen=True, eq=False)
class FloatBlend:
    """Linear interpolation along the width: column i lies the float32 `share[i]` of the way between two inputs."""

    before: Array
    after: Array
    share: Array
    types = ("float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(max(self.before.max(), self.after.max()) < width, "A column to blend lies past the input.")
        return batch, height, len(self.share), channels

    def reference(self, *inputs: Array) -> Array:
        start, end = (inputs[0][:, :, columns] for columns in (self.before, self.after))
        return np.asarray(start * (1 - self.share[:, None]) + end * self.share[:, None])


@dataclass(frozen=True)
class FloatMean:
    """A global average pool, which sums each row from the left, then the rows from the top."""

    types = ("float32", "float32")

    def output_shape(self, *shapes: Shape) -> Shape:
        batch, height, width, channels = image_shape(*shapes)
        require(height and width, "An empty image has no mean.")
        return batch, 1, 1, channels

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        return np.asarray(x.cumsum(2)[:, :, -1:].cumsum(1)[:, -1:] / np.float32(x.shape[1] * x.shape[2]))
