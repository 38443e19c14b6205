"""Joins formulas that follow each other into one kernel, with the quantizers around them. No bit changes."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from math import prod

from quantkit.engine.ops.conversion import Dequantize, Quantize, as_formula
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.operator import Shape
from quantkit.engine.plan import Alias, Kernel, Task, Tensor

_MOST_PRIMITIVES = 160


def with_formulas_fused(tasks: list[Task], kept: Collection[Tensor]) -> list[Task]:
    """A formula takes in each one whose result it alone reads. `kept` tensors stay."""
    readers = Counter([*(tensor for task in tasks for tensor in set(task.inputs)), *kept])
    writers: dict[Tensor, Task] = {}
    for task in tasks:
        while found := next(filter(None, (_taken_in(task, x, writers, readers) for x in task.inputs)), None):
            fused, gone = found
            readers.subtract(tensor for own in (task, *gone) for tensor in set(own.inputs))
            readers.update(fused.inputs)
            for own in gone:
                del writers[own.outputs[0]]
            task = fused
        writers |= dict.fromkeys(task.outputs, task)
    return list(dict.fromkeys(writers.values()))


def _taken_in(
    task: Task, tensor: Tensor, writers: dict[Tensor, Task], readers: Counter[Tensor]
) -> tuple[Task, list[Task]] | None:
    """The task with the writer of one input inside it, and the tasks that this replaces."""
    gone, source = [], tensor
    while readers[source] == 1 and source in writers:
        gone.append(writers[source])
        if not isinstance(gone[-1].work, Alias):
            break
        (source,) = gone[-1].inputs
    if not gone or not any(isinstance(getattr(own.work, "operator", None), FloatMap) for own in (task, gone[-1])):
        return None
    inner, outer = _as_formula(gone[-1]), _as_formula(task)
    if inner is None or outer is None or task.inputs.count(tensor) > 1:
        return None
    position = task.inputs.index(tensor)
    if (shapes := _aligned(inner, outer, position)) is None:
        return None
    operands = [*zip(gone[-1].inputs, shapes[0], strict=False), *zip(task.inputs, shapes[1], strict=False)]
    del operands[len(gone[-1].inputs) + position]
    unique = list(dict.fromkeys(operands))
    leaves = [Formula.input(unique.index(operand)) for operand in operands]
    first, others = leaves[: len(gone[-1].inputs)], leaves[len(gone[-1].inputs) :]
    others.insert(position, inner[0].formula.with_inputs(first))
    formula, inputs = outer[0].formula.with_inputs(others), tuple(x for x, _ in unique)
    if len(formula.parts) > _MOST_PRIMITIVES or len(set(inputs)) < len(inputs) or not FloatMap.fits(formula):
        return None
    operator = FloatMap(formula, (*(str(x.dtype) for x in inputs), outer[0].types[-1]))
    return replace(task, work=Kernel(operator, (*(shape for _, shape in unique), shapes[1][-1])), inputs=inputs), gone


_Shaped = tuple[FloatMap, tuple[Shape, ...]]


def _as_formula(task: Task) -> _Shaped | None:
    operator = task.work.operator if isinstance(task.work, Kernel) else None
    if isinstance(operator, Quantize | Dequantize) and not operator.channels_first:
        size = prod(task.kernel_shapes[0][1:])
        if isinstance(operator, Dequantize) or operator.rounding == "onnx" or operator.multiplied(size) == size:
            operator = as_formula(operator)
    return (operator, task.kernel_shapes) if isinstance(operator, FloatMap) else None


def _aligned(inner: _Shaped, outer: _Shaped, position: int) -> tuple[tuple[Shape, ...], tuple[Shape, ...]] | None:
    """The shapes of both, with the same rows. None if the first would be computed more than once, or on other rows."""
    written, read = inner[1][-1], outer[1][position]
    widths = {own.full_shape(*shapes[:-1])[3] for own, shapes in (inner, outer)} - {1}
    if written[3] != read[3] or read[:3] != outer[1][-1][:3] or len(widths) > 1:
        return None
    if written == read:
        return inner[1], outer[1]
    if regrouped := _with_rows(outer, written[:3]):
        return inner[1], regrouped
    return (regrouped, outer[1]) if (regrouped := _with_rows(inner, read[:3])) else None


def _with_rows(formula: _Shaped, rows: Shape) -> tuple[Shape, ...] | None:
    """Where no operand tells the first three axes apart, they may be grouped in any way."""
    (operator, shapes), one_row = formula, (1, 1, 1)
    if any(shape[:3] not in (one_row, shapes[-1][:3]) for shape in shapes):
        return None
    if any(node.op == "constant" and node.leaf.shape[:3] != one_row for node in operator.formula.parts):
        return None
    return tuple(shape if shape[:3] == one_row else (*rows, shape[3]) for shape in shapes)
