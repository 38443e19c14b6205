"""Look-ups with a table for each channel."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I64, Emitter, Value
from quantkit.engine.kernels.code.staging import transposed
from quantkit.engine.kernels.code.vectors import lookup

CHANNEL_BLOCK = 16


def look_up_blocks(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    target: Value,
    row_offsets: Value,
    rows: Value,
    channels: Value,
    tables: Value,
) -> None:
    """Transpose 16 channels by one vector of rows, so that a vector holds one channel, look it up, and transpose back.

    `row_offsets` fills its last vector by repeating the last row. A block is read whole before it is written.
    """
    block, parts = b.stack(CHANNEL_BLOCK * cpu.width), range(0, cpu.width, 16)
    with b.loop(rows, cpu.width) as first, b.loop(channels, CHANNEL_BLOCK) as channel:
        offsets, origin, destination = row_offsets + first * 4, source + channel, target + channel
        by_row = [
            b.join([b.load(origin + b.offset(offsets, part + row), I8, 16) for part in parts]) for row in range(16)
        ]
        for index, values in enumerate(transposed(by_row)):
            b.store(block + index * cpu.width, values)
        with b.loop(CHANNEL_BLOCK) as own:
            place = block + own * cpu.width
            b.store(place, lookup(cpu, tables + (channel + own) * 256, b.load(place, I8, cpu.width)))
        by_channel = [b.load(block + index * cpu.width, I8, cpu.width) for index in range(CHANNEL_BLOCK)]
        for row, values in enumerate(transposed(by_channel)):
            for part in parts:
                b.store(destination + b.offset(offsets, part + row), values.part(part, 16))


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
