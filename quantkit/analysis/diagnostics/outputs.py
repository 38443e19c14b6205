"""Warns of outputs whose figures need care."""

from quantkit.evaluation.results import Evaluation
from quantkit.evaluation.tasks.base import counted


def output_warnings(evaluation: Evaluation) -> list[str]:
    """A sentence for each output that is empty, changes its shape or holds infinities."""
    warnings = [
        f"Output {name!r} is empty or zero on every sample, so its figures prove nothing. Use samples that fill it."
        for name in evaluation.empty_outputs
    ]
    for output in evaluation.outputs:
        if output.shape_mismatches:
            warnings.append(
                f"Output {output.name!r} differs in shape from the float model's in "
                f"{counted(output.shape_mismatches, 'sample')}. Its SQNR is taken position by position, with zeros "
                "for what is missing, which overstates the error."
            )
        if output.infinities:
            warnings.append(
                f"Output {output.name!r} has {counted(output.infinities, 'infinite value')}, in one model or both. "
                "Its figures are those of the finite ones."
            )
    return warnings
