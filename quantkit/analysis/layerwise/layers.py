"""Per-layer errors: measured, laid at the right layer's door, and ranked."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from quantkit.analysis.layerwise.matching import find_checkpoints
from quantkit.analysis.layerwise.outline import LayerOutline, exclude_options, outline_layers
from quantkit.analysis.layerwise.runner import LayerwiseRunner
from quantkit.analysis.layerwise.statistics import LayerStatistics
from quantkit.analysis.layerwise.unrecorded_equalization import confirmed, suspected_factors
from quantkit.analysis.models import numeric_outputs
from quantkit.analysis.results import EXACT_DB, LayerError
from quantkit.data.dataset import Batch
from quantkit.data.progress import Progress
from quantkit.evaluation.parts import Part
from quantkit.evaluation.runtimes import Runtime


def layer_errors(
    normalized: ir.Model,
    quantized: ir.Model,
    runtime: Runtime,
    parts: Sequence[Part],
    batches: Sequence[Batch],
    progress: Progress | None,
) -> tuple[LayerError, ...]:
    """The layers that have weights or add error, worst first."""
    checkpoints = find_checkpoints(normalized, quantized)
    if not checkpoints:
        return ()
    runner = LayerwiseRunner(normalized, quantized, runtime, checkpoints, batches, progress)
    if not runner.checkpoints:
        return ()
    outlines = outline_layers(normalized, quantized, [point.result for point in runner.checkpoints])
    readers: dict[str, list[str]] = {name: [] for name in outlines}
    for name, outline in outlines.items():
        for source in outline.sources:
            readers[source].append(name)

    statistics, outputs = runner.measure({}), numeric_outputs(normalized)
    if suspects := suspected_factors(statistics, readers, outputs):
        trial = runner.measure(suspects)
        if passing := confirmed(suspects, statistics, trial, readers):
            statistics = (
                trial if passing == suspects.keys() else runner.measure({name: suspects[name] for name in passing})
            )
    return _worst_first(statistics, runner.output_errors(statistics, parts), outlines, readers)


def _worst_first(
    statistics: Mapping[str, LayerStatistics],
    output_errors: Mapping[str, float],
    outlines: Mapping[str, LayerOutline],
    readers: Mapping[str, Collection[str]],
) -> tuple[LayerError, ...]:
    layers: list[LayerError] = []
    for name, stats in statistics.items():
        outline, ranges = outlines[name], tuple(usage.result() for usage in stats.ranges)
        # The error of a reader whose bias was made for another scale of this tensor is the doing of that scale.
        misled = [reader for reader in readers[name] if outlines[reader].expects_other_input_scale]
        own_sqnr_db = min(statistics[layer].own_sqnr_db for layer in (name, *misled))
        if outline.weights is None and own_sqnr_db > EXACT_DB:
            continue
        layers.append(
            LayerError(
                name=outline.name,
                ops=outline.ops,
                tensor=name,
                depth=len(layers),
                own_sqnr_db=own_sqnr_db,
                output_sqnr_db=min(
                    (output_errors[layer] for layer in (name, *misled) if layer in output_errors), default=None
                ),
                accumulated_sqnr_db=stats.accumulated.sqnr_db,
                clipped_percent=max((usage.clipped_percent for usage in ranges), default=0.0),
                range_used_percent=min((usage.range_used_percent for usage in ranges), default=None),
                in_float=outline.in_float,
                readers=outline.readers,
                exclude=outline.exclude,
                option=exclude_options(outline.exclude),
                quantized_tensors=ranges,
                weights=outline.weights,
            )
        )
    return tuple(sorted(layers, key=lambda layer: layer.own_sqnr_db))
