"""The kernel of comparisons, selection, casts and integer arithmetic. It reads and writes to the byte."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.emitter import F32, I1, I64, Emitter, Type, Value


def map_typed(
    b: Emitter,
    cpu: Cpu,
    operation: str,
    types: tuple[str, ...],
    varies: tuple[bool, ...],
    *,
    first: Value,
    second: Value,
    third: Value,
    target: Value,
    sizes: Value,
    strides: Value,
) -> None:
    """`sizes` has the four of the target. `strides` has three for each operand, which `varies` along a row or not."""
    *outer, columns = (b.offset(sizes, axis) for axis in range(4))
    with b.loop(outer[0]) as i, b.loop(outer[1]) as j, b.loop(outer[2]) as k:
        rows = [
            sum((b.offset(strides, 3 * number + axis) * index for axis, index in enumerate((i, j, k))), start)
            for number, start in enumerate((first, second, third)[: len(varies)])
        ]
        done, whole = ((i * outer[1] + j) * outer[2] + k) * columns, columns & -cpu.lanes
        for lanes, start, end in ((cpu.lanes, b.constant(0), whole), (1, whole, columns)):
            with b.when(start < end), b.loop(end - start, lanes) as step:
                operands = [
                    _load(row + (start + step) * _size(dtype), dtype, lanes) if own else _repeated(row, dtype, lanes)
                    for row, dtype, own in zip(rows, types, varies, strict=False)
                ]
                result = _stored(_OPERATIONS[operation](*operands), types[-1])
                b.store(target + (done + start + step) * _size(types[-1]), result)


def _size(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def _kind(dtype: str) -> Type:
    return F32 if dtype == "float32" else ir.IntType(8 * _size(dtype))


def _load(address: Value, dtype: str, lanes: int) -> Value:
    """As float32 or int64."""
    loaded = address.b.load(address, _kind(dtype), lanes)
    if dtype == "float32":
        return loaded
    return (loaded ^ -128 if dtype == "int8" else loaded).to(I64, signed=dtype.startswith("int"))


def _repeated(address: Value, dtype: str, lanes: int) -> Value:
    return _load(address, dtype, 1).pick([0] * lanes)


def _stored(value: Value, dtype: str) -> Value:
    if dtype == "bool" and value.kind != I1:
        value = _equal(value, value.like(0)) ^ 1
    elif value.kind == F32 and dtype != "float32":
        name = f"llvm.fptosi.sat.v{value.lanes}i64.v{value.lanes}f32"
        value = value.b.call(name, ir.VectorType(I64, value.lanes), value)
    if value.kind != _kind(dtype):
        value = value.to(_kind(dtype), signed=False)
    return value ^ -128 if dtype == "int8" else value


def _equal(x: Value, y: Value) -> Value:
    return (x >= y) & (y >= x)


def _quotient(x: Value, y: Value) -> Value:
    """Dividing by 0 or by -1 may trap, and for both the product is the answer."""
    traps = (y >= -1) & (y < 1)
    return traps.where(x * y, x / traps.where(y.like(1), y))


def _remainder(x: Value, y: Value) -> Value:
    return y.differs(0).where(x - _quotient(x, y) * y, 0)


def _modulo(x: Value, y: Value) -> Value:
    rest = _remainder(x, y)
    return (rest.differs(0) & ((rest ^ y) < 0)).where(rest + y, rest)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "Abs": lambda x: x.at_least(x * -1),
    "Add": Value.__add__,
    "And": Value.__and__,
    "Cast": lambda x: x,
    "Div": _quotient,
    "Equal": _equal,
    "FMod": _remainder,
    "Greater": Value.__gt__,
    "GreaterOrEqual": Value.__ge__,
    "IsNaN": lambda x: _equal(x, x) ^ 1,
    "Less": Value.__lt__,
    "LessOrEqual": lambda x, y: y >= x,
    "Max": Value.at_least,
    "Min": Value.at_most,
    "Mod": _modulo,
    "Mul": Value.__mul__,
    "Neg": lambda x: x * -1,
    "Not": lambda x: x < 1,
    "Or": Value.__or__,
    "Sub": Value.__sub__,
    "Where": lambda condition, x, y: condition.differs(0).where(x, y),
    "Xor": Value.__xor__,
}
