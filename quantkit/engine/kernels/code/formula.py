"""The kernel of a formula: one pass over the rows for each reduction, and one for the result.

It takes a block of rows through each pass before the next, so that no row waits for its own reduction, and what is
the same along a row is computed for all of them at once, one row a lane.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import first_lanes, fma, load_first, narrowed, rounded, store_first
from quantkit.engine.ops.formula import REDUCTIONS, SUM_LANES
from quantkit.numerics.rounding import ROUNDER

BLOCK_ROWS = SUM_LANES
# Vectors go through the primitives side by side, so that one's latency hides behind the others. On a Zen 5, GELU
# took 13 cycles a vector in fours and 10 in eights, which need AVX-512's 32 registers.
_WIDE, _WIDEST = 4, 8
_TYPES = {"float32": F32, "uint8": I8, "int8": I8, "uint16": I16, "int16": I16, "int32": I32}


class Instruction(NamedTuple):
    """A primitive of earlier instructions, or a leaf with its place and type.

    Leaves: "literal" has its value as its `place`, "scalar" and "channel" are entries of those two tables, and
    "slot" is a tensor. `varies` is whether the value differs along a row. `kept` is the row of scratch that holds it
    for later passes, if it is too costly to compute again.
    """

    op: str
    operands: tuple[int, ...]
    varies: bool
    place: float = 0
    dtype: str = "float32"
    kept: int | None = None


def map_floats(
    b: Emitter,
    cpu: Cpu,
    code: tuple[Instruction, ...],
    output_type: str,
    *,
    first: Value,
    first_pitch: Value,
    second: Value,
    second_pitch: Value,
    third: Value,
    third_pitch: Value,
    fourth: Value,
    fourth_pitch: Value,
    fifth: Value,
    fifth_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    columns: Value,
    scalars: Value,
    channels: Value,
    table_pitch: Value,
    kept: Value,
) -> None:
    """The rows of `channels` and of `kept` are `table_pitch` bytes apart and have slack, which other floats lack."""
    slots = (
        (first, first_pitch),
        (second, second_pitch),
        (third, third_pitch),
        (fourth, fourth_pitch),
        (fifth, fifth_pitch),
    )
    block = _Block(cpu, code, slots, rows, columns, _Table(channels, table_pitch), _Table(kept, table_pitch))
    for index, own in enumerate(code):
        if own.op in ("literal", "scalar"):
            number = b.constant(own.place, F32) if own.op == "literal" else b.load(scalars + 4 * int(own.place), F32)
            block.fixed[index] = number.splat(BLOCK_ROWS)
        elif own.operands and set(own.operands) <= set(block.fixed):
            block.fixed[index] = _PRIMITIVES[own.op](cpu, *(block.fixed[x] for x in own.operands))
    # Arm's multiply-add overwrites its addend, so a fixed one is loaded anew each time.
    for index in sorted({own.operands[2] for own in code if own.op == "fma" and cpu.family == "arm"} & {*block.fixed}):
        block.addends[index] = b.stack(cpu.width)
        b.store(block.addends[index], block.fixed[index].part(0, cpu.lanes))
    with b.loop(rows, BLOCK_ROWS) as start:
        block.start, block.count = start, (rows - start).at_most(BLOCK_ROWS)
        for index, own in enumerate(code):
            if not own.varies and index not in block.fixed:
                block.compute_by_row(index)
        block.write(_Table(target, target_pitch), output_type)


class _Table(NamedTuple):
    start: Value
    pitch: Value

    def row(self, index: Value | int) -> Value:
        return self.start + self.pitch * index


class _Place(NamedTuple):
    """Lanes of one row of the block, of which only the first `real` exist if that is given."""

    row: Value
    column: Value
    lanes: int
    real: Value | None


class _Block:
    """The values of `count` rows from `start` on. `by_row` has the address of those that differ only by row."""

    start: Value
    count: Value

    def __init__(
        self,
        cpu: Cpu,
        code: tuple[Instruction, ...],
        slots: tuple[tuple[Value, Value], ...],
        rows: Value,
        columns: Value,
        channels: _Table,
        kept: _Table,
    ) -> None:
        self.b, self.cpu, self.code, self.rows, self.columns = columns.b, cpu, code, rows, columns
        self.slots, self.channels, self.kept = [_Table(*slot) for slot in slots], channels, kept
        self.kept_count = sum(own.kept is not None for own in code)
        self.fixed: dict[int, Value] = {}
        self.addends: dict[int, Value] = {}
        self.by_row: dict[int, Value] = {}
        self.held: dict[int, Value] = {}
        self.in_scratch: set[int] = set()

    def compute_by_row(self, index: int) -> None:
        own, b = self.code[index], self.b
        self.by_row[index] = address = b.stack(4 * BLOCK_ROWS)
        if own.op == "slot":
            b.store(address, b.constant(1, F32).splat(BLOCK_ROWS))
            with b.loop(self.count) as row:
                stored = b.load(self.slots[int(own.place)].row(self.start + row), _TYPES[own.dtype])
                b.store(address + row * 4, _as_float(stored, own.dtype))
        elif own.op in REDUCTIONS:
            b.store(address, self._reduced(own.op, own.operands[0]))
        else:
            operands = (self.fixed.get(x) or b.load(self.by_row[x], F32, BLOCK_ROWS) for x in own.operands)
            b.store(address, _PRIMITIVES[own.op](self.cpu, *operands))

    def write(self, target: _Table, dtype: str) -> None:
        b, cpu, last, size = self.b, self.cpu, len(self.code) - 1, _size(dtype)
        if not self.code[last].varies:
            with b.loop(self.count) as row:
                values = _as_stored(self._value(last, _Place(row, row, 4, None), {}), dtype)
                store_first(cpu, target.row(self.start + row), values, b.constant(size))
            return
        with self._pass(), b.loop(self.count) as row:
            for place in self._places(row, cpu.lanes):
                address, values = target.row(self.start + row) + place.column * size, self._stored(last, place, dtype)
                if place.real is None:
                    b.store(address, values)
                else:
                    store_first(cpu, address, values, place.real * size)

    def _stored(self, index: int, place: _Place, dtype: str) -> Value:
        """Packing into bytes saturates anyway, which spares the last level its clamp."""
        if self.code[index].op != "level" or _size(dtype) > 1:
            return _as_stored(self._value(index, place, {}), dtype)
        known: dict[int, Value] = {}
        steps, zero_point = (self._value(operand, place, known) for operand in self.code[index].operands[:2])
        if self.cpu.family == "arm":
            # Only one of Arm's two vector units saturates, so it is cheaper to clamp, and add the zero point to bytes.
            lowest = (zero_point.at_least(-(2.0**21)) + 128 * (dtype == "int8")) * -1
            clamped = _by_intrinsic("minnum")(_by_intrinsic("maxnum")(steps, lowest), lowest + 255)
            return (clamped + ROUNDER).view(I32).to(I8) - (lowest + ROUNDER).view(I32).to(I8)
        levels, lanes = rounded(steps, rounded(zero_point, 128 * (dtype == "int8"))), self.cpu.lanes
        vectors = [levels.part(at, lanes) for at in range(0, place.lanes, lanes)]
        packed = [narrowed(self.cpu, vectors[at : at + 4]) for at in range(0, len(vectors), 4)]
        return self.b.join(packed).part(0, place.lanes)

    def _reduced(self, op: str, operand: int) -> Value:
        """Each row leaves a vector of partial results. Folding two in halves gives one with the halves of both."""
        b, (neutral, combine), size = self.b, _REDUCERS[op], 4 * SUM_LANES
        if self.cpu.family == "arm" and op != "sum":
            combine = _by_intrinsic("maxnum" if op == "largest" else "minnum")
        partial, blank = b.stack(BLOCK_ROWS * size), b.constant(neutral, F32).splat(SUM_LANES)
        with b.when(self.count < BLOCK_ROWS), b.loop(BLOCK_ROWS) as row:
            b.store(partial + row * size, blank.like(1.0))
        with self._pass(), b.loop(self.count) as row:
            total = Variable(blank)
            for place in self._places(row, SUM_LANES):
                values = self._value(operand, place, {})
                if place.real is not None:
                    values = first_lanes(place.real, SUM_LANES).where(values, neutral)
                parts = [values.part(start, SUM_LANES) for start in range(0, values.lanes, SUM_LANES)]
                if op != "sum" and len(parts) > 1:
                    # Only a sum depends on the order, so the others keep the total out of most steps.
                    parts = [reduce(lambda found, part: combine(part, found), parts, blank)]
                for part in parts:
                    total.value = combine(part, total.value)
            b.store(partial + row * size, total.value)
        vectors = [b.load(partial + row * size, F32, SUM_LANES) for row in range(BLOCK_ROWS)]
        while len(vectors) > 1:
            low, high = np.arange(2 * SUM_LANES).reshape(-1, 2, len(vectors) // 2).swapaxes(0, 1).reshape(2, -1)
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [combine(first.pick(low, second), first.pick(high, second)) for first, second in pairs]
        # Which of 0 and -0 is larger depends on the CPU, so the sign goes.
        return vectors[0] if op == "sum" else vectors[0] + 0.0

    @contextmanager
    def _pass(self) -> Iterator[None]:
        self._stored_now: set[int] = set()
        yield
        self.in_scratch |= self._stored_now

    def _places(self, row: Value, narrow: int) -> Iterator[_Place]:
        """The loops over a row: wide vectors, then narrow ones, then the rest."""
        b, start = self.b, self.b.constant(0)
        # x86 broadcasts from memory for nothing, and Arm has the registers to do it once a row.
        self.held = {index: b.load(at + row * 4, F32) for index, at in self.by_row.items() if self.cpu.family == "arm"}
        wide = (vectors * self.cpu.lanes for vectors in (_WIDEST, _WIDE)[not self.cpu.has_masks :])
        for lanes in dict.fromkeys((*wide, narrow)):
            end = self.columns & -lanes
            with b.when(start < end), b.loop(end - start, lanes) as column:
                yield _Place(row, start + column, lanes, None)
            start = end
        with b.when(start < self.columns):
            yield _Place(row, start, narrow, self.columns - start)
        self.held = {}

    def _value(self, index: int, place: _Place, known: dict[int, Value]) -> Value:
        if index not in known:
            known[index] = self._computed(index, place, known)
        return known[index]

    def _computed(self, index: int, place: _Place, known: dict[int, Value]) -> Value:
        own, b, (row, column, lanes, _) = self.code[index], self.b, place
        if index in self.fixed:
            return self.fixed[index].pick([0] * lanes)
        if index in self.by_row:
            return (self.held.get(index) or b.load(self.by_row[index] + row * 4, F32)).splat(lanes)
        if own.op == "slot":
            return _as_float(self._loaded(own, place), own.dtype)
        if own.op == "channel":
            return b.load(self.channels.row(int(own.place)) + column * 4, F32, lanes)
        address = self.kept.row(row * self.kept_count + (own.kept or 0)) + column * 4
        if index in self.in_scratch:
            return b.load(address, F32, lanes)
        value = self._primitive(own, [self._value(operand, place, known) for operand in own.operands])
        if own.kept is not None:
            b.store(address, value)
            self._stored_now.add(index)
        return value

    def _loaded(self, own: Instruction, place: _Place) -> Value:
        """Arm has no masked load, so the end of a row is read whole wherever later rows lie behind it."""
        b, slot, kind, size = self.b, self.slots[int(own.place)], _TYPES[own.dtype], _size(own.dtype)
        address = slot.row(self.start + place.row) + place.column * size
        if place.real is None or kind == I8:
            return b.load(address, kind, place.lanes)
        if self.cpu.family != "arm":
            return load_first(address, place.lanes, place.real, kind)
        loaded = Variable(b.constant(0, kind).splat(place.lanes))
        with b.either(slot.pitch * (self.rows - self.start - place.row - 1) >= place.lanes * size) as (whole, partial):
            with whole:
                loaded.value = b.load(address, kind, place.lanes)
            with partial:
                loaded.value = load_first(address, place.lanes, place.real, kind)
        return loaded.value

    def _primitive(self, own: Instruction, operands: list[Value]) -> Value:
        b, lanes, first, last = self.b, operands[0].lanes, self.code[own.operands[0]], self.code[own.operands[-1]]
        if self.cpu.family != "arm":
            return _PRIMITIVES[own.op](self.cpu, *operands)
        if own.op == "fma" and (addend := self.addends.get(own.operands[2])):
            b.in_order(*(x.part(at, 4) for x in operands[:1] for at in range(0, lanes, 4)))
            operands[2] = b.join([b.load_again(addend, F32, 4) for _ in range(0, lanes, 4)])
        # Arm's one instruction keeps a NaN too, and differs only between 0 and -0.
        if own.op in ("max", "min") and first.op == "literal" and first.place:
            return _by_intrinsic(f"{own.op}imum")(*operands)
        if own.op == "max" and last.op == "literal":
            return _by_intrinsic("maxnum")(*operands)
        return _PRIMITIVES[own.op](self.cpu, *operands)


def _by_intrinsic(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.b.call(f"llvm.{name}.v{x.lanes}f32", x.raw.type, x, y)


def _size(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def _as_float(stored: Value, dtype: str) -> Value:
    if dtype == "float32":
        return stored
    return (stored ^ -128 if dtype == "int8" else stored).to(I32, signed=dtype.startswith("int")).to(F32)


def _as_stored(values: Value, dtype: str) -> Value:
    """Values that are to be integers already are whole and within their type."""
    return values if dtype == "float32" else (values + (ROUNDER + 128 * (dtype == "int8"))).view(I32).to(_TYPES[dtype])


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": lambda _, x, y: x + y,
    "subtract": lambda _, x, y: x - y,
    "multiply": lambda _, x, y: x * y,
    "divide": lambda _, x, y: x / y,
    "fma": fma,
    "abs": lambda _, x: (x.view(I32) & 0x7FFFFFFF).view(F32),
    "bits": lambda _, x: x.view(I32).to(F32),
    "sqrt": lambda _, x: x.b.call(f"llvm.sqrt.v{x.lanes}f32", x.raw.type, x),
    "max": lambda _, x, y: x.at_least(y),
    "min": lambda _, x, y: x.at_most(y),
    "if negative": lambda _, x, then, otherwise: (x < 0.0).where(then, otherwise),
    "level": lambda _, x, zero, low, high: x.at_least(low - zero).at_most(high - zero) + ROUNDER + (zero - ROUNDER),
    # Both start with the same sum, whose low bits are the exponent field.
    "round": lambda _, x: x + (ROUNDER + 126) - (ROUNDER + 126),
    "half power of two": lambda _, x: ((x + (ROUNDER + 126)).view(I32) << 23).view(F32),
}
_REDUCERS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "largest": (-float("inf"), Value.at_least),
    "least": (float("inf"), Value.at_most),
}
