"""Keeps a bounded, evenly spread part of a stream of samples, and sets some aside to check on."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from quantkit.data.dataset import Batch

_GOLDEN_RATIO = 0.6180339887498949
_HELD_OUT_ONE_IN = 8
_MOST_BYTES = 1 << 27
_FEWEST = 4


class Reservoir:
    """Passes batches on and keeps at most `limit`, whatever their number turns out to be."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[float, int, Batch]] = []

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches."""
        samples = size = 0
        for index, batch in enumerate(batches):
            # The indices with the lowest such keys are always evenly spread, so data sorted by class is no problem.
            heapq.heappush(self._heap, (-(index * _GOLDEN_RATIO % 1), index, batch))
            samples, size = samples + batch.count, size + _bytes(batch)
            while len(self._heap) > _FEWEST and (samples > self._limit or size > _MOST_BYTES * max(1, self._limit / 128)):
                dropped = heapq.heappop(self._heap)[2]
                samples, size = samples - dropped.count, size - _bytes(dropped)
            yield batch

    @property
    def batches(self) -> list[Batch]:
        """The kept batches, ordered so that any first few are evenly spread too."""
        return [batch for _, _, batch in sorted(self._heap, reverse=True)]


def _bytes(batch: Batch) -> int:
    return sum(array.nbytes for array in batch.feed.values())


@dataclass(frozen=True)
class Samples:
    """Weights are fitted on `fitted`, and the fit is checked on `held`, which is empty for a single batch."""

    fitted: list[Batch]
    held: list[Batch]

    @classmethod
    def split(cls, batches: list[Batch]) -> "Samples":
        """Hold out one batch in eight, and one at least."""
        held = min(-(-len(batches) // _HELD_OUT_ONE_IN), len(batches) - 1)
        return cls(batches[held:], batches[:held])

    @property
    def all(self) -> list[Batch]:
        """The fitted batches, then the held ones."""
        return self.fitted + self.held
