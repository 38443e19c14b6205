"""Who does the work of a pass over the data: this process's threads, a caller's executor, or a Dask cluster."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

_MAX_THREADS = 8


def available_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """One for each available core, up to a limit, since each holds a sample's tensors."""
    return min(available_cores(), _MAX_THREADS)


@dataclass(frozen=True)
class Workers:
    """Other processes. With `read_shards` they open the data themselves; otherwise its batches are sent to them."""

    executor: Executor
    read_shards: bool

    def share(self, payload: bytes) -> Any:
        """What to pass to each task so that it receives `payload`."""
        return payload

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start a task and return its future."""
        return self.executor.submit(function, *arguments)

    def result(self, future: Any) -> Any:
        """Wait for a task."""
        return future.result()
