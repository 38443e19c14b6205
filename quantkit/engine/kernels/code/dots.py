"""The multiply-accumulate instructions. Each adds `depth` products to every int32 lane."""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantkit.engine.kernels.code.emitter import F32, F64, I8, I16, I32, Value


@dataclass(frozen=True)
class Dot:
    """Depth 4 multiplies unsigned input bytes by signed weight bytes, and depth 2 multiplies int16 by int16.

    The float32 instructions also take four bytes as they are, but as one number, and keep a float32 in each lane.
    """

    name: str
    depth: int
    apply: Callable[[Value, Value, Value], Value] = field(repr=False)
    cycles: float = 0.5  # Roughly, for one vector.
    input_offset: int = 0  # What the instruction adds to each input, which the bias has to take back.
    sums_in_int16: bool = False

    @property
    def item_size(self) -> int:
        """Bytes in one input or weight."""
        return 4 // self.depth


def _x86(name: str, total: Value, *operands: Value) -> Value:
    return total.b.call(f"llvm.x86.{name}", total.raw.type, *operands)


def _vpdpbusd(total: Value, x: Value, w: Value) -> Value:
    return _x86(f"avx512.vpdpbusd.{total.lanes * 32}", total, total, x.view(I8), w.view(I8))


def _vpdpwssd(total: Value, x: Value, w: Value) -> Value:
    return _x86(f"avx512.vpdpwssd.{total.lanes * 32}", total, total, x.view(I16), w.view(I16))


def _vpmaddwd(total: Value, x: Value, w: Value) -> Value:
    return total + _x86("avx2.pmadd.wd", total, x.view(I16), w.view(I16))


def pair_sums(x: Value, w: Value) -> Value:
    """The first half of AVX2's dot product of bytes: int16 sums of two products, saturated."""
    return _x86("avx2.pmadd.ub.sw", x.view(I16), x.view(I8), w.view(I8))


def add_pairs(total: Value, pairs: Value) -> Value:
    """The second half: neighbouring int16 values added to an int32 total."""
    return _vpmaddwd(total, pairs, pairs.like(1))


def _vpmaddubsw(total: Value, x: Value, w: Value) -> Value:
    return add_pairs(total, pair_sums(x, w))


def _sdot(total: Value, x: Value, w: Value) -> Value:
    signed = x.view(I8) ^ -128
    return total.b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.raw.type, total, signed, w.view(I8))


def _portable(total: Value, x: Value, w: Value) -> Value:
    products = x.view(I16).to(I32) * w.view(I16).to(I32)
    return total + (products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2)))


def _fma(total: Value, x: Value, w: Value) -> Value:
    operands = [operand.view(F32) for operand in (x, w, total)]
    return total.b.call(f"llvm.fma.v{total.lanes}f32", operands[0].raw.type, *operands).view(I32)


def _fma_in_double(total: Value, x: Value, w: Value) -> Value:
    total, x, w = (operand.view(F32).to(F64) for operand in (total, x, w))
    return (x * w + total).to(F32).view(I32)


VPDPBUSD = Dot("vpdpbusd", 4, _vpdpbusd)
VPDPWSSD = Dot("vpdpwssd", 2, _vpdpwssd)
VPMADDUBSW = Dot("vpmaddubsw", 4, _vpmaddubsw, cycles=0.8, sums_in_int16=True)
VPMADDWD = Dot("vpmaddwd", 2, _vpmaddwd, cycles=0.55)
SDOT = Dot("sdot", 4, _sdot, input_offset=-128)
FMA = Dot("float32", 4, _fma)
FMA_IN_DOUBLE = Dot("float32 by float64", 4, _fma_in_double, cycles=2)
INT16_PAIRS = Dot("int16 pairs", 2, _portable, cycles=1)
