"""Step 3: chooses the samples to measure sensitivity on, and measures it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from quantkit.calibration.large_inputs import cropped, is_large
from quantkit.evaluation.parts import Part, output_parts
from quantkit.graph.session import Session
from quantkit.plan.upgrades import RUN_TIME_SCALES, Kind
from quantkit.quantization.calibration import Calibration
from quantkit.quantization.job import Job
from quantkit.quantization.sensitivity.measure import Sensitivities, measure_sensitivities, stand_in_feeds
from quantkit.quantization.sensitivity.run_time import RunTimeRanges


@dataclass(frozen=True)
class Sensitivity:
    """Of each tensor's channels, and the share of a tensor's noise that each kind of run-time scale leaves."""

    channels: Sensitivities = field(default_factory=dict)
    run_time_shares: Mapping[tuple[str, Kind], float] = field(default_factory=dict)


def measure(calibration: Calibration, parts: Sequence[Part] | None, job: Job) -> Sensitivity:
    """Empty where there is nothing to choose by it, or nothing to measure it on."""
    placed, table, samples, effort = calibration.placed, calibration.table, calibration.samples, job.effort
    model, placement = placed.model, placed.plain
    if table is None or not effort.probes or not (placement.tensors or job.options.has_budget):
        return Sensitivity()
    # Where few samples are borderline, only those show what matters, so a small model is probed on more.
    affordable = effort.probed_values // max(sum(calibration.workload.values.values()), 1)
    probes = min(max(affordable, effort.probes), 8 * effort.probes)
    batches = {id(batch): batch for batch in (*samples.peaks[: probes // 4], *samples.used)}
    feeds = [batch.feed for batch in batches.values()][:probes] or stand_in_feeds(model, table, probes)
    if not feeds:
        return Sensitivity()
    feeds = list(cropped(model, feeds)) if is_large(feeds[0]) else feeds
    parts = output_parts(model, Session(model).run(feeds[0])) if parts is None else parts
    tensors = {*placement.tensors, *map(placement.before_clamp, placement.tensors)}
    tensors.update(layer.output for layer in placement.layers)
    scaled = (layer for layer in placement.layers if any(placed.target.cost(k, layer.node) for k in RUN_TIME_SCALES))
    ranges = RunTimeRanges(scaled, table)
    job.progress("Measuring sensitivity", 0, None)
    return Sensitivity(measure_sensitivities(model, parts, feeds, tensors, job.pool, ranges.see), ranges.shares())
