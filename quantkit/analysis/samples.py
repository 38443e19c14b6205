"""Opens the data of a comparison: with labels for a classifier, and with a few batches set aside for a closer look."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import onnx_ir as ir

from quantkit.analysis.outputs import outputs_of
from quantkit.data.dataset import Batch, Dataset, open_dataset
from quantkit.data.inputs import batch_size
from quantkit.errors import OptionError
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.tasks.means import MetricFunction
from quantkit.graph.load import input_specs
from quantkit.graph.session import Session
from quantkit.options.data import LABEL_OPTIONS, DataOptions
from quantkit.options.evaluation import TaskName
from quantkit.parallel.mapping import peek

_MOST_VALUES_SET_ASIDE = 1 << 25


@dataclass(frozen=True)
class Samples:
    """`few` also appear among `batches`. The `scorer` suits what the float model makes of the first."""

    batches: Iterable[Batch]
    few: list[Batch]
    scorer: Scorer
    label_note: str


def open_samples(
    model: ir.Model, data: Any, options: DataOptions, few: int, task: TaskName | None, metric: MetricFunction | None
) -> Samples:
    """Set aside about `few` samples, or fewer large ones. The data may allow only one pass."""
    specs = input_specs(model)
    head = list(islice(data, 1)) if isinstance(data, Iterator) else data
    data = chain(head, data) if isinstance(data, Iterator) else data
    first = next(iter(open_dataset(head, specs, replace(options, **dict.fromkeys(LABEL_OPTIONS)))))
    example = outputs_of(Session(model, arena=False).run, first)
    scorer = Scorer.of(model, example, task, metric, labelled=options.labels is not None)
    if scorer.classes is None and options.labels is not None:
        raise OptionError("--labels needs a classifier, and no output counts as a row of class scores. Leave it out.")
    dataset = open_dataset(data, specs, options, scorer.classes)
    affordable = max(_MOST_VALUES_SET_ASIDE // max(sum(array.size for array in first.feed.values()), 1), 1)
    chosen, batches = _set_aside(dataset, min(-(-few // batch_size(specs)), affordable))
    return Samples(batches, chosen, scorer, dataset.label_note)


def _set_aside(dataset: Dataset, wanted: int) -> tuple[list[Batch], Iterable[Batch]]:
    if dataset.count is None:
        return peek(dataset, wanted)
    # Folders are often sorted by class, so the first few samples would all be alike.
    return [batch for index in range(wanted) for batch in islice(dataset.shard(index, wanted), 1)], dataset
