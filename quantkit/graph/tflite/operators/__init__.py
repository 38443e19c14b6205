"""Each operator that the reader knows, as float ONNX nodes."""

from quantkit.graph.tflite.operators import elementwise, layers, movement, reductions, selection
from quantkit.graph.tflite.reading import Rule

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | movement.RULES | reductions.RULES | selection.RULES
