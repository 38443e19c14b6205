"""The float32 operators. A convolution is a scheme like any other, whose instruction is a fused multiply-add."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import FMA, FMA_IN_DOUBLE
from quantkit.engine.kernels.code.floats import map_floats, mean_of_floats
from quantkit.engine.kernels.plans.calls import Call, Machine, Plan, call, constant, readable, terms, writable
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
    FloatCurve,
    FloatMean,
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


def float_regions(operator: FloatCurve | FloatBinary, step: Step, cpu: Cpu) -> RegionPlan:
    """A second tensor takes the place of a curve's gain or offset."""
    y, curve = step.output, operator if isinstance(operator, FloatCurve) else FloatCurve()
    bounds, pitch, size = terms(float(curve.clamp.low), float(curve.clamp.high)), y.pixel_size, y.shape[1] * y.shape[2]
    fixed = [Rows(constant(np.resize(np.float32(values), y.shape[3])), 0) for values in (curve.gain, curve.offset)]

    def calls(region: Region) -> list[Call]:
        (pixels, channels), operands = region, list(fixed)
        if isinstance(operator, FloatBinary):
            second = Rows(readable(step.inputs[1]), pitch)
            if step.inputs[1].shape != y.shape:
                second = Rows(second.at(pixels.start // size).span, 0)
            operands[not operator.multiplies] = second
        source, target, gains, offsets = (
            rows.at(pixels.start, 4 * channels.start).holding(len(pixels), 4 * len(channels))
            for rows in (Rows(readable(step.inputs[0]), pitch), Rows(writable(y), pitch), *operands)
        )
        mapping = call(
            map_floats,
            cpu,
            curve.gated,
            (EXP_LIMIT, LOG2_E, *LN2_PARTS, *EXP_SERIES) if curve.logistic else None,
            source=source,
            target=target,
            pitch=pitch,
            gains=gains,
            gain_pitch=operands[0].pitch,
            offsets=offsets,
            offset_pitch=operands[1].pitch,
            rows=len(pixels),
            columns=4 * len(channels),
            bounds=bounds,
        )
        return [mapping]

    return by_image(step, calls)


def plan_float_mean(operator: FloatMean, step: Step, machine: Machine) -> Plan:
    """One task an image."""
    (x,), pitch, tasks = step.inputs, step.output.pixel_size, []
    batch, height, width, _ = x.shape
    for image in range(batch):
        source = readable(x).at(image * height * width * pitch).holding(height * width * pitch)
        target = writable(step.output).at(image * pitch).holding(pitch)
        sizes = {"height": height, "width": width, "pitch": pitch}
        tasks.append([call(mean_of_floats, machine.cpu, source=source, target=target, **sizes)])
    return Plan("float32 mean", [tasks])
