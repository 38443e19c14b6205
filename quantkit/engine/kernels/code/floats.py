"""Kernels on float32 tensors, which have no slack and so are read to the byte. Pitches are in bytes."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import fma, load_floats, store_first


def mean_of_floats(
    b: Emitter, cpu: Cpu, *, source: Value, height: Value, width: Value, pitch: Value, target: Value
) -> None:
    """The mean pixel of one image."""
    zero = b.constant(0.0, F32).splat(cpu.lanes)
    with b.loop(pitch, cpu.width) as channel:
        total = Variable(zero)
        with b.loop(height) as row:
            of_row = Variable(zero)
            with b.loop(width) as column:
                of_row.value += load_floats(cpu, source + (row * width + column) * pitch + channel, pitch - channel)
            total.value += of_row.value
        store_first(cpu, target + channel, total.value / (height * width).to(F32), pitch - channel)


def multiply_matrices(
    b: Emitter,
    cpu: Cpu,
    tile_rows: int,
    vectors: int,
    *,
    left: Value,
    left_pitch: Value,
    right: Value,
    right_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    depth: Value,
    size: Value,
) -> None:
    """At least `tile_rows` rows times a panel of `size` bytes a row, which `right` holds padded to whole vectors."""
    with b.loop(rows, tile_rows) as start:
        # The last tile overlaps the one before.
        own = [start.at_most(rows - tile_rows) + row for row in range(tile_rows)]
        sources = [left + row * left_pitch for row in own]
        sums = [[Variable(b.constant(0.0, F32).splat(cpu.lanes)) for _ in range(vectors)] for _ in own]
        with b.loop(depth) as step:
            weights = [b.load(right + step * right_pitch + v * cpu.width, F32, cpu.lanes) for v in range(vectors)]
            for totals, source in zip(sums, sources, strict=True):
                x = b.load(source + step * 4, F32).splat(cpu.lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.value = fma(cpu, x, weight, total.value)
        for (*whole, last), row in zip(sums, own, strict=True):
            destination, done = target + row * target_pitch, len(whole) * cpu.width
            for v, total in enumerate(whole):
                b.store(destination + v * cpu.width, total.value)
            store_first(cpu, destination + done, last.value, size - done)


def copy_runs(
    b: Emitter, cpu: Cpu, *, source: Value, row_offsets: Value, rows: Value, size: Value, target: Value, pitch: Value
) -> None:
    """target[row] = the `size` bytes at source + row_offsets[row]. `size` is a multiple of four."""
    with b.loop(rows) as row:
        origin, destination = source + b.offset(row_offsets, row), target + row * pitch
        with b.loop(size, cpu.width) as done:
            store_first(cpu, destination + done, load_floats(cpu, origin + done, size - done), size - done)


def transpose_floats(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    column_offsets: Value,
    rows: Value,
    columns: Value,
    target: Value,
    pitch: Value,
) -> None:
    """target[row, column] = source[column_offsets[column] + row], for at least one vector of rows and of columns."""
    side = cpu.lanes
    with b.loop(columns, side) as first_column, b.loop(rows, side) as first_row:
        # The last blocks overlap those before.
        row, column = first_row.at_most(rows - side), first_column.at_most(columns - side)
        block = [b.load(source + b.offset(column_offsets, column + i) + row * 4, F32, side) for i in range(side)]
        halves = np.arange(2 * side).reshape(2, 2, -1).transpose(1, 2, 0).reshape(2, -1)
        for _ in range(side.bit_length() - 1):
            block = [
                low.pick(half, high) for low, high in zip(block, block[side // 2 :], strict=False) for half in halves
            ]
        for index, values in enumerate(block):
            b.store(target + (row + index) * pitch + column * 4, values)
