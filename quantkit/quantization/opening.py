"""Opens the quantizer's samples, and finds out from the first how the model is to be judged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import onnx_ir as ir

from quantkit.calibration.large_inputs import is_large
from quantkit.calibration.table import CalibrationTable
from quantkit.data.dataset import Batch, Dataset, Feed, open_dataset
from quantkit.errors import OptionError
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.tasks.base import Task
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.graph.edit import name_of
from quantkit.graph.fixing import Shapes, set_input_shapes
from quantkit.graph.load import input_specs, is_quantized
from quantkit.graph.normalize import normalize
from quantkit.graph.session import Session
from quantkit.options.evaluation import EvaluationOptions
from quantkit.options.quantization import QuantizationOptions
from quantkit.parallel.mapping import peek
from quantkit.quantization.effort import EFFORTS
from quantkit.quantization.sources.source import Source
from quantkit.quantization.workload import stated_shape
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Opened:
    """The model in normal form, its inputs' shapes, and all batches. With a budget, those allow several passes."""

    normalized: ir.Model
    shapes: Shapes
    batches: Iterable[Batch] = ()
    first: Batch | None = None
    scorer: Scorer | None = None

    @property
    def is_large(self) -> bool:
        """Whether samples are so large that they are taken one at a time."""
        return self.first is not None and is_large(self.first.feed)


def shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    """By input."""
    return {name: array.shape for name, array in feed.items()}


def open_samples(
    source: Source,
    table: CalibrationTable | None,
    target: Target,
    options: QuantizationOptions,
    judging: EvaluationOptions,
    metric: MetricFunction | None,
) -> Opened:
    """Labels are read only where they are asked for. Without samples, shapes are those of the model or the table."""
    model, data, reading = source.model, source.data, source.reading
    if data is None:
        stated = {name_of(value): stated_shape(value, table) or _one_sample(value) for value in model.graph.inputs}
        return Opened(_normalized(model, None), {name: shape for name, shape in stated.items() if shape is not None})
    specs, most = input_specs(model), EFFORTS[options.effort].most_read
    wants_labels = options.max_drop is not None or reading.labels is not None
    # The number of classes is known only after a run, and an iterator cannot be opened again.
    head = list(islice(data, 1)) if wants_labels and isinstance(data, Iterator) else data
    data = data if head is data else chain(head, data)
    dataset = open_dataset(head, specs, reading)
    (first,), batches = peek(dataset, 1)
    shapes = shapes_of(first.feed)
    # With its sizes known, a model loses its arithmetic on shapes, which the file would not have either.
    if target.fixes_shapes and table is None and _would_fix(model, dataset, shapes):
        set_input_shapes(model := model.clone(), shapes)
    normalized = _normalized(model, first.feed)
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
    return Opened(normalized, shapes, batches, first, scorer)


def _one_sample(value: ir.Value) -> tuple[int, ...] | None:
    """The shape of an input of which only the batch is free."""
    sizes = [size for size in list(value.shape or ())[1:] if isinstance(size, int)]
    return (1, *sizes) if value.shape and len(sizes) == len(value.shape) - 1 else None


def _normalized(model: ir.Model, feed: Feed | None) -> ir.Model:
    return model if is_quantized(model) else normalize(model, feed)


def _would_fix(model: ir.Model, dataset: Dataset, shapes: Shapes) -> bool:
    """Whether a size within a sample is free, and all samples have the same. An iterator's cannot be read to see."""
    is_free = any(x.shape is None or not all(isinstance(n, int) for n in list(x.shape)[1:]) for x in model.graph.inputs)
    return is_free and dataset.count is not None and all(shapes_of(batch.feed) == shapes for batch in dataset)
