"""Look-ups with a table for each channel."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, I64, Emitter, Value
from quantkit.engine.kernels.code.squares import Square
from quantkit.engine.kernels.code.vectors import lookup


def look_up_blocks(
    b: Emitter, cpu: Cpu, *, source: Value, target: Value, pitch: Value, rows: Value, channels: Value, tables: Value
) -> None:
    """Transpose a vector of channels by a vector of rows so that each holds one channel, look up, and transpose back.

    `tables` fills its last vector of channels. A square is read whole before it is written.
    """
    width, parts = cpu.width, range(0, cpu.width, 16)
    with b.loop(channels, width) as channel, b.loop(rows, width) as first:
        square, own = Square(cpu, first, rows), tables + channel * 256
        square.load(source + channel, pitch)
        with b.loop(16) as turn:
            # The next channels' tables come from beyond the L2 cache.
            with b.when(first < 1):
                for line in range(0, 16 * width, 64):
                    b.prefetch(own + (turn + 16) * (16 * width) + line)
            columns = zip(parts, square.columns(turn), strict=True)
            square.set_columns(turn, [lookup(cpu, own + (turn + part) * 256, levels) for part, levels in columns])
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
    table_pitch: Value,
) -> None:
    """One byte at a time, for what is too small for a block. A `table_pitch` of 0 shares one table."""
    with b.loop(rows) as row, b.loop(channels) as channel:
        level = b.load(source + row * source_pitch + channel, I8).to(I64, signed=False)
        b.store(target + row * target_pitch + channel, b.load(tables + channel * table_pitch + level, I8))
