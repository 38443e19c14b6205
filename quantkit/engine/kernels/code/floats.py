"""Kernels on float32 tensors, which have no slack and so are read to the byte. Counts and pitches are in bytes."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import ROUNDER, ROUNDER_BITS, load_floats, store_first


def map_floats(
    b: Emitter,
    cpu: Cpu,
    gated: bool,
    exponential: tuple[float, ...] | None,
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
    """clamp(x * gain + offset), its sigmoid if there is an `exponential`, times x if `gated`. NaNs stay."""
    low, high = (b.load(bounds + at, F32).splat(cpu.lanes) for at in (0, 4))
    with b.loop(rows) as row, b.loop(columns, cpu.width) as column:
        starts = source + row * pitch, gains + row * gain_pitch, offsets + row * offset_pitch
        x, gain, offset = (load_floats(cpu, start + column, columns - column) for start in starts)
        y = high.at_most(low.at_least(x * gain + offset))
        y = _sigmoid(y, *exponential) if exponential else y
        store_first(cpu, target + row * pitch + column, y * x if gated else y, columns - column)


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


def _sigmoid(x: Value, limit: float, log2_e: float, ln2_high: float, ln2_low: float, *coefficients: float) -> Value:
    exponent = x.like(limit).at_most(x.like(-limit).at_least(x * -1.0))
    shifted = exponent * log2_e + ROUNDER
    doublings = shifted - ROUNDER
    rest = exponent - doublings * ln2_high - doublings * ln2_low
    series = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        series = series * rest + coefficient
    power = ((shifted.view(I32) + (127 - ROUNDER_BITS)) << 23).view(F32)
    return x.like(1.0) / (series * power + 1.0)
