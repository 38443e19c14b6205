"""A list of steps as plans: which planner takes each, and which steps ride on the convolution before them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import takewhile
from math import prod
from typing import Any

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.arithmetic import arithmetic_regions
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine
from quantkit.engine.kernels.plans.conversion import plan_dequantize, plan_quantize
from quantkit.engine.kernels.plans.factory import plan_convolution
from quantkit.engine.kernels.plans.float_pool import plan_float_max_pool
from quantkit.engine.kernels.plans.floats import plan_blend, plan_float_mean
from quantkit.engine.kernels.plans.formula import formula_regions, plan_formula
from quantkit.engine.kernels.plans.gather import plan_float_concat, plan_gather
from quantkit.engine.kernels.plans.movement import plan_channel_gather, plan_concat, plan_pad, plan_transpose
from quantkit.engine.kernels.plans.products import plan_product
from quantkit.engine.kernels.plans.regions import RegionPlan, epilogue_calls
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.tables import table_regions
from quantkit.engine.kernels.plans.typed import plan_take, plan_top_k, plan_typed_map
from quantkit.engine.kernels.plans.windows import plan_pool, plan_resize
from quantkit.engine.kernels.steps import Step, Tensor
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conversion import Dequantize, Quantize
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatBlend, FloatConcat, FloatConvolution, FloatMap, FloatMean
from quantkit.engine.ops.indexing import Take, TopK
from quantkit.engine.ops.movement import Concat, Gather, GatherChannels, Pad, Transpose
from quantkit.engine.ops.operator import require
from quantkit.engine.ops.pooling import AveragePool, FloatMaxPool, MaxPool
from quantkit.engine.ops.products import FloatMatMul, MatMul
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.table import Table
from quantkit.engine.ops.typed_map import TypedMap

_PLANNERS: dict[type, Callable[[Any, Step, Machine], KernelPlan]] = {
    AveragePool: plan_pool,
    Concat: plan_concat,
    Dequantize: plan_dequantize,
    FloatBlend: plan_blend,
    FloatConcat: plan_float_concat,
    FloatMap: plan_formula,
    FloatMatMul: plan_product,
    FloatMaxPool: plan_float_max_pool,
    FloatMean: plan_float_mean,
    Gather: plan_gather,
    GatherChannels: plan_channel_gather,
    MatMul: plan_product,
    MaxPool: plan_pool,
    Pad: plan_pad,
    Quantize: plan_quantize,
    Resize: plan_resize,
    Take: plan_take,
    TopK: plan_top_k,
    Transpose: plan_transpose,
    TypedMap: plan_typed_map,
}
_ELEMENTWISE: dict[type, Callable[[Any, Step, Cpu], RegionPlan]] = {
    Add: arithmetic_regions,
    FloatMap: formula_regions,
    Mul: arithmetic_regions,
    Table: table_regions,
}


def schedule(steps: Sequence[Step], machine: Machine) -> Iterator[KernelPlan]:
    """One plan for each step. That of a fused step is empty, as its calls are in the convolution's tasks."""
    # The blocks of a network repeat many steps exactly, down to their places in memory.
    fused, planned = 0, cache(partial(_plan, machine=machine))
    for index, step in enumerate(steps):
        _check_overlap(step)
        operator = step.operator
        if fused:
            fused -= 1
            yield KernelPlan("fused", [])
        elif step.output.nbytes == 0:
            yield KernelPlan("empty", [])
        elif isinstance(operator, Convolution | FloatConvolution):
            later = takewhile(partial(_can_follow, step), (steps[i] for i in range(index + 1, len(steps))))
            epilogue = [_regions(part, machine) for part in later]
            fused = len(epilogue)
            yield plan_convolution(operator, step, machine, epilogue)
        else:
            yield planned(step)


def _plan(step: Step, machine: Machine) -> KernelPlan:
    planner = _PLANNERS.get(type(step.operator))
    return planner(step.operator, step, machine) if planner else _plan_elementwise(step, machine)


def _regions(step: Step, machine: Machine) -> RegionPlan:
    return _ELEMENTWISE[type(step.operator)](step.operator, step, machine.cpu)


def _plan_elementwise(step: Step, machine: Machine) -> KernelPlan:
    y, regions = step.output, [_regions(step, machine)]
    bands = split(prod(y.shape[:3]), machine.threads_for(y.nbytes / 6))
    label = "table" if isinstance(step.operator, Table) else "vector arithmetic"
    return KernelPlan(label, [[epilogue_calls(regions, band, range(y.shape[3])) for band in bands]])


def _can_follow(convolution: Step, step: Step) -> bool:
    """Whether the step only rewrites the convolution's output in place."""
    by_value = type(step.operator) in _ELEMENTWISE and not (
        isinstance(step.operator, FloatMap) and step.operator.reduces
    )
    return (
        by_value
        and _same_place(step.output, convolution.output)
        and step.output.shape[3] == convolution.output.shape[3]
    )


def _check_overlap(step: Step) -> None:
    for x in step.inputs:
        if x.overlaps(step.output):
            in_place = type(step.operator) in _ELEMENTWISE and _same_place(x, step.output)
            require(in_place, f"A {type(step.operator).__name__} would overwrite its input.")


def _same_place(first: Tensor, second: Tensor) -> bool:
    return first.offset == second.offset and first.memory == second.memory and first.nbytes == second.nbytes
