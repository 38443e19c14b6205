"""Kernels that make each output pixel from a few input pixels, which a record of int32 fields describes."""

from collections.abc import Iterator
from contextlib import contextmanager

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I8, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.finish import PARAMETER_COUNTS, Finisher, Form
from quantkit.engine.kernels.code.vectors import first_lanes, fma, narrowed, rounded, rounded_away, store_first, widened
from quantkit.numerics.rounding import ACL_BLOCK


def reduce_windows(
    b: Emitter,
    cpu: Cpu,
    vectors: int,
    form: Form | None,
    *,
    source: Value,
    records: Value,
    pixels: Value,
    row_step: Value,
    column_step: Value,
    channels: Value,
    target: Value,
    target_pitch: Value,
    bounds: Value,
) -> None:
    """A record is [offset, rows, columns] for a maximum. For a sum, a bias and the parameters of `form` follow."""
    fields = 3 if form is None else 4 + PARAMETER_COUNTS[form]
    size = vectors * cpu.lanes
    finisher = Finisher(b, cpu, form, bounds) if form else None
    with b.loop(pixels) as pixel, b.loop(channels, size) as channel:
        record, destination = records + pixel * (4 * fields), target + pixel * target_pitch + channel
        window = _window(record, source + channel, row_step, column_step)
        if finisher is None:
            largest = Variable(b.constant(0, I8).splat(size))
            with window as address:
                largest.value = largest.value.unsigned("max", b.load(address, I8, size))
            store_first(cpu, destination, largest.value, channels - channel)
        else:
            bias, *parameters = (b.load(record + 4 * field, I32).splat(cpu.lanes) for field in range(3, fields))
            sums = [Variable(bias) for _ in range(vectors)]
            with window as address:
                for total, values in zip(sums, widened(b, cpu, address, vectors), strict=True):
                    total.value += values
            finisher.store([[total.value for total in sums]], [parameters] * vectors, [destination], channels - channel)


def blend_corners(
    b: Emitter,
    cpu: Cpu,
    vectors: int,
    as_acl: bool,
    *,
    source: Value,
    records: Value,
    pixels: Value,
    channels: Value,
    target: Value,
    terms: Value,
) -> None:
    """A record is four offsets, then the float32 shares of right and bottom. Terms: two zero points and a ratio.

    ACL blends the levels themselves, so for it the zero points are those of the level 0.
    """
    input_zero, output_zero, ratio = b.load(terms, I32), b.load(terms + 4, I32), b.load(terms + 8, F32)
    size = vectors * cpu.lanes
    with b.loop(pixels) as pixel, b.loop(channels, size) as channel:
        record = records + pixel * 24
        corners = [widened(b, cpu, source + b.offset(record, corner) + channel, vectors) for corner in range(4)]
        right, bottom = b.load(record + 16, F32), b.load(record + 20, F32)
        levels: list[Value] = []
        for four in zip(*corners, strict=True):
            top_left, top_right, bottom_left, bottom_right = ((corner - input_zero).to(F32) for corner in four)
            if as_acl:
                left, top = right.like(1.0) - right, bottom.like(1.0) - bottom
                plain = fused = top_right * (right * top)
                for x, weight in ((top_left, left * top), (bottom_left, left * bottom), (bottom_right, right * bottom)):
                    plain, fused = plain + x * weight, fma(cpu, x, weight, fused)
                in_blocks = first_lanes((channels & -ACL_BLOCK) - channel - len(levels) * cpu.lanes, cpu.lanes)
                levels.append(rounded_away(in_blocks.where(plain, fused), output_zero))
                continue
            upper, lower = _blend(top_left, top_right, right), _blend(bottom_left, bottom_right, right)
            levels.append(rounded(_blend(upper, lower, bottom) * ratio, output_zero))
        store_first(cpu, target + pixel * channels + channel, narrowed(cpu, levels).part(0, size), channels - channel)


def _blend(start: Value, end: Value, share: Value) -> Value:
    return start + (end - start) * share


@contextmanager
def _window(record: Value, source: Value, row_step: Value, column_step: Value) -> Iterator[Value]:
    """Loop over the addresses in a record's window."""
    b = record.b
    corner, rows, columns = source + b.offset(record, 0), b.offset(record, 1), b.offset(record, 2)
    with b.loop(rows) as row, b.loop(columns) as column:
        yield corner + row * row_step + column * column_step
