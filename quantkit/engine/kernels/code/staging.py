"""Kernels that rearrange bytes: input rows for a tile, planes into pixels, and any gather."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I16, I32, I64, Emitter, Value
from quantkit.engine.kernels.code.vectors import each_vector, load_floats, shuffled, store_first


def stage_lines(
    b: Emitter,
    cpu: Cpu,
    slots: int,
    item_size: int,
    floats: bool,
    flips: bool,
    *,
    source: Value,
    row_offsets: Value,
    blank_row: Value,
    lines: Value,
    left: Value,
    count: Value,
    right: Value,
    target: Value,
    pitch: Value,
) -> None:
    """Each line is `slots` rows of `count` bytes, interleaved and widened to `item_size`, between margins of padding.

    A negative row offset stands for `blank_row`, 64 bytes of the zero point. Up to four vectors are read and written
    past each part, so the parts go in rising order. Rows of `floats` are only copied, and not read past their end.
    `flips` makes the bytes signed.
    """
    spread, together = slots * item_size, max(1, 64 // (slots * cpu.width))
    chunk, top_bit = cpu.width // item_size, -128 * flips
    blank = b.load(blank_row, I8).splat(chunk) ^ top_bit
    with b.loop(lines) as line:
        offsets = [b.offset(row_offsets, line * slots + slot) for slot in range(slots)]
        # A blank row is read in one place, so its mask of the position is 0.
        rows = [((offset < 0).where(blank_row, source + offset), (offset >> 63) ^ -1) for offset in offsets]
        start = target + line * pitch
        _fill(start, left * spread, _sized(blank, item_size))
        body = start + left * spread
        if floats:
            ((row, mask),) = rows
            for done, rest in each_vector(cpu, count):
                b.store(body + done, load_floats(cpu, row + (done & mask), rest))
        else:
            with b.loop(count, together * chunk) as done:
                places = [row + (done & mask) for row, mask in rows]
                loaded = [[b.load(at + v * chunk, I8, chunk) ^ top_bit for at in places] for v in range(together)]
                for index, part in enumerate(part for own in loaded for part in _interleaved(own)):
                    b.store(body + done * spread + index * cpu.width, _sized(part, item_size))
        _fill(body + count * spread, right * spread, _sized(blank, item_size))


def interleave_planes(
    b: Emitter, cpu: Cpu, planes: int, *, source: Value, pitch: Value, target: Value, count: Value
) -> None:
    """target[pixel * planes + plane] = source[plane * pitch + pixel], for up to four planes."""
    with b.loop(count, 16) as done:
        loaded = [b.load(source + pitch * plane + done, I8, 16) for plane in range(planes)]
        for part in range(planes):
            pixels, owners = np.divmod(16 * part + np.arange(16), planes)
            result = loaded[0].like(0)
            for plane, values in enumerate(loaded):
                result |= values.pick(np.where(owners == plane, pixels, 16), values.like(0))
            left = (count - done) * planes - 16 * part
            with b.when(left > 0):
                store_first(cpu, target + done * planes + 16 * part, result, left)


def transpose_blocks(b: Emitter, cpu: Cpu, *, source: Value, rows: Value, columns: Value, target: Value) -> None:
    """A matrix of at least 16 rows, 16 by 16, with the longer side in the outer loop."""
    tall = rows > columns
    with b.loop(rows.at_least(columns), 16) as outer, b.loop(rows.at_most(columns), 16) as inner:
        # The last rows overlap those before. Columns past the end go to the last one, which is stored after them.
        row, column = tall.where(outer, inner).at_most(rows - 16), tall.where(inner, outer)
        block = transposed([b.load(source + (row + index) * columns + column, I8, 16) for index in range(16)])
        for index in reversed(range(16)):
            b.store(target + (column + index).at_most(columns - 1) * rows + row, block[index])


def gather_values(
    b: Emitter,
    cpu: Cpu,
    size: int,
    *,
    source: Value,
    row_offsets: Value,
    rows: Value,
    column_offsets: Value,
    columns: Value,
    target: Value,
    pitch: Value,
) -> None:
    """target[row, column] = the `size` bytes at source + row_offsets[row] + column_offsets[column]."""
    kind = {1: I8, 2: I16, 4: I32, 8: I64}[size]
    with b.loop(rows) as row:
        origin, destination = source + b.offset(row_offsets, row), target + row * pitch
        with b.loop(columns) as column:
            b.store(destination + column * size, b.load(origin + b.offset(column_offsets, column), kind))


def shuffle_channels(
    b: Emitter,
    cpu: Cpu,
    pieces: int,
    *,
    source: Value,
    source_pitch: Value,
    rows: Value,
    starts: Value,
    indices: Value,
    columns: Value,
    target: Value,
) -> None:
    """The same gather in every row, where each 16 outputs come from `pieces` runs of 16 inputs at `starts`."""
    with b.loop(columns, 16) as column:
        first = (column >> 4) * pieces
        origins = [source + b.offset(starts, first + piece) for piece in range(pieces)]
        orders = [b.load(indices + (first + piece) * 16, I8, 16) for piece in range(pieces)]
        with b.loop(rows) as row:
            result = orders[0].like(0)
            for origin, order in zip(origins, orders, strict=True):
                result |= shuffled(cpu, b.load(origin + row * source_pitch, I8, 16), order)
            store_first(cpu, target + row * columns + column, result, columns - column)


def transposed(vectors: list[Value]) -> list[Value]:
    """Sixteen vectors, transposed within each 16 bytes by four perfect shuffles."""
    for _ in range(4):
        vectors = [half for low, high in zip(vectors[:8], vectors[8:], strict=True) for half in _zipped(low, high, 16)]
    return vectors


def in_fours(rows: list[Value]) -> list[Value]:
    """Up to four vectors of bytes, column by column within each 16 bytes, which is cheap and which packing undoes."""
    first, second, third, fourth = [*rows, *rows[-1:] * 3][:4]
    pairs = zip(_zipped(first, second, 16), _zipped(third, fourth, 16), strict=True)
    return [part for upper, lower in pairs for part in _zipped(upper.view(I16), lower.view(I16), 8)]


def _zipped(first: Value, second: Value, block: int) -> list[Value]:
    """Two vectors' lanes in turn, within each `block` lanes: the low halves, then the high halves."""
    own = np.arange(first.lanes).reshape(-1, 2, block // 2)
    return [first.pick(np.stack([half, half + first.lanes], -1).ravel(), second) for half in (own[:, 0], own[:, 1])]


def _interleaved(rows: list[Value]) -> list[Value]:
    """One, two or four rows of bytes, column by column, in vectors as long as a row."""
    if len(rows) == 1:
        return rows
    half = len(rows) // 2
    unit = I8 if half == 1 else I16
    pairs = zip(_interleaved(rows[:half]), _interleaved(rows[half:]), strict=True)
    return [
        part.view(I8) for low, high in pairs for part in _zipped(low.view(unit), high.view(unit), low.lanes // half)
    ]


def _sized(values: Value, item_size: int) -> Value:
    return values if item_size == 1 else values.to(I16, signed=False)


def _fill(start: Value, size: Value, pattern: Value) -> None:
    with start.b.loop(size.at_least(1), pattern.view(I32).lanes * 4) as done:
        start.b.store(start + done, pattern)
