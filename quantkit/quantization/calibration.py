"""Step 2: one pass over the samples, for the ranges, the samples to keep, and what the float layers make of those."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantkit.calibration.calibrate import build_table
from quantkit.calibration.layer_targets import LayerTargets, TargetSampler
from quantkit.calibration.masks import bound_masks
from quantkit.calibration.migration import migrated
from quantkit.calibration.recorder import Recorder
from quantkit.calibration.samples import Samples
from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Dataset
from quantkit.graph.edit import name_of
from quantkit.graph.pixels import pixel_tensors
from quantkit.numerics.affine import Array
from quantkit.options.calibration import CalibrationOptions
from quantkit.quantization.job import Job
from quantkit.quantization.opening import Opened
from quantkit.quantization.placement.fragile import unseen_layers
from quantkit.quantization.placement.placed import Placed
from quantkit.quantization.workload import Workload


@dataclass(frozen=True)
class Calibration:
    """All that the samples, or a table, say of a model. Without samples to fit on, there are no `layer_targets`."""

    placed: Placed
    table: CalibrationTable | None
    workload: Workload
    samples: Samples
    # By tensor, as [2, channels]: how far the test samples went below and above zero, and how far the others did.
    extents: Mapping[str, tuple[Array, Array]]
    layer_targets: LayerTargets


def calibrate(
    placed: Placed, opened: Opened, table: CalibrationTable | None, options: CalibrationOptions, job: Job
) -> Calibration:
    """A given table's ranges are kept."""
    effort, target = job.effort, placed.target
    # Large samples get their layer targets later, a few layers at a time.
    sampler = TargetSampler(placed.plain.layers if effort.fits and not opened.is_large else (), effort.rows)
    recorder = Recorder(effort.samples, opened.scorer.parts if opened.scorer else (), sampler)
    if opened.first:
        trims = table is None and (effort.trims_outliers or options.method)
        options = options if trims else replace(options, method="minmax", percentile=None)
        tensors = map(name_of, (*placed.plain.tensors, *(layer.input for layer in placed.plain.layers)))
        total = opened.batches.count if isinstance(opened.batches, Dataset) else None
        stream, report = recorder.stream(opened.batches), lambda stage, done, _: job.progress(stage, done, total)
        measured = build_table("", placed.model, stream, options, tensors, report, witness=recorder)
        # A table has the model's input as it was before it was made to take the camera's bytes.
        pixels = {v.name: measured.tensors[v.name] for v in pixel_tensors(placed.model) if v.name in measured.tensors}
        table = replace(table, tensors={**table.tensors, **pixels}) if table else measured
    if table is not None:
        placed, table = _prepared(placed, migrated(table, placed.model.graph))
    workload = Workload.of(placed.model, opened.first.feed if opened.first else None, table)
    # Between stages most tensors are held as levels. Of large samples, the few in float decide.
    largest = workload.peak * (4 if opened.is_large or not target.activations else 1) // 2
    samples = replace(recorder.samples.within_memory(largest, effort.samples), peaks=recorder.peaks)
    layer_targets = {}
    if effort.fits and samples.validation:
        sampler = sampler if sampler.layers == placed.plain.layers else TargetSampler(placed.plain.layers, effort.rows)
        sampler.expect(samples.used)
        layer_targets = sampler.finish(placed.model, workload.shapes, job.pool)
    return Calibration(placed, table, workload, samples, recorder.extents, layer_targets)


def _prepared(placed: Placed, table: CalibrationTable) -> tuple[Placed, CalibrationTable]:
    """After the target's last rewrites, whose new tensors take their ranges from those that they are parts of."""
    excluded = unseen_layers(placed.model.graph, table) | dict(placed.excluded)
    if placed.target.all_integer:
        table, masking = bound_masks(placed.model, table)
        excluded = masking | excluded
    parts = placed.target.prepare(placed.model, excluded).items()
    known = table.tensors
    added = {name: known[source].of_group(group, count) for name, (source, group, count) in parts if source in known}
    placed, table = replace(placed, excluded=excluded), replace(table, tensors={**known, **added})
    table.require(map(name_of, (*placed.plain.tensors, *(layer.input for layer in placed.plain.layers))))
    return placed, table
