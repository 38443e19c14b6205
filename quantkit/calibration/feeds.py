"""`quantkit.read_samples`: the samples as quantkit gives them to a model, for other runtimes and tools."""

from collections.abc import Iterator
from typing import Any

from quantkit.data.dataset import Feed, open_dataset
from quantkit.graph.load import ModelSource, input_specs, load
from quantkit.options.data import DataOptions
from quantkit.options.declare import resolve


def read_samples(model: ModelSource, data: Any, **options: Any) -> Iterator[Feed]:
    """One feed for each call of the model, read when it is asked for. `options` state the preprocessing.

    A feed holds one sample. If the model fixes a larger batch, the last feed is filled up with repeats.
    """
    (reading,) = resolve(options, DataOptions)
    return (batch.feed for batch in open_dataset(data, input_specs(load(model)), reading))
