"""A file that has been checked."""

from dataclasses import dataclass, replace

from quantkit.evaluation.runtimes import Runtime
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


def unless_overfitted(fitted: Rounded, calibration: Calibration, checker: Checker | None) -> Rounded:
    """On few samples, a fit is kept only if it beats rounding without any on those for validation."""
    samples = calibration.samples
    if not (checker and calibration.layer_targets and len(samples.used) < checker.job.effort.trusted_samples):
        return fitted

    def noise(rounded: Rounded) -> float:
        return Check(checker.evaluate(Runtime(exact=True).open(rounded.model).run, samples.validation)).noise

    return min(fitted, round_weights(fitted.plan, replace(calibration, layer_targets={}), checker.job), key=noise)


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
