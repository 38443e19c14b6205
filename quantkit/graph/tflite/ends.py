"""Gives a .tflite file the inputs and outputs of the float model that it was made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import name_of
from quantkit.graph.fixing import fits, with_fixed_shapes
from quantkit.graph.pixels import recorded_pixels
from quantkit.graph.tflite.layouts import recorded_layouts
from quantkit.graph.tflite.read import End, TfliteFile

_WAY_OUT = "Compare it with the float model that it was made from."


def with_ends_of(file: TfliteFile, reference: ir.Model) -> TfliteFile:
    """Ends go by name or else by order. Unless the file says, those of another shape have their channels last."""
    inputs = _matched(file, file.inputs, reference.graph.inputs)
    for name in recorded_pixels(reference.metadata_props):  # This model takes the camera's bytes too.
        inputs[name] = replace(inputs[name], pixels=None)
    fixed = with_fixed_shapes(reference, {name: end.shape for name, end in inputs.items()})
    return replace(file, inputs=inputs, outputs=_matched(file, file.outputs, fixed.graph.outputs))


def _matched(file: TfliteFile, ends: Mapping[str, End], values: Sequence[ir.Value]) -> dict[str, End]:
    by_name = {name_of(value): value for value in values}
    named = {end.tensor.name: end for end in ends.values()} | dict(ends)
    if not by_name.keys() <= named.keys():
        if len(ends) != len(by_name):
            raise ModelError(f"{file.name} has {list(ends)} where the float model has {list(by_name)}. {_WAY_OUT}")
        # TensorFlow's converter shuffles outputs, but numbers them in the signature.
        in_order = (ends.get(f"output_{place}", end) for place, end in enumerate(ends.values()))
        named = dict(zip(by_name, in_order, strict=True))
    turned = {key for key, layout in recorded_layouts(file.network.metadata).items() if layout.moved}
    return {
        name: _shaped_as(named[name], value, file.name, named[name].key in turned) for name, value in by_name.items()
    }


def _shaped_as(end: End, value: ir.Value, file_name: str, turned: bool) -> End:
    end, declared = replace(end, real=value.dtype == ir.DataType.FLOAT), value.shape
    moved = (*end.shape[:1], *end.shape[-1:], *end.shape[1:-1])
    # Free sizes may let an image fit either way, and files have theirs channels last.
    either = declared and len(declared) == 4 and declared.is_dynamic(1) and declared.is_dynamic(3)
    if len(moved) > 2 and fits(declared, moved) and (turned or either or not fits(declared, end.shape)):
        return replace(end, shape=moved, moved=True)
    if fits(declared, end.shape):
        return end
    sizes = declared.numpy() if declared and declared.is_static() and not value.is_graph_input() else None
    if sizes is None or math.prod(sizes) != math.prod(end.shape):
        found = f"{value.name!r} is {list(end.shape)} in {file_name}"
        raise ModelError(f"{found}, but {declared} in the float model. {_WAY_OUT}")
    return replace(end, shape=sizes)
