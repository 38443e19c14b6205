"""Look-ups with a table for each channel, and scalar ones."""

from functools import reduce
from operator import or_

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I64, Emitter, Value
from quantkit.engine.kernels.code.squares import Square
from quantkit.engine.kernels.code.vectors import lookup


def look_up_blocks(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    target: Value,
    pitch: Value,
    rows: Value,
    channels: Value,
    tables: Value,
    table_offsets: Value,
) -> None:
    """Transpose a vector of channels by a vector of rows so that each holds one channel, look up, and transpose back.

    `table_offsets` fills its last vector of channels, and one more. A square is read whole before it is written.
    """
    width, parts = cpu.width, range(0, cpu.width, 16)
    with b.loop(channels, width) as channel, b.loop(rows, width) as first:
        square, own = Square(cpu, first, rows), table_offsets + channel * 4
        square.load(source + channel, pitch)
        with b.loop(16) as turn:
            # The next channels' tables come from beyond the L2 cache.
            with b.when(first < 1):
                for table in (tables + b.offset(own, turn + (width + part)) for part in parts):
                    for line in range(0, 256, 64):
                        b.prefetch(table + line)
            columns = zip(parts, square.columns(turn), strict=True)
            square.set_columns(turn, [lookup(cpu, tables + b.offset(own, turn + part))(x) for part, x in columns])
        square.store(target + channel, pitch, channels - channel)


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
    table_offsets: Value,
) -> None:
    """One byte at a time, for what is too small for a block."""
    with b.loop(rows) as row, b.loop(channels) as channel:
        level = b.load(source + row * source_pitch + channel, I8).to(I64, signed=False)
        b.store(target + row * target_pitch + channel, b.load(tables + b.offset(table_offsets, channel) + level, I8))


def look_up_words(
    b: Emitter,
    cpu: Cpu,
    size: int,
    *,
    source: Value,
    source_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    channels: Value,
    tables: Value,
    table_offsets: Value,
) -> None:
    """The same for channels that are a multiple of `size`, whose tables' addresses stay in registers."""
    with b.loop(channels, size) as channel:
        own = [tables + b.offset(table_offsets + channel * 4, index) for index in range(size)]
        with b.loop(rows) as row:
            origin, destination = source + channel + row * source_pitch, target + channel + row * target_pitch
            for at, levels in [(at, b.load(origin + at, I64)) for at in range(0, size, 8)]:
                found = [b.load(own[at + index] + (levels >> 8 * index & 255), I8) for index in range(8)]
                b.store(destination + at, reduce(or_, (x.to(I64, False) << 8 * i for i, x in enumerate(found))))
