"""Float32 arithmetic as a graph of primitives, each rounded once, so that numpy and every CPU give the same bits.

Values have four axes and broadcast against each other. A reduction works along the last axis.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.numerics import rounding
from quantkit.numerics.affine import Array

# A sum runs in this many interleaved parts on every CPU, which are then added pairwise.
SUM_LANES = 16
REDUCTIONS = ("sum", "largest", "least")


@dataclass(eq=False, slots=True)
class Formula:
    """A primitive of its `operands`, or a leaf: an "input" by its number, a "constant" array or a "literal" float."""

    op: str
    operands: tuple["Formula", ...] = ()
    leaf: Any = None
    _parts: list["Formula"] | None = field(default=None, init=False, repr=False)

    @classmethod
    def input(cls, index: int) -> "Formula":
        return cls("input", leaf=index)

    @classmethod
    def constant(cls, values: Array | Sequence[float] | float) -> "Formula":
        """Unlike a literal, a constant is no part of a kernel's code, so layers that differ in it share a kernel."""
        array = np.asarray(values, np.float32)
        return cls("constant", leaf=array.reshape((1,) * (4 - array.ndim) + array.shape))

    def __add__(self, other: "Term") -> "Formula":
        return apply("add", self, other)

    def __sub__(self, other: "Term") -> "Formula":
        return apply("subtract", self, other)

    def __mul__(self, other: "Term") -> "Formula":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Term") -> "Formula":
        return apply("divide", self, other)

    @property
    def parts(self) -> list["Formula"]:
        """Every node once, each after its operands."""
        if self._parts is None:
            self._parts = list(self._operands_first({}))[:-1]
        return [*self._parts, self]

    def _operands_first(self, found: dict["Formula", None]) -> dict["Formula", None]:
        for operand in self.operands:
            if operand not in found:
                operand._operands_first(found)
        found[self] = None
        return found

    def with_inputs(self, replacements: Mapping[int, "Formula"] | Sequence["Formula"]) -> "Formula":
        """The formula with another one in the place of each input."""
        new: dict[Formula, Formula] = {}
        for node in self.parts:
            if node.op == "input":
                new[node] = replacements[node.leaf]
            else:
                new[node] = Formula(node.op, tuple(map(new.__getitem__, node.operands))) if node.operands else node
        return new[self]

    def evaluate(self, inputs: Sequence[Array]) -> Array:
        """In numpy."""
        values: dict[Formula, Array] = {}
        with np.errstate(all="ignore"):
            for node in self.parts:
                if node.operands:
                    values[node] = _PRIMITIVES[node.op](*(values[own] for own in node.operands))
                else:
                    values[node] = np.asarray(inputs[node.leaf] if node.op == "input" else node.leaf, np.float32)
        return values[self]


Term = Formula | float


def apply(op: str, *operands: Term) -> Formula:
    """One of the primitives below."""
    return Formula(op, tuple(x if isinstance(x, Formula) else Formula("literal", leaf=float(x)) for x in operands))


def _sum(x: Array) -> Array:
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % SUM_LANES)])
    parts = padded.reshape(*x.shape[:-1], -1, SUM_LANES).cumsum(-2)[..., -1, :]
    while parts.shape[-1] > 1:
        parts = np.add(*np.split(parts, 2, -1))
    return parts


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "fma": rounding.fma,
    "abs": np.abs,
    "sqrt": np.sqrt,
    # Both give the second operand if either is a NaN.
    "max": lambda a, b: np.where(a > b, a, b),
    "min": lambda a, b: np.where(a < b, a, b),
    "if negative": lambda x, then, otherwise: np.where(x < 0, then, otherwise),
    # Halves go to even. For operands below 2^21 in size.
    "round": lambda x: np.rint(x) + 0,
    # 2^(round(x) - 1), for x from -126, which gives 0, to 129, which gives infinity.
    "half power of two": lambda x: ((x + (rounding.ROUNDER + 126)).view(np.int32) << 23).view(np.float32),
    # The bits as an int32, which for a positive value is close to (log2(x) + 127) * 2^23.
    "bits": lambda x: x.view(np.int32).astype(np.float32),
    # The nearest whole number of steps, plus a zero point, within the ends of a type. A NaN gives the lowest level.
    "level": lambda steps, zero_point, low, high: np.fmin(np.fmax(np.rint(steps) + zero_point, low), high),
    "sum": _sum,
    # Both pass over NaNs, and never give -0.
    "largest": lambda x: np.fmax.reduce(x, -1, keepdims=True, initial=-np.inf) + 0,
    "least": lambda x: np.fmin.reduce(x, -1, keepdims=True, initial=np.inf) + 0,
}
