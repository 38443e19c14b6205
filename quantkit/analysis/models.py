"""Loads the models of a comparison, and refuses those that cannot be compared."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantkit.errors import ModelError, OptionError, suggestion
from quantkit.graph.cutting import recorded_cut
from quantkit.graph.edit import all_graphs, name_of
from quantkit.graph.fixing import set_input_shapes
from quantkit.graph.load import ModelSource, input_specs, is_quantized, load, source_files
from quantkit.graph.pixels import recorded_pixels
from quantkit.graph.record import recorded_target
from quantkit.graph.save import fits_one_file, to_proto
from quantkit.graph.tflite.ends import with_ends_of
from quantkit.graph.tflite.read import is_tflite, kept_ends, tflite_file, to_model
from quantkit.targets.registry import TARGETS
from quantkit.targets.target import Target

_WAY_OUT = "Compare it with the float model that it was made from."


@dataclass(frozen=True)
class NamedModel:
    """A loaded model, with its path or a stand-in for one."""

    name: str
    model: ir.Model

    @classmethod
    def of(
        cls, source: ModelSource, fallback: str, outputs: Sequence[str] = (), shapes: Sequence[str] = ()
    ) -> "NamedModel":
        """`fallback` names a model that is not a file."""
        return cls(
            os.fspath(source) if isinstance(source, str | os.PathLike) else fallback, load(source, outputs, shapes)
        )

    @property
    def target(self) -> Target:
        """What the file was made for. One from another tool gets the defaults."""
        return TARGETS.get(recorded_target(self.model) or "", Target())

    @property
    def size_bytes(self) -> int:
        """Its size on disk, external data included, or what that would be."""
        if files := source_files(self.model):
            return sum(path.stat().st_size for path in set(files))
        if fits_one_file(self.model):
            return int(to_proto(self.model).ByteSize())
        tensors = (value.const_value for graph in all_graphs(self.model.graph) for value in graph.initializers.values())
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def reference_for(float_model: ModelSource, candidates: list[NamedModel]) -> NamedModel:
    """The float model, which ends where the quantized ones were cut. A .tflite one takes their sizes too."""
    cut = next(filter(None, (recorded_cut(candidate.model) for candidate in candidates)), [])
    inputs = next((candidate.model.graph.inputs for candidate in candidates if kept_ends(candidate.model)), [])
    is_file = isinstance(float_model, str | os.PathLike) and is_tflite(Path(float_model))
    shapes = [f"{x.name}={x.shape}" for x in inputs if is_file]
    try:
        return NamedModel.of(float_model, "float model", cut, shapes)
    except OptionError as error:
        if not cut:
            raise
        raise ModelError(f"A quantized model ends at {cut}, which the float model lacks. {_WAY_OUT}") from error


def aligned(reference: NamedModel, candidates: list[NamedModel]) -> tuple[NamedModel, list[NamedModel]]:
    """A .tflite file takes the float model's names, types and layouts. That takes the sizes of a file for a device."""
    models = []
    for candidate in candidates:
        if file := tflite_file(candidate.model):
            file, sources = with_ends_of(file, reference.model), candidate.model.graph.meta
            set_input_shapes(reference.model, {name: end.shape for name, end in file.inputs.items()})
            candidate = NamedModel(candidate.name, to_model(file))
            candidate.model.graph.meta.update({**sources, **candidate.model.graph.meta})
        elif candidate.target.fixes_shapes:
            inputs = candidate.model.graph.inputs
            fixed = {name_of(x): x.shape.numpy() for x in inputs if x.shape and x.shape.is_static()}
            set_input_shapes(reference.model, fixed)
        models.append(candidate)
    return reference, models


def numeric_outputs(model: ir.Model) -> list[str]:
    """The outputs that have an error to measure. Text, sequences and maps have none."""
    names = [
        name_of(value)
        for value in model.graph.outputs
        if value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING)
    ]
    if not names:
        raise ModelError("The float model has no output that is a tensor of numbers, so there is nothing to compare.")
    return list(dict.fromkeys(names))


def check_comparable(reference: NamedModel, candidate: NamedModel) -> None:
    """Both models must take the same inputs, and the second must give every output of the first."""
    if is_quantized(reference.model):
        raise ModelError(f"{reference.name} is quantized. Give the float model first, then the quantized ones.")
    recorded = recorded_pixels(candidate.model.metadata_props).values()
    if not tflite_file(candidate.model) and not all(pixels.is_plain for pixels in recorded):
        raise ModelError(f"{candidate.name} takes the camera's bytes. Compare the .tflite file that it became.")
    wanted, found = (
        sorted(f"{spec.name!r} ({spec.dtype})" for spec in input_specs(side.model)) for side in (reference, candidate)
    )
    if wanted != found:
        raise ModelError(f"{candidate.name} takes {', '.join(found)}, not {', '.join(wanted)}. {_WAY_OUT}")
    outputs = [name_of(value) for value in candidate.model.graph.outputs]
    for name in numeric_outputs(reference.model):
        if name not in outputs:
            raise ModelError(f"{candidate.name} has no output {name!r}.{suggestion(name, outputs)} {_WAY_OUT}")
