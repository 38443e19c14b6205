"""Kernels between float32 and 8-bit levels. Float tensors may be the caller's arrays, so they are never overrun."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I32, Emitter, Value
from quantkit.engine.kernels.code.vectors import (
    each_vector,
    first_lanes,
    load_first,
    narrowed,
    rounded,
    store_first,
    widened,
)


def quantize_rows(
    b: Emitter,
    cpu: Cpu,
    divides: bool,
    adjusts: bool,
    *,
    source: Value,
    source_pitch: Value,
    rows: Value,
    columns: Value,
    multiplied: Value,
    gains: Value,
    offsets: Value,
    by_row: Value,
    target: Value,
    terms: Value,
) -> None:
    """The first `multiplied` floats from `source` are scaled by the reciprocal, and the rest are divided.

    `divides` says that there are none of the first kind.
    If it `adjusts`, gains and offsets go by column, or if `by_row` each row has its own, repeated to fill four vectors.
    Terms: the scale, its reciprocal and the zero point.
    """
    scale, reciprocal, zero_point = b.load(terms, F32), b.load(terms + 4, F32), b.load(terms + 8, I32)
    starts = range(0, cpu.width, cpu.lanes)
    with b.loop(rows) as row, b.loop(columns, cpu.width) as column:
        index, destination = row * source_pitch + column, target + row * columns + column
        own = (by_row > 0).where(row * cpu.width, column)

        def adjusted(real: Value, start: int) -> Value:
            if not adjusts:
                return real
            gain, offset = (b.load(values + (own + start) * 4, F32, cpu.lanes) for values in (gains, offsets))
            return real * gain + offset

        whole = columns - column if divides else (columns - column).at_most(multiplied - index)
        with b.either(whole >= cpu.width) as (plain, edge):
            with plain:
                reals = [adjusted(b.load(source + (index + start) * 4, F32, cpu.lanes), start) for start in starts]
                quotients = [real / scale if divides else real * reciprocal for real in reals]
                b.store(destination, narrowed(cpu, [rounded(steps, zero_point) for steps in quotients]))
            with edge:
                levels = []
                for start in starts:
                    real = adjusted(
                        load_first(source + (index + start) * 4, cpu.lanes, columns - column - start), start
                    )
                    steps = first_lanes(multiplied - index - start, cpu.lanes).where(real * reciprocal, real / scale)
                    levels.append(rounded(steps, zero_point))
                store_first(cpu, destination, narrowed(cpu, levels), columns - column)


def dequantize_run(b: Emitter, cpu: Cpu, *, source: Value, count: Value, target: Value, terms: Value) -> None:
    """Terms: the scale and the zero point."""
    scale, zero_point = b.load(terms, F32), b.load(terms + 4, I32)
    for done, left in each_vector(cpu, count * 4):
        (levels,) = widened(b, cpu, source + (done >> 2), 1)
        store_first(cpu, target + done, (levels - zero_point).to(F32) * scale, left)
