"""Copies of any pattern: as runs, as transposed blocks, or one value at a time."""

from collections.abc import Iterator

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.floats import block_side, copy_runs, interleave_floats, transpose_runs
from quantkit.engine.kernels.plans.calls import Call, KernelPlan, Machine, Task, call
from quantkit.engine.kernels.plans.rows import Rows, gather
from quantkit.engine.kernels.plans.sizes import split
from quantkit.engine.kernels.plans.spans import Offsets, Span, constant, readable, writable
from quantkit.engine.kernels.steps import Step
from quantkit.engine.ops.floats import FloatConcat
from quantkit.engine.ops.movement import Gather
from quantkit.numerics.affine import Array

_MOST_PLANES = 8


def plan_gather(operator: Gather, step: Step, machine: Machine) -> KernelPlan:
    """Bands of rows."""
    size = np.dtype(operator.dtype).itemsize
    source, target = readable(step.inputs[0]), Rows(writable(step.output), len(operator.columns) * size)
    bands = split(len(operator.rows), machine.threads_for(step.output.nbytes / 16), machine.cpu.lanes)
    copies = (
        copied(machine.cpu, target.at(own.start), source, operator.rows[own], operator.columns, size) for own in bands
    )
    return KernelPlan("copy", [list(map(list, copies))])


def plan_float_concat(concat: FloatConcat, step: Step, machine: Machine) -> KernelPlan:
    """Each part is copied into its columns of the output."""
    y, inputs, column = step.output, iter(step.inputs), 0
    rows = y.shape[0]
    target, bands = Rows(writable(y), y.nbytes // rows), split(rows, machine.threads_for(y.nbytes / 16))
    tasks: list[Task] = [[] for _ in bands]
    for given in concat.parts:
        part = next(inputs) if given is None else given
        source, size = constant(part) if isinstance(part, np.ndarray) else readable(part), part.nbytes // rows
        for task, band in zip(tasks, bands, strict=True) if size else ():
            task.append(_runs(machine.cpu, target.at(band.start, column), source, np.array(band) * size, size))
        column += size
    return KernelPlan("copy of rows", [tasks])


def copied(cpu: Cpu, target: Rows, source: Span, rows: Array, columns: Array, size: int) -> Iterator[Call]:
    """target[row, column] = source[rows[row] + columns[column]], for values of `size` bytes."""
    if (np.diff(columns) == 1).all() and len(columns) * size % 4 == 0:
        yield _runs(cpu, target, source, (rows + columns[0]) * size, len(columns) * size)
        return
    offsets, starts = Offsets(columns * size), [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    counts, side = np.diff(starts).tolist(), block_side(cpu, size)
    few_planes = size == 4 and len(columns) <= _MOST_PLANES and target.pitch == 4 * len(columns)
    if size not in (1, 4) or min(counts) < side or (len(columns) < side and not few_planes):
        yield gather(cpu, target.span, source, Offsets(rows * size), offsets, size, target.pitch)
        return
    for start, count in zip(starts, counts, strict=False):
        origin = source.at(int(rows[start]) * size).holding(offsets.reach() + count * size)
        own: dict[str, Span | int] = {
            "source": origin,
            "rows": count,
            "target": target.at(start).holding(count, len(columns) * size),
        }
        if len(columns) < side:
            yield call(interleave_floats, cpu, len(columns), plane_offsets=offsets.span, **own)
        else:
            sizes = {"columns": len(columns), "pitch": target.pitch}
            yield call(transpose_runs, cpu, size, column_offsets=offsets.span, **own, **sizes)


def _runs(cpu: Cpu, target: Rows, source: Span, starts: Array, size: int) -> Call:
    offsets = Offsets(starts)
    return call(
        copy_runs,
        cpu,
        next(piece for piece in (64, 16, 8, 4) if piece <= size),
        source=source.holding(offsets.reach() + size),
        row_offsets=offsets.span,
        rows=len(starts),
        size=size,
        target=target.holding(len(starts), size),
        pitch=target.pitch,
    )
