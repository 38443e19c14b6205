"""The kernel of a formula. It goes row by row, with one pass for each reduction and one for the result."""

from collections.abc import Callable
from typing import NamedTuple

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, Emitter, Value, Variable
from quantkit.engine.kernels.code.vectors import first_lanes, fma, load_first, store_first
from quantkit.engine.ops.formula import REDUCTIONS, SUM_LANES
from quantkit.numerics.rounding import ROUNDER

# Vectors that go through the primitives side by side, so that one's latency hides behind the others.
_UNROLLED = 4
# What is the same along a row is computed in the narrowest vector.
_FEWEST_LANES = 4
_TYPES = {"float32": F32, "uint8": I8, "int8": I8, "uint16": I16, "int16": I16}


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
    slots = (first, first_pitch), (second, second_pitch), (third, third_pitch), (fourth, fourth_pitch)
    state = _Rows(cpu, code, columns, lambda index: channels + table_pitch * index, lambda i: kept + table_pitch * i)
    for index, own in enumerate(code):
        if own.op in ("literal", "scalar"):
            number = b.constant(own.place, F32) if own.op == "literal" else b.load(scalars + 4 * int(own.place), F32)
            state.uniform[index] = number.splat(_FEWEST_LANES)
        elif not own.varies and own.op in _PRIMITIVES and set(own.operands) <= set(state.uniform):
            state.compute_uniform(index)
    with b.loop(rows) as row:
        state.slots = [start + row * pitch for start, pitch in slots]
        for index, own in enumerate(code):
            if not own.varies and index not in state.uniform:
                state.compute_uniform(index)
        state.write(target + row * target_pitch, output_type)


class _Rows:
    """The values of one row."""

    def __init__(
        self,
        cpu: Cpu,
        code: tuple[Instruction, ...],
        columns: Value,
        channels: Callable[[int], Value],
        kept: Callable[[int], Value],
    ) -> None:
        self.b, self.cpu, self.code, self.columns = columns.b, cpu, code, columns
        self.channels, self.kept = channels, kept
        self.slots: list[Value] = []
        self.uniform: dict[int, Value] = {}
        self.in_scratch: set[int] = set()

    def compute_uniform(self, index: int) -> None:
        own = self.code[index]
        if own.op == "slot":
            loaded = self.b.load(self.slots[int(own.place)], _TYPES[own.dtype]).splat(_FEWEST_LANES)
            self.uniform[index] = _as_float(loaded, own.dtype)
        elif own.op in REDUCTIONS:
            self.uniform[index] = self._reduced(own.op, own.operands[0])
        else:
            self.uniform[index] = _PRIMITIVES[own.op](self.cpu, *(self.uniform[x] for x in own.operands))

    def write(self, target: Value, dtype: str) -> None:
        last, size = len(self.code) - 1, _size(dtype)
        if not self.code[last].varies:
            store_first(self.cpu, target, _as_stored(self.uniform[last], dtype), self.b.constant(size))
            return

        def store(column: Value, values: Value, count: Value | None) -> None:
            if count is None:
                self.b.store(target + column * size, _as_stored(values, dtype))
            else:
                store_first(self.cpu, target + column * size, _as_stored(values, dtype), count * size)

        self._sweep(last, (_UNROLLED * self.cpu.lanes, self.cpu.lanes), store)

    def _reduced(self, op: str, operand: int) -> Value:
        neutral, combine = _REDUCERS[op]
        total = Variable(self.b.constant(neutral, F32).splat(SUM_LANES))

        def take(_: Value, values: Value, count: Value | None) -> None:
            values = values if count is None else first_lanes(count, SUM_LANES).where(values, neutral)
            parts = [values.part(start, SUM_LANES) for start in range(0, values.lanes, SUM_LANES)]
            # Only a sum depends on the order, so the others keep the total out of most steps.
            while op != "sum" and len(parts) > 1:
                parts = [combine(parts[1], combine(parts[0], values.like(neutral).part(0, SUM_LANES))), *parts[2:]]
            for part in parts:
                total.value = combine(part, total.value)

        self._sweep(operand, (max(_UNROLLED * self.cpu.lanes, 2 * SUM_LANES), SUM_LANES), take)
        folded = total.value
        while folded.lanes > _FEWEST_LANES:
            folded = combine(folded.part(0, folded.lanes // 2), folded.part(folded.lanes // 2, folded.lanes // 2))
        folded = combine(folded, folded.pick((2, 3, 0, 1)))
        return combine(folded, folded.pick((1, 0, 3, 2)))

    def _sweep(self, result: int, widths: tuple[int, int], use: Callable[[Value, Value, Value | None], None]) -> None:
        """Hands on a row's values in wide vectors, then narrow ones, then one of which only `count` lanes are real."""
        b, (wide, narrow), stored = self.b, widths, set[int]()
        spread = {(index, lanes): own.pick([0] * lanes) for index, own in self.uniform.items() for lanes in widths}

        def step(column: Value, lanes: int, count: Value | None) -> None:
            values = {index: spread[index, lanes] for index in self.uniform}
            use(column, self._vector(result, values, column, lanes, count, stored), count)

        start = b.constant(0)
        for lanes in (wide, narrow):
            end = self.columns & -lanes
            with b.when(start < end), b.loop(end - start, lanes) as column:
                step(start + column, lanes, None)
            start = end
        with b.when(start < self.columns):
            step(start, narrow, self.columns - start)
        self.in_scratch |= stored

    def _vector(
        self, index: int, values: dict[int, Value], column: Value, lanes: int, count: Value | None, stored: set[int]
    ) -> Value:
        own, b = self.code[index], self.b
        if index in values:
            return values[index]
        if own.op == "slot":
            address, kind = self.slots[int(own.place)] + column * _size(own.dtype), _TYPES[own.dtype]
            whole = count is None or kind == I8
            loaded = b.load(address, kind, lanes) if whole or count is None else load_first(address, lanes, count, kind)
            value = _as_float(loaded, own.dtype)
        elif own.op == "channel":
            value = b.load(self.channels(int(own.place)) + column * 4, F32, lanes)
        elif own.kept is not None and index in self.in_scratch:
            value = b.load(self.kept(own.kept) + column * 4, F32, lanes)
        else:
            operands = [self._vector(operand, values, column, lanes, count, stored) for operand in own.operands]
            value = _PRIMITIVES[own.op](self.cpu, *operands)
            if own.kept is not None:
                b.store(self.kept(own.kept) + column * 4, value)
                stored.add(index)
        values[index] = value
        return value


def _size(dtype: str) -> int:
    return 4 if dtype == "float32" else 2 if dtype.endswith("16") else 1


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
    "sqrt": lambda _, x: x.b.call(f"llvm.sqrt.v{x.lanes}f32", x.raw.type, x),
    "max": lambda _, x, y: x.at_least(y),
    "min": lambda _, x, y: x.at_most(y),
    "if negative": lambda _, x, then, otherwise: (x < 0.0).where(then, otherwise),
    "as exponent": lambda _, x: (x.view(I32) << 23).view(F32),
}
_REDUCERS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "largest": (-float("inf"), Value.at_least),
    "least": (float("inf"), Value.at_most),
}
