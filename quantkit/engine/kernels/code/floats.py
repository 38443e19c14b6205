"""Kernels on float32 tensors, which have no slack and so are read to the byte. Counts and pitches are in bytes."""

from quantkit.engine.kernels.code.builder import F32, Builder, Value, Variable
from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.vectors import load_floats, store_first


def map_floats(
    b: Builder,
    cpu: Cpu,
    gated: bool,
    *,
    source: Value,
    target: Value,
    pitch: Value,
    gains: Value,
    gain_pitch: Value,
    offsets: Value,
    offset_pitch: Value,
    rows: Value,
    columns: Value,
    bounds: Value,
) -> None:
    """clamp(x * gain + offset), times x if `gated`. A NaN stays a NaN."""
    low, high = (b.load(bounds + at, F32).splat(cpu.lanes) for at in (0, 4))
    with b.loop(rows) as row, b.loop(columns, cpu.width) as column:
        starts = source + row * pitch, gains + row * gain_pitch, offsets + row * offset_pitch
        x, gain, offset = (load_floats(cpu, start + column, columns - column) for start in starts)
        y = high.at_most(low.at_least(x * gain + offset))
        store_first(cpu, target + row * pitch + column, y * x if gated else y, columns - column)


def mean_of_floats(
    b: Builder, cpu: Cpu, *, source: Value, height: Value, width: Value, pitch: Value, target: Value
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
