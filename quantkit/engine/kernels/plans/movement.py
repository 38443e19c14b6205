"""Concat, channel gather, Pad and Transpose."""

from functools import partial
from math import prod

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.staging import interleave_planes, shuffle_channels, transpose_blocks
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, Task, call
from quantkit.engine.kernels.plans.output import stored
from quantkit.engine.kernels.plans.rows import Rows, copy_rows, gather, shared_table
from quantkit.engine.kernels.plans.sizes import ceil_div, round_up, split
from quantkit.engine.kernels.plans.spans import Offsets, Span, constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.movement import Concat, GatherChannels, Pad, Transpose
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Array

_MOST_PIECES = 6
_FILLER_BYTES = 4096


def plan_concat(concat: Concat, step: Step, machine: Machine) -> KernelPlan:
    """Each input is copied, or rescaled, into its columns of the output."""
    y, cpu, column = step.output, machine.cpu, 0
    rows = prod(y.shape[: concat.axis])
    target, bands = Rows(writable(y), y.nbytes // rows), split(rows, machine.threads_for(y.nbytes / 16))
    tasks: list[Task] = [[] for _ in bands]
    for affine, x in zip(concat.inputs, step.inputs, strict=True):
        alike = affine == concat.output
        move = partial(copy_rows, cpu) if alike else shared_table(cpu, Table.rescaling(affine, concat.output))
        if columns := x.nbytes // rows:
            for task, band in zip(tasks, bands, strict=True):
                source = Rows(readable(x), columns).at(band.start)
                task.append(move(target.at(band.start, column), len(band), columns, source))
        column += columns
    return KernelPlan("copy of rows", [tasks])


def plan_channel_gather(operator: GatherChannels, step: Step, machine: Machine) -> KernelPlan:
    """A slice is a copy, a shuffle picks from a few vectors, and anything else goes byte by byte."""
    (x,), y, cpu, wanted = step.inputs, step.output, machine.cpu, np.array(operator.channels)
    starts, indices = _pieces(wanted)
    is_slice, is_shuffle = (np.diff(wanted) == 1).all(), cpu.has_lookup and starts.shape[1] <= _MOST_PIECES
    tasks = []
    for band in split(prod(y.shape[:3]), machine.threads_for(y.nbytes / 8)):
        source, target = Rows(readable(x), x.shape[3]).at(band.start), Rows(writable(y), len(wanted)).at(band.start)
        if is_slice:
            move = copy_rows(cpu, target, len(band), len(wanted), source.at(0, int(wanted[0])))
        elif is_shuffle:
            move = _shuffle(cpu, target, len(band), source, starts, indices)
        else:
            move = gather(cpu, target.span, source.span, Offsets(np.arange(len(band)) * source.pitch), Offsets(wanted))
        tasks.append([move])
    return KernelPlan(
        "copy of rows" if is_slice else "shuffle of channels" if is_shuffle else "gather of bytes", [tasks]
    )


def plan_pad(pad: Pad, step: Step, machine: Machine) -> KernelPlan:
    """Fill an image, then copy the input into it."""
    (x,), y, cpu, (top, left, first) = step.inputs, step.output, machine.cpu, pad.before
    (batch, height, width, channels), (_, rows, columns, depth) = x.shape, y.shape
    together = min(columns, ceil_div(_FILLER_BYTES, depth))
    blank = np.broadcast_to(np.array(pad.level) + stored(0, pad.dtype), (together, depth)).astype(np.uint8)
    filler, tasks = Rows(constant(blank), 0), []
    for image in range(batch):
        target, (runs, rest) = Rows(writable(y), columns * depth).at(image * rows), divmod(rows * columns, together)
        filled = Rows(target.span, blank.size)
        task = [copy_rows(cpu, filled, runs, blank.size, filler)]
        if rest:
            task.append(copy_rows(cpu, filled.at(runs), 1, rest * depth, filler))
        source = Rows(readable(x), width * channels).at(image * height)
        if x.nbytes and depth == channels:
            task.append(copy_rows(cpu, target.at(top, left * depth), height, source.pitch, source))
        elif x.nbytes:
            for row in range(height):
                inside = Rows(target.at(top + row, left * depth + first).span, depth)
                task.append(copy_rows(cpu, inside, width, channels, Rows(source.at(row).span, channels)))
        tasks.append(task)
    return KernelPlan("fill and copy", [tasks])


def plan_transpose(transpose: Transpose, step: Step, machine: Machine) -> KernelPlan:
    """Each image is a matrix of channels by pixels, or the reverse."""
    (x,), y = step.inputs, step.output
    size = prod(x.shape[1:])
    rows = x.shape[1] if transpose.to_channels_last else size // x.shape[3]
    starts = range(0, x.nbytes, size)
    calls = (transposed(machine.cpu, writable(y).at(at), readable(x).at(at), rows, size // rows) for at in starts)
    return KernelPlan("transposition", [[[one] for one in calls]])


def transposed(cpu: Cpu, target: Span, source: Span, rows: int, columns: int) -> Call:
    """The transpose of a dense matrix of bytes."""
    if 1 in (rows, columns):
        return copy_rows(cpu, Rows(target, 0), 1, rows * columns, Rows(source, 0))
    if 4 < rows < 16:
        return gather(cpu, target, source, Offsets(np.arange(columns)), Offsets(np.arange(rows) * columns))
    source, target = source.holding(rows * columns + 16), target.holding(rows * columns)
    if rows >= 16:
        return call(transpose_blocks, cpu, source=source, rows=rows, columns=columns, target=target)
    return call(interleave_planes, cpu, rows, source=source, pitch=columns, target=target, count=columns)


def _pieces(wanted: Array) -> tuple[Array, Array]:
    """For each 16 outputs, the starts of runs of 16 inputs that cover them, and each output's place in each run."""
    chunks = np.pad(wanted, (0, round_up(len(wanted), 16) - len(wanted)), "edge").reshape(-1, 16)
    starts, indices, missing = [], [], np.ones(chunks.shape, bool)
    while missing.any():
        start = np.where(missing, chunks, chunks.max()).min(1, keepdims=True)
        found = missing & (chunks < start + 16)
        starts.append(start[:, 0])
        indices.append(np.where(found, chunks - start, -1))
        missing &= ~found
    return np.stack(starts, 1), np.stack(indices, 1).astype(np.int8)


def _shuffle(cpu: Cpu, target: Rows, rows: int, source: Rows, starts: Array, indices: Array) -> Call:
    offsets = Offsets(starts)
    return call(
        shuffle_channels,
        cpu,
        starts.shape[1],
        source=source.holding(rows, offsets.reach() + 16),
        source_pitch=source.pitch,
        rows=rows,
        starts=offsets.span,
        indices=constant(indices),
        columns=target.pitch,
        target=target.holding(rows, target.pitch),
    )
