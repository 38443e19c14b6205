"""The one output stage, from int32 sums to stored values. plans/output.py chooses its form and parameters."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal, get_args

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import neon
from quantkit.engine.kernels.code.emitter import F32, I8, I32, I64, Emitter, Value
from quantkit.engine.kernels.code.vectors import (
    ROUNDER_BITS,
    fma,
    narrowed,
    rounded,
    rounded_away,
    store_each,
)
from quantkit.numerics.rounding import ROUNDER

_AsDefined = Literal[
    "int32", "float32", "float32, clamped", "float", "quotient", "line", "line by fma", "single", "double"
]
_Fitted = Literal["one fma", "one fma, clamped", "two fmas", "two fmas, clamped"]
Form = Literal[_AsDefined, _Fitted, "single by fma", "single in int16", "double by fma", "double in int16"]
PARAMETER_COUNTS: dict[Form, int] = {
    "int32": 0,
    "float32": 2,
    "float32, clamped": 2,
    "float": 1,
    "quotient": 1,
    "line": 2,
    "line by fma": 2,
    "single": 4,
    "double": 4,
    "single by fma": 1,
    "single in int16": 1,
    "double by fma": 2,
    "double in int16": 2,
    "one fma": 2,
    "one fma, clamped": 2,
    "two fmas": 4,
    "two fmas, clamped": 4,
}
_FITTED = get_args(_Fitted)


def output_size(form: Form) -> int:
    """Bytes in one output value."""
    return 4 if form in ("int32", "float32", "float32, clamped") else 1


class Finisher:
    """Writes the output stage of a kernel. `bounds` is the address of [zero point, low, high], 4 bytes each."""

    def __init__(self, b: Emitter, cpu: Cpu, form: Form, bounds: Value) -> None:
        self.b, self.cpu, self.form = b, cpu, form
        self.zero_point = b.load(bounds, I32).splat(cpu.lanes)
        self.rounder = self.zero_point.to(F32) + ROUNDER
        self.low, self.high = (
            b.load(bounds + at, F32) if output_size(form) == 4 else b.load(bounds + at, I8).splat(cpu.width)
            for at in (4, 8)
        )

    def parameters(self, address: Value, vectors: int) -> list[list[Value]]:
        """Load per-channel parameters that lie as [parameter][channel], and return them as [vector][parameter].

        Arm's multiply-add overwrites its addend, so a fitted form has only the address of that.
        """

        def parameter(index: int, v: int) -> Value:
            own = address + (index * vectors + v) * self.cpu.width
            return own if self.form in _FITTED and index % 2 else self.b.load(own, I32, self.cpu.lanes)

        return [[parameter(index, v) for index in range(PARAMETER_COUNTS[self.form])] for v in range(vectors)]

    def store(
        self,
        sums: Iterable[Sequence[Value]],
        parameters: Sequence[Sequence[Value]],
        targets: Sequence[Value],
        channels: Value,
    ) -> None:
        """Finish sums[row][vector] and store the first `channels` values of each row at its target, in order."""
        cpu, vectors = self.cpu, len(parameters)
        rows = []
        for row in sums:
            rows.append([self._scaled(total, own) for total, own in zip(row, parameters, strict=True)])
            if cpu.family == "arm":
                self.b.in_order(*rows[-1])
        if output_size(self.form) == 4:
            done = (vectors - 1) * cpu.width
            for row, target in zip(rows, targets, strict=True):
                for v, value in enumerate(row[:-1]):
                    self.b.store(target + v * cpu.width, value)
            store_each(cpu, [at + done for at in targets], [row[-1].view(I8) for row in rows], channels * 4 - done)
            return
        # Narrow rows share the instructions that pack them into bytes.
        together, size = 4 // vectors, vectors * cpu.lanes
        packed = [self._levels([*chain(*rows[at : at + together])]) for at in range(0, len(rows), together)]
        levels = [packed[row // together].part(row % together * size, size) for row in range(len(rows))]
        store_each(cpu, targets, levels, channels)

    def interleaved(self, sums: Sequence[Value], parameters: Sequence[Sequence[Value]]) -> Value:
        """Four vectors of sums as one of levels, in which each 16 bytes hold four lanes of each vector in turn."""
        return self._levels(list(map(self._scaled, sums, parameters)), in_order=False)

    def _levels(self, scaled: Sequence[Value], in_order: bool = True) -> Value:
        low_halves = self.form.endswith("in int16") or self.form in _FITTED
        levels = narrowed(self.cpu, scaled, in_order, low_halves)
        if low_halves and not self.form.endswith("clamped"):
            return levels
        return levels.unsigned("max", self.low).unsigned("min", self.high)

    def _scaled(self, total: Value, parameters: Sequence[Value]) -> Value:
        if self.form == "int32":
            return total
        if self.form in _FITTED:
            for factor, addend in zip(parameters[::2], parameters[1::2], strict=True):
                total = fma(self.cpu, total.view(F32), factor.view(F32), self.b.load_again(addend, F32, total.lanes))
            return total.view(I32)
        if self.form in ("single", "double"):
            if self.cpu.family == "arm":
                return neon("sqadd.v4i32", total, self._by_arm_instructions(total, *parameters[:3]), self.zero_point)
            return self._fixed_point(total, *parameters).at_most(2**16) + self.zero_point
        real, factors = total.to(F32), [parameter.view(F32) for parameter in parameters]
        if self.form == "float32":
            return real * factors[0] + factors[1]
        if self.form == "float32, clamped":
            return (real * factors[0] + factors[1]).at_least(self.low).at_most(self.high)
        if self.form == "float":
            return rounded(real * factors[0], self.zero_point)
        if self.form == "line":
            return rounded(real * factors[0] + factors[1], self.zero_point)
        if self.form == "line by fma":
            return rounded(fma(self.cpu, real, factors[0], factors[1]), self.zero_point)
        if self.form == "quotient":
            return rounded_away(real / factors[0], self.zero_point)
        if self.form.startswith("double"):
            real = fma(self.cpu, real, factors[0], ROUNDER) - ROUNDER
        if self.form.endswith("in int16"):
            return fma(self.cpu, real, factors[-1], self.rounder).view(I32)
        return fma(self.cpu, real, factors[-1], ROUNDER).view(I32) + (self.zero_point - ROUNDER_BITS)

    def _fixed_point(self, total: Value, multiplier: Value, left: Value, right: Value, half: Value) -> Value:
        product = (total << left).to(I64) * multiplier.to(I64)
        if self.form == "single":
            high = (product >> 31).to(I32)
        else:
            high = ((product + 2**30) >> 31).to(I32)
            high = (half > 0).where(high + (high >> 31), high)
        # Adding half before the shift could overflow; its bit says the same.
        return (high >> right) + (high & half).at_most(1)

    def _by_arm_instructions(self, total: Value, multiplier: Value, left: Value, right: Value) -> Value:
        """The instructions that define ACL's rules. A negative shift goes right."""
        total, shift = total << left, right.like(0) - right
        if self.form == "single":
            return neon("srshl.v4i32", total, neon("sqdmulh.v4i32", total, total, multiplier), shift)
        high = neon("sqrdmulh.v4i32", total, total, multiplier)
        return neon("srshl.v4i32", total, high + ((high & shift) >> 31), shift)
