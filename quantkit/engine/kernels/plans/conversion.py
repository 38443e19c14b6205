"""Quantize and Dequantize, with a transposition through scratch where the float tensor is NCHW."""

from math import lcm, prod

import numpy as np

from quantkit.engine.kernels.code.conversion import dequantize_run, quantize_rows
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, call
from quantkit.engine.kernels.plans.movement import transposed
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.plans.spans import Span, constant, readable, scratch, terms, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.conversion import Dequantize, Quantize

_BAND_VALUES = 2**16


def plan_quantize(quantize: Quantize, step: Step, machine: Machine) -> KernelPlan:
    """Bands of pixels, image by image."""
    (x,), y, cpu = step.inputs, step.output, machine.cpu
    batch, height, width, channels = y.shape
    pixels, size = height * width, prod(y.shape[1:])
    if not quantize.channels_first and (quantize.rounding == "onnx" or quantize.multiplied(size) == size):
        # Nothing sets one image apart from the next, and there may be thousands of them.
        batch, pixels, size = 1, batch * pixels, batch * size
    planar = quantize.channels_first and 1 not in (pixels, channels)
    quantizer, tasks = _Quantizer(quantize, cpu, channels, size, planar), []
    parts = round_up(ceil_div(size, _BAND_VALUES), machine.threads_for(size / 4))
    for image, band in ((image, band) for image in range(batch) for band in split(pixels, parts, cpu.width)):
        source, target = readable(x).at(4 * image * size), writable(y).at(image * size + band.start * channels)
        if planar:
            planes = scratch(len(band) * channels)
            quantizing = quantizer.call(planes, source, band.start, channels, len(band), pixels)
            tasks.append([quantizing, transposed(cpu, target, planes, channels, len(band))])
            continue
        # Rows of whole pixels that are also whole vectors, then the rest.
        start, row_size = band.start * channels, quantizer.row_size
        rows, rest = divmod(len(band) * channels, row_size)
        pieces = (0, rows, row_size), (rows * row_size, 1, rest)
        tasks.append([quantizer.call(target.at(at), source, start + at, n, m, m) for at, n, m in pieces if n and m])
    return KernelPlan("quantize", [tasks])


def plan_dequantize(dequantize: Dequantize, step: Step, machine: Machine) -> KernelPlan:
    """One task an image if it is transposed, and otherwise one a thread."""
    (x,), y, cpu, affine = step.inputs, step.output, machine.cpu, dequantize.input
    numbers, channels = terms(float(affine.scale), stored(affine.zero_point, affine.dtype)), x.shape[3]
    pixels = x.shape[1] * x.shape[2]
    planar, tasks = dequantize.channels_first and 1 not in (pixels, channels), []
    for part in split(x.nbytes, x.shape[0] if planar else machine.threads_for(x.nbytes / 4), 1 if planar else 16):
        source, task = readable(x).at(part.start), []
        if planar:
            task.append(transposed(cpu, scratch(len(part)), source, pixels, channels))
            source = scratch(len(part))
        source, target = source.holding(len(part) + cpu.lanes), writable(y).at(4 * part.start).holding(4 * len(part))
        tasks.append([*task, call(dequantize_run, cpu, source=source, count=len(part), target=target, terms=numbers)])
    return KernelPlan("dequantize", [tasks])


class _Quantizer:
    """Calls of `quantize_rows`, where a row is either a plane or `row_size` values of whole pixels."""

    def __init__(self, quantize: Quantize, cpu: Cpu, channels: int, sample_size: int, planar: bool) -> None:
        self.cpu, self.planar, self.multiplied = cpu, planar, quantize.multiplied(sample_size)
        self.adjusts = bool(np.any(np.not_equal(quantize.gain, 1)) or np.any(quantize.offset))
        self.row_size = lcm(channels, cpu.width)
        by_channel = (np.full(channels, values, np.float32) for values in (quantize.gain, quantize.offset))
        self.gains, self.offsets = (
            constant(own.repeat(cpu.width) if planar else np.resize(own, self.row_size)) for own in by_channel
        )
        output = quantize.output
        with np.errstate(over="ignore"):
            reciprocal = float(1 / np.float32(output.scale))
        self.terms = terms(float(output.scale), reciprocal, stored(output.zero_point, output.dtype))

    def call(self, target: Span, sample: Span, start: int, rows: int, columns: int, pitch: int) -> Call:
        """Quantize rows that lie `pitch` floats apart, from float number `start` of a sample on."""
        table_size = 4 * (rows * self.cpu.width if self.planar else round_up(columns, self.cpu.width))
        return call(
            quantize_rows,
            self.cpu,
            not self.multiplied,
            self.adjusts,
            source=sample.at(4 * start).holding(4 * ((rows - 1) * pitch + columns)),
            source_pitch=pitch,
            rows=rows,
            columns=columns,
            multiplied=self.multiplied - start,
            gains=self.gains.holding(table_size),
            offsets=self.offsets.holding(table_size),
            by_row=int(self.planar),
            target=target.holding(rows * columns),
            terms=self.terms,
        )
