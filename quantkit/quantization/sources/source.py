"""Opens the model that is to be quantized."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.imported.restate import as_int8_qdq, float_layers, rounded_again
from quantkit.graph.load import ModelSource, is_quantized, load
from quantkit.graph.record import ROUNDING_KEY, TARGET_KEY
from quantkit.graph.tflite.read import detach, tflite_file
from quantkit.options.data import DataOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.quantization.sources.camera import taking_bytes
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Source:
    """A model with its samples. It is float, or else a QDQ model that is ready for the target's writer."""

    model: ir.Model
    data: Any
    reading: DataOptions
    notes: tuple[str, ...] = ()


def open_source(
    model: ModelSource, data: Any, reading: DataOptions, options: QuantizationOptions, target: Target
) -> Source:
    loaded = load(model, options.outputs, options.shape)
    if is_quantized(loaded):
        return _kept(loaded, data, reading, target)
    if tflite_file(loaded):
        detach(loaded)
    if target.suffix == ".tflite":
        loaded, data = taking_bytes(loaded, data, reading, floats_too=options.io_type == "uint8")
    return Source(loaded, data, reading)


def _kept(model: ir.Model, data: Any, reading: DataOptions, target: Target) -> Source:
    """A model that is quantized already can only change its format."""
    if tflite_file(model) or target.suffix != ".tflite":
        way_out = "" if tflite_file(model) else ", or end the output in .tflite to keep its scales and weights"
        raise ModelError(f"The model is already quantized. Quantize the float model that it was made from{way_out}.")
    model = as_int8_qdq(model)
    notes = ["The model was quantized already, and keeps its scales and weights."]
    if count := len(rounded_again(model)):
        notes.append(f"LiteRT takes only symmetric int8 weights, so those of {count} of its layers were rounded again.")
    if count := len(float_layers(model)):
        notes.append(f"It has no scale for the result of {count} of its layers, which therefore end in float.")
    return Source(model, data, reading, tuple(notes))


def record_target(model: ir.Model, target: Target) -> Target:
    """Settle the target of a model that is quantized already, by whether all its layers are int8."""
    target = target.for_model(lambda _: Placement(formless=float_layers(model)))
    model.metadata_props.update({TARGET_KEY: target.name, ROUNDING_KEY: target.rounding})
    return target
