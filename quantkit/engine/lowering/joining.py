"""Concat and constant Pad of tensors that are not quantized."""

from math import prod

import numpy as np

from quantkit.engine.lowering.changes import Taken
from quantkit.engine.lowering.float_node import FloatNode, Operand
from quantkit.engine.lowering.rearrangement import Views
from quantkit.engine.ops.floats import FloatConcat
from quantkit.engine.ops.operator import supported
from quantkit.engine.plan import TAKES_EITHER, Kernel, Layouts, Operation, Step, Tensor
from quantkit.graph.edit import attribute
from quantkit.numerics.affine import Array


def concat(site: FloatNode) -> list[Step]:
    return [joining_step(site.step.name, site.operands, attribute(site.node, "axis"), site.output)]


def pad(site: FloatNode) -> list[Step]:
    """Negative widths crop."""
    x, name, (given, fill, axes) = site.tensor(), site.step.name, map(site.constant, (1, 2, 3))
    supported(attribute(site.node, "mode", "constant") == "constant", "It mirrors or repeats what is no image.")
    stated = np.reshape(attribute(site.node, "pads") if given is None else given, (2, -1)).T
    widths, steps = np.zeros((len(x.shape), 2), int), list[Step]()
    widths[slice(None) if axes is None else axes] = stated
    cuts = np.maximum(-widths, 0).tolist()
    crops = [
        Taken(axis, range(first, x.shape[axis] - last)) for axis, (first, last) in enumerate(cuts) if first or last
    ]
    if crops or widths.max() <= 0:
        x = Views(steps).rearranged(name, x, crops, site.output if widths.max() <= 0 else None)
    value = attribute(site.node, "value", 0.0) if fill is None else fill.item()
    return steps + padding_steps(name, x, np.maximum(widths, 0), value, site.output)


def padding_steps(name: str, x: Tensor, widths: Array, value: float, output: Tensor | None = None) -> list[Step]:
    """A Concat for each axis, which has a row of `widths`."""
    steps = []
    for axis, own in enumerate(widths.tolist()):
        if any(own):
            shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in (*own, x.shape[axis] + sum(own))]
            y = output if output and shapes[2] == output.shape else Tensor(name, shapes[2], x.dtype)
            before, after = (np.full(shape, value, x.dtype) for shape in shapes[:2])
            steps.append(joining_step(name, [before, x, after], axis, y))
            x = y
    return steps


def joining_step(name: str, operands: list[Operand], axis: int, y: Tensor) -> Step:
    parts, rank = [part for part in operands if prod(part.shape)], len(y.shape)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    supported(y.dtype in ("float32", "int32", "int64"), f"The engine does not join {y.dtype}.")

    def build(layouts: Layouts) -> Kernel:
        order = layouts[0].order(rank)
        rows = prod(y.shape[own] for own in order[: order.index(axis % rank)])
        given = (None if isinstance(part, Tensor) else part.transpose(order).reshape(rows, -1) for part in parts)
        shapes = tuple((rows, 1, 1, prod(x.shape) // rows) for x in (*tensors, y))
        return Kernel(FloatConcat(tuple(given), str(y.dtype)), shapes)

    return Step(name, Operation(TAKES_EITHER, build), tuple(tensors), (y,))
