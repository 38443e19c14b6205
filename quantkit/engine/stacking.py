"""Runs a stream of single samples as batches, which is what keeps several threads or a GPU busy."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np

from quantkit.data.dataset import Batch
from quantkit.data.inputs import naming_samples
from quantkit.engine.engine import Engine

_GPU_SAMPLES, _SAMPLES_A_THREAD = 64, 4
_MOST_BYTES = 2**26  # Of a batch's inputs and outputs.


class Stacker:
    """Gives the named outputs for batches of a dataset, in order, as if each had been run alone."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self._engine, self._names = engine, names
        self._stacks: dict[tuple[Hashable, int], bool] = {}

    def together(self, group: Sequence[Batch]) -> list[list[Any]]:
        """In one call, if the batches are alike and the model keeps them apart."""
        if not (len(group) > 1 and len(set(map(_shapes, group))) == 1 and self._takes(group)):
            return [self._alone(batch) for batch in group]
        feed = {name: np.concatenate([batch.feed[name] for batch in group]) for name in group[0].feed}
        stacked = self._engine.run(self._names, feed)
        return [[array[row : row + 1] for array in stacked] for row in range(len(group))]

    def stream(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Any]]]:
        """Every size of batch needs a plan, so only whole stacks of one size are made. What is left runs singly."""
        for _, alike in groupby(batches, _shapes):
            first = next(alike)
            results = self._alone(first)
            yield first, results
            size = _stack_size(self._engine, [*first.feed.values(), *results])
            while group := list(islice(alike, size)):
                outputs = self.together(group) if len(group) == size else map(self._alone, group)
                yield from zip(group, outputs, strict=True)

    def _takes(self, group: Sequence[Batch]) -> bool:
        if (key := (_shapes(group[0]), len(group))) not in self._stacks:
            with naming_samples(group[0].feed, *group[0].names):
                self._stacks[key] = self._engine.takes_stacked(group[0].feed, len(group))
        return self._stacks[key]

    def _alone(self, batch: Batch) -> list[Any]:
        with naming_samples(batch.feed, *batch.names):
            return self._engine.run(self._names, batch.feed)


def _shapes(batch: Batch) -> Hashable:
    return tuple(np.shape(array) for array in batch.feed.values())


def _stack_size(engine: Engine, tensors: Sequence[Any]) -> int:
    wanted = _GPU_SAMPLES if engine.adapter else _SAMPLES_A_THREAD * engine.threads if engine.threads > 1 else 1
    return max(1, min(wanted, _MOST_BYTES // max(1, sum(getattr(tensor, "nbytes", 0) for tensor in tensors))))
