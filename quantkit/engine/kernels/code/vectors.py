"""The few vector operations, other than dot products, that differ between instruction sets."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import or_

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import neon
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, VOID, Emitter, Operand, Type, Value, Variable
from quantkit.numerics.affine import Array
from quantkit.numerics.rounding import ROUNDER

ROUNDER_BITS = 0x4B400000


def widened(b: Emitter, cpu: Cpu, address: Value, vectors: int = 4) -> list[Value]:
    """Consecutive bytes as int32 vectors."""
    return [b.load(address + v * cpu.lanes, I8, cpu.lanes).to(I32, signed=False) for v in range(vectors)]


def narrowed(cpu: Cpu, vectors: Sequence[Value], in_order: bool = True, low_halves: bool = False) -> Value:
    """Up to four int32 vectors as one vector of bytes, saturated to [0, 255].

    Each 16 bytes hold four lanes of each vector in turn unless `in_order`, and with `low_halves` a lane's value is the
    int16 in its low half.
    """
    b = vectors[0].b
    four = [vectors[index % len(vectors)] for index in range(4)]
    if cpu.family != "x86":
        words = (b.join(four) if low_halves else b.join(four).at_least(-(2**15)).at_most(2**15 - 1)).to(I16)
        return words.at_least(0).at_most(255).to(I8)

    def pack(operation: str, low: Value, high: Value, kind: object) -> Value:
        name = f"avx512.{operation}.512" if cpu.width == 64 else f"avx2.{operation}"
        return b.call(f"llvm.x86.{name}", low.view(kind).raw.type, low, high)

    def halved(low: Value, high: Value) -> Value:
        order = 2 * np.arange(2 * cpu.lanes).reshape(2, -1, 4).swapaxes(0, 1).ravel()
        return low.view(I16).pick(order, high.view(I16)) if low_halves else pack("packssdw", low, high, I16)

    packed = pack("packuswb", halved(*four[:2]), halved(*four[2:]), I8)
    # Packing works within 16-byte lanes, which leaves groups of four bytes transposed.
    return packed.view(I32).pick(np.arange(cpu.lanes).reshape(-1, 4).T.ravel()).view(I8) if in_order else packed


def rounded(real: Value, plus: Operand = 0) -> Value:
    """The nearest int32, halves to even, plus a small integer. Past 2^22 in size only the order is kept."""
    bits = (real.at_least(-(2.0**22)) + ROUNDER).view(I32)
    return bits + (bits.like(plus) - ROUNDER_BITS)


def rounded_away(real: Value, plus: Operand = 0) -> Value:
    """Like `rounded`, with halves going away from zero."""
    even = (real + ROUNDER) - ROUNDER
    step = (real > 0.0).where(real.like(1.0), -1.0)
    return rounded(((real - even) * step >= 0.5).where(even + step, even), plus)


def fma(cpu: Cpu, x: Value, factor: Operand, addend: Operand) -> Value:
    """x * factor + addend, rounded once. Without the instruction, that is certain only for an x of a few bits."""
    return cpu.float_dot.apply(x.like(addend), x, x.like(factor)).view(F32)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the lanes before `count`."""
    return count.b.vector(range(lanes), I8) < count.at_most(lanes).at_least(0).to(I8)


def load_first(address: Value, lanes: int, count: Value, kind: Type = F32) -> Value:
    """A vector of which only the first `count` lanes are read."""
    b = address.b
    zeros, pointer = b.constant(0, kind).splat(lanes), Value(b, b.pointer(address, kind))
    name = f"llvm.masked.load.v{lanes}{kind.intrinsic_name}.p0"
    return b.call(name, zeros.raw.type, pointer, first_lanes(count, lanes), zeros)


def each_vector(cpu: Cpu, size: Value) -> Iterator[tuple[Value, Value | None]]:
    """The loop over `size` bytes: where a vector starts, and the bytes that are left, or None if it is surely whole.

    Arm's vectors are short, so they go four at a time, and only the last is checked.
    """
    b, start = size.b, size.like(0)
    if cpu.family != "arm":
        with b.loop(size, cpu.width) as done:
            yield done, size - done
        return
    for step in (4 * cpu.width, cpu.width):
        end = size & -step
        with b.when(start < end), b.loop(end - start, step) as done:
            yield from ((start + done + at, None) for at in range(0, step, cpu.width))
        start = end
    with b.when(start < size):
        yield start, size - start


