"""Per-layer errors: measured, laid at the right layer's door, and ranked."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from quantkit.analysis.bench import Bench
from quantkit.analysis.hidden_factors import confirmed, suspected_factors
from quantkit.analysis.matching import find_checkpoints
from quantkit.analysis.models import numeric_outputs
from quantkit.analysis.outline import LayerOutline, exclude_options, outline_layers
from quantkit.analysis.results import EXACT_DB, LayerError
from quantkit.analysis.tally import Tally
from quantkit.data.dataset import Batch
from quantkit.data.progress import Progress
from quantkit.evaluation.runtimes import Runtime


def layer_errors(
    normalized: ir.Model, quantized: ir.Model, runtime: Runtime, batches: Sequence[Batch], progress: Progress | None
) -> tuple[LayerError, ...]:
    """The layers that have weights or add error, worst first."""
    checkpoints = find_checkpoints(normalized, quantized)
    if not checkpoints:
        return ()
    bench = Bench(normalized, quantized, runtime, checkpoints, batches, progress)
    if not bench.checkpoints:
        return ()
    outlines = outline_layers(normalized, quantized, [point.result for point in bench.checkpoints])
    readers: dict[str, list[str]] = {name: [] for name in outlines}
    for name, outline in outlines.items():
        for source in outline.sources:
            readers[source].append(name)

    tallies, outputs = bench.measure({}), numeric_outputs(normalized)
    if suspects := suspected_factors(tallies, readers, outputs):
        trial = bench.measure(suspects)
        if passing := confirmed(suspects, tallies, trial, readers):
            tallies = trial if passing == suspects.keys() else bench.measure({name: suspects[name] for name in passing})
    return _worst_first(tallies, bench.effects(tallies, outputs), outlines, readers)


def _worst_first(
    tallies: Mapping[str, Tally],
    effects: Mapping[str, float],
    outlines: Mapping[str, LayerOutline],
    readers: Mapping[str, Collection[str]],
) -> tuple[LayerError, ...]:
    layers: list[LayerError] = []
    for name, tally in tallies.items():
        outline, views = outlines[name], tuple(view.result() for view in tally.views)
        # The error of a reader whose bias was made for another scale of this tensor is the doing of that scale.
        misled = [reader for reader in readers[name] if outlines[reader].expects_other_input_scale]
        own_sqnr_db = min(tallies[layer].own_sqnr_db for layer in (name, *misled))
        if outline.weights is None and own_sqnr_db > EXACT_DB:
            continue
        layers.append(
            LayerError(
                name=outline.name,
                ops=outline.ops,
                tensor=name,
                depth=len(layers),
                own_sqnr_db=own_sqnr_db,
                output_sqnr_db=min((effects[layer] for layer in (name, *misled) if layer in effects), default=None),
                accumulated_sqnr_db=tally.accumulated.sqnr_db,
                clipped_percent=max((view.clipped_percent for view in views), default=0.0),
                range_used_percent=min((view.range_used_percent for view in views), default=None),
                in_float=outline.in_float,
                readers=outline.readers,
                exclude=outline.exclude,
                option=exclude_options(outline.exclude),
                quantized_tensors=views,
                weights=outline.weights,
            )
        )
    return tuple(sorted(layers, key=lambda layer: layer.own_sqnr_db))
