"""Map a job over batches and merge its results: the one path for threads, executors and clusters."""

import copyreg
import io
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

import onnx_ir as ir

from quantkit.data.dataset import Batch, Dataset
from quantkit.data.progress import Progress
from quantkit.errors import DataError
from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.parallel.workers import Workers, thread_count

R = TypeVar("R")

_CHUNK_BATCHES = 16
_CHUNK_BYTES = 1 << 22
_MAX_SHARDS = 128
_CHUNKS_IN_FLIGHT = 16


class Job(Protocol[R]):
    """Plain data that can be sent to a worker. Merging must be exact, so that no division of the work shows."""

    def start(self) -> Callable[[Sequence[Batch]], R]:
        """Open the sessions, and return a thread-safe function that summarizes a few batches."""

    def merge(self, total: R, part: R) -> None:
        """Add `part` to `total`."""


class _Total(Generic[R]):
    """A merged result and the number of samples in it."""

    def __init__(self) -> None:
        self.result: R | None = None
        self.samples = 0

    def add(self, job: Job[R], part: R | None, samples: int) -> None:
        if self.result is None:
            self.result = part
        elif part is not None:
            job.merge(self.result, part)
        self.samples += samples


def map_merge(
    job: Job[R], batches: Iterable[Batch], workers: Workers | None, stage: str, progress: Progress | None
) -> tuple[R, int]:
    """The job's result over all batches, and the number of samples."""
    expected = batches.count if isinstance(batches, Dataset) else None
    total = _Total[R]()
    if progress:
        progress(stage, 0, expected)
    with closing(_on_threads(job, batches) if workers is None else _on_workers(job, batches, workers)) as parts:
        for part in parts:
            total.add(job, part.result, part.samples)
            if progress:
                progress(stage, total.samples, expected)
    if total.result is None:
        raise DataError("The data holds no samples. Give at least one.")
    return total.result, total.samples


def peek(dataset: Dataset, count: int) -> tuple[list[Batch], Iterable[Batch]]:
    """The first batches, and all of them, even where the data allows only one pass."""
    rest = iter(dataset)
    first = list(islice(rest, count))
    return first, chain(first, rest) if dataset.count is None else dataset


def _summarize(job: Job[R], work: Callable[[Sequence[Batch]], R], batches: Iterable[Batch]) -> _Total[R]:
    total = _Total[R]()
    for chunk in _chunks(batches):
        total.add(job, work(chunk), sum(batch.count for batch in chunk))
    return total


def _chunks(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    chunk: list[Batch] = []
    for batch in batches:
        chunk.append(batch)
        size = sum(array.nbytes for member in chunk for array in member.feed.values())
        if len(chunk) == _CHUNK_BATCHES or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _on_threads(job: Job[R], batches: Iterable[Batch]) -> Generator[_Total[R]]:
    threads = thread_count()
    with ThreadPoolExecutor(threads) as pool:
        task = partial(_summarize, job, job.start())
        yield from _in_order(Workers(pool, read_shards=False), (task,), _chunks(batches), threads + 2)


def _on_workers(job: Job[R], batches: Iterable[Batch], workers: Workers) -> Generator[_Total[R]]:
    call = _summarize_sent, workers.share(_pickled(job))
    if workers.read_shards and isinstance(batches, Dataset) and batches.count:
        shards = min(-(-batches.count // _CHUNK_BATCHES), _MAX_SHARDS)
        yield from _in_order(workers, call, (batches.shard(index, shards) for index in range(shards)), shards)
    else:
        yield from _in_order(workers, call, _chunks(batches), _CHUNKS_IN_FLIGHT)


def _in_order(workers: Workers, call: tuple[Any, ...], pieces: Iterable[Iterable[Batch]], ahead: int) -> Iterator[Any]:
    """Results in the order of the pieces, so that of several bad samples it is the first that is reported."""
    pending: deque[Any] = deque()
    try:
        for piece in pieces:
            pending.append(workers.submit(*call, piece))
            if len(pending) >= ahead:
                yield workers.result(pending.popleft())
        while pending:
            yield workers.result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _pickled(job: Job[R]) -> bytes:
    """Models travel as protobuf: pickle would follow a graph's links until it ran out of stack."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {**copyreg.dispatch_table, ir.Model: lambda model: (load, (to_proto(model),))}
    pickler.dump(job)
    return buffer.getvalue()


@lru_cache(maxsize=1)
def _started(payload: bytes) -> tuple[Job[Any], Callable[[Sequence[Batch]], Any]]:
    """A worker opens a job's sessions once, for all the pieces that it is given."""
    job = pickle.loads(payload)
    return job, job.start()


def _summarize_sent(payload: bytes, batches: Iterable[Batch]) -> _Total[Any]:
    return _summarize(*_started(payload), batches)
