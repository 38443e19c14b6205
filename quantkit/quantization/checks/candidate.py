"""A file that has been checked."""

from dataclasses import dataclass, replace

from quantkit.evaluation.runtimes import Runtime
from quantkit.graph.fixing import Shapes
from quantkit.quantization import tuning
from quantkit.quantization.calibration import Calibration
from quantkit.quantization.checks.checker import Check, Checker, Written
from quantkit.quantization.checks.simulation import with_unseen_clipping
from quantkit.quantization.weights.sequential import Rounded, round_weights


@dataclass(frozen=True)
class Candidate:
    """A file, and how it fared on the samples if there are any. One that was only converted has no `rounded`."""

    written: Written
    check: Check | None
    rounded: Rounded | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_broken(self) -> bool:
        """Whether the samples prove that."""
        return self.check is not None and self.check.grade == "broken"

    @property
    def surprises(self) -> bool:
        """Whether the check has found far more noise than the plan estimates, or vastly less."""
        if self.check is None:
            return False
        estimate = self.rounded.plan.noise if self.rounded else 0
        ratio = (self.check.noise + tuning.HARMLESS_NOISE) / (estimate + tuning.HARMLESS_NOISE)
        return not tuning.SURPRISE**-4 < ratio < tuning.SURPRISE


def unless_overfitted(
    fitted: Rounded, calibration: Calibration, checker: Checker | None, shapes: Shapes
) -> tuple[Rounded, Written]:
    """The weights and their file. On few samples, a fit has to beat rounding without any on those for validation."""
    samples, placed, choices = calibration.samples, calibration.placed, [fitted]
    if checker and calibration.layer_targets and len(samples.used) < checker.job.effort.trusted_samples:
        choices.append(round_weights(fitted.plan, replace(calibration, layer_targets={}), checker.job))
    files = [(rounded, Written(rounded.model, placed.target, placed.model, shapes)) for rounded in choices]
    if checker and len(files) > 1:
        files.sort(key=lambda pair: Check(checker.evaluate(pair[1], samples.validation)).noise)
    return files[0]


def check_file(
    written: Written, checker: Checker | None, rounded: Rounded | None, calibration: Calibration | None
) -> Candidate:
    """More precision is no cure for a fault of the writer, so a poor file is also held to its own QDQ model."""
    if checker is None:
        return Candidate(written, None, rounded)
    clipping = with_unseen_clipping(rounded.plan, calibration.extents) if rounded and calibration else None
    candidate = Candidate(written, check := checker.check(written, clipping), rounded)
    is_converted = written.file.contents is not None or written.file.model is not written.model
    if is_converted and (candidate.surprises or candidate.is_broken):
        as_planned = Runtime(exact=True).open(written.model).run
        checker.hold_to(as_planned, check.graded, checker.batches, written.runtime.title)
    return candidate
