"""Add and Mul, region by region."""

from math import gcd

import numpy as np

from quantkit.engine.kernels.code import elementwise
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.calls import Call
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.regions import Region, RegionPlan, by_image
from quantkit.engine.kernels.plans.rows import RowMap, Rows, copy_rows, gather
from quantkit.engine.kernels.plans.spans import Offsets, Span, readable, scratch, terms, writable
from quantkit.engine.kernels.steps import Step, Tensor
from quantkit.engine.ops.arithmetic import ADD_FRACTION_BITS, MUL_FRACTION_BITS, Add, Mul
from quantkit.engine.ops.operator import Shape


def arithmetic_regions(operator: Add | Mul, step: Step, cpu: Cpu) -> RegionPlan:
    """The calls for any region of an Add or Mul step."""
    row_map, shape = _row_map(operator, cpu), step.output.shape
    target = Rows(writable(step.output), shape[3])

    def within_image(region: Region) -> list[Call]:
        pixels, channels = region
        calls: list[Call] = []
        first = _operand(cpu, step.inputs[0], shape, region, calls, None)
        second = _operand(cpu, step.inputs[1], shape, region, calls, first.span if calls else None)
        operands, own = [first, second], target.at(pixels.start, channels.start)
        if len(channels) == shape[3] and {first.pitch, second.pitch} == {0, shape[3]} and not calls:
            return _in_whole_vectors(row_map, own, len(pixels), operands)
        return [*calls, row_map.call(own, len(pixels), len(channels), *operands)]

    return by_image(step, within_image)


def _operand(cpu: Cpu, x: Tensor, shape: Shape, region: Region, calls: list[Call], after: Span | None) -> Rows:
    """An operand's rows for a region. Any broadcast but that of one pixel an image is spelled out in scratch."""
    pixels, channels = region
    if x.shape == shape:
        return Rows(readable(x), shape[3]).at(pixels.start, channels.start)
    if x.shape[1:] == (1, 1, shape[3]):
        image = pixels.start // (shape[1] * shape[2]) % x.shape[0]
        return Rows(readable(x).at(image * shape[3] + channels.start), 0)
    places = np.unravel_index(np.arange(pixels.start, pixels.stop), shape[:3])
    rows = np.ravel_multi_index(places, x.shape[:3], mode="clip") * x.shape[3]
    expanded = scratch(len(pixels) * len(channels), after)
    calls.append(gather(cpu, expanded, readable(x), Offsets(rows), Offsets(np.array(channels) % x.shape[3])))
    return Rows(expanded, len(channels))


def _in_whole_vectors(row_map: RowMap, target: Rows, pixels: int, operands: list[Rows]) -> list[Call]:
    """Where one operand repeats a pixel, enough copies of it make rows that waste no part of a vector."""
    channels, cpu = target.pitch, row_map.cpu
    together = cpu.width // gcd(channels, cpu.width)
    rows, rest = divmod(pixels, together)
    if together == 1 or rows < 4:
        return [row_map.call(target, pixels, channels, *operands)]
    repeated, size = scratch(together * channels), together * channels
    longer = [Rows(x.span, size) if x.pitch else Rows(repeated, 0) for x in operands]
    calls = [
        copy_rows(cpu, Rows(repeated, channels), together, channels, next(x for x in operands if not x.pitch)),
        row_map.call(Rows(target.span, size), rows, size, *longer),
    ]
    if rest:
        calls.append(row_map.call(target.at(pixels - rest), rest, channels, *(x.at(pixels - rest) for x in operands)))
    return calls


def _row_map(operator: Add | Mul, cpu: Cpu) -> RowMap:
    """The kernel and its terms. The formulas are defined on levels, so each tensor's shift by 128 is undone."""
    first_shift, second_shift, shift = (stored(0, dtype) for dtype in operator.types)
    bounds = (level + shift for level in operator.levels)
    if isinstance(operator, Mul):
        zeros = int(operator.first.zero_point) + first_shift, int(operator.second.zero_point) + second_shift
        zero_point = operator.output.zero_point + shift
        if operator.rounding == "onnx":
            numbers = terms(*bounds, *zeros, operator.ratio, float(operator.output.zero_point), shift)
            return RowMap(cpu, elementwise.multiply_in_float, numbers)
        if operator.fixed_ratio is None:
            scales = operator.first.scale, operator.second.scale, float(1 / np.float32(operator.output.scale))
            return RowMap(cpu, elementwise.multiply_real_values, terms(*bounds, *zeros, zero_point, *scales))
        offset = (zero_point << MUL_FRACTION_BITS) + (1 << 15) + (1 << (MUL_FRACTION_BITS - 1))
        return RowMap(cpu, elementwise.multiply_in_fixed_point, terms(*bounds, *zeros, operator.fixed_ratio, offset))
    if operator.fixed_terms is None:
        numbers = terms(*bounds, -first_shift, -second_shift, *operator.float_terms, shift)
        return RowMap(cpu, elementwise.add_by_fma if operator.rounding == "onnx" else elementwise.add_in_float, numbers)
    first, second, offset = operator.fixed_terms
    halves = (1 << 2) + (1 << (ADD_FRACTION_BITS - 1))
    offset += halves + (shift << ADD_FRACTION_BITS) - first * first_shift - second * second_shift
    in_int16 = cpu.family == "arm" and offset >= -(2**22) and (first + second) * 255 + offset < 2**22
    return RowMap(
        cpu,
        elementwise.add_in_int16 if in_int16 else elementwise.add_in_fixed_point,
        terms(*bounds, first, second, offset),
    )
