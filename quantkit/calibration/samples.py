"""Keeps a bounded, evenly spread part of a stream of samples, and sets some aside to check on."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from quantkit.data.dataset import Batch
from quantkit.data.duplicates import near_duplicates

_GOLDEN_RATIO = 0.6180339887498949
_HELD_OUT_ONE_IN = 8
# Samples, and any one tensor that they give rise to, may take this much memory for each sample of the limit.
_BYTES_A_SAMPLE = 2 << 20
_FEWEST = 4
_FEWEST_TESTED, FEWEST_TO_JUDGE = 4, 16


class Reservoir:
    """Keeps at most `limit` samples of a stream, whatever their number turns out to be."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[float, int, Batch]] = []

    def overflow(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches that are not kept."""
        samples = size = 0
        for index, batch in enumerate(batches):
            # The indices with the lowest such keys are always evenly spread, so data sorted by class is no problem.
            heapq.heappush(self._heap, (-(index * _GOLDEN_RATIO % 1), index, batch))
            samples, size = samples + batch.count, size + _bytes(batch)
            while len(self._heap) > _FEWEST and (samples > self._limit or size > _BYTES_A_SAMPLE * self._limit):
                dropped = heapq.heappop(self._heap)[2]
                samples, size = samples - dropped.count, size - _bytes(dropped)
                yield dropped

    @property
    def batches(self) -> list[Batch]:
        """The kept batches, ordered so that any first few are evenly spread too."""
        return [batch for _, _, batch in sorted(self._heap, reverse=True)]


def _bytes(batch: Batch) -> int:
    return sum(array.nbytes for array in batch.feed.values())


@dataclass(frozen=True)
class Samples:
    """Weights are fitted on `fitted`, choices are made on `validation`, and the result is judged on `test`.

    No test sample has a near-duplicate among the others. `distinct` counts near-duplicates once.
    """

    fitted: list[Batch]
    validation: list[Batch]
    test: list[Batch]
    distinct: int
    # The samples with the largest outputs. Where objects are rare, these are the ones that have any.
    peaks: Sequence[Batch] = ()

    @classmethod
    def split(cls, batches: list[Batch]) -> "Samples":
        """Set aside one batch in eight for the test, if there are enough, and then one in eight for validation."""
        alike, counts = near_duplicates(batches)
        firsts = [index for index, count in enumerate(counts) if count]
        wanted, tested = max(_FEWEST_TESTED, sum(counts) / _HELD_OUT_ONE_IN), list[int]()
        while sum(counts) >= FEWEST_TO_JUDGE and sum(counts[index] for index in tested) < wanted:
            tested.append(firsts[len(tested)])
        rest = [batch for index, batch in enumerate(batches) if not alike[index, tested].any()]
        if not rest:
            tested, rest = [], batches
        held = -(-len(rest) // _HELD_OUT_ONE_IN) if len(rest) > 1 else 0
        return cls(rest[held:], rest[:held], [batches[index] for index in tested], sum(counts))

    @classmethod
    def for_testing(cls, batches: Iterable[Batch]) -> "Samples":
        """For a model that no sample shapes."""
        reservoir = Reservoir(2 * FEWEST_TO_JUDGE)
        deque(reservoir.overflow(batches), 0)
        return cls([], [], reservoir.batches, sum(near_duplicates(reservoir.batches)[1]))

    def within_memory(self, largest_tensor_bytes: int, limit: int) -> "Samples":
        """Fitting holds a few tensors of every batch at once, so very large ones leave room for fewer batches."""
        room = max(_FEWEST, _BYTES_A_SAMPLE * limit // max(largest_tensor_bytes, 1))
        if room >= len(self.used):
            return self
        held = -(-room // _HELD_OUT_ONE_IN)
        return replace(self, fitted=self.fitted[: room - held], validation=self.validation[:held])

    @property
    def used(self) -> list[Batch]:
        """The batches that shape the model: the fitted ones, then those for validation."""
        return self.fitted + self.validation
