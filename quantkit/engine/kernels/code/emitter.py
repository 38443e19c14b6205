"""A thin layer over LLVM IR, so that a kernel reads like array code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()
Type = Any


def _bits(kind: Type) -> int:
    return 32 if kind == F32 else 64 if kind == F64 else int(kind.width)


def _shaped(kind: Type, lanes: int | None) -> Type:
    return ir.VectorType(kind, lanes) if lanes else kind


class Value:
    """A scalar or a vector. Integers are signed unless a method says otherwise, and addresses are I64 scalars."""

    def __init__(self, b: "Emitter", raw: Any) -> None:
        self.b, self.raw = b, raw
        self.lanes: int = raw.type.count if isinstance(raw.type, ir.VectorType) else 0
        self.kind: Type = raw.type.element if self.lanes else raw.type

    def __add__(self, other: "Operand") -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._binary("sdiv", "fdiv", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._binary("and_", "", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._binary("or_", "", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._binary("ashr", "", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._compare(">=", other)

    def differs(self, other: "Operand") -> "Value":
        return self._compare("!=", other)

    def like(self, other: "Operand") -> "Value":
        """A number or a scalar, with this value's type and lanes."""
        if not isinstance(other, Value):
            other = self.b.constant(other, self.kind)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def where(self, chosen: "Value", otherwise: "Operand") -> "Value":
        """Lane by lane, `chosen` where this condition holds."""
        return Value(self.b, self.b.ir.select(self.raw, chosen.raw, chosen.like(otherwise).raw))

    def at_least(self, bound: "Operand") -> "Value":
        """The maximum; the bound if this is a NaN."""
        return (self > bound).where(self, bound)

    def at_most(self, bound: "Operand") -> "Value":
        """The minimum; the bound if this is a NaN."""
        return (self < bound).where(self, bound)

    def unsigned(self, operation: str, other: "Operand") -> "Value":
        """The unsigned "min" or "max"."""
        return self.b.call(f"llvm.u{operation}.v{self.lanes}i{_bits(self.kind)}", self.raw.type, self, self.like(other))

    def to(self, kind: Type, signed: bool = True) -> "Value":
        """Converted to another element type; integers to a narrower one by wrapping."""
        wider = _bits(kind) > _bits(self.kind)
        if self.kind in (F32, F64):
            operation = "fpext" if wider else "fptrunc"
        else:
            operation = "sitofp" if kind == F32 else "trunc" if not wider else "sext" if signed else "zext"
        return Value(self.b, getattr(self.b.ir, operation)(self.raw, _shaped(kind, self.lanes)))

    def view(self, kind: Type) -> "Value":
        """The same bits, as elements of another type."""
        lanes = self.lanes * _bits(self.kind) // _bits(kind)
        return Value(self.b, self.b.ir.bitcast(self.raw, _shaped(kind, lanes)))

    def splat(self, lanes: int) -> "Value":
        """This scalar in every lane."""
        single = self.b.ir.insert_element(ir.VectorType(self.kind, 1)(None), self.raw, I32(0))
        return Value(self.b, single).pick([0] * lanes)

    def pick(self, indices: Iterable[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        mask = self.b.vector(list(indices), I32)
        return Value(self.b, self.b.ir.shuffle_vector(self.raw, (other or self).raw, mask.raw))

    def part(self, start: int, lanes: int) -> "Value":
        """Consecutive lanes."""
        return self.pick(range(start, start + lanes))

    def pinned(self) -> "Value":
        """This vector, computed here. LLVM would move the work down to its use, and hold more registers."""
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(
            self.b, self.b.ir.asm(signature, "", "=w,0" if self.lanes == 4 else "=v,0", [self.raw], side_effect=True)
        )

    def in_register(self) -> "Value":
        """Up to 16 bytes at the start of an Arm register. LLVM would merge their load with a broadcast that follows."""
        floats = self.view(F32)
        whole = floats.pick([min(at, floats.lanes) for at in range(4)], Value(self.b, floats.raw.type(ir.Undefined)))
        return self.b.call("llvm.arithmetic.fence.v4f32", whole.raw.type, whole)

    def _binary(self, for_integers: str, for_floats: str, other: "Operand") -> "Value":
        operation = getattr(self.b.ir, for_floats if self.kind in (F32, F64) else for_integers)
        return Value(self.b, operation(self.raw, self.like(other).raw))

    def _compare(self, relation: str, other: "Operand") -> "Value":
        compare = self.b.ir.fcmp_ordered if self.kind == F32 else self.b.ir.icmp_signed
        return Value(self.b, compare(relation, self.raw, self.like(other).raw))


Operand = Value | int | float


class Variable:
    """A value that changes inside a loop. LLVM keeps it in a register, unless it is to stay `in_memory`."""

    def __init__(self, initial: Value, in_memory: bool = False) -> None:
        self._b = b = initial.b
        if in_memory:
            self._slot = b.pointer(b.stack(initial.view(I8).lanes), initial.raw.type)
        else:
            with b.ir.goto_entry_block():
                self._slot = b.ir.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._b, self._b.ir.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._b.ir.store(new.raw, self._slot)


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


class Emitter:
    """Writes the body of one function: void name(i64 address)."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(VOID, [I64]), name)
        function.attributes.add("nounwind")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.ir = ir.IRBuilder(body)
        self.argument = Value(self, function.args[0])

    def constant(self, number: float, kind: Type = I64) -> Value:
        return Value(self, kind(number))

    def vector(self, numbers: Sequence[int], kind: Type) -> Value:
        return Value(self, ir.VectorType(kind, len(numbers))([int(number) for number in numbers]))

    def pointer(self, address: Value, kind: Type) -> Any:
        return self.ir.inttoptr(address.raw, kind.as_pointer())

    def load(self, address: Value, kind: Type, lanes: int | None = None) -> Value:
        return Value(self, self.ir.load(self.pointer(address, _shaped(kind, lanes)), align=1))

    def load_again(self, address: Value, kind: Type, lanes: int) -> Value:
        """A load that LLVM does not replace by the copy of a register, which would take a vector unit's turn."""
        loaded = self.load(address, kind, lanes)
        loaded.raw.__class__ = _VolatileLoad
        return loaded

    def offset(self, table: Value, index: Operand) -> Value:
        """An entry of an int32 table, ready to add to an address."""
        return self.load(table + index * 4, I32).to(I64)

    def store(self, address: Value, value: Value) -> None:
        self.ir.store(value.raw, self.pointer(address, value.raw.type), align=1)

    def prefetch(self, address: Value) -> None:
        """Ask for a line in the L2 cache. Any address will do, as this cannot fault."""
        for_reading, into_l2, data = (self.constant(flag, I32) for flag in (0, 2, 1))
        self.call("llvm.prefetch.p0", VOID, Value(self, self.pointer(address, I8)), for_reading, into_l2, data)

    def stack(self, size: int) -> Value:
        """The address of `size` bytes that last until the kernel returns."""
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ir.ArrayType(I8, size))
            slot.align = 64
        return Value(self, self.ir.ptrtoint(slot, I64))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic."""
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.ir.call(function, [argument.raw for argument in arguments]))

    def in_order(self, *values: Value) -> None:
        """Have these values computed by now, and nothing moved across. LLVM's own order spills Arm's larger tiles."""
        signature, name = ir.FunctionType(VOID, [], var_arg=True), "llvm.fake.use"
        for value in values:
            self.ir.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), [value.raw])

    def call_address(self, function: Value, argument: Value) -> None:
        """Call another kernel."""
        self.ir.call(self.pointer(function, ir.FunctionType(VOID, [I64])), [argument.raw])

    def join(self, parts: Sequence[Value]) -> Value:
        """A power-of-two number of vectors, end to end."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return low.pick(range(2 * low.lanes), high)

    @contextmanager
    def loop(self, stop: Operand, step: "Operand | Variable" = 1) -> Iterator[Value]:
        """for index in range(0, stop, step), where stop must be positive: the body always runs once."""
        index = Variable(self.constant(0))
        body, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        yield index.value
        index.value += step.value if isinstance(step, Variable) else step
        self.ir.cbranch((index.value < stop).raw, body, after)
        self.ir.position_at_end(after)

    @contextmanager
    def leaving(self) -> Iterator[Callable[[Value], None]]:
        """Gives a function that jumps to the end of this context unless its condition holds."""
        end = self.ir.append_basic_block()

        def leave_unless(condition: Value) -> None:
            onward = self.ir.append_basic_block()
            self.ir.cbranch(condition.raw, onward, end)
            self.ir.position_at_end(onward)

        yield leave_unless
        self.ir.branch(end)
        self.ir.position_at_end(end)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.raw):
            yield

    @contextmanager
    def either(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """Two contexts: for a condition that usually holds, and for the other case."""
        with self.ir.if_else(condition.raw, likely=True) as branches:
            yield branches
