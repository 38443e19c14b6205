"""Where to run a quantized model, how closely to look at its layers, and what counts as a failure."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

Runtime = Literal["onnxruntime", "engine"]


@dataclass(frozen=True)
class ComparisonOptions:
    """The runtime and the thresholds, which mean the same as the budgets of `quantize`."""

    runtime: Runtime = option("onnxruntime", "What runs the quantized model. The float one runs in ONNX Runtime.")
    layer_samples: int = option(16, "Samples for the per-layer errors; 0 skips them.", minimum=0)
    min_sqnr: float | None = option(None, "Fail if any output's SQNR is below this.", metavar="DB")
    max_drop: float | None = option(
        None, "Fail if top-1 drops by more than this. Needs labels.", metavar="POINTS", minimum=0
    )
