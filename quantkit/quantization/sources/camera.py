"""Finds the inputs that can take the camera's bytes as they are."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed, InputSpec, open_dataset
from quantkit.data.pixels import Pixels
from quantkit.data.preprocessing import settle
from quantkit.errors import DataError, OptionError
from quantkit.graph.camera import casts_bytes, with_camera_inputs
from quantkit.graph.edit import name_of
from quantkit.graph.fixing import set_input_shapes
from quantkit.graph.load import input_specs
from quantkit.options.data import DataOptions

_SAMPLES = 16
_FEWEST_VALUES = 16
# Arrays show bytes only where the file's scale then still gives their values: as 0..1, or as 0..255.
_PLAIN = Pixels(std=(255.0,)), Pixels()


def taking_bytes(model: ir.Model, data: Any, reading: DataOptions, floats_too: bool) -> tuple[ir.Model, Any]:
    """The model and its data. Inputs that the model itself casts from uint8 count always, and others if asked."""
    inputs = {name_of(value): Pixels() for value in model.graph.inputs if casts_bytes(value)}
    if data is None or not (inputs or floats_too):
        return model, data
    head = list(islice(data, _SAMPLES)) if isinstance(data, Iterator) else data
    specs, data = input_specs(model), data if head is data else chain(head, data)
    feeds = [batch.feed for batch in open_dataset(head, specs, replace(reading, samples=_SAMPLES))]
    for spec in specs:
        stated, sized = _stated(spec, reading)
        if floats_too and spec.dtype == np.float32 and (pixels := _shown(spec.name, feeds, stated)):
            inputs[spec.name] = pixels
        if spec.name in inputs and sized:
            set_input_shapes(model, {spec.name: feeds[0][spec.name].shape})
    return with_camera_inputs(model, inputs, feeds[0]) if inputs else model, data


def _stated(spec: InputSpec, reading: DataOptions) -> tuple[list[Pixels], bool]:
    """What the options make of images for this input, if it takes any, and whether they all get one size."""
    with suppress(DataError, OptionError):
        steps = settle(spec, reading)
        return [Pixels(steps.mean, steps.std, steps.color == "bgr")], steps.size is not None
    return [], False


def _shown(name: str, feeds: list[Feed], stated: list[Pixels]) -> Pixels | None:
    """The first way from bytes that gives all these samples. Masks and counts have too few values to be images."""
    images = [feed[name] for feed in feeds]
    if images[0].ndim not in (3, 4) or not (stated or any(len(np.unique(x)) >= _FEWEST_VALUES for x in images)):
        return None
    return next((pixels for pixels in (*stated, *_PLAIN) if all(map(pixels.holds, images))), None)
