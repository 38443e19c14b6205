"""The two ways to more precision, as the search sees them. A target has one of them."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar, Protocol, TypeVar

from quantkit.graph.layers import Layer
from quantkit.plan.plan import Plan
from quantkit.quantization.mixed_precision.fallback import fallbacks
from quantkit.quantization.mixed_precision.greedy import Promotion
from quantkit.quantization.mixed_precision.wide_tensors import Group, Widths
from quantkit.quantization.quantizer import Quantizer

T = TypeVar("T", bound=Hashable)


class Precision(Protocol[T]):
    """`count` things can get more precision, and at most `most` of them at once."""

    name: ClassVar[str]
    # The share that may be spent unasked on a model that is close. One that is merely not broken may take any.
    share_for_close: ClassVar[float]
    count: int
    most: int

    def ranked(self) -> Iterator[Promotion[T]]:
        """Ever larger choices, the most harmful first."""

    def share(self, chosen: tuple[T, ...]) -> float:
        """What a choice costs, from 0 to 1."""

    def plan(self, chosen: tuple[T, ...], reason: str) -> Plan:
        """The plan for a choice. `reason` is what the summary may say of it."""

    def change(self, before: Plan, after: Plan) -> str:
        """A sentence on what the second plan spends beyond the first."""


class FloatLayers:
    """Layers stay in float."""

    name: ClassVar[str] = "float layers"
    share_for_close: ClassVar[float] = 0.25

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer, self._first = quantizer, quantizer.plan({})
        self.count = len(self._first.placement.layers)
        # With no layer left in integers the result would be the float model, which is no answer.
        self.most = max(self.count - 1, 0)

    def ranked(self) -> Iterator[Promotion[Layer]]:
        return fallbacks(self._quantizer.place, self._first, lambda _: 1, math.inf)

    def share(self, chosen: tuple[Layer, ...]) -> float:
        return sum(self._quantizer.work[layer] for layer in chosen)

    def plan(self, chosen: tuple[Layer, ...], reason: str) -> Plan:
        return self._quantizer.plan({layer.name: reason for layer in chosen})

    def change(self, before: Plan, after: Plan) -> str:
        more = self.share(tuple(before.placement.layers)) - self.share(tuple(after.placement.layers))
        return f"More layers were left in float, with {100 * more:.1f}% of the multiply-adds."


class WideTensors:
    """Tensors get 16 bits, unless the options name one type for all."""

    name: ClassVar[str] = "16-bit tensors"
    share_for_close: ClassVar[float] = math.inf

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer, self._widths = quantizer, Widths(quantizer.plan({}))
        self.count = self.most = len(self._widths.groups) if quantizer.chooses_widths else 0

    def ranked(self) -> Iterator[Promotion[Group]]:
        return self._widths.ranked()

    def share(self, chosen: tuple[Group, ...]) -> float:
        return self._widths.share(chosen)

    def plan(self, chosen: tuple[Group, ...], reason: str) -> Plan:
        return self._quantizer.widened_plan(chosen)

    def change(self, before: Plan, after: Plan) -> str:
        return "More tensors were given 16 bits."


def precision_of(quantizer: Quantizer) -> Precision[Any]:
    """The way that the quantizer's target has."""
    return WideTensors(quantizer) if quantizer.target.wide_activations else FloatLayers(quantizer)
