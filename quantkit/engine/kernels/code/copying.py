"""The kernel between a caller's buffers and the arena."""

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import I8, Emitter, Value


def copy_exactly(b: Emitter, cpu: Cpu, *, source: Value, target: Value, count: Value, flip: Value) -> None:
    """Copy `count` bytes, each XOR `flip`, and touch no others. The last vector overlaps the one before it."""
    with b.either(count >= cpu.width) as (by_vector, by_byte):
        with by_vector, b.loop(count, cpu.width) as done:
            start = done.at_most(count - cpu.width)
            b.store(target + start, b.load(source + start, I8, cpu.width) ^ flip.to(I8))
        with by_byte, b.loop(count) as done:
            b.store(target + done, b.load(source + done, I8) ^ flip.to(I8))
