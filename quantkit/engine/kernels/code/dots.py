"""The multiply-accumulate instructions. Each adds `depth` products to every int32 lane."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from quantkit.engine.kernels.code.emitter import F32, F64, I8, I16, I32, Type, Value
from quantkit.numerics.affine import Array

# From a step [step, 1], an item of its vector of weights [item] and the steps in a burst: the item's channel, and which
# item of the burst's input it multiplies.
Layout = Callable[[Array, Array, int], tuple[Array, Array]]


@dataclass(frozen=True)
class Dot:
    """Depth 4 multiplies unsigned input bytes by signed weight bytes, and depth 2 multiplies int16 by int16.

    The float32 instructions also take four bytes as they are, but as one number, and keep a float32 in each lane.
    x86 broadcasts each step's input from memory. Arm loads the input of a `burst` of steps at once, and picks from that
    register as the `layout` says.
    """

    name: str
    depth: int
    apply: Callable[[Value, Value, Value], Value] = field(repr=False)
    cycles: float = 0.5  # Roughly, for one vector.
    input_offset: int = 0  # -128 if inputs have their top bit flipped to be signed, which the bias has to take back.
    flipped_in_staging: bool = False
    sums_in_int16: bool = False
    sums_two_in_int16: bool = False
    layout: Layout | None = field(default=None, repr=False)
    bursts: tuple[int, ...] = (1,)  # The lengths to choose from.
    burst: int = 1
    rows: int = 1  # How many rows of a tile one instruction takes.

    @property
    def item_size(self) -> int:
        """Bytes in one input or weight."""
        return 4 // self.depth

    @property
    def reach(self) -> int:
        """Bytes of input that a burst loads."""
        return 4 << (self.burst - 1).bit_length()

    @property
    def flips_in_registers(self) -> bool:
        return bool(self.input_offset) and not self.flipped_in_staging

    def places(self) -> list[Array]:
        """The layout's two answers, each as [step, item]."""
        assert self.layout is not None
        steps, items = np.arange(self.burst)[:, None], np.arange(4 * self.depth)
        return list(np.broadcast_arrays(*self.layout(steps, items, self.burst), steps)[:2])

    def signed(self, x: Value) -> Value:
        """Loaded input as the instruction takes it."""
        return x.view(I8) ^ -128 if self.flips_in_registers else x

    def operands(self, address: Value, lanes: int) -> Iterator[Value]:
        """The input at an address for each step of a burst in turn, where all channels share it."""
        b = address.b
        if self.layout is None:
            yield b.load(address, I32).splat(lanes)
            return
        loaded = self.signed(b.load(address, I32, self.reach // 4)).in_register()
        # LLVM finds the forms by element only in a shuffle of whole elements.
        kind, items = (I32, 4) if self.layout is by_element else (I16, self.depth // 2)
        for own in self.places()[1]:
            yield loaded.view(kind).pick(own[::items] // items)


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
    return neon("sdot.v4i32.v16i8", total, total, w.view(I8), x.view(I8))


def _usdot(total: Value, x: Value, w: Value) -> Value:
    return neon("usdot.v4i32.v16i8", total, total, x.view(I8), w.view(I8))


def _usmmla(total: Value, x: Value, w: Value) -> Value:
    return neon("usmmla.v4i32.v16i8", total, total, x.view(I8), w.view(I8))


def _smull(total: Value, x: Value, w: Value) -> Value:
    low, high = _long_products(x.view(I8), w.view(I8), I16)
    return total + neon("saddlp.v4i32.v8i16", total, low + high)


def _smlal(total: Value, x: Value, w: Value) -> Value:
    low, high = _long_products(x.view(I16), w.view(I16), I32)
    return total + low + high


def _long_products(x: Value, w: Value, kind: Type) -> list[Value]:
    half = w.lanes // 2
    return [w.part(at, half).to(kind) * x.part(at, half).to(kind) for at in (0, half)]


def neon(name: str, like: Value, *operands: Value) -> Value:
    """An Arm instruction whose result has the type of `like`."""
    return like.b.call(f"llvm.aarch64.neon.{name}", like.raw.type, *operands)


def by_element(step: Array, item: Array, burst: int) -> tuple[Array, Array]:
    return item // 4, 4 * step + item % 4


def _by_halves(step: Array, item: Array, burst: int) -> tuple[Array, Array]:
    return item % 4, 2 * step + item // 4


def _by_rotation(step: Array, item: Array, burst: int) -> tuple[Array, Array]:
    """Bytes cannot be multiplied by element, so the input turns by a pair at each step, and passes every lane."""
    half, channel = np.divmod(item // 2, 4)
    return channel, (channel + step + half * burst) % (2 * burst) * 2 + item % 2


def _as_matrix(step: Array, item: Array, burst: int) -> tuple[Array, Array]:
    return 2 * step + item // 8, item % 8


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
SDOT = Dot("sdot", 4, _sdot, input_offset=-128, layout=by_element, bursts=(4, 3, 2, 1))
USDOT = Dot("usdot", 4, _usdot, layout=by_element, bursts=(4, 3, 2, 1))
USMMLA = Dot("usmmla", 4, _usmmla, cycles=0.28, layout=_as_matrix, bursts=(2,), rows=2)
SMULL = Dot("smull", 4, _smull, 2, input_offset=-128, sums_two_in_int16=True, layout=_by_rotation, bursts=(4, 2, 1))
SMLAL = Dot("smlal", 2, _smlal, cycles=2, layout=_by_halves, bursts=(4, 3, 2, 1))
FMLA = Dot("float32", 4, _fma, layout=by_element, bursts=(4, 2, 1))
FMA = Dot("float32", 4, _fma)
FMA_IN_DOUBLE = Dot("float32 by float64", 4, _fma_in_double, cycles=2)
INT16_PAIRS = Dot("int16 pairs", 2, _portable, cycles=1)
