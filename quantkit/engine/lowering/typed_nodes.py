"""Comparisons, logic, Where, Cast and integer arithmetic, as typed maps."""

from itertools import groupby
from math import prod

import numpy as np

from quantkit.engine.lowering.float_node import FloatNode, Operand, layouts_for
from quantkit.engine.ops.operator import Shape, supported
from quantkit.engine.ops.typed_map import TYPES, TypedMap
from quantkit.engine.plan import Kernel, Layouts, Operation, Step, Tensor
from quantkit.graph.edit import attribute, is_op


def typed_node(site: FloatNode) -> list[Step]:
    """A node whose op is one of a typed map's operations."""
    operands, node = site.operands, site.node
    supported(len(operands) == 2 or not is_op(node, "Max", "Min"), "It does not have two operands.")
    supported(site.output.dtype != "float32" or not is_op(node, "Mod"), "It is a remainder of floats.")
    return [typed_step(site.step.name, "FMod" if attribute(node, "fmod") else node.op_type, operands, site.output)]


def integer_clip(site: FloatNode) -> list[Step]:
    x, y, name = site.tensor(), site.output, site.step.name
    supported("int" in str(x.dtype), "It is neither in float32 nor in integers.")
    limits, raised = np.iinfo(str(x.dtype)), Tensor(name, x.shape, x.dtype)
    low, high = (
        np.array(end, x.dtype) if (given := site.operand(index)) is None else given
        for index, end in ((1, limits.min), (2, limits.max))
    )
    return [typed_step(name, "Max", [x, low], raised), typed_step(name, "Min", [raised, high], y)]


def typed_step(name: str, operation: str, operands: list[Operand], y: Tensor) -> Step:
    """The operands broadcast as in ONNX."""
    tensors, rank = [x for x in operands if isinstance(x, Tensor)], len(y.shape)
    for x in (*operands, y):
        supported(str(x.dtype) in TYPES, f"The engine has no {x.dtype}.")
    padded = [(1,) * (rank - len(x.shape)) + x.shape for x in (*operands, y)]
    merged = {
        own: _four_axes([own.shape(shape) for shape in padded]) for own in layouts_for([x.shape for x in tensors], rank)
    }
    choices = {(own, own): 0 for own, shapes in merged.items() if len(shapes[0]) == 4}
    supported(choices, "It broadcasts over too many axes.")

    def kernel(layouts: Layouts) -> Kernel:
        shapes, order = merged[layouts[0]], layouts[0].order(rank)
        constants = tuple(
            None if isinstance(x, Tensor) else x.reshape(full).transpose(order).reshape(shape)
            for x, full, shape in zip(operands, padded, shapes, strict=False)
        )
        operator = TypedMap(operation, constants, tuple(str(x.dtype) for x in (*tensors, y)))
        return Kernel(operator, tuple(own for own, x in zip(shapes, (*constants, None), strict=True) if x is None))

    return Step(name, Operation(choices, kernel), tuple(tensors), (y,))


def _four_axes(shapes: list[Shape]) -> list[Shape]:
    """Or more, if that many are left once neighbours are merged that every shape either has or lacks."""
    by_axis = (sizes for sizes in zip(*shapes, strict=True) if sizes[-1] > 1)
    runs = [list(run) for _, run in groupby(by_axis, lambda sizes: [size > 1 for size in sizes])]
    return [(1,) * (4 - len(runs)) + tuple(prod(own[i] for own in run) for run in runs) for i in range(len(shapes))]
