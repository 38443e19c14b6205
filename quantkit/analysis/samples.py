"""Opens the data of a comparison: with labels for a classifier, and with a few batches set aside for a closer look."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import onnx_ir as ir

from quantkit.analysis.accuracy import class_count
from quantkit.data.dataset import Batch, Dataset, open_dataset
from quantkit.data.inputs import batch_size
from quantkit.errors import OptionError
from quantkit.graph.edit import Dims, dims, name_of
from quantkit.graph.load import input_specs
from quantkit.graph.session import Session
from quantkit.options.data import DataOptions
from quantkit.parallel.mapping import peek


@dataclass(frozen=True)
class Samples:
    """`few` also appear among `batches`. `scores` names the output with a score for each of `classes`, if any."""

    batches: Iterable[Batch]
    few: list[Batch]
    scores: str | None
    classes: int
    label_note: str


def open_samples(model: ir.Model, outputs: Sequence[str], data: Any, options: DataOptions, few: int) -> Samples:
    """Set aside about `few` samples. The data may allow only one pass."""
    specs = input_specs(model)
    shapes = {name_of(value): dims(value) for value in model.graph.outputs if value.name in outputs}
    if any(shape is None or (len(shape) == 2 and isinstance(shape[1], str)) for shape in shapes.values()):
        head = list(islice(data, 1)) if isinstance(data, Iterator) else data
        data = chain(head, data) if isinstance(data, Iterator) else data
        results = Session(model).run(next(iter(open_dataset(head, specs, options))).feed)
        shapes = {name: results[name].shape for name in outputs}
    scores, classes = _class_scores(model, shapes, batch_size(specs))
    if scores is None and options.labels is not None:
        raise OptionError("--labels needs a classifier, and no output holds one row of scores a sample. Leave it out.")
    dataset = open_dataset(data, specs, options, classes)
    chosen, batches = _set_aside(dataset, -(-few // batch_size(specs)))
    return Samples(batches, chosen, scores, classes or 0, dataset.label_note)


def _class_scores(
    model: ir.Model, shapes: Mapping[str, Dims | None], batch: int
) -> tuple[str, int] | tuple[None, None]:
    """The first output that can be a classifier's, and its number of classes."""
    # The rows that a detector has selected are not samples, however many there happen to be.
    selects = any(node.op_type in ("NonMaxSuppression", "NonZero") for node in model.graph)
    for name, shape in shapes.items():
        has_batch = shape and (shape[0] == batch or isinstance(shape[0], str)) and not selects
        if shape and has_batch and (classes := class_count(shape, len(shapes) == 1)):
            return name, classes
    return None, None


def _set_aside(dataset: Dataset, wanted: int) -> tuple[list[Batch], Iterable[Batch]]:
    if dataset.count is None:
        return peek(dataset, wanted)
    # Folders are often sorted by class, so the first few samples would all be alike.
    return [batch for index in range(wanted) for batch in islice(dataset.shard(index, wanted), 1)], dataset
