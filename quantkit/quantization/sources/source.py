"""Opens the model that is to be quantized."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.load import ModelSource, is_quantized, load
from quantkit.graph.tflite.read import detach, tflite_file
from quantkit.options.data import DataOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Source:
    """A model with its samples. It is float, or else a QDQ model that is ready for the target's writer."""

    model: ir.Model
    data: Any
    reading: DataOptions


def open_source(
    model: ModelSource, data: Any, reading: DataOptions, options: QuantizationOptions, target: Target
) -> Source:
    loaded = load(model, options.outputs)
    if is_quantized(loaded):
        raise ModelError("The model is already quantized. Quantize the float model that it was made from.")
    if tflite_file(loaded):
        detach(loaded)
    return Source(loaded, data, reading)
