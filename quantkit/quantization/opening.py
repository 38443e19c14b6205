"""Opens the quantizer's samples, and finds out from the first how the model is to be judged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import onnx_ir as ir

from quantkit.data.dataset import Batch, open_dataset
from quantkit.errors import OptionError
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.graph.load import input_specs
from quantkit.graph.normalize import normalize
from quantkit.graph.session import Session
from quantkit.options.data import DataOptions
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.parallel.mapping import peek
from quantkit.quantization.effort import EFFORTS


@dataclass(frozen=True)
class Opened:
    """The model in normal form, its scorer, and all batches. With a budget, those allow several passes."""

    normalized: ir.Model
    scorer: Scorer
    batches: Iterable[Batch]
    first: Batch


def open_samples(
    model: ir.Model,
    data: Any,
    reading: DataOptions,
    options: QuantizationOptions,
    judging: EvaluationOptions,
    metric: MetricFunction | None,
) -> Opened:
    """Labels are read only where they are asked for."""
    specs, most = input_specs(model), EFFORTS[options.effort].most_read
    wants_labels = options.max_drop is not None or reading.labels is not None
    # The number of classes is known only after a run, and an iterator cannot be opened again.
    head = list(islice(data, 1)) if wants_labels and isinstance(data, Iterator) else data
    data = data if head is data else chain(head, data)
    dataset = open_dataset(head, specs, reading)
    (first,), batches = peek(dataset, 1)
    normalized = normalize(model, first.feed)
    example = Session(normalized, optimize=False, arena=False).run(first.feed)
    scorer = Scorer.of(normalized, example, judging.task, metric, labelled=reading.labels is not None)
    if reading.labels is not None and scorer.classes is None:
        raise OptionError("--labels needs a classifier, and no output counts as a row of class scores. Leave it out.")
    if options.max_drop is not None and scorer.task == Task():
        raise OptionError("--max-drop needs a task metric, and none fits the outputs. Give --task, or use --min-sqnr.")
    if options.min_sqnr is not None and not scorer.parts:
        raise OptionError("The outputs are class numbers, which have no SQNR. Use --max-drop instead of --min-sqnr.")
    # An iterator's samples cannot be spread over without reading them all, and a budget holds for all.
    too_many = most and (dataset.count or 0) > most and reading.samples is None and not options.has_budget
    if wants_labels or too_many:
        reading = replace(reading, samples=most) if too_many else reading
        batches = dataset = open_dataset(data, specs, reading, scorer.classes if wants_labels else None)
    batches = list(batches) if options.has_budget and dataset.count is None else batches
    return Opened(normalized, scorer, batches, first)
