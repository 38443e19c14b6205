"""Quantization, from a float model and samples or a table to a QDQ model."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.calibration.calibrate import build_table
from quantkit.calibration.mapping import peek
from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import open_dataset
from quantkit.data.progress import Progress
from quantkit.errors import ModelError, OptionError
from quantkit.files import PathLike, check_output
from quantkit.graph.edit import name_of
from quantkit.graph.load import ModelSource, input_specs, is_quantized, load, source_files
from quantkit.graph.normalize import normalize
from quantkit.graph.save import save, to_proto
from quantkit.options.calibration import CalibrationOptions
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve
from quantkit.options.quantization import QuantizationOptions
from quantkit.quantization.exclusion import excluded_nodes
from quantkit.quantization.groups import split_groups
from quantkit.quantization.placement import place
from quantkit.quantization.samples import Reservoir, Samples
from quantkit.quantization.score import Referee
from quantkit.quantization.summary import FloatNode, Summary
from quantkit.quantization.targets import TARGETS
from quantkit.quantization import sensitivity, sequential, export, plan as P, unfitted


@dataclass(frozen=True)
class Quantized:
    """A quantized model and its summary."""

    summary: Summary
    _model: ir.Model = field(repr=False)
    _inputs: list[Any] = field(repr=False)

    @property
    def model(self) -> onnx.ModelProto:
        """The model as `save` writes it."""
        return to_proto(self._model)

    def save(self, path: PathLike) -> None:
        """Write the model atomically, and never over a file that it was made from."""
        check_output(path, self._inputs)
        save(self._model, path, [source for source in self._inputs if isinstance(source, str | os.PathLike)])


def quantize(model: ModelSource, data: Any = None, output: PathLike | None = None, *, calibration: CalibrationTable | PathLike | None = None, progress: Progress | None = None, **options: Any) -> Quantized:
    reading, ranging, chosen = resolve(options, DataOptions, CalibrationOptions, QuantizationOptions)
    loaded = load(model)
    if is_quantized(loaded):
        raise ModelError("The model is already quantized. Quantize the float model that it was made from.")
    inputs = [*source_files(loaded), data, calibration, options.get("recipe"), reading.labels]
    if output is not None:
        check_output(output, inputs)
    if data is None and calibration is None:
        raise OptionError("Give samples with --data, or a table with --calibration.")
    first, batches = peek(open_dataset(data, input_specs(loaded), reading), 1) if data is not None else ([], [])
    normal = normalize(loaded, first[0].feed if first else None)
    excluded, target = excluded_nodes(loaded, normal, chosen), TARGETS[chosen.target]
    if not target.runs_groups:
        split_groups(normal, excluded)
    placement = place(normal.graph, target, excluded)
    reservoir = Reservoir(128)
    if calibration is None:
        table = build_table("", normal, reservoir.watch(batches), ranging, map(name_of, placement.tensors), progress)
    else:
        table = calibration if isinstance(calibration, CalibrationTable) else CalibrationTable.load(calibration)
        table.check(loaded)
        list(reservoir.watch(batches))
    samples = Samples.split(reservoir.batches) if first else None
    fits = samples and samples.held and chosen.effort != "fast"
    with ThreadPoolExecutor(2) as pool, threadpool_limits(1):
        feeds = [b.feed for b in samples.all] if samples else []
        watched = {*placement.tensors, *(layer.output for layer in placement.layers), *map(placement.before_clamp, placement.tensors)}
        gains = sensitivity.measure_gains(normal, feeds[:8], watched, pool) if fits else {}
        plan = P.make_plan(placement, table, gains, chosen)
        qdq = export.QdqModel(normal, plan, {v: len(table.tensors[v.name].shape) for v in placement.tensors})
        if fits:
            sequential.fit_in_order(qdq, plan, feeds, sequential.take_excerpts(normal, placement.layers, feeds, pool), len(samples.held), pool)
        else:
            for layer in placement.layers:
                qdq.set_weights(layer, unfitted.round_unfitted(layer, plan, table))
        done = qdq.finished()
        score = Referee(normal, samples.held or samples.all, pool).score(done) if samples else None
    floats = tuple(FloatNode(name_of(n), n.op_type, why, n.op_type in ("Conv", "Gemm")) for n, why in placement.float_reasons.items())
    result = Quantized(Summary(chosen.target, to_proto(loaded).ByteSize(), to_proto(done).ByteSize(), None, score and score.sqnr_db, None, score.samples if score else 0, False, floats), done, inputs)
    if output is not None:
        result.save(output)
    return result