def load_floats(cpu: Cpu, address: Value, count: Value | None) -> Value:
    """A float32 vector of which no more than the first `count` bytes are read."""
    b = address.b
    if count is None:
        return b.load(address, F32, cpu.lanes)
    loaded = Variable(b.constant(0.0, F32).splat(cpu.lanes))
    with b.either(count >= cpu.width) as (whole, partial):
        with whole:
            loaded.value = b.load(address, F32, cpu.lanes)
        with partial:
            loaded.value = load_first(address, cpu.lanes, count >> 2)
    return loaded.value


def store_first(cpu: Cpu, address: Value, value: Value, count: Value | None) -> None:
    """Store no more than the first `count` bytes of a vector; `count` is positive."""
    if count is None:
        address.b.store(address, value)
    else:
        store_each(cpu, [address], [value.view(I8)], count)


def store_each(cpu: Cpu, addresses: Sequence[Value], rows: Sequence[Value], count: Value) -> None:
    """The same for several vectors of bytes, in order."""
    b = count.b
    with b.either(count >= rows[0].lanes) as (whole, partial):
        with whole:
            for address, data in zip(addresses, rows, strict=True):
                b.store(address, data)
        with partial:
            for address, data in zip(addresses, rows, strict=True):
                (_store_masked if cpu.has_masks else _store_in_pieces)(address, data, count)


def _store_masked(address: Value, data: Value, count: Value) -> None:
    b, size = address.b, max(16, 1 << (data.lanes - 1).bit_length())
    padded, pointer = data.pick(np.arange(size) % data.lanes), Value(b, b.pointer(address, I8))
    b.call(f"llvm.masked.store.v{size}i8.p0", VOID, padded, pointer, first_lanes(count, size))


def _store_in_pieces(address: Value, data: Value, count: Value) -> None:
    """One store for each bit of the count."""
    b = address.b
    spilled = b.stack(data.lanes)
    b.store(spilled, data)
    for size in (1 << bit for bit in reversed(range((data.lanes - 1).bit_length()))):
        with b.when((count & size) > 0):
            done = count & (-2 * size)
            b.store(address + done, b.load(spilled + done, I8, size))


def lookup_entries(cpu: Cpu, entries: Array) -> Array:
    """Tables of 256 bytes, in the form that `lookup` reads."""
    if cpu.family != "x86" or "avx512vbmi" in cpu.features:
        return entries
    rows = entries.reshape(-1, 8, 16)
    return np.concatenate([rows[:, :1], rows[:, 1:] ^ rows[:, :-1]], 1).reshape(entries.shape)


def lookup(cpu: Cpu, table: Value) -> Callable[[Value], Value]:
    """From a vector of bytes to the table's entries for them. Arm keeps the table in registers."""
    if cpu.family != "arm":
        return partial(_lookup_by_halves, cpu, table)
    quarters = {
        at: [table.b.load(table + (at + part), I8, 16) for part in range(0, 64, 16)] for at in range(0, 256, 64)
    }
    return lambda index: reduce(or_, (neon("tbl4.v16i8", index, *rows, index ^ at) for at, rows in quarters.items()))


def _lookup_by_halves(cpu: Cpu, table: Value, index: Value) -> Value:
    b, result, halves = table.b, index.raw.type, []
    for half in (table, table + 128):
        if "avx512vbmi" in cpu.features:
            low, high = b.load(half, I8, 64), b.load(half + 64, I8, 64)
            halves.append(b.call("llvm.x86.avx512.vpermi2var.qi.512", result, low, index, high))
        else:
            halves.append(_lookup_by_rows(cpu, half, index & 127))
    return (index < 0).where(halves[1], halves[0])


def shuffled(cpu: Cpu, data: Value, index: Value) -> Value:
    """Within each 16 bytes, data[index], or 0 where the index is negative."""
    x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
    name = "aarch64.neon.tbl1.v16i8" if cpu.family == "arm" else f"x86.{x86[data.lanes]}"
    return data.b.call(f"llvm.{name}", data.raw.type, data, index)


def _lookup_by_rows(cpu: Cpu, table: Value, index: Value) -> Value:
    """Each row of 16 holds its XOR with the row before, and the rows past the index's own give 0."""
    found = index.like(0)
    for start in range(0, 128, 16):
        row = table.b.load(table + start, I8, 16).pick(np.arange(cpu.width) % 16)
        found ^= shuffled(cpu, row, index - start)
    return found
