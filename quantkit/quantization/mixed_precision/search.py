"""Searches for the fewest layers to leave in float that make a model good enough."""

import math
from collections.abc import Callable, Iterator
from itertools import count, takewhile

from quantkit.graph.layers import Layer
from quantkit.quantization.mixed_precision.fallback import Fallback, fallbacks
from quantkit.quantization.quantizer import Candidate, Quantizer

# Every try is a whole quantization, so only this many of the chosen layers are tried back in integers.
_MOST_RETURNS = 8

Layers = tuple[Layer, ...]
# Returns the candidate, perhaps with notes, if it is good enough.
Judge = Callable[[Candidate], Candidate | None]


class _HarmOrder:
    """The layers, most harmful first, ranked only as far as they are asked for."""

    def __init__(self, growing: Iterator[Fallback]) -> None:
        self._growing, self._layers = growing, tuple[Layer, ...]()

    def first(self, wanted: int) -> Layers:
        while len(self._layers) < wanted:
            self._layers = next(self._growing).layers
        return self._layers[:wanted]


class Search:
    """Builds and judges each choice of float layers once. `reason` is what the summary says of those layers."""

    def __init__(self, quantizer: Quantizer, judge: Judge, reason: str) -> None:
        self._quantizer, self._judge, self._reason = quantizer, judge, reason
        self._first_plan = quantizer.plan({})
        self._order = _HarmOrder(fallbacks(quantizer.place, self._first_plan, lambda _: 1, math.inf))
        self._passed: dict[frozenset[Layer], bool] = {}
        self._best: Candidate | None = None

    def among_the_worst(self, work: float) -> Candidate | None:
        """The model with the fewest of the worst layers in float, if they have at most this share of the work."""
        shares, layers = self._quantizer.work, len(self._first_plan.placement.layers)
        affordable = takewhile(
            lambda n: n < layers and sum(map(shares.__getitem__, self._order.first(n))) <= work, count(1)
        )
        self._shortest_start(self._order.first, len(list(affordable)))
        return self._best

    def among_all(self) -> Candidate | None:
        """Grow the float layers in order of harm until the model passes, then return those that were not needed."""
        if not self._passes(()) and self._first_plan.placement.layers:
            # With no layer left in integers the result would be the float model, which is no answer.
            most = len(self._first_plan.placement.layers) - 1
            chosen = self._shortest_start(self._order.first, most) or self._sparing_another(self._order.first(most + 1))
            for layer in chosen[-2::-1][:_MOST_RETURNS]:
                chosen = fewer if self._passes(fewer := _without(chosen, layer)) else chosen
        return self._best

    def _passes(self, layers: Layers) -> bool:
        key, quantizer = frozenset(layers), self._quantizer
        if key not in self._passed:
            plan = quantizer.plan({layer.name: self._reason for layer in layers}) if layers else self._first_plan
            accepted = self._judge(quantizer.build(plan))
            self._passed[key], self._best = accepted is not None, accepted or self._best
        return self._passed[key]

    def _shortest_start(self, first: Callable[[int], Layers], most: int) -> Layers | None:
        """The fewest of the `first` layers that pass, by doubling and then bisection."""
        failing, tried = 0, 1
        while tried <= most and not self._passes(first(tried)):
            failing, tried = tried, min(2 * tried, most) if tried < most else most + 1
        while tried <= most and tried - failing > 1:
            middle = (failing + tried) // 2
            failing, tried = (failing, middle) if self._passes(first(middle)) else (middle, tried)
        return first(tried) if tried <= most else None

    def _sparing_another(self, ranked: Layers) -> Layers:
        """The order is an estimate, so the layer that it ranks as the most harmless may be the one that must go."""
        choices = (_without(ranked, spared) for spared in ranked[-2::-1][:_MOST_RETURNS])
        passing = next(filter(self._passes, choices), ())
        suspects = passing[-1:] + passing[:-1]
        return self._shortest_start(lambda wanted: suspects[:wanted], len(suspects)) or ()


def _without(layers: Layers, layer: Layer) -> Layers:
    return tuple(other for other in layers if other != layer)
