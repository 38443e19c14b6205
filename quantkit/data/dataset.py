"""Samples as a model takes them: one batch for each call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.data.classes import ClassIndex
from quantkit.data.inputs import Feed, InputSpec, as_input, batch_size
from quantkit.data.labels import find_labels, given_labels, stored_labels
from quantkit.data.opening import Opener, is_single
from quantkit.data.sources import Sample, Source
from quantkit.errors import DataError
from quantkit.numerics.affine import Array
from quantkit.options.data import DataOptions

__all__ = ["Batch", "Dataset", "Feed", "InputSpec", "open_dataset"]


@dataclass(frozen=True)
class Batch:
    """One model call. It holds one sample unless the model fixes a larger batch, which repeats then fill up.

    `count` is the number of real samples, which come first. `names` and `labels` cover only those.
    """

    feed: Feed
    names: tuple[str, ...]
    count: int
    labels: Array | None = None
    filler: int = 0  # The number of repeats.

    def real(self, tensor: Array) -> Array:
        """A tensor of this call without the rows of the repeats. One without a batch axis stays whole."""
        return tensor[: self.count] if self.filler and tensor.shape[:1] == (self.count + self.filler,) else tensor


class Dataset(ABC):
    """Batches, read as they are needed."""

    inputs: tuple[InputSpec, ...]
    label_note: str  # Where the labels come from, or why there are none. Empty if there is nothing to say.

    @property
    @abstractmethod
    def count(self) -> int | None:
        """The number of samples, if it is known before they are read."""

    @abstractmethod
    def shard(self, index: int, total: int) -> "Dataset":
        """One of `total` picklable parts which, in order, give the same batches as the whole. It may be empty."""

    @abstractmethod
    def _samples(self) -> Iterator[Sample]: ...

    def __iter__(self) -> Iterator[Batch]:
        size = batch_size(self.inputs)
        group: list[Sample] = []
        for raw in self._samples():
            sample = replace(raw, feed={s.name: as_input(raw.feed[s.name], s, raw.name) for s in self.inputs})
            if group and not self._may_share_a_call(group[0], sample):
                yield self._batch(group, size)
                group = []
            group.append(sample)
            if len(group) == size:
                yield self._batch(group, size)
                group = []
        if group:
            yield self._batch(group, size)

    def _has_batch_axis(self, spec: InputSpec, sample: Sample) -> bool:
        first_size = spec.shape[0] if spec.shape else None
        return sample.feed[spec.name].shape[:1] == (1,) and first_size in (None, batch_size(self.inputs))

    def _may_share_a_call(self, first: Sample, second: Sample) -> bool:
        return all(
            first.feed[spec.name].shape == second.feed[spec.name].shape
            and (self._has_batch_axis(spec, first) or np.array_equal(first.feed[spec.name], second.feed[spec.name]))
            for spec in self.inputs
        )

    def _batch(self, group: list[Sample], size: int) -> Batch:
        feed = dict(group[0].feed)
        for spec in self.inputs:
            if not spec.batched:
                feed[spec.name] = feed[spec.name][0]
            elif size > 1 and self._has_batch_axis(spec, group[0]):
                feed[spec.name] = np.concatenate([group[row % len(group)].feed[spec.name] for row in range(size)])
        labels = [sample.label for sample in group]
        names = tuple(sample.name for sample in group)
        known = None if None in labels else np.array(labels, np.int64)
        return Batch(feed, names, len(group), known, filler=size - len(group))


@dataclass
class _Selection(Dataset):
    """Chosen samples of a source. It can be read any number of times."""

    inputs: tuple[InputSpec, ...]
    source: Source
    indices: Sequence[int]
    labels: Array | None
    label_note: str

    @property
    def count(self) -> int:
        return len(self.indices)

    def shard(self, index: int, total: int) -> Dataset:
        size = batch_size(self.inputs)
        calls = math.ceil(self.count / size)
        return replace(self, indices=self.indices[calls * index // total * size : calls * (index + 1) // total * size])

    def _samples(self) -> Iterator[Sample]:
        for index, sample in zip(self.indices, self.source.read(self.indices), strict=True):
            yield sample if self.labels is None else replace(sample, label=int(self.labels[index]))


class _Stream(Dataset):
    """Samples from a Python iterable, which may allow only one pass."""

    def __init__(self, items: Iterable[Any], opener: Opener, classes: ClassIndex | None) -> None:
        self.inputs, self._items, self._opener, self._classes = opener.inputs, items, opener, classes
        self._labels, self.label_note = given_labels(opener.options, classes) if classes else (None, "")

    @property
    def count(self) -> None:
        return None

    def shard(self, index: int, total: int) -> Dataset:
        raise DataError("An iterator cannot be shared among workers. Give a folder, a file, an array or a list.")

    def _samples(self) -> Iterator[Sample]:
        limit, seen, taken = self._opener.options.samples, 0, 0
        wanted: set[int] | None = None
        for position, item in enumerate(self._items):
            source = self._opener.open(item, f"data[{position}]")
            if limit and wanted is None:
                wanted = set(spread(self._expected(len(source), limit), limit, batch_size(self.inputs)))
            indices = [index for index in range(len(source)) if wanted is None or seen + index in wanted]
            labels = self._labels_of(source, seen)
            yield from _Selection(self.inputs, source, indices, labels, "")._samples()
            seen, taken = seen + len(source), taken + len(indices)
            if taken == limit:
                return
        if not taken:
            raise DataError("The data holds no samples. If it is an iterator, it may have been used up already.")
        if self._labels is not None and len(self._labels) != seen:
            raise DataError(f"There are {len(self._labels)} labels for {seen} samples. Give one for each.")

    def _expected(self, first_count: int, limit: int) -> int:
        """How many samples are sure to come, if the items are alike but for a shorter last one."""
        return max(limit, (len(self._items) - 1) * first_count + 1) if isinstance(self._items, Sized) else limit

    def _labels_of(self, source: Source, seen: int) -> Array | None:
        if self._labels is None:
            return stored_labels(source, self._classes) if self._classes else None
        if seen + len(source) > len(self._labels):
            raise DataError(f"There are more samples than the {len(self._labels)} labels. Give one for each.")
        return self._labels[seen:]


def spread(total: int, limit: int | None, run: int = 1) -> Sequence[int]:
    """At most `limit` rising indices, spaced over `total` in runs that keep a fixed batch together."""
    if limit is None or limit >= total:
        return range(total)
    wanted = math.ceil(limit / run)
    runs = max(total // run, wanted)
    return [step * runs // wanted * run + offset for step in range(wanted) for offset in range(run)][:limit]


def open_dataset(
    source: Any, inputs: Sequence[InputSpec], options: DataOptions | None = None, classes: int | None = None
) -> Dataset:
    """Open a path, an array, a dict of arrays or an iterable of those as samples for a model with these inputs.

    Labels are read only when `classes`, the number of the model's class scores, is given.
    """
    if not inputs:
        raise DataError("The model has no inputs, so it cannot be given samples.")
    opener = Opener(tuple(inputs), options or DataOptions())
    class_index = ClassIndex.of(classes, opener.options) if classes else None
    if is_single(source):
        opened = opener.open(source, "data")
    elif isinstance(source, list | tuple):
        opened = opener.open_list(source)
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        return _Stream(source, opener, class_index)
    else:
        raise DataError(f"The data must be a path, an array, a dict or an iterable, not {type(source).__name__}.")
    if not len(opened):
        raise DataError("The data holds no samples. Give at least one.")
    labels, note = find_labels(opened, opener.options, class_index) if class_index else (None, "")
    indices = spread(len(opened), opener.options.samples, batch_size(inputs))
    return _Selection(opener.inputs, opened, indices, labels, note)
