"""A float node as the rules for the engine's float32 operators see it, and the steps that they make of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
import onnx_ir as ir

from quantkit.engine.lowering.source import Source
from quantkit.engine.ops.floats import MAP_TYPES, FloatMap
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.operator import Shape, UnsupportedError, supported
from quantkit.engine.plan import Choices, FloatNodes, Kernel, Layout, Layouts, Operation, Step, Tensor, four_axes
from quantkit.graph.edit import name_of, optional_input
from quantkit.numerics.affine import Array

Operand = Tensor | Array

# With fewer values along the last axis, most of a vector is wasted.
_SHORT_ROW = 8


@dataclass(frozen=True)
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
        value = optional_input(self.node, index)
        if value is not None and value.name in self.action.reads:
            return self.action.reads[name_of(value)]
        if value is not None and value.name in self.action.constants:
            return self.action.constants[name_of(value)]
        return self.source.constants.array(value)

    @property
    def operands(self) -> list[Operand]:
        return [operand for index in range(len(self.node.inputs)) if (operand := self.operand(index)) is not None]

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
        """A step for a formula of operands that broadcast as in ONNX. One that reduces names the `layouts` it needs."""
        y = output or self.output
        tensors = list(dict.fromkeys(x for x in operands if isinstance(x, Tensor)))
        types = tuple(str(x.dtype) for x in (*tensors, y))
        supported(tensors and set(types) <= set(MAP_TYPES), "The engine has no formulas of its types.")
        rank = max(len(x.shape) for x in (*operands, y))
        full = np.broadcast_shapes(*(x.shape for x in operands))
        padded = [(1,) * (rank - len(shape)) + shape for shape in (*(x.shape for x in operands), full)]

        def kernel(chosen: Layouts) -> Kernel:
            layout, leaves, shapes = chosen[0], [], {}
            grouping = usable[layout]
            for x, shape in zip(operands, padded, strict=False):
                axes = grouping(layout.shape(shape))
                if isinstance(x, Tensor):
                    leaves.append(Formula.input(tensors.index(x)))
                    shapes[x] = axes
                else:
                    leaves.append(Formula.constant(x.reshape(shape).transpose(layout.order(rank)).reshape(axes)))
            operator = FloatMap(build(*leaves), types)
            return Kernel(operator, (*shapes.values(), operator.output_shape(*shapes.values())))

        lower_rank = any(len(x.shape) < rank and sum(size > 1 for size in x.shape) > 1 for x in tensors)
        groupings = (four_axes,) if layouts is not None else (_last_axes_merged, four_axes)
        usable = {
            layout: grouping
            for layout, grouping in product(Layout if layouts is None else layouts, groupings)
            if _still_broadcast([grouping(layout.shape(shape)) for shape in padded])
            and not (lower_rank and layout is Layout.NHWC)
        }
        broadcast = sum(prod(shape) > 1 for shape in set(padded)) > 1
        choices: Choices = {(own, own): int(broadcast and own.shape(padded[-1])[-1] < _SHORT_ROW) for own in usable}
        tables = sum(isinstance(x, Tensor) or x.size > 1 for x in operands)
        supported(choices and tables <= FloatMap.MOST_TENSORS, "It has too many operands or axes.")
        return Step(self.step.name, Operation(choices, kernel), tuple(tensors), (y,))


def _last_axes_merged(shape: Shape) -> Shape:
    return (*shape[:3], prod(shape[3:])) if len(shape) > 4 else four_axes(shape)


def _still_broadcast(shapes: Sequence[Shape]) -> bool:
    """Whether shapes whose axes were merged each broadcast to the last of them."""
    return all(size in (1, full) for shape in shapes for size, full in zip(shape, shapes[-1], strict=True))
