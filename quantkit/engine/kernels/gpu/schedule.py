"""Operators as dispatches."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantkit.engine.kernels.gpu import bytewise, floats
from quantkit.engine.kernels.gpu.convolution import Epilogue, convolution, takes_epilogue
from quantkit.engine.kernels.gpu.dispatch import INPUT_BUFFERS, Dispatch, Image, Slot
from quantkit.engine.kernels.gpu.formula import fits_a_shader, formula
from quantkit.engine.kernels.gpu.pooling import pool
from quantkit.engine.ops.arithmetic import Add, Mul
from quantkit.engine.ops.conversion import Dequantize, Quantize, as_formula
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.floats import FloatBlend, FloatConcat, FloatConvolution, FloatMap, FloatMean
from quantkit.engine.ops.formula import Formula
from quantkit.engine.ops.functions import clamp
from quantkit.engine.ops.movement import Concat, Gather, GatherChannels, Pad, Transpose
from quantkit.engine.ops.operator import Operator
from quantkit.engine.ops.output_stage import ToFloat
from quantkit.engine.ops.pooling import AveragePool, FloatMaxPool, MaxPool
from quantkit.engine.ops.products import FloatMatMul, MatMul
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.table import Table

_PLANNERS: dict[type, Callable[[Any, Sequence[Image], Image], list[Dispatch]]] = {
    Add: bytewise.look_up,
    AveragePool: pool,
    Concat: bytewise.concat,
    FloatBlend: floats.blend,
    FloatConcat: floats.concat,
    FloatConvolution: floats.float_convolution,
    FloatMap: formula,
    FloatMatMul: floats.product,
    FloatMaxPool: floats.max_pool,
    FloatMean: floats.mean,
    Gather: floats.gather,
    GatherChannels: bytewise.gather_channels,
    MatMul: floats.product,
    MaxPool: pool,
    Mul: bytewise.look_up,
    Pad: bytewise.pad,
    Resize: bytewise.resize_nearest,
    Table: bytewise.look_up,
    Transpose: bytewise.transpose,
}


@dataclass(frozen=True)
class GpuStep:
    """One operator. A convolution with a float32 output writes its int32 sums, unless another step reads it."""

    operator: Operator
    inputs: tuple[Image, ...]
    output: Image


def has_shader(operator: Operator) -> bool:
    """Linear Resize of levels stays on the CPU, since it is an integer step that a GPU may round differently."""
    if isinstance(operator, Gather | FloatConcat) and operator.dtype not in ("float32", "uint8", "int8"):
        return False
    if isinstance(operator, Quantize | Dequantize):
        return not operator.channels_first
    if isinstance(operator, FloatMap):
        return fits_a_shader(operator)
    if isinstance(operator, FloatConcat):
        return len(operator.types) <= len(INPUT_BUFFERS) + 1
    interpolates = isinstance(operator, Resize) and operator.mode != "nearest"
    return isinstance(operator, Convolution) or (type(operator) in _PLANNERS and not interpolates)


def _scaling(stage: ToFloat) -> FloatMap:
    real = Formula.input(0) * Formula.constant(stage.scale) + Formula.constant(stage.bias)
    return FloatMap(clamp(real, Formula.constant(stage.low), Formula.constant(stage.high)), ("int32", "float32"))


def schedule(steps: Sequence[GpuStep], kept: Collection[Slot]) -> list[list[Dispatch]]:
    """The dispatches of each step. A step that is fused into the convolution before it has none."""
    readers = Counter([*(x.slot for step in steps for x in step.inputs), *kept])
    read = {x.slot for step in steps for x in step.inputs}
    planned: list[list[Dispatch]] = []
    while len(planned) < len(steps):
        step, *later = steps[len(planned) : len(planned) + 3]
        stage = step.operator.output_stage if isinstance(step.operator, Convolution) else None
        if isinstance(step.operator, Convolution) and isinstance(stage, ToFloat) and step.output.slot in read:
            sums = Image.new(step.output.shape, 4)
            planned.append(
                [
                    *convolution(step.operator, step.inputs[0], sums, Epilogue()),
                    *formula(_scaling(stage), [sums], step.output),
                ]
            )
        elif isinstance(step.operator, Quantize | Dequantize):
            planned.append(formula(as_formula(step.operator), step.inputs, step.output))
        elif isinstance(step.operator, Convolution):
            epilogue, fused = _epilogue(step.output, later if takes_epilogue(step.operator) else [], readers)
            output = Image([step, *later][fused].output.slot, step.output.shape)
            planned += [convolution(step.operator, step.inputs[0], output, epilogue), *[[]] * fused]
        else:
            planned.append(_PLANNERS[type(step.operator)](step.operator, step.inputs, step.output))
    return planned


def _epilogue(result: Image, later: Sequence[GpuStep], readers: Counter[Slot]) -> tuple[Epilogue, int]:
    """What the convolution's shader can do of the steps behind it, and how many steps that is."""
    epilogue, count = Epilogue(), 0
    for step in later:
        alike = all(x.shape == result.shape for x in step.inputs)
        if result not in step.inputs or readers[result.slot] > 1 or not alike:
            break
        if isinstance(step.operator, Add | Mul):
            other_first = step.inputs[1] == result
            other = step.inputs[0 if other_first else 1]
            return replace(epilogue, binary=step.operator, other=other, other_first=other_first), count + 1
        if not isinstance(step.operator, Table) or count:
            break
        epilogue, count, result = Epilogue(step.operator), 1, step.output
    return epilogue, count
