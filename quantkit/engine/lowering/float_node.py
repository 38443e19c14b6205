"""A float node as the rules for the engine's float32 operators see it, and the steps that they make of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, product
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.changes import Transposed
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.floats import MAP_TYPES, FloatMap
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.operator import Shape, UnsupportedError, supported
from quantkit.engine.plan import (
    NEEDS_ORIGINAL,
    Choices,
    FloatNodes,
    Kernel,
    Layout,
    Layouts,
    Operation,
    Step,
    Tensor,
    four_axes,
)
from quantkit.graph.edit import name_of, optional_input
from quantkit.numerics.affine import Array

Operand = Tensor | Array

# With fewer values along the last axis, most of a vector is wasted.
_SHORT_ROW = 8


@dataclass(slots=True)
class FloatNode:
    """A node whose tensors have known shapes and are not empty."""

    source: Source
    node: ir.Node
    step: Step
    action: FloatNodes

    @property
    def output(self) -> Tensor:
        supported(len(self.step.outputs) == 1, "It has several outputs.")
        return self.step.outputs[0]

    def operand(self, index: int) -> Operand | None:
        """None for an input that is left out."""
        return self._operand(optional_input(self.node, index))

    def _operand(self, value: ir.Value | None) -> Operand | None:
        name = name_of(value) if value else ""
        found = self.action.reads.get(name, self.action.constants.get(name))
        return self.source.constants.array(value) if found is None else found

    @property
    def operands(self) -> list[Operand]:
        return [operand for value in self.node.inputs if (operand := self._operand(value)) is not None]

    def tensor(self, index: int = 0) -> Tensor:
        """An input that is computed from the samples."""
        value = optional_input(self.node, index)
        if value is None or value.name not in self.action.reads:
            raise UnsupportedError("Its data is constant.")
        return self.action.reads[name_of(value)]

    def constant(self, index: int) -> Array | None:
        """An input that is known before any sample, or None if it is left out."""
        operand = self.operand(index)
        if isinstance(operand, Tensor):
            raise UnsupportedError("A setting is computed at run time.")
        return operand

    def mapped(
        self,
        build: Callable[..., Formula],
        operands: Sequence[Operand],
        layouts: Sequence[Layout] | None = None,
        output: Tensor | None = None,
    ) -> Step:
        """`formula_step`, for this node."""
        return formula_step(self.step.name, build, operands, output or self.output, layouts)

    def along(self, axes: Sequence[int], build: Callable[[Formula, int], Formula]) -> list[Step]:
        """Steps for a formula of rows and their length, where the rows are any axes of the first input."""
        x, y, name = self.tensor(), self.output, self.step.name
        supported(x.dtype == y.dtype == "float32", "It is not in float32.")
        order = (*(axis for axis in range(len(x.shape)) if axis not in axes), *axes)
        count, steps = prod(x.shape[axis] for axis in axes), list[Step]()
        views, shape = Views(steps), (1, 1, prod(x.shape) // count, count)
        rows = views.rearranged(name, x, [Transposed(order)])
        operator = FloatMap(build(Formula.input(0), count), ("float32", "float32"))
        shapes = (shape, operator.output_shape(shape))
        result = Tensor(name, rows.shape, "float32") if y.shape == x.shape else y
        steps.append(Step(name, Operation.of(operator, NEEDS_ORIGINAL, shapes), (rows,), (result,)))
        if result is not y:
            views.rearranged(name, result, [Transposed(tuple(map(order.index, range(len(order)))))], y)
        return steps


def formula_step(
    name: str,
    build: Callable[..., Formula],
    operands: Sequence[Operand],
    y: Tensor,
    layouts: Sequence[Layout] | None = None,
) -> Step:
    """A step for a formula of operands that broadcast as in ONNX. One that reduces names the `layouts` it needs."""
    tensors = list(dict.fromkeys([x for x in operands if isinstance(x, Tensor)]))
    types = tuple([str(x.dtype) for x in (*tensors, y)])
    supported(tensors and set(types).issubset(MAP_TYPES), "The engine has no formulas of its types.")
    known = tuple([(x.shape, isinstance(x, Tensor)) for x in operands])
    rank, choices, grouped = _geometry(known, len(y.shape), None if layouts is None else tuple(layouts))

    def kernel(chosen: Layouts) -> Kernel:
        layout, leaves, shapes = chosen[0], [], {}
        for x, axes in zip(operands, grouped[layout], strict=False):
            if isinstance(x, Tensor):
                leaves.append(Formula.input(tensors.index(x)))
                shapes[x] = axes
            else:
                padded = x.reshape((1,) * (rank - x.ndim) + x.shape)
                leaves.append(Formula.constant(padded.transpose(layout.order(rank)).reshape(axes)))
        full = grouped[layout][-1]
        result = *full[:3], prod(y.shape) // prod(full[:3])
        return Kernel(FloatMap(build(*leaves), types), (*shapes.values(), result))

    return Step(name, Operation(choices, kernel), tuple(tensors), (y,))


def layouts_for(shapes: Sequence[Shape], rank: int) -> tuple[Layout, ...]:
    """The layouts in which tensors of these shapes can be broadcast to this rank."""
    lower_rank = any(len(shape) < rank and sum(size > 1 for size in shape) > 1 for shape in shapes)
    return (Layout.ORIGINAL,) if lower_rank else tuple(Layout)


@lru_cache(1024)
def _geometry(
    operands: tuple[tuple[Shape, bool], ...], result_rank: int, needed: tuple[Layout, ...] | None
) -> tuple[int, Choices, dict[Layout, list[Shape]]]:
    """For operands' shapes, each with whether it is a tensor's: their rank, and the layouts that suit them.

    In each layout, the four axes of every operand and then of what they broadcast to.
    """
    shapes, is_tensor = zip(*operands, strict=True)
    rank = max(result_rank, *map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (*shapes, np.broadcast_shapes(*shapes))]
    layouts = [own for own in layouts_for(list(compress(shapes, is_tensor)), rank) if needed is None or own in needed]
    grouped = {
        layout: own
        for layout, grouping in product(layouts, (four_axes,) if needed else (_last_axes_merged, four_axes))
        if _still_broadcast(own := [grouping(layout.shape(shape)) for shape in padded])
        # A constant that differs only along the rows needs no room.
        and sum(flag or prod(axes[:3]) > 1 for flag, axes in zip(is_tensor, own, strict=False)) <= FloatMap.MOST_TENSORS
    }
    supported(grouped, "It has too many operands or axes.")
    broadcast = sum(prod(shape) > 1 for shape in set(padded)) > 1
    choices = {(own, own): int(broadcast and own.shape(padded[-1])[-1] < _SHORT_ROW) for own in grouped}
    return rank, choices, grouped


def _last_axes_merged(shape: Shape) -> Shape:
    return (*shape[:3], prod(shape[3:])) if len(shape) > 4 else four_axes(shape)


def _still_broadcast(shapes: Sequence[Shape]) -> bool:
    """Whether shapes whose axes were merged each broadcast to the last of them."""
    return all(size in (1, full) for shape in shapes for size, full in zip(shape, shapes[-1], strict=True))
