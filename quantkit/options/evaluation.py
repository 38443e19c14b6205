"""How a quantized model is judged against the float one."""

from dataclasses import dataclass
from typing import Literal

from quantkit.options.declare import option

TaskName = Literal["classification", "segmentation", "detection", "keypoints", "text", "embedding", "image", "values"]


@dataclass(frozen=True)
class EvaluationOptions:
    """What `quantize` and `compare` both need to know about the outputs."""

    task: TaskName | None = option(
        None, "What the outputs are, which decides the metric. Read from the graph unless given."
    )
