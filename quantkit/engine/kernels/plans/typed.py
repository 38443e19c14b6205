"""The operators on tensors of any type: typed maps, Take and TopK."""

from math import gcd, prod
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.indexing import take, top_k
from quantkit.engine.kernels.code.typed_map import map_typed
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine, call
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.sharing import once
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import SHARED, Span, constant, readable, scratch, terms, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.indexing import Take, TopK
from quantkit.engine.ops.operator import Shape, with_constants
from quantkit.engine.ops.typed_map import TypedMap

_CYCLES_A_VALUE = 2


class _Operand(NamedTuple):
    span: Span
    shape: Shape
    dtype: str

    @property
    def item_size(self) -> int:
        return np.dtype(self.dtype).itemsize

    def stride(self, axis: int) -> int:
        """In bytes, and 0 where the operand is broadcast."""
        return prod(self.shape[axis + 1 :]) * self.item_size * (self.shape[axis] > 1)


def plan_typed_map(operator: TypedMap, step: Step, machine: Machine) -> KernelPlan:
    """One call."""
    operands = _operands(operator, step)
    spans: list[Span | int] = [*(own.span for own in operands), 0, 0]
    mapping = call(
        map_typed,
        machine.cpu,
        operator.operation,
        (*(own.dtype for own in operands), step.output.dtype),
        tuple(own.shape[3] > 1 for own in operands),
        first=spans[0],
        second=spans[1],
        third=spans[2],
        target=writable(step.output),
        sizes=terms(*step.output.shape),
        strides=terms(*(own.stride(axis) for own in operands for axis in range(3))),
    )
    return KernelPlan(f"{operands[-1].dtype} {operator.operation}", [[[mapping]]])


def plan_take(operator: Take, step: Step, machine: Machine) -> KernelPlan:
    """One call. Where the indices do not differ along a row, it is one run."""
    (data, indices), (_, outer, rows, inner) = _operands(operator, step), step.output.shape
    run_size = inner // indices.shape[2] * data.item_size
    taking = call(
        take,
        machine.cpu,
        indices.item_size,
        len(operator.sizes),
        gcd(run_size, 16),
        data=data.span,
        data_pitch=data.stride(1),
        indices=indices.span,
        indices_pitch=indices.stride(0),
        sizes=terms(*operator.sizes),
        outer=outer,
        rows=rows,
        runs=indices.shape[2],
        run_size=run_size,
        target=writable(step.output),
    )
    return KernelPlan("copy by indices", [[[taking]]])


def plan_top_k(operator: TopK, step: Step, machine: Machine) -> KernelPlan:
    """Bands of the outer axis."""
    (x,), (_, outer, size, inner), count = step.inputs, step.inputs[0].shape, operator.count
    source_pitch, target_pitch, tasks = 4 * size * inner, 8 * count * inner, []
    for band in split(outer, machine.threads_for(prod(x.shape) * _CYCLES_A_VALUE)):
        ranking = call(
            top_k,
            machine.cpu,
            operator.largest,
            operator.prefers_last,
            count == 1,
            source=readable(x).at(band.start * source_pitch).holding(len(band) * source_pitch),
            outer=len(band),
            size=size,
            inner=inner,
            count=count,
            heap=scratch(8 * count),
            target=writable(step.output).at(band.start * target_pitch).holding(len(band) * target_pitch),
        )
        tasks.append([ranking])
    return KernelPlan("best of an axis" if count == 1 else "heap", [tasks])


def _operands(operator: Take | TypedMap, step: Step) -> list[_Operand]:
    return with_constants(once(_constants, operator), [_Operand(readable(x), x.shape, x.dtype) for x in step.inputs])


def _constants(operator: Take | TypedMap) -> list[_Operand | None]:
    def held(values: np.ndarray) -> _Operand:
        as_stored = values.view(np.uint8) + np.uint8(stored(0, "int8")) if values.dtype == np.int8 else values
        return _Operand(constant(as_stored, SHARED), values.shape, values.dtype.name)

    return [None if values is None else held(values) for values in operator.constants]
