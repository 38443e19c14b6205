"""Gives a .tflite file the inputs and outputs of the float model that it was made from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import name_of
from quantkit.graph.fixing import fits, with_fixed_shapes
from quantkit.graph.tflite.read import End, TfliteFile


def with_ends_of(file: TfliteFile, reference: ir.Model) -> TfliteFile:
    """Ends go by name or else by order. Those of another shape are taken to have their channels last."""
    inputs = _matched(file, file.inputs, reference.graph.inputs)
    fixed = with_fixed_shapes(reference, {name: end.shape for name, end in inputs.items()})
    return replace(file, inputs=inputs, outputs=_matched(file, file.outputs, fixed.graph.outputs))


def _matched(file: TfliteFile, ends: Mapping[str, End], values: Sequence[ir.Value]) -> dict[str, End]:
    way_out = "Compare it with the float model that it was made from."
    by_name = {name_of(value): value for value in values}
    named = {end.tensor.name: end for end in ends.values()} | dict(ends)
    if not by_name.keys() <= named.keys():
        if len(ends) != len(by_name):
            raise ModelError(f"{file.name} has {list(ends)} where the float model has {list(by_name)}. {way_out}")
        # TensorFlow's converter shuffles outputs, but numbers them in the signature.
        named = {
            name: ends.get(f"output_{at}", end)
            for at, (name, end) in enumerate(zip(by_name, ends.values(), strict=True))
        }
    matched = {}
    for name, value in by_name.items():
        end, declared = replace(named[name], real=value.dtype == ir.DataType.FLOAT), value.shape
        moved = (*end.shape[:1], *end.shape[-1:], *end.shape[1:-1])
        if fits(declared, end.shape) and not _is_guess(declared, end.shape, moved):
            matched[name] = end
        elif len(end.shape) > 2 and fits(declared, moved):
            matched[name] = replace(end, shape=moved, moved=True)
        elif (
            declared
            and declared.is_static()
            and math.prod(declared.numpy()) == math.prod(end.shape)
            and value.producer()
        ):
            matched[name] = replace(end, shape=declared.numpy())
        else:
            raise ModelError(
                f"{name!r} is {list(end.shape)} in {file.name}, but {declared} in the float model. {way_out}"
            )
    return matched


def _is_guess(declared: ir.Shape | None, shape: Sequence[int], moved: Sequence[int]) -> bool:
    """Whether free sizes let an image fit either way. Files have theirs channels last."""
    return (
        len(shape) == 4
        and declared is not None
        and not isinstance(declared[1], int)
        and not isinstance(declared[3], int)
        and fits(declared, moved)
    )
