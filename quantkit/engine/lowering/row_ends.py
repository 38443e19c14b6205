"""The first two passes of any quantizer that finds its range at run time."""

from math import prod

from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import Shape
from quantkit.engine.plan import NEEDS_ORIGINAL, Choices, Operation, Step, Tensor

_ENDS = {op: FloatMap(apply(op, Formula.input(0)), ("float32", "float32")) for op in ("least", "largest")}


def end_steps(name: str, x: Tensor, rows: Shape, choices: Choices = NEEDS_ORIGINAL) -> list[Step]:
    """Steps for the least and the largest value of each row. `rows` is the shape of their results."""
    shapes = (1, 1, prod(rows), prod(x.shape) // prod(rows)), (1, 1, prod(rows), 1)
    return [
        Step(name, Operation.of(operator, choices, shapes), (x,), (Tensor(f"{name} {op}", rows, "float32"),))
        for op, operator in _ENDS.items()
    ]
