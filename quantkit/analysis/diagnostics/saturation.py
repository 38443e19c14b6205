"""Tells the error that ONNX Runtime's saturating kernels add on this CPU from the error that is in the file."""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.analysis.report.verdict import db_text
from quantkit.data.dataset import Batch
from quantkit.errors import ModelError
from quantkit.evaluation.scorer import Scorer
from quantkit.graph.session import EXACT_KERNELS, Session

_WORTH_TELLING_DB = 1


def saturation_warnings(scorer: Scorer, reference: ir.Model, model: ir.Model, batches: Sequence[Batch]) -> list[str]:
    """A warning if the model is clearly better in kernels that cannot saturate."""
    exact_float = Session(reference, arena=False)
    sessions = [Session(model, whole=True, arena=False), _without_saturation(model)]
    scores = [scorer.new_score() for _ in sessions]
    for batch in batches:
        expected = exact_float.run(batch.feed)
        for score, session in zip(scores, sessions, strict=True):
            score.add(batch, expected, session.run(batch.feed))
    usual, exact = (min((output.sqnr_db for output in score.result().outputs), default=0) for score in scores)
    if exact <= usual + _WORTH_TELLING_DB:
        return []
    return [
        "ONNX Runtime's int8 kernels saturate on this CPU with this file's 8-bit weights: a few samples give "
        f"{db_text(usual)}, and {db_text(exact)} without saturation. To see what an Arm device computes, add "
        "--runtime engine. For a file that is right on every CPU, quantize with --target portable."
    ]


def _without_saturation(model: ir.Model) -> Session:
    try:
        return Session(model, config=EXACT_KERNELS, whole=True, arena=False)
    except ModelError:
        # ONNX Runtime fails to convert an int8 constant that two nodes share. As written, QDQ layers multiply in float.
        return Session(model, optimize=False, arena=False)
