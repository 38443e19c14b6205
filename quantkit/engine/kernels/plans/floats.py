"""The float32 operators. A convolution is a scheme like any other, whose instruction is a fused multiply-add."""

from itertools import product

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.floats import blend_runs, mean_of_floats
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine, call
from quantkit.engine.kernels.plans.layouts import in_bursts
from quantkit.engine.kernels.plans.output import UNFINISHED
from quantkit.engine.kernels.plans.panels import pack
from quantkit.engine.kernels.plans.schemes import Product, Scheme, grid, tap_offsets
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.floats import (
    FloatBlend,
    FloatConvolution,
    FloatMean,
)


def float_scheme(layer: FloatConvolution, cpu: Cpu) -> Scheme:
    """One step for each weight. In a depthwise layer, neighbouring lanes read neighbouring channels."""
    (outputs, depth, *_), window = layer.weights.shape, layer.window
    depthwise, (rows, columns), run = 1 < layer.groups == outputs and depth == 1, tap_offsets(window), depth
    if layer.groups == 1 and window.dilations[1] == 1:
        columns, run = columns[:1], depth * len(columns)
    dot, groups = in_bursts(cpu.float_dot, 4 * run, padded=False), 1 if depthwise else layer.groups
    weights = np.ascontiguousarray(layer.weights.transpose(0, 2, 3, 1)).reshape(groups, outputs // groups, -1)
    origins = np.arange(outputs) // (outputs // layer.groups) * depth * 4
    panels = pack(cpu, dot, weights.view(np.int32), layer.bias, [(UNFINISHED, np.ones(1, bool))], origins, depthwise)
    product = Product((0, 0), grid(rows, columns, np.arange(0, run, dot.burst) * 4), panels)
    return Scheme("depthwise" if depthwise else "GEMM", dot, [product], (window.strides[0], window.strides[1]))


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


def plan_blend(blend: FloatBlend, step: Step, machine: Machine) -> KernelPlan:
    """Bands of rows, or of the columns of a single row."""
    (x,), (batch, height, count, _), size = step.inputs, step.output.shape, step.output.pixel_size
    records = constant(
        np.stack([blend.before * size, blend.after * size, blend.share.view(np.int32)], 1).astype(np.int32)
    )
    threads, rows, pitch, tasks = machine.threads_for(step.output.nbytes / 16), batch * height, x.shape[2] * size, []
    for band, columns in product(split(rows, threads), split(count, threads if rows == 1 else 1)):
        blending = call(
            blend_runs,
            machine.cpu,
            source=readable(x).at(band.start * pitch).holding(len(band) * pitch),
            source_pitch=pitch,
            rows=len(band),
            records=records.at(12 * columns.start),
            count=len(columns),
            size=size,
            target=writable(step.output)
            .at((band.start * count + columns.start) * size)
            .holding(len(band) * len(columns) * size),
        )
        tasks.append([blending])
    return KernelPlan("float32 blend", [tasks])
