"""Meets --min-sqnr and --max-drop with the fewest layers in float, or the fewest tensors at 16 bits."""

import math
from collections.abc import Iterable
from dataclasses import replace

from quantkit.data.dataset import Batch
from quantkit.errors import BudgetError
from quantkit.evaluation.results import Evaluation, Metric
from quantkit.quantization.mixed_precision.search import Search
from quantkit.quantization.quantizer import Candidate, Quantizer

# Metrics that count hits. With fewer misses than this to spend, luck decides whether a model meets a budget.
_COUNTING_KINDS, _FEWEST_MISSES = ("classification", "detection"), 2


def meet_budget(quantizer: Quantizer, batches: Iterable[Batch]) -> Candidate:
    """`batches` must allow several passes. The candidate's grade and metric are on all of them."""
    budget = _Budget(quantizer, batches)
    search = Search(quantizer, budget.judge, "needed to meet the accuracy asked for")
    if (best := search.among_all()) is None:
        raise BudgetError(budget.shortfall(search.precision.name))
    return best


class _Budget:
    def __init__(self, quantizer: Quantizer, batches: Iterable[Batch]) -> None:
        self._quantizer, self._batches = quantizer, batches
        self._min_sqnr, self._max_drop = quantizer.options.min_sqnr, quantizer.options.max_drop
        self._best_sqnr, self._least_drop = -math.inf, math.inf

    def judge(self, candidate: Candidate) -> Candidate | None:
        checker, check = self._quantizer.checker, candidate.check
        assert checker is not None and check is not None
        on_all = checker.evaluate(candidate.model, self._batches)
        # The samples that shaped a model flatter it, so the bound for new ones must reach the SQNR too.
        sqnr = min((each for each in (on_all.sqnr_db, check.sqnr_db) if each is not None), default=-math.inf)
        drop, doubt = self._drop(on_all), self._doubt(on_all.metric)
        keeps_metric = self._max_drop is None or drop <= self._max_drop
        if doubt and not keeps_metric:
            raise BudgetError(f"The drop is {drop:.3g} points, but {doubt} Give more samples, or a larger --max-drop.")
        self._best_sqnr, self._least_drop = max(self._best_sqnr, sqnr), min(self._least_drop, drop)
        if not keeps_metric or (self._min_sqnr is not None and sqnr < self._min_sqnr):
            return None
        notes = (f"The budget is met, but {doubt}",) if doubt else ()
        return replace(candidate, check=replace(check, graded=on_all), notes=notes)

    def shortfall(self, tried: str) -> str:
        reached = []
        if self._min_sqnr is not None:
            reached.append(f"{self._best_sqnr:.1f} dB against --min-sqnr {self._min_sqnr:g}")
        if self._max_drop is not None:
            reached.append(f"a drop of {self._least_drop:.3g} points against --max-drop {self._max_drop:g}")
        return (
            f"No choice of {tried} that was tried meets the budget. The best had {' and '.join(reached)}. "
            "Loosen the budget, or keep the float model."
        )

    def _drop(self, evaluation: Evaluation) -> float:
        if self._max_drop is not None and evaluation.metric.drop is None:
            raise BudgetError(f"--max-drop cannot be measured. {evaluation.metric.text} Give samples that show more.")
        return round(evaluation.metric.drop or 0.0, 9)

    def _doubt(self, metric: Metric) -> str:
        """Why the samples cannot resolve the budget, if they cannot."""
        if self._max_drop is None or metric.kind not in _COUNTING_KINDS:
            return ""
        if self._max_drop * metric.units >= 100 * _FEWEST_MISSES:
            return ""
        unit = "samples" if metric.kind == "classification" else "boxes"
        finest = 100 * _FEWEST_MISSES / metric.units
        needs = f"it needs {math.ceil(100 * _FEWEST_MISSES / self._max_drop):,}" if self._max_drop else "no number can"
        return f"{metric.units:,} {unit} resolve only {finest:.2g} points, not --max-drop {self._max_drop:g}: {needs}."
