"""Where to run a quantized model, how closely to look at its layers, and what counts as a failure."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

Runtime = Literal["onnxruntime", "engine", "litert", "qnn"]
# The Snapdragon 8 Elite.
CURRENT_SOC_MODEL = 69


@dataclass(frozen=True)
class ComparisonOptions:
    """The runtime and the thresholds, which mean the same as the budgets of `quantize`."""

    runtime: Runtime | None = option(
        None,
        "What runs the model; qnn is Qualcomm's NPU or its simulator. "
        "Unless given: LiteRT for a .tflite file, the engine for acl, and else ONNX Runtime.",
    )
    soc_model: int = option(
        CURRENT_SOC_MODEL,
        "The chip that the simulator of --runtime qnn acts as, by Qualcomm's number: "
        "69 is a Snapdragon 8 Elite, 57 an 8 Gen 3, 60 an X Elite, 93 a QCS6490.",
        minimum=1,
    )
    layer_samples: int = option(16, "Samples for the per-layer errors; 0 skips them.", minimum=0)
    min_sqnr: float | None = option(None, "Fail if the SQNR of any part of an output is below this.", metavar="DB")
    max_drop: float | None = option(
        None, "Fail if the task metric, or with labels top-1, drops by more than this.", metavar="POINTS", minimum=0
    )
