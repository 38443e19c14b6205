"""Joins formulas that follow each other into one kernel, with the quantizers around them. No bit changes."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import NamedTuple

from quantkit.engine.ops.conversion import Dequantize, Quantize, as_formula
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.operator import Shape
from quantkit.engine.plan import Alias, Kernel, Task, Tensor

_MOST_PRIMITIVES = 160
_ONE_ROW, _SCALAR = (1, 1, 1), (1, 1, 1, 1)


class _Group(NamedTuple):
    """Tasks that will be one kernel, in order, each with its formula unless it is an alias.

    `reads` and `result` are the shapes that the kernel sees, and `width` the length of its rows. `tables` counts the
    constants that differ between rows. It is `shapeless` if it would compute the same in any shape.
    """

    members: list[tuple[Task, Formula | None]]
    reads: dict[Tensor, Shape]
    result: Shape
    width: int
    primitives: int
    tables: int
    shapeless: bool
    only_converts: bool


def with_formulas_fused(tasks: list[Task], kept: Collection[Tensor]) -> list[Task]:
    """A formula takes in each one whose result it alone reads. `kept` tensors stay."""
    readers = Counter([*(tensor for task in tasks for tensor in set(task.inputs)), *kept])
    writers: dict[Tensor, Task] = {}
    groups: dict[Tensor, _Group] = {}

    def take_one_in(outer: _Group) -> _Group | None:
        for tensor in outer.reads:
            aliases: list[tuple[Task, Formula | None]] = []
            source = tensor
            while readers[source] == 1 and source in writers and isinstance(writers[source].work, Alias):
                aliases.insert(0, (writers[source], None))
                (source,) = writers[source].inputs
            inner = groups.get(source) if readers[source] == 1 else None
            if inner and (joined := _joined(inner, aliases, outer, tensor)):
                for shared in inner.reads.keys() & outer.reads.keys():
                    readers[shared] -= 1
                for gone in (source, *(alias.outputs[0] for alias, _ in aliases)):
                    del writers[gone]
                return joined
        return None

    for task in tasks:
        group = _alone(task)
        while group:
            groups[task.outputs[0]], group = group, take_one_in(group)
        writers |= dict.fromkeys(task.outputs, task)
    return [
        _as_task(groups[x]) if (x := task.outputs[0]) in groups else task for task in dict.fromkeys(writers.values())
    ]


def _alone(task: Task) -> _Group | None:
    operator = given = task.work.operator if isinstance(task.work, Kernel) else None
    if isinstance(operator, Quantize | Dequantize) and not operator.channels_first:
        size = prod(task.kernel_shapes[0][1:])
        if isinstance(operator, Dequantize) or operator.rounding == "onnx" or operator.multiplied(size) == size:
            operator = as_formula(operator)
    if not isinstance(operator, FloatMap):
        return None
    (*shapes, result), formula = task.kernel_shapes, operator.formula
    reads, constants = dict(zip(task.inputs, shapes, strict=True)), operator.constant_shapes
    width, tables = max(shape[3] for shape in (*shapes, *constants)), sum(shape[:3] != _ONE_ROW for shape in constants)
    shapeless = not operator.reduces and {*shapes} <= {result, _SCALAR} and {*constants} <= {_SCALAR}
    return _Group([(task, formula)], reads, result, width, len(formula.parts), tables, shapeless, operator is not given)


def _joined(inner: _Group, aliases: list[tuple[Task, Formula | None]], outer: _Group, tensor: Tensor) -> _Group | None:
    """None if the first would be computed more than once or on other rows, or if a kernel has no room for both."""
    read, primitives = outer.reads[tensor], inner.primitives + outer.primitives - 1
    if (inner.only_converts and outer.only_converts) or primitives > _MOST_PRIMITIVES:
        return None
    if inner.result != read and inner.shapeless:
        inner = _with_shape(inner, read)
    elif inner.result != read and outer.shapeless:
        outer, read = _with_shape(outer, inner.result), inner.result
    if inner.result[3] != read[3] or read[:3] != outer.result[:3] or len({inner.width, outer.width} - {1}) > 1:
        return None
    if inner.result != read:
        if regrouped := _with_rows(outer, inner.result[:3]):
            outer = regrouped
        elif regrouped := _with_rows(inner, read[:3]):
            inner = regrouped
        else:
            return None
    reads, tables = inner.reads | outer.reads, inner.tables + outer.tables
    del reads[tensor]
    if len(reads) + tables > FloatMap.MOST_TENSORS or any(reads[x] != shape for x, shape in inner.reads.items()):
        return None
    members = [*inner.members, *aliases, *outer.members]
    width, shapeless = max(inner.width, outer.width), inner.shapeless and outer.shapeless
    return _Group(members, reads, outer.result, width, primitives, tables, shapeless, False)


def _with_shape(group: _Group, shape: Shape) -> _Group:
    reads = {x: own if own == _SCALAR else shape for x, own in group.reads.items()}
    return group._replace(reads=reads, result=shape, width=shape[3])


def _with_rows(group: _Group, rows: Shape) -> _Group | None:
    """Where no operand tells the first three axes apart, they may be grouped in any way."""
    if group.tables or any(shape[:3] not in (_ONE_ROW, group.result[:3]) for shape in group.reads.values()):
        return None
    reads = {x: shape if shape[:3] == _ONE_ROW else (*rows, shape[3]) for x, shape in group.reads.items()}
    return group._replace(reads=reads, result=(*rows, group.result[3]))


def _as_task(group: _Group) -> Task:
    last = group.members[-1][0]
    if len(group.members) == 1:
        return last
    values = {tensor: Formula.input(index) for index, tensor in enumerate(group.reads)}
    for task, formula in group.members:
        operands = [values[x] for x in task.inputs]
        values[task.outputs[0]] = formula.with_inputs(operands) if formula else operands[0]
    operator = FloatMap(values[last.outputs[0]], tuple(str(x.dtype) for x in (*group.reads, *last.outputs)))
    return replace(last, work=Kernel(operator, (*group.reads.values(), group.result)), inputs=tuple(group.reads))
