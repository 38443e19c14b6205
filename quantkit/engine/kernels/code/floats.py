"""Kernels that average, blend, expand and copy float32 tensors, which have no slack and so are read to the byte.

Pitches are in bytes."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.tile import PANEL_HEADER
from quantkit.engine.kernels.code.vectors import each_vector, load_floats, store_first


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


def blend_runs(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    source_pitch: Value,
    rows: Value,
    records: Value,
    count: Value,
    size: Value,
    target: Value,
) -> None:
    """Each row gives `count` runs of `size` bytes. A record is the offsets of two runs, and the second one's share."""
    with b.loop(rows) as row, b.loop(count) as index:
        record, destination = records + index * 12, target + (row * count + index) * size
        starts, share = [source + row * source_pitch + b.offset(record, i) for i in (0, 1)], b.load(record + 8, F32)
        for done, left in each_vector(cpu, size):
            start, end = (load_floats(cpu, address + done, left) for address in starts)
            store_first(cpu, destination + done, start * (share.like(1.0) - share) + end * share, left)


def expand_panels(
    b: Emitter,
    cpu: Cpu,
    vectors: int,
    level_size: int,
    steps_first: bool,
    *,
    source: Value,
    panel_count: Value,
    step_scales: Value,
    steps: Value,
    target: Value,
) -> None:
    """Panels for `multiply` from ones that hold, behind the header and the bias, a row of scales and integer weights.

    A weight is its level times its channel's scale, then its step's; or with `steps_first` the other way round.
    """
    lanes, parts = vectors * cpu.lanes, range(0, vectors * cpu.width, cpu.width)
    head, row_size = PANEL_HEADER + 4 * lanes, lanes * level_size
    with b.loop(panel_count) as index:
        stored = source + index * (steps * row_size + (head + 4 * lanes))
        panel = target + index * (steps * 4 * lanes + head)
        for at in range(0, head, cpu.width):
            b.store(panel + at, b.load(stored + at, I8, cpu.width))
        scales = [b.load(stored + (head + at), F32, cpu.lanes) for at in parts]
        with b.loop(steps) as step:
            levels = b.load(stored + (head + 4 * lanes) + step * row_size, I8 if level_size == 1 else I16, lanes)
            by_step = b.load(step_scales + step * 4, F32)
            for at, by_channel in zip(parts, scales, strict=True):
                first, second = (by_step, by_channel) if steps_first else (by_channel, by_step)
                real = levels.to(I32).part(at // 4, cpu.lanes).to(F32)
                b.store(panel + step * (4 * lanes) + (head + at), real * first * second)


def copy_runs(
    b: Emitter,
    cpu: Cpu,
    piece: int,
    *,
    source: Value,
    row_offsets: Value,
    rows: Value,
    size: Value,
    target: Value,
    pitch: Value,
) -> None:
    """target[row] = the `size` bytes at source + row_offsets[row], of which there is at least one `piece`."""
    with b.loop(rows) as row:
        origin, destination = source + b.offset(row_offsets, row), target + row * pitch
        with b.loop(size, piece) as start:
            # The last piece overlaps the one before.
            done = start.at_most(size - piece)
            b.store(destination + done, b.load(origin + done, I8, piece))


def transpose_runs(
    b: Emitter,
    cpu: Cpu,
    size: int,
    *,
    source: Value,
    column_offsets: Value,
    rows: Value,
    columns: Value,
    target: Value,
    pitch: Value,
) -> None:
    """target[row, column] = source[column_offsets[column] + row], for at least one block of values of `size` bytes."""
    side, kind = block_side(cpu, size), F32 if size == 4 else I8
    halves = np.arange(2 * side).reshape(2, 2, -1).transpose(1, 2, 0).reshape(2, -1)
    with b.loop(columns, side) as first_column, b.loop(rows, side) as first_row:
        # The last blocks overlap those before.
        row, column = first_row.at_most(rows - side), first_column.at_most(columns - side)
        block = [b.load(source + b.offset(column_offsets, column + i) + row * size, kind, side) for i in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(block, block[side // 2 :], strict=False)
            block = [low.pick(half, high) for low, high in pairs for half in halves]
        for index, values in enumerate(block):
            b.store(target + (row + index) * pitch + column * size, values)


def block_side(cpu: Cpu, size: int) -> int:
    return cpu.lanes if size == 4 else 16


def interleave_floats(
    b: Emitter, cpu: Cpu, planes: int, *, source: Value, plane_offsets: Value, rows: Value, target: Value
) -> None:
    """The same for a few columns and a dense target."""
    lanes = cpu.lanes
    with b.loop(rows, lanes) as first:
        row = first.at_most(rows - lanes)
        loaded = [b.load(source + b.offset(plane_offsets, plane) + row * 4, F32, lanes) for plane in range(planes)]
        for part in range(planes):
            places, owners = np.divmod(part * lanes + np.arange(lanes), planes)
            result = loaded[0].pick(places)
            for plane in range(1, planes):
                result = result.pick(np.where(owners == plane, lanes + places, np.arange(lanes)), loaded[plane])
            b.store(target + (row * planes + part * lanes) * 4, result)
