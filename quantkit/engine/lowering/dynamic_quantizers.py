"""DynamicQuantizeLinear, which finds the range of its input at run time."""

from collections.abc import Mapping
from math import prod

import numpy as np

from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import supported
from quantkit.engine.plan import TAKES_EITHER, Kernel, Layout, Operation, Step, Tensor
from quantkit.graph.edit import is_op

_EXTREMES = {"least": "min", "largest": "max"}


def dynamic_quantizer(site: FloatNode, extremes_of: tuple[Tensor, Tensor] | None = None) -> list[Step]:
    """Two passes find the range, and a third quantizes. `extremes_of` are smaller tensors that have the same ends."""
    supported(len(site.step.outputs) == 3, "One of its outputs has no name.")
    x, (y, scale, zero_point), name = site.tensor(), site.step.outputs, site.step.name
    least, largest = (Tensor(f"{name} {op}", (), "float32") for op in _EXTREMES)

    def extreme(op: str, source: Tensor, result: Tensor) -> Step:
        operator = FloatMap(apply(_EXTREMES[op], apply(op, Formula.input(0)), 0), ("float32", "float32"))
        kernel = Kernel(operator, ((1, 1, 1, prod(source.shape)), (1, 1, 1, 1)))
        return Step(name, Operation(TAKES_EITHER, lambda _: kernel), (source,), (result,))

    def step_size(low: Formula, high: Formula) -> Formula:
        return apply("if negative", low - high, (high - low) / 255, 1)

    def quantized(x: Formula, scale: Formula, zero_point: Formula) -> Formula:
        steps = x / scale if site.source.rounding == "onnx" else x * apply("divide", 1, scale)
        return apply("level", steps, zero_point, 0, 255)

    return [
        *map(extreme, _EXTREMES, extremes_of or (x, x), (least, largest)),
        site.mapped(step_size, [least, largest], output=scale),
        site.mapped(lambda low, s: apply("level", low * -1 / s, 0, 0, 255), [least, scale], output=zero_point),
        site.mapped(quantized, [x, scale, zero_point], output=y),
    ]


def by_token(site: FloatNode, writers: Mapping[Tensor, FloatNode]) -> dict[Step, list[Step]]:
    """Fewer passes for DynamicQuantizeLinear(rows / (ReduceMax(Abs(rows)) + c)), as steps for two of its nodes.

    Each row's ends give its largest magnitude, and dividing by that keeps the order, so they give the range too.
    """

    def writer(reader: FloatNode | None, index: int, op_type: str) -> FloatNode | None:
        operand = reader.operand(index) if reader else None
        found = writers.get(operand) if isinstance(operand, Tensor) else None
        return found if found and is_op(found.node, op_type) else None

    quotient = writer(site, 0, "Div")
    total = writer(quotient, 1, "Add")
    maximum = writer(total, 0, "ReduceMax")
    sizes = writer(maximum, 0, "Abs")
    if not (quotient and total and maximum and sizes) or (rows := sizes.tensor()) is not quotient.operand(0):
        return {}
    divisor, least = total.output, total.operand(1)
    along_rows = divisor.shape == maximum.output.shape == (*rows.shape[:-1], 1)
    if not (along_rows and isinstance(least, np.ndarray) and least.min() > 0):
        return {}
    low, high, lowest, highest = (Tensor(divisor.name, divisor.shape, "float32") for _ in range(4))
    ends = [
        maximum.mapped(lambda x: apply("least", x), [rows], [Layout.ORIGINAL], low),
        maximum.mapped(lambda x: apply("largest", x), [rows], [Layout.ORIGINAL], high),
        maximum.mapped(lambda low, high: apply("max", low * -1, high), [low, high]),
    ]
    scaled = [
        site.mapped(Formula.__truediv__, [end, divisor], output=own) for end, own in ((low, lowest), (high, highest))
    ]
    *steps, quantizing = dynamic_quantizer(site, (lowest, highest))
    if site.source.rounding != "onnx":
        levels, scale, zero_point = site.step.outputs
        quantizing = site.mapped(_quantized_at_once, [rows, divisor, scale, zero_point], output=levels)
    return {maximum.step: ends, site.step: [*scaled, *steps, quantizing]}


def _quantized_at_once(rows: Formula, divisor: Formula, scale: Formula, zero_point: Formula) -> Formula:
    """One reciprocal for both quotients."""
    return apply("level", rows * apply("divide", 1, divisor * scale), zero_point, 0, 255)
