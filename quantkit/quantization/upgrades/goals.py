"""What a search is for: the user's budget, or else a file that is not broken."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from quantkit.data.dataset import Batch
from quantkit.errors import BudgetError
from quantkit.evaluation.results import Evaluation, Metric
from quantkit.quantization import tuning
from quantkit.quantization.checks.candidate import Candidate
from quantkit.quantization.checks.checker import Check, Checker
from quantkit.quantization.effort import Effort
from quantkit.quantization.upgrades.search import Try

# Metrics that count hits. With fewer misses than this to spend, luck decides whether a model meets a budget.
_COUNTING_KINDS, _FEWEST_MISSES = ("classification", "detection"), 2


def worth(noise: float, cost: float, effort: Effort) -> float:
    """The SQNR in dB less what is paid for it. Noise well below the harmless level is worth little more."""
    paid = tuning.PRICE_DB * effort.price * min(cost, tuning.COST_OF_FLOAT)
    return -10 * math.log10(noise + tuning.HARMLESS_NOISE * effort.harmless) - paid


@dataclass(frozen=True)
class Unbroken:
    """A broken file is given upgrades until it is close, and a doubtful one until the doubt is gone."""

    effort: Effort
    was_broken: bool = False

    def judge(self, candidate: Candidate) -> tuple[Candidate, float]:
        """The candidate, and about how many dB it lacks."""
        if (check := candidate.check) is None or check.grade == "close":
            return candidate, -tuning.LEAST_MISSING_DB * self.was_broken
        # `--effort fast` tests too few samples for a low bound alone to be worth more files.
        is_excused = not self.effort.fits and check.sqnr_db is not None
        if not self.was_broken and not _is_broken(replace(check, may_be_broken=False) if is_excused else check):
            return candidate, 0
        return candidate, max(tuning.CLOSE_DB - max(check.graded.sqnr_db or 0, 0), tuning.LEAST_MISSING_DB)

    def why(self, failure: Try) -> str:
        return f"The file is {failure.candidate.check and failure.candidate.check.grade}"

    def best(self, tries: list[Try]) -> Candidate:
        first = tries[0].candidate
        assert first.check is not None
        best = self.most_worth(tries).candidate
        if (is_mended := best.check is not None and not _is_broken(best.check)) or first.check.grade != "broken":
            damage = first.check.doubt if first.check.may_be_broken else _damage(first.check.graded)
            note = f"The first result was {first.check.grade}. {damage} More upgrades mended it."
            return replace(best, notes=(note,)) if is_mended else first
        raise BudgetError(
            f"The quantized model is broken, and no upgrade that the target has mends it. "
            f"{_damage(first.check.graded)} Check that the samples are typical and preprocessed as in training, "
            "and --task. To accept it all the same, state what is enough with --min-sqnr or --max-drop."
        )

    def most_worth(self, tries: list[Try]) -> Try:
        """By the noise that was measured, among those that are not broken."""
        checked = [(each, check) for each in tries if (check := each.candidate.check)]
        return max(checked, key=lambda c: (not _is_broken(c[1]), worth(c[1].noise, c[0].cost, self.effort)))[0]


def _is_broken(check: Check) -> bool:
    """Or as bad as that, on samples too few to prove it."""
    drops_far = check.grade == "different" and (check.graded.metric.drop or 0) > tuning.SUSPECT_DROP
    return check.grade == "broken" or check.may_be_broken or drops_far


def _damage(evaluation: Evaluation) -> str:
    worst = evaluation.worst_part
    figures = [evaluation.metric.text] * (evaluation.metric.drop is not None)
    return " ".join([*figures, *([f"Output {worst.name!r} had {worst.sqnr_db:.1f} dB."] if worst else [])])


@dataclass(frozen=True)
class Budget:
    """The cheapest file that meets --min-sqnr and --max-drop on all `batches`, which must allow several passes."""

    checker: Checker
    batches: Iterable[Batch]
    min_sqnr: float | None
    max_drop: float | None

    def judge(self, candidate: Candidate) -> tuple[Candidate, float]:
        """The candidate as graded on all batches, and about how many dB it lacks."""
        assert candidate.check is not None
        check = replace(candidate.check, graded=self.checker.evaluate(candidate.written, self.batches))
        missing = [] if self.min_sqnr is None else [self.min_sqnr - _sqnr(check)]
        doubt = self._doubt(check.graded.metric)
        if self.max_drop is not None:
            drop = _drop(check.graded.metric)
            if doubt and drop > self.max_drop:
                raise BudgetError(
                    f"The drop is {drop:.3g} points, but {doubt} Give more samples, or a larger --max-drop."
                )
            # A drop grows about as the error does.
            missing.append(20 * math.log10((drop + 0.01) / (self.max_drop + 0.01)))
        notes = (f"The budget is met, but {doubt}",) if doubt else ()
        return replace(candidate, check=check, notes=notes), max(missing)

    def why(self, failure: Try) -> str:
        return f"The budget is missed by about {failure.missing_db:.1f} dB"

    def best(self, tries: list[Try]) -> Candidate:
        if passing := [each for each in tries if each.missing_db <= 0]:
            return min(passing, key=lambda each: each.cost).candidate
        check, reached = min(tries, key=lambda each: each.missing_db).candidate.check, []
        if check and self.min_sqnr is not None:
            reached.append(f"{_sqnr(check):.1f} dB against --min-sqnr {self.min_sqnr:g}")
        if check and self.max_drop is not None:
            reached.append(f"a drop of {_drop(check.graded.metric):.3g} points against --max-drop {self.max_drop:g}")
        raise BudgetError(
            f"No choice of upgrades that was tried meets the budget. The best had {' and '.join(reached)}. "
            "Loosen the budget, or keep the float model."
        )

    def _doubt(self, metric: Metric) -> str:
        """Why the samples cannot resolve the budget, if they cannot."""
        if self.max_drop is None or metric.kind not in _COUNTING_KINDS or not metric.units:
            return ""
        if self.max_drop * metric.units >= 100 * _FEWEST_MISSES:
            return ""
        unit = "samples" if metric.kind == "classification" else "boxes"
        finest = 100 * _FEWEST_MISSES / metric.units
        needs = f"it needs {math.ceil(100 * _FEWEST_MISSES / self.max_drop):,}" if self.max_drop else "no number can"
        return f"{metric.units:,} {unit} resolve only {finest:.2g} points, not --max-drop {self.max_drop:g}: {needs}."


def _sqnr(check: Check) -> float:
    """The samples that shaped a model flatter it, so the bound for new ones counts too."""
    return min((each for each in (check.graded.sqnr_db, check.sqnr_db) if each is not None), default=-math.inf)


def _drop(metric: Metric) -> float:
    if metric.drop is None:
        raise BudgetError(f"--max-drop cannot be measured. {metric.text} Give samples that show more.")
    return max(round(metric.drop, 9), 0)
