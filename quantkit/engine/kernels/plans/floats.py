"""The float32 operators. A convolution is a scheme like any other, whose instruction is a fused multiply-add."""

from dataclasses import replace
from itertools import product

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.floats import blend_runs, mean_of_floats
from quantkit.engine.kernels.code.tile import PANEL_HEADER
from quantkit.engine.kernels.plans.calls import KernelPlan, Machine, call
from quantkit.engine.kernels.plans.layouts import in_bursts
from quantkit.engine.kernels.plans.output import UNFINISHED
from quantkit.engine.kernels.plans.panels import Panels, StoredLevels, pack
from quantkit.engine.kernels.plans.schemes import Product, Scheme, grid, tap_offsets
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import SHARED, constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.floats import FloatBlend, FloatConvolution, FloatMean

_FEWEST_KEPT_AS_LEVELS = 4096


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
    if layer.scales and weights.size >= _FEWEST_KEPT_AS_LEVELS:
        panels = [_as_levels(own, layer) for own in panels]
    product = Product((0, 0), grid(rows, columns, np.arange(0, run, dot.burst) * 4), panels)
    return Scheme("depthwise" if depthwise else "GEMM", dot, [product], (window.strides[0], window.strides[1]))


def _as_levels(panels: Panels, layer: FloatConvolution) -> Panels:
    """The panels with weights of 8 or 16 bits, if the layer's scales give back every bit from those."""
    data, lanes = np.asarray(panels.data.owner), panels.tile.vectors * panels.cpu.lanes
    head, bits = np.split(data, [PANEL_HEADER // 4 + lanes], 1)
    weights = bits.view(np.float32).reshape(len(data), -1, lanes)
    first, second, *_ = (np.asarray(own, np.float32) for own in (*layer.scales, [[1]]))
    steps_first = first.shape[1] > 1 or len(second) > 1
    by_input, by_output = (first, second) if steps_first else (second, first)
    channels = panels.first_channels[:, None] + np.minimum(np.arange(lanes), head[:, 2:3] - 1)
    by_step, by_channel = np.resize(by_input, (weights.shape[1], 1)), by_output.take(channels[:, None], mode="wrap")
    with np.errstate(all="ignore"):
        levels = np.rint(weights / by_channel / by_step).astype(np.int16)
        again = levels * by_step * by_channel if steps_first else levels * by_channel * by_step
    if not np.array_equal(again.view(np.int32), weights.view(np.int32)):
        return panels
    levels = narrow if np.array_equal(narrow := levels.astype(np.int8), levels) else levels
    held = np.concatenate([head, *(own.reshape(len(data), -1).view(np.int32) for own in (by_channel, levels))], 1)
    stored = StoredLevels(held[0].nbytes, levels.itemsize, steps_first, constant(by_step, SHARED))
    return replace(panels, data=constant(held, SHARED), stored=stored)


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
