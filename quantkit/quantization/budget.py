"""Searches for the fewest layers to leave in float that meet an accuracy budget."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from quantkit.data.dataset import Batch
from quantkit.errors import BudgetError
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.builder import Builder, Candidate
from quantkit.quantization.layers import Layer
from quantkit.quantization.relief import Relief, reliefs
from quantkit.quantization.score import Score, score_models

# Every try is a whole quantization, so only this many of the chosen layers are tried back in integers.
_MOST_RETURNS = 8


class _HarmOrder:
    """The layers, most harmful first, ranked only as far as they are asked for."""

    def __init__(self, growing: Iterator[Relief]) -> None:
        self._growing, self._layers = growing, tuple[Layer, ...]()

    def first(self, count: int) -> tuple[Layer, ...]:
        while len(self._layers) < count:
            self._layers = next(self._growing).layers
        return self._layers[:count]


def meet_budget(builder: Builder, batches: Iterable[Batch]) -> Candidate:
    """Grow the float layers in order of harm until the budget is met, then return those that were not needed.

    `batches` must allow several passes. The candidate's score is on all of them.
    """
    first_plan = builder.plan({})
    tried: dict[tuple[Layer, ...], tuple[bool, Score]] = {}
    best: Candidate | None = None

    def passes(layers: tuple[Layer, ...]) -> bool:
        nonlocal best
        if layers not in tried:
            in_float = {layer.name: "needed to meet the accuracy asked for" for layer in layers}
            candidate = builder.build(builder.plan(in_float) if layers else first_plan)
            (score,) = score_models(builder.model, [candidate.model], batches, builder.pool)
            # Fitted samples flatter a model, so the held-out ones must reach the SQNR too.
            held = candidate.score is None or _reaches_sqnr(candidate.score, builder.options)
            tried[layers] = held and _within(score, builder.options), score
            best = replace(candidate, score=score) if tried[layers][0] else best
        return tried[layers][0]

    chosen: tuple[Layer, ...] = ()
    if not passes(chosen):
        order = _HarmOrder(reliefs(builder.model.graph, first_plan, builder.excluded, lambda _: 1, math.inf))
        # With no layer left in integers the result would be the float model, which is no answer.
        failing, count, most = 0, 1, len(first_plan.placement.layers) - 1
        while count <= most and not passes(order.first(count)):
            failing, count = count, min(2 * count, most) if count < most else most + 1
        if count > most:
            raise BudgetError(_shortfall([score for _, score in tried.values()], builder.options))
        while count - failing > 1:
            middle = (failing + count) // 2
            failing, count = (failing, middle) if passes(order.first(middle)) else (middle, count)
        chosen = order.first(count)
        for layer in chosen[-2::-1][:_MOST_RETURNS]:
            fewer = tuple(other for other in chosen if other != layer)
            chosen = fewer if passes(fewer) else chosen
    assert best is not None
    return best


def _reaches_sqnr(score: Score, options: QuantizationOptions) -> bool:
    return options.min_sqnr is None or (score.sqnr_db is not None and score.sqnr_db >= options.min_sqnr)


def _within(score: Score, options: QuantizationOptions) -> bool:
    keeps_top1 = options.max_drop is None or (score.top1_drop is not None and score.top1_drop <= options.max_drop)
    return keeps_top1 and _reaches_sqnr(score, options)


def _shortfall(scores: list[Score], options: QuantizationOptions) -> str:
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
        f"No model with a quantized layer meets the budget. The best had {' and '.join(reached)}. "
        "Loosen the budget, or keep the float model."
    )
