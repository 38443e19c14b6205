"""The kernel of a float32 MaxPool."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import load_floats, store_first


def largest_floats(
    b: Emitter,
    cpu: Cpu,
    *,
    source: Value,
    row_records: Value,
    rows: Value,
    row_step: Value,
    column_records: Value,
    columns: Value,
    column_step: Value,
    pixel_size: Value,
    target: Value,
) -> None:
    """The record of an output row or column is the offset of its first tap on the image, and the number of those."""
    with b.loop(rows) as row, b.loop(columns) as column, b.loop(pixel_size, cpu.width) as done:
        corner = source + b.offset(row_records, row * 2) + b.offset(column_records, column * 2) + done
        largest = Variable(b.constant(-float("inf"), F32).splat(cpu.lanes))
        with b.loop(b.offset(row_records, row * 2 + 1)) as i, b.loop(b.offset(column_records, column * 2 + 1)) as j:
            seen = load_floats(cpu, corner + i * row_step + j * column_step, pixel_size - done)
            largest.value = seen.at_least(largest.value)
        store_first(cpu, target + (row * columns + column) * pixel_size + done, largest.value, pixel_size - done)
