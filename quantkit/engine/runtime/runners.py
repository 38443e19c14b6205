"""The threads and arenas that runs use."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from quantkit.engine.kernels.steps import allocate
from quantkit.engine.kernels.threads import share
from quantkit.engine.runtime.executable import Executable, Outputs


class Runner(NamedTuple):
    """What runs one set of input shapes, and the bytes that it holds for those alone."""

    run: Callable[[Mapping[str, Any]], Outputs]
    nbytes: int


class Workers:
    """The arenas of one engine. There are as many arenas as runs have ever overlapped."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._arenas: deque[Any] = deque()

    def run(self, executable: Executable, feed: Mapping[str, Any]) -> Outputs:
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.size < executable.arena_size:
            arena = allocate(executable.arena_size)
        results = executable.run(feed, arena)
        # Only now: after an interrupt, helpers may still be writing to it.
        self._arenas.append(arena)
        return results


class SlicedRun:
    """Each thread takes the next slice of samples through the whole model, so that its tensors stay in cache."""

    def __init__(self, workers: Workers, lanes: int, batch: int, by_size: Mapping[int, Executable]) -> None:
        self._workers, self._lanes, self._by_size, size = workers, lanes, by_size, max(by_size)
        self._slices = [slice(first, min(first + size, batch)) for first in range(0, batch, size)]

    def __call__(self, feed: Mapping[str, Any]) -> Outputs:
        pending, batch = deque(self._slices), self._slices[-1].stop
        results: Outputs = {}

        def work() -> None:
            try:
                while rows := _next(pending):
                    part = {name: array[rows] for name, array in feed.items()}
                    for name, array in self._workers.run(self._by_size[rows.stop - rows.start], part).items():
                        if name not in results:
                            results.setdefault(name, np.empty((batch, *array.shape[1:]), array.dtype))
                        results[name][rows] = array
            except BaseException:
                # After an error or Ctrl-C, the other threads stop too.
                pending.clear()
                raise

        share(work, min(self._lanes, len(self._slices)))
        return results


def _next(pending: deque[slice]) -> slice | None:
    try:
        return pending.popleft()
    except IndexError:
        return None
