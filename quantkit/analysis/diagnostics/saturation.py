"""Tells the error that ONNX Runtime's saturating kernels add on this CPU from the error that is in the file."""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.analysis.outputs import OutputsJob
from quantkit.analysis.report.verdict import db_text
from quantkit.data.dataset import Batch
from quantkit.evaluation.runtimes import Run
from quantkit.graph.session import EXACT_KERNELS, Session

_WORTH_TELLING_DB = 1


def saturation_warnings(job: OutputsJob, model: ir.Model, batches: Sequence[Batch]) -> list[str]:
    """A warning if the model is clearly better in kernels that cannot saturate."""
    if job.runtime.engine is not None:
        return []
    runs: list[Run] = [Session(model, config=config, whole=True).run for config in (None, EXACT_KERNELS)]
    results = job.against_reference(runs)(batches)
    usual, exact = (min(output.sqnr_db for output in totals.errors()) for totals in results)
    if exact <= usual + _WORTH_TELLING_DB:
        return []
    return [
        "ONNX Runtime's int8 kernels saturate on this CPU with this file's 8-bit weights: a few samples give "
        f"{db_text(usual)}, and {db_text(exact)} without saturation. To see what an Arm device computes, add "
        "--runtime engine. For a file that is right on every CPU, quantize with --target portable."
    ]
