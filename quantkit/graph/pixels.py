"""The record of the inputs that take the camera's bytes."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import onnx_ir as ir

from quantkit.data.pixels import Pixels
from quantkit.graph.activations import variables
from quantkit.graph.edit import is_op
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.numerics.affine import Affine

_PIXELS_KEY = "quantkit.pixels.v1"


def record_pixels(model: ir.Model, inputs: Mapping[str, Pixels]) -> None:
    model.metadata_props[_PIXELS_KEY] = json.dumps({name: asdict(pixels) for name, pixels in inputs.items()})


def recorded_pixels(metadata: Mapping[str, str]) -> dict[str, Pixels]:
    """By the name of the input."""
    record = json.loads(metadata.get(_PIXELS_KEY, "{}"))
    return {name: Pixels(tuple(own["mean"]), tuple(own["std"]), own["bgr"]) for name, own in record.items()}


def pixel_tensors(model: ir.Model) -> dict[ir.Value, Affine]:
    """The tensors that hold the bytes themselves. Under this quantizer, and with no factors, they have no noise."""
    pixels = recorded_pixels(model.metadata_props)
    found = {value: pixels[value.name].affine for value in model.graph.inputs if value.name in pixels}
    for node in model.graph:
        affines = {found.get(value) for value in variables(node)}
        if is_op(node, "Concat", *REARRANGING_OPS) and len(affines) == 1 and (affine := affines.pop()):
            found |= dict.fromkeys(node.outputs, affine)
    return found
