"""`--min-sqnr` and `--max-drop`, which make a comparison fail."""

from quantkit.analysis.report.verdict import db_text
from quantkit.errors import OptionError
from quantkit.evaluation.results import Evaluation
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.tasks.base import Task
from quantkit.options.comparison import ComparisonOptions


def check_thresholds(settings: ComparisonOptions, scorer: Scorer) -> None:
    """Refuse a threshold on a figure that this model does not have."""
    if settings.max_drop is not None and scorer.task == Task():
        raise OptionError(
            "--max-drop needs a task metric, and none is known for these outputs. Name one with --task, or use "
            "--min-sqnr."
        )
    if settings.min_sqnr is not None and not scorer.parts:
        raise OptionError("The outputs are class numbers or indices, which have no SQNR. Use --max-drop.")


def failures(settings: ComparisonOptions, evaluation: Evaluation) -> tuple[str, ...]:
    """A sentence for each threshold that was missed. One that could not be checked is not met."""
    missed = [
        f"Output {part.name!r} has an SQNR of {db_text(part.sqnr_db)}, below --min-sqnr {settings.min_sqnr:g}."
        for part in evaluation.parts
        if settings.min_sqnr is not None and part.sqnr_db < settings.min_sqnr
    ]
    metric, most = evaluation.metric, settings.max_drop
    if most is not None and metric.drop is None:
        missed.append(f"--max-drop {most:g} cannot be checked. {metric.text} Use samples with something to find.")
    elif most is not None and metric.drop is not None and round(metric.drop, 9) > most:
        missed.append(f"The drop in {metric.name} is {metric.drop:.2f} points, more than --max-drop {most:g}.")
    return tuple(missed)
