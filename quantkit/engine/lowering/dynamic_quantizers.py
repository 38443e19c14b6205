"""DynamicQuantizeLinear, which finds the range of its input at run time."""

from collections.abc import Mapping
from functools import cache
from math import prod

import numpy as np

from quantkit.engine.lowering.float_node import FloatNode
from quantkit.engine.lowering.row_ends import end_steps
from quantkit.engine.ops.floats import FloatMap
from quantkit.engine.ops.formula import Formula, apply
from quantkit.engine.ops.operator import supported
from quantkit.engine.plan import TAKES_EITHER, Operation, Step, Tensor
from quantkit.graph.edit import is_op


def dynamic_quantizer(site: FloatNode) -> list[Step]:
    """Two passes find the range, and a third quantizes."""
    supported(len(site.step.outputs) == 3 and site.tensor().dtype == "float32", "It lacks an output, or float32.")
    x, (y, scale, zero_point) = site.tensor(), site.step.outputs
    ends = end_steps(site.step.name, x, (), TAKES_EITHER)
    build = _quantized if site.source.rounding == "onnx" else _quantized_by_reciprocal
    return [
        *ends,
        *_range_steps(site, [own.outputs[0] for own in ends]),
        site.mapped(build, [x, scale, zero_point], output=y),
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
    divisor, least, (levels, scale, zero_point) = total.output, total.operand(1), site.step.outputs
    along_rows = divisor.shape == maximum.output.shape == (*rows.shape[:-1], 1)
    if not (along_rows and isinstance(least, np.ndarray) and least.min() > 0):
        return {}
    finding = end_steps(maximum.step.name, rows, divisor.shape)
    ends = [step.outputs[0] for step in finding]
    dividing = total.mapped(lambda low, high, least: apply("max", low * -1, high) + least, [*ends, least])
    if site.source.rounding == "onnx":
        quantizing = site.mapped(_quantized, [site.tensor(), scale, zero_point], output=levels)
    else:
        quantizing = site.mapped(_quantized_at_once, [rows, divisor, scale, zero_point], output=levels)
    return {total.step: [*finding, dividing], site.step: [*_range_steps(site, [*ends, divisor]), quantizing]}


def _range_steps(site: FloatNode, ends: list[Tensor]) -> list[Step]:
    """The scale and zero point, from the least and largest values of some rows, and perhaps what each is divided by."""
    shapes = *[(1, 1, 1, prod(x.shape)) for x in ends], (1, 1, 1, 1)
    return [
        Step(site.step.name, Operation.of(operator, TAKES_EITHER, shapes), tuple(ends), (result,))
        for operator, result in zip(_range_maps(len(ends)), site.step.outputs[1:], strict=True)
    ]


@cache
def _range_maps(inputs: int) -> tuple[FloatMap, FloatMap]:
    lows, highs = (Formula.input(i) / Formula.input(2) if inputs > 2 else Formula.input(i) for i in (0, 1))
    low, high = apply("min", apply("least", lows), 0), apply("max", apply("largest", highs), 0)
    scale, types = apply("if negative", low - high, (high - low) / 255, 1), ("float32",) * inputs
    return FloatMap(scale, (*types, "float32")), FloatMap(
        apply("level", low * -1 / scale, 0, 0, 255), (*types, "uint8")
    )


def _quantized(x: Formula, scale: Formula, zero_point: Formula) -> Formula:
    return apply("level", x / scale, zero_point, 0, 255)


def _quantized_by_reciprocal(x: Formula, scale: Formula, zero_point: Formula) -> Formula:
    return apply("level", x * apply("divide", 1, scale), zero_point, 0, 255)


def _quantized_at_once(rows: Formula, divisor: Formula, scale: Formula, zero_point: Formula) -> Formula:
    """One reciprocal for both quotients."""
    return _quantized_by_reciprocal(rows, divisor * scale, zero_point)
