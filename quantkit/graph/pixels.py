"""The record of the inputs that take the camera's bytes."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import onnx_ir as ir

from quantkit.data.pixels import Pixels

_PIXELS_KEY = "quantkit.pixels.v1"


def record_pixels(model: ir.Model, inputs: Mapping[str, Pixels]) -> None:
    model.metadata_props[_PIXELS_KEY] = json.dumps({name: asdict(pixels) for name, pixels in inputs.items()})


def recorded_pixels(metadata: Mapping[str, str]) -> dict[str, Pixels]:
    """By the name of the input. Such an input must have just the quantizer `Pixels.affine`, and no channel factors."""
    record = json.loads(metadata.get(_PIXELS_KEY, "{}"))
    return {name: Pixels(tuple(own["mean"]), tuple(own["std"]), own["bgr"]) for name, own in record.items()}
