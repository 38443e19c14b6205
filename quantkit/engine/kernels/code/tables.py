"""Look-ups with a table for each channel."""

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I64, Emitter, Value
from quantkit.engine.kernels.code.staging import transposed
from quantkit.engine.kernels.code.vectors import lookup, store_each


def look_up_blocks(
    b: Emitter, cpu: Cpu, *, source: Value, target: Value, pitch: Value, rows: Value, channels: Value, tables: Value
) -> None:
    """Transpose a vector of channels by a vector of rows so that each holds one channel, look up, and transpose back.

    `tables` fills its last vector of channels. A block is read whole before it is written.
    """
    width, parts = cpu.width, cpu.width // 16
    block = b.stack(width * width)
    with b.loop(channels, width) as channel, b.loop(rows, width) as first:
        count, own = (rows - first).at_most(width), tables + channel * 256

        def places(group: Value) -> list[Value]:
            return [(first + group + row).at_most(rows - 1) * pitch + channel for row in range(16)]

        with b.loop(count, 16) as group:
            for index, values in enumerate(transposed([b.load(source + at, I8, width) for at in places(group)])):
                b.store(block + (group + index) * width, values)
        with b.loop(16) as turn:
            # The next channels' tables come from beyond the L2 cache.
            with b.when(first < 1):
                for line in range(4 * parts):
                    b.prefetch(own + width * 256 + (turn * (4 * parts) + line) * 64)
            held = [block + (turn + 16 * part) * width for part in range(parts)]
            by_channel = _parts_transposed([b.load(at, I8, width) for at in held])
            found = [lookup(cpu, own + (turn + 16 * part) * 256, by_channel[part]) for part in range(parts)]
            for at, values in zip(held, _parts_transposed(found), strict=True):
                b.store(at, values)
        with b.loop(count, 16) as group:
            by_row = transposed([b.load(block + (group + index) * width, I8, width) for index in range(16)])
            store_each(cpu, [target + at for at in places(group)], by_row, channels - channel)


def _parts_transposed(vectors: list[Value]) -> list[Value]:
    """Part j of vector i as part i of vector j, where a part is 16 bytes."""
    count = len(vectors)
    evens, odds = np.arange(32 * count).reshape(count, 2, 16).swapaxes(0, 1).reshape(2, -1)
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [low.pick(half, high) for half in (evens, odds) for low, high in pairs]
    return vectors


def look_up_bytes(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    source_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    channels: Value,
    tables: Value,
    table_pitch: Value,
) -> None:
    """One byte at a time, for what is too small for a block. A `table_pitch` of 0 shares one table."""
    with b.loop(rows) as row, b.loop(channels) as channel:
        level = b.load(source + row * source_pitch + channel, I8).to(I64, signed=False)
        b.store(target + row * target_pitch + channel, b.load(tables + channel * table_pitch + level, I8))
