"""Kernels that map rows of bytes to rows of bytes. Each operand has its own pitch, and 0 repeats one row."""

from collections.abc import Callable

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import neon
from quantkit.engine.kernels.code.emitter import F32, I8, I16, I32, Emitter, Value
from quantkit.engine.kernels.code.vectors import each_vector, fma, lookup, narrowed, rounded, store_first, widened

# From the addresses of two vectors of bytes to one vector of bytes.
Mapping = Callable[[Value, Value], Value]


def map_rows(
    b: Emitter,
    cpu: Cpu,
    operation: Callable[[Emitter, Cpu, Value], Mapping],
    *,
    first: Value,
    first_pitch: Value,
    second: Value,
    second_pitch: Value,
    target: Value,
    target_pitch: Value,
    rows: Value,
    columns: Value,
    terms: Value,
) -> None:
    """Apply one of the operations below, which reads its constants from `terms`."""
    mapping = operation(b, cpu, terms)
    with b.loop(rows) as row:
        for column, left in each_vector(cpu, columns):
            result = mapping(first + row * first_pitch + column, second + row * second_pitch + column)
            store_first(cpu, target + row * target_pitch + column, result, left)


def copy(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """No terms."""
    return lambda first, _: b.load(first, I8, cpu.width)


def look_up(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """Terms: one table."""
    entries = lookup(cpu, terms)
    return lambda first, _: entries(b.load(first, I8, cpu.width))


def add_in_fixed_point(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """Terms: low, high, two 15-bit factors, and an offset that holds the rounding of both of ACL's shifts."""
    first_factor, second_factor, offset = (b.load(terms + at, I32) for at in (8, 12, 16))
    # The masks tell LLVM that 16-bit multiplies will do.
    first_factor, second_factor = first_factor & 0x7FFF, second_factor & 0x7FFF
    return _clamped(b, cpu, terms, lambda x, y: (x * first_factor + y * second_factor + offset) >> 11)


def add_in_int16(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """The same terms, where the sum less its 7 low bits fits int16. Arm multiplies twice as many bytes as halves."""
    numbers = [b.load(terms + at, I32) for at in (8, 12, 16)]

    def line(bits: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
        *factors, offset = map(bits, numbers)
        first, second = (factor.to(I8).splat(cpu.width).to(I16, signed=False) for factor in factors)
        return lambda x, y: x * first + offset.to(I16) + y * second

    low_bits, high_bits, clamp = line(lambda x: x & 127), line(lambda x: x >> 7), _clamp(b, cpu, terms)

    def mapping(first: Value, second: Value) -> Value:
        x, y = (b.load(address, I8, cpu.width).to(I16, signed=False) for address in (first, second))
        sums = high_bits(x, y) + (low_bits(x, y) >> 7 & 511)
        return clamp((sums >> 4).at_least(0).at_most(255).to(I8))

    return mapping


def add_in_float(b: Emitter, cpu: Cpu, terms: Value, fused: bool = False) -> Mapping:
    """Terms: low, high, the lowest level of each operand, then as float32 two ratios and an offset, then a shift."""
    first_lowest, second_lowest, shift = (b.load(terms + at, I32) for at in (8, 12, 28))
    first_ratio, second_ratio, offset = (b.load(terms + at, F32) for at in (16, 20, 24))

    def add(x: Value, y: Value) -> Value:
        x, y = (x + first_lowest).to(F32), (y + second_lowest).to(F32)
        if fused:
            return rounded(fma(cpu, x, first_ratio, fma(cpu, y, second_ratio, offset)), shift)
        return rounded(x * first_ratio + offset + y * second_ratio, shift)

    return _clamped(b, cpu, terms, add)


def add_by_fma(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """The same terms, with ONNX Runtime's roundings."""
    return add_in_float(b, cpu, terms, fused=True)


def multiply_in_fixed_point(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """Terms: low, high, two zero points, a ratio, and an offset that holds the rounding of both of ACL's shifts."""
    first_zero, second_zero, ratio, offset = (b.load(terms + at, I32) for at in (8, 12, 16, 20))
    first_zero, second_zero = first_zero & 255, second_zero & 255
    product = _centred_product(cpu, first_zero, second_zero)
    if cpu.family != "arm":
        return _clamped(b, cpu, terms, lambda x, y: (product(x, y) * ratio + offset) >> 18)
    # The offset's low 15 bits are zero, so the product may lose its own first, and the rest is done in int16.
    factor, rest, clamp = (ratio << 16).splat(4), (offset >> 15).to(I16).splat(16), _clamp(b, cpu, terms)

    def mapping(first: Value, second: Value) -> Value:
        products = product(*(b.load(address, I8, 16).to(I32, signed=False) for address in (first, second)))
        highs = b.join([neon("sqdmulh.v4i32", factor, products.part(at, 4), factor) for at in range(0, 16, 4)])
        sums = b.call("llvm.sadd.sat.v16i16", rest.raw.type, highs.at_least(-(2**15)).at_most(2**15 - 1).to(I16), rest)
        return clamp((sums >> 3).at_least(0).at_most(255).to(I8))

    return mapping


def multiply_in_float(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """Terms: low, high, two zero points, then as float32 a ratio and the output's zero point, then a shift."""
    first_zero, second_zero, shift = (b.load(terms + at, I32) for at in (8, 12, 24))
    ratio, zero_point = (b.load(terms + at, F32) for at in (16, 20))
    first_zero, second_zero = first_zero & 255, second_zero & 255
    product = _centred_product(cpu, first_zero, second_zero)
    return _clamped(b, cpu, terms, lambda x, y: rounded(product(x, y).to(F32) * ratio + zero_point, shift))


def multiply_real_values(b: Emitter, cpu: Cpu, terms: Value) -> Mapping:
    """Terms: low, high, three zero points, then as float32 two scales and the reciprocal of the output's."""
    first_zero, second_zero, zero_point = (b.load(terms + at, I32) for at in (8, 12, 16))
    first, second, last = (b.load(terms + at, F32) for at in (20, 24, 28))

    def multiply(x: Value, y: Value) -> Value:
        return rounded(((x - first_zero).to(F32) * first) * ((y - second_zero).to(F32) * second) * last, zero_point)

    return _clamped(b, cpu, terms, multiply)


def _clamped(b: Emitter, cpu: Cpu, terms: Value, formula: Callable[[Value, Value], Value]) -> Mapping:
    """A formula on int32 lanes as a mapping on bytes."""
    clamp = _clamp(b, cpu, terms)

    def mapping(first: Value, second: Value) -> Value:
        if cpu.family != "arm":
            return clamp(narrowed(cpu, list(map(formula, widened(b, cpu, first), widened(b, cpu, second)))))
        # Arm widens half a register as it multiplies, which LLVM sees only in a vector that it splits itself.
        levels = formula(*(b.load(address, I8, cpu.width).to(I32, signed=False) for address in (first, second)))
        return clamp(narrowed(cpu, [levels.part(at, cpu.lanes) for at in range(0, cpu.width, cpu.lanes)]))

    return mapping


def _clamp(b: Emitter, cpu: Cpu, terms: Value) -> Callable[[Value], Value]:
    low, high = (b.load(terms + at, I8).splat(cpu.width) for at in (0, 4))
    return lambda levels: levels.unsigned("max", low).unsigned("min", high)


def _centred_product(cpu: Cpu, first_zero: Value, second_zero: Value) -> Callable[[Value, Value], Value]:
    if cpu.family != "arm":
        return lambda x, y: (x - first_zero) * (y - second_zero)
    first, second = (zero.to(I8).splat(cpu.width).to(I16, signed=False) for zero in (first_zero, second_zero))
    return lambda x, y: (x.to(I16) - first).to(I32) * (y.to(I16) - second).to(I32)
