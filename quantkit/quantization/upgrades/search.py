"""Searches for the fewest float layers, or 16-bit tensors, that make a model good enough."""

from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile

from quantkit.quantization.mixed_precision.greedy import Promotion
from quantkit.quantization.mixed_precision.precision import precision_of
from quantkit.quantization.quantizer import Candidate, Quantizer

# Every try is a whole quantization, so only this many of the chosen are tried back at 8 bits.
_MOST_RETURNS = 8

# What gets more precision.
Choice = tuple[Hashable, ...]
# Returns the candidate, perhaps with notes, if it is good enough.
Judge = Callable[[Candidate], Candidate | None]


class _HarmOrder:
    """The most harmful first, ranked only as far as they are asked for."""

    def __init__(self, growing: Iterator[Promotion[Hashable]]) -> None:
        self._growing, self._ranked = growing, tuple[Hashable, ...]()

    def first(self, wanted: int) -> Choice:
        while len(self._ranked) < wanted:
            self._ranked = next(self._growing).chosen
        return self._ranked[:wanted]


class Search:
    """Builds and judges each choice once. `reason` is what the summary says of float layers."""

    def __init__(self, quantizer: Quantizer, judge: Judge, reason: str) -> None:
        self._quantizer, self._judge, self._reason = quantizer, judge, reason
        self.precision = precision_of(quantizer)
        self._order = _HarmOrder(self.precision.ranked())
        self._passed: dict[frozenset[Hashable], bool] = {}
        self._best: Candidate | None = None

    def among_the_worst(self) -> Candidate | None:
        """The model that promotes the fewest of the worst, if they cost no more than a close model is worth."""
        precision, first = self.precision, self._order.first
        counts = range(1, precision.most + 1)
        affordable = takewhile(lambda n: precision.share(first(n)) <= precision.share_for_close, counts)
        self._shortest_start(first, len(list(affordable)))
        return self._best

    def among_all(self) -> Candidate | None:
        """Grow the choice in order of harm until the model passes, then return what was not needed."""
        count, most = self.precision.count, self.precision.most
        if not self._passes(()) and count:
            chosen = self._shortest_start(self._order.first, most) or ()
            if not chosen and most < count:
                chosen = self._sparing_another(self._order.first(count))
            for each in chosen[-2::-1][:_MOST_RETURNS]:
                chosen = fewer if self._passes(fewer := _without(chosen, each)) else chosen
        return self._best

    def _passes(self, chosen: Choice) -> bool:
        if (key := frozenset(chosen)) not in self._passed:
            accepted = self._judge(self._quantizer.build(self.precision.plan(chosen, self._reason)))
            self._passed[key], self._best = accepted is not None, accepted or self._best
        return self._passed[key]

    def _shortest_start(self, first: Callable[[int], Choice], most: int) -> Choice | None:
        """The fewest of the `first` that pass, by doubling and then bisection."""
        failing, tried = 0, 1
        while tried <= most and not self._passes(first(tried)):
            failing, tried = tried, min(2 * tried, most) if tried < most else most + 1
        while tried <= most and tried - failing > 1:
            middle = (failing + tried) // 2
            failing, tried = (failing, middle) if self._passes(first(middle)) else (middle, tried)
        return first(tried) if tried <= most else None

    def _sparing_another(self, ranked: Choice) -> Choice:
        """The order is an estimate, so the layer that it ranks as the most harmless may be the one that must go."""
        choices = (_without(ranked, spared) for spared in ranked[-2::-1][:_MOST_RETURNS])
        passing = next(filter(self._passes, choices), ())
        suspects = passing[-1:] + passing[:-1]
        return self._shortest_start(lambda wanted: suspects[:wanted], len(suspects)) or ()


def _without(chosen: Choice, spared: Hashable) -> Choice:
    return tuple(other for other in chosen if other != spared)
