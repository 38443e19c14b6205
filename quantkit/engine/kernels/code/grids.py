"""The kernel that writes a regular table of offsets."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I32, Emitter, Value, Variable

VECTORS_A_TURN = 4


def fill_grid(
    b: Emitter, cpu: Cpu, *, target: Value, first: Value, rows: Value, pitch: Value, columns: Value, step: Value
) -> None:
    """int32 target[row, column] = first + row * pitch + column * step. A row's last turn writes past its end."""
    size = VECTORS_A_TURN * cpu.lanes
    across = b.vector(range(size), I32) * step.to(I32)
    with b.loop(rows) as row:
        offsets, start = Variable(across + (first + row * pitch).to(I32)), target + row * columns * 4
        with b.loop(columns, size) as column:
            b.store(start + column * 4, offsets.value)
            offsets.value += (step * size).to(I32)
