"""Searches for the fewest layers to leave in float that meet an accuracy budget."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from quantkit.data.dataset import Batch
from quantkit.errors import BudgetError
from quantkit.graph.layers import Layer
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.mixed_precision.fallback import Fallback, fallbacks
from quantkit.quantization.quantizer import Candidate, Quantizer
from quantkit.quantization.score import score_models

# Every try is a whole quantization, so only this many of the chosen layers are tried back in integers.
_MOST_RETURNS = 8


Layers = tuple[Layer, ...]


class _Reached(NamedTuple):
    sqnr_db: float | None
    top1_drop: float | None

    def meets(self, options: QuantizationOptions) -> bool:
        keeps_top1 = options.max_drop is None or (self.top1_drop is not None and self.top1_drop <= options.max_drop)
        keeps_sqnr = options.min_sqnr is None or (self.sqnr_db is not None and self.sqnr_db >= options.min_sqnr)
        return keeps_top1 and keeps_sqnr


class _HarmOrder:
    """The layers, most harmful first, ranked only as far as they are asked for."""

    def __init__(self, growing: Iterator[Fallback]) -> None:
        self._growing, self._layers = growing, tuple[Layer, ...]()

    def first(self, count: int) -> Layers:
        while len(self._layers) < count:
            self._layers = next(self._growing).layers
        return self._layers[:count]


class _Trials:
    """Builds and scores each choice of float layers once. `best` is the last new one that met the budget."""

    def __init__(self, quantizer: Quantizer, batches: Iterable[Batch]) -> None:
        self._builder, self._batches = quantizer, batches
        self.first_plan = quantizer.plan({})
        self.reached: dict[frozenset[Layer], _Reached] = {}
        self.best: Candidate | None = None

    def passes(self, layers: Layers) -> bool:
        quantizer, key = self._builder, frozenset(layers)
        if key not in self.reached:
            in_float = {layer.name: "needed to meet the accuracy asked for" for layer in layers}
            candidate = quantizer.build(quantizer.plan(in_float) if layers else self.first_plan)
            (score,) = score_models(quantizer.model, [candidate.model], self._batches, quantizer.pool)
            # Fitted samples flatter a model, so the held-out ones must reach the SQNR too.
            sqnrs = [each.sqnr_db for each in (score, candidate.score) if each and each.sqnr_db is not None]
            self.reached[key] = _Reached(min(sqnrs, default=None), score.top1_drop)
            if self.reached[key].meets(quantizer.options):
                self.best = replace(candidate, score=score)
        return self.reached[key].meets(quantizer.options)

    def shortest_start(self, first: Callable[[int], Layers], most: int) -> Layers | None:
        """The fewest of the `first` layers that pass, by doubling and then bisection."""
        failing, count = 0, 1
        while count <= most and not self.passes(first(count)):
            failing, count = count, min(2 * count, most) if count < most else most + 1
        while count <= most and count - failing > 1:
            middle = (failing + count) // 2
            failing, count = (failing, middle) if self.passes(first(middle)) else (middle, count)
        return first(count) if count <= most else None


def meet_budget(quantizer: Quantizer, batches: Iterable[Batch]) -> Candidate:
    """Grow the float layers in order of harm until the budget is met, then return those that were not needed.

    `batches` must allow several passes. The candidate's score is on all of them.
    """
    trials = _Trials(quantizer, batches)
    if not trials.passes(()) and trials.first_plan.placement.layers:
        order = _HarmOrder(fallbacks(quantizer.place, trials.first_plan, lambda _: 1, math.inf))
        # With no layer left in integers the result would be the float model, which is no answer.
        most = len(trials.first_plan.placement.layers) - 1
        chosen = trials.shortest_start(order.first, most) or _sparing_another(trials, order.first(most + 1))
        for layer in chosen[-2::-1][:_MOST_RETURNS]:
            chosen = fewer if trials.passes(fewer := _without(chosen, layer)) else chosen
    if trials.best is None:
        raise BudgetError(_shortfall(trials.reached.values(), quantizer.options))
    return trials.best


def _sparing_another(trials: _Trials, ranked: Layers) -> Layers:
    """The order is an estimate, so the layer that it ranks as the most harmless may be the one that must go."""
    choices = (_without(ranked, spared) for spared in ranked[-2::-1][:_MOST_RETURNS])
    passing = next(filter(trials.passes, choices), ())
    suspects = passing[-1:] + passing[:-1]
    return trials.shortest_start(lambda count: suspects[:count], len(suspects)) or ()


def _without(layers: Layers, layer: Layer) -> Layers:
    return tuple(other for other in layers if other != layer)


def _shortfall(scores: Collection[_Reached], options: QuantizationOptions) -> str:
    reached = []
    if options.min_sqnr is not None:
        sqnr = max((score.sqnr_db for score in scores if score.sqnr_db is not None), default=None)
        reached.append(
            "no output to measure" if sqnr is None else f"{sqnr:.1f} dB against --min-sqnr {options.min_sqnr:g}"
        )
    if options.max_drop is not None:
        drop = min(score.top1_drop or 0.0 for score in scores)
        reached.append(f"a drop of {drop:.2f} points against --max-drop {options.max_drop:g}")
    return (
        f"No choice of float layers that was tried meets the budget. The best had {' and '.join(reached)}. "
        "Loosen the budget, or keep the float model."
    )
