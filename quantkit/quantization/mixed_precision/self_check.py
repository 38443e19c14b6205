"""The default's check of its own result: a model that is graded broken is mended, or not handed over."""

from dataclasses import replace

from quantkit.errors import BudgetError
from quantkit.evaluation.results import Evaluation
from quantkit.evaluation.scorer import Scorer
from quantkit.quantization import tuning
from quantkit.quantization.mixed_precision.search import Judge, Search
from quantkit.quantization.quantizer import Candidate, Quantizer

_SUSPECT_DROP = 25
_REASON = "needed to keep the model from breaking"


def unbroken_default(quantizer: Quantizer) -> Candidate:
    """The default plan's model or, if that is broken, one with more precision."""
    first, checker = quantizer.build(quantizer.default_plan()), quantizer.checker
    if quantizer.chooses_widths and checker and first.check and _is_poor(first.check.graded, checker.scorer):
        first = quantizer.build(quantizer.default_plan(tuning.MOST_WIDE))
    if first.check is None or not _is_suspect(first.check.graded):
        return first
    search = Search(quantizer, _graded("close"), _REASON)
    mended = search.among_the_worst()
    if mended is None and first.check.graded.grade != "broken":
        return first
    mended = mended or Search(quantizer, _graded("close", "different"), _REASON).among_all()
    if mended is None:
        raise BudgetError(
            f"The quantized model is broken, and no choice of {search.precision.name} mends it. "
            f"{_damage(first.check.graded)} Check that the samples are typical and preprocessed as in training, and "
            "--task. To accept it all the same, state what is enough with --min-sqnr or --max-drop."
        )
    cost = search.precision.change(first.plan, mended.plan)
    return replace(
        mended, notes=(f"The first result was {first.check.graded.grade}. {_damage(first.check.graded)} {cost}",)
    )


def _is_poor(evaluation: Evaluation, scorer: Scorer) -> bool:
    """Worth more 16-bit tensors. On few samples the SQNR is steadier than the grade, unless it is of probabilities."""
    telling = {part.name for part in scorer.parts if not part.is_probability}
    figures = [part.sqnr_db for part in evaluation.parts if part.name in telling]
    return min(figures) < tuning.DB_FOR_MOST_WIDE if figures else evaluation.grade != "close"


def _is_suspect(evaluation: Evaluation) -> bool:
    """Broken, or as bad as that on samples too few to prove it."""
    return evaluation.grade == "broken" or (
        evaluation.grade == "different" and (evaluation.metric.drop or 0) > _SUSPECT_DROP
    )


def _graded(*grades: str) -> Judge:
    return lambda candidate: candidate if candidate.check and candidate.check.graded.grade in grades else None


def _damage(evaluation: Evaluation) -> str:
    worst = evaluation.worst_part
    figures = [evaluation.metric.text] * (evaluation.metric.drop is not None)
    return " ".join([*figures, *([f"Output {worst.name!r} had {worst.sqnr_db:.1f} dB."] if worst else [])])
