"""Runs a stream of single samples as batches, which is what keeps several threads or a GPU busy."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from quantkit.data.dataset import Batch
from quantkit.data.inputs import naming_samples
from quantkit.engine.engine import Engine

_GPU_SAMPLES, _SAMPLES_A_THREAD = 64, 4
_MOST_BYTES = 2**26  # Of a batch's inputs and outputs.


def run_batches(engine: Engine, names: Sequence[str], batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Any]]]:
    """Each batch of a dataset with the named outputs for it, in order, as if each had been run alone.

    Every size of batch needs a plan, so only whole stacks of one size are made. What is left over runs singly.
    """
    for _, alike in groupby(batches, lambda batch: [np.shape(array) for array in batch.feed.values()]):
        first = next(alike)
        results = _run(engine, names, first)
        yield first, results
        size, stacks = _stack_size(engine, [*first.feed.values(), *results]), None
        while group := list(islice(alike, size)):
            if stacks is None:
                stacks = len(group) == size > 1 and engine.takes_stacked(first.feed, size)
            if stacks and len(group) == size:
                feed = {name: np.concatenate([batch.feed[name] for batch in group]) for name in first.feed}
                stacked = engine.run(names, feed)
                yield from ((batch, [array[row : row + 1] for array in stacked]) for row, batch in enumerate(group))
            else:
                yield from ((batch, _run(engine, names, batch)) for batch in group)


def _run(engine: Engine, names: Sequence[str], batch: Batch) -> list[Any]:
    with naming_samples(batch.feed, *batch.names):
        return engine.run(names, batch.feed)


def _stack_size(engine: Engine, tensors: Sequence[Any]) -> int:
    wanted = _GPU_SAMPLES if engine.adapter else _SAMPLES_A_THREAD * engine.threads if engine.threads > 1 else 1
    return max(1, min(wanted, _MOST_BYTES // max(1, sum(getattr(tensor, "nbytes", 0) for tensor in tensors))))
