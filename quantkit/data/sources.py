"""Sets of samples that can be counted, named and read in any selection."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from quantkit.data.columns import Values, leading_column, other_column
from quantkit.data.inputs import Feed, InputSpec, batch_size, leading_input
from quantkit.data.npy import StoredArray
from quantkit.data.preprocessing import settle
from quantkit.errors import DataError
from quantkit.options.data import DataOptions

DECODING_THREADS = 2


@dataclass(frozen=True)
class Sample:
    name: str
    feed: Feed
    label: int | None = None


class Source(ABC):
    """Samples in a fixed order."""

    files: Sequence[str] = ()  # Relative paths, when the samples come from a folder.
    stored_labels: Any = None  # What came with the samples under the name "labels".

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        """The samples at these rising indices."""

    def parts(self) -> Iterator["Source"]:
        """The sources that this one is made of, in order."""
        yield self


class Images(Source):
    """Images for one input, decoded ahead of their use."""

    def __init__(
        self,
        images: Sequence[Any],
        names: Sequence[str],
        spec: InputSpec,
        options: DataOptions,
        folder: Path | None = None,
    ) -> None:
        self._images, self._names, self._folder = images, names, folder
        self._input, self._steps = spec.name, settle(spec, options)

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return self._names[index]

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            ahead: deque[Future[Sample]] = deque()
            for index in indices:
                ahead.append(pool.submit(self._decode, index))
                if len(ahead) > DECODING_THREADS:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _decode(self, index: int) -> Sample:
        from quantkit.data.images import preprocess  # Pillow loads only when there are images.

        image = self._folder / self._images[index] if self._folder else self._images[index]
        return Sample(self.name(index), {self._input: preprocess(image, self._steps, self.name(index))})


class Arrays(Source):
    """One array for each input, in memory or in a file."""

    def __init__(
        self, arrays: Mapping[str, Any], inputs: Sequence[InputSpec], options: DataOptions, origin: str
    ) -> None:
        values = {name: _as_values(array, origin) for name, array in arrays.items()}
        lead, batch = leading_input(inputs), batch_size(inputs)
        counted = leading_column(values[lead.name], lead, options, origin)
        self._origin, self._count = origin, counted.count
        self._columns = {
            spec.name: counted if spec is lead else other_column(values[spec.name], spec, self._count, batch, origin)
            for spec in inputs
        }

    def __len__(self) -> int:
        return self._count

    def name(self, index: int) -> str:
        return self._origin if self._count == 1 else f"{self._origin}[{index}]"

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        columns = [column.read(indices, self._origin) for column in self._columns.values()]
        for index, *arrays in zip(indices, *columns, strict=True):
            yield Sample(self.name(index), dict(zip(self._columns, arrays, strict=True)))


def _as_values(array: Any, origin: str) -> Values:
    try:
        return array if isinstance(array, StoredArray) else np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{origin} cannot be read as an array: {error}") from None


class Chain(Source):
    """Several sources, one after another. Each is opened to be counted, and again to be read."""

    def __init__(self, items: Sequence[Any], names: Sequence[str], open_item: Callable[[Any, str], Source]) -> None:
        self._items, self._names, self._open = items, names, open_item
        self._starts = list(accumulate(map(len, self.parts()), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        item = self._item_of(index)
        start, end = self._starts[item : item + 2]
        return self._names[item] if end - start == 1 else f"{self._names[item]}[{index - start}]"

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for item, within in groupby(indices, self._item_of):
            part = self._open(self._items[item], self._names[item])
            yield from part.read([index - self._starts[item] for index in within])

    def parts(self) -> Iterator[Source]:
        return map(self._open, self._items, self._names)

    def _item_of(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1


class Joined(Source):
    """A source for each input, paired in order. The first one names the samples."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = list(sources.values())
        self.files = self._sources[0].files
        if len({len(source) for source in self._sources}) > 1:
            counts = ", ".join(f"{len(source)} for {name!r}" for name, source in sources.items())
            raise DataError(f"The inputs have different numbers of samples: {counts}. Give as many of each.")
        first, *others = ([str(PurePosixPath(f).with_suffix("")) for f in source.files] for source in self._sources)
        for stems in others:
            if stems != first and set(stems) & set(first) and (lone := set(stems) ^ set(first)):
                raise DataError(f"The sample {min(lone)} has a file for only some of the inputs. Add or remove it.")

    def __len__(self) -> int:
        return len(self._sources[0])

    def name(self, index: int) -> str:
        return self._sources[0].name(index)

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        for samples in zip(*(source.read(indices) for source in self._sources), strict=True):
            yield Sample(samples[0].name, {name: array for sample in samples for name, array in sample.feed.items()})
