"""The float32 operators. A convolution is a scheme like any other, whose instruction is a fused multiply-add."""

from math import gcd

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import FMA, FMA_IN_DOUBLE
from quantkit.engine.kernels.code.floats import map_floats, mean_of_floats
from quantkit.engine.kernels.plans.calls import (
    Call,
    KernelPlan,
    Machine,
    Span,
    call,
    constant,
    readable,
    terms,
    writable,
)
from quantkit.engine.kernels.plans.output import UNFINISHED
from quantkit.engine.kernels.plans.panels import pack
from quantkit.engine.kernels.plans.regions import Region, RegionPlan, by_image
from quantkit.engine.kernels.plans.rows import Rows
from quantkit.engine.kernels.plans.schemes import Product, Scheme, grid, tap_offsets
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.floats import (
    EXP_LIMIT,
    EXP_SERIES,
    LN2_PARTS,
    LOG2_E,
    FloatBinary,
    FloatConvolution,
    FloatMean,
    FloatUnary,
)


def float_scheme(layer: FloatConvolution, cpu: Cpu) -> Scheme:
    """One step for each weight. In a depthwise layer, neighbouring lanes read neighbouring channels."""
    (outputs, depth, *_), window = layer.weights.shape, layer.window
    depthwise, dot = 1 < layer.groups == outputs and depth == 1, FMA if cpu.has_fma else FMA_IN_DOUBLE
    groups = 1 if depthwise else layer.groups
    weights = np.ascontiguousarray(layer.weights.transpose(0, 2, 3, 1)).reshape(groups, outputs // groups, -1)
    origins = np.arange(outputs) // (outputs // layer.groups) * depth * 4
    panels = pack(cpu, dot, weights.view(np.int32), layer.bias, [(UNFINISHED, np.ones(1, bool))], origins, depthwise)
    product = Product((0, 0), grid(*tap_offsets(window), np.arange(depth) * 4), panels)
    return Scheme("depthwise" if depthwise else "GEMM", dot, [product], (window.strides[0], window.strides[1]))


def float_regions(operator: FloatUnary | FloatBinary, step: Step, cpu: Cpu) -> RegionPlan:
    """A second tensor takes the place of a unary op's gain or offset."""
    y, unary = step.output, operator if isinstance(operator, FloatUnary) else FloatUnary()
    pitch, bounds = y.pixel_size, terms(float(unary.clamp.low), float(unary.clamp.high))
    # Rows of this many pixels are whole vectors, however few the channels.
    together = cpu.width // gcd(pitch, cpu.width) if step.inputs[-1].shape == y.shape else 1
    fixed = [Rows(constant(np.full((together, y.shape[3]), own, np.float32)), 0) for own in (unary.gain, unary.offset)]

    def calls(region: Region) -> list[Call]:
        pixels, channels = region
        operands = [Rows(readable(step.inputs[0]), pitch), Rows(writable(y), pitch), *fixed]
        if isinstance(operator, FloatBinary):
            second, image = Rows(readable(step.inputs[1]), pitch), pixels.start // (y.shape[1] * y.shape[2])
            same_shape = step.inputs[1].shape == y.shape
            operands[2 if operator.multiplies else 3] = second if same_shape else Rows(second.at(image).span, 0)
        joined = together if len(channels) == y.shape[3] else 1
        rows, rest = divmod(len(pixels), joined)
        mappings = []
        for first, count, size in ((pixels.start, rows, joined), (pixels.stop - rest, 1, rest)):
            if count and size:
                longer = [Rows(own.at(first, 4 * channels.start).span, own.pitch * size) for own in operands]
                mappings.append(_mapped(cpu, unary, bounds, longer, count, 4 * size * len(channels)))
        return mappings

    return by_image(step, calls)


def plan_float_mean(operator: FloatMean, step: Step, machine: Machine) -> KernelPlan:
    """One task an image."""
    (x,), pitch, tasks = step.inputs, step.output.pixel_size, []
    batch, height, width, _ = x.shape
    for image in range(batch):
        source = readable(x).at(image * height * width * pitch).holding(height * width * pitch)
        target = writable(step.output).at(image * pitch).holding(pitch)
        sizes = {"height": height, "width": width, "pitch": pitch}
        tasks.append([call(mean_of_floats, machine.cpu, source=source, target=target, **sizes)])
    return KernelPlan("float32 mean", [tasks])


def _mapped(cpu: Cpu, unary: FloatUnary, bounds: Span, operands: list[Rows], rows: int, columns: int) -> Call:
    source, target, gains, offsets = operands
    return call(
        map_floats,
        cpu,
        unary.gated,
        (EXP_LIMIT, LOG2_E, *LN2_PARTS, *EXP_SERIES) if unary.logistic else None,
        source=source.holding(rows, columns),
        target=target.holding(rows, columns),
        pitch=target.pitch,
        gains=gains.holding(rows, columns),
        gain_pitch=gains.pitch,
        offsets=offsets.holding(rows, columns),
        offset_pitch=offsets.pitch,
        rows=rows,
        columns=columns,
        bounds=bounds,
    )
