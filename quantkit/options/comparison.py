"""Where to run a quantized model, how closely to look at its layers, and what counts as a failure."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

Runtime = Literal["onnxruntime", "engine", "litert", "qnn"]


@dataclass(frozen=True)
class ComparisonOptions:
    """The runtime and the thresholds, which mean the same as the budgets of `quantize`."""

    runtime: Runtime | None = option(
        None,
        "What runs the model; qnn is Qualcomm's NPU or its simulator. "
        "Unless given: LiteRT for a .tflite file, the engine for acl, and else ONNX Runtime.",
    )
    layer_samples: int = option(16, "Samples for the per-layer errors; 0 skips them.", minimum=0)
    min_sqnr: float | None = option(None, "Fail if the SQNR of any part of an output is below this.", metavar="DB")
    max_drop: float | None = option(
        None, "Fail if the task metric, or with labels top-1, drops by more than this.", metavar="POINTS", minimum=0
    )
