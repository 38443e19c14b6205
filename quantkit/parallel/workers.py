"""Who does the work of a pass over the data: this process's threads, a caller's executor, or a Dask cluster."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from quantkit.errors import DeviceError, OptionError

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


@contextmanager
def open_workers(data: object, executor: Executor | None, scheduler: str | None) -> Iterator[Workers | None]:
    """The workers that were asked for, or None for this process's own threads."""
    read_shards = isinstance(data, str | os.PathLike)
    if executor is not None and scheduler is not None:
        raise OptionError("Give either an executor or a scheduler's address, not both.")
    if scheduler is not None and not scheduler.strip():
        raise OptionError(
            "The scheduler's address is empty. Give one such as tcp://host:8786, or leave the option out."
        )
    if scheduler is not None:
        with _connect(scheduler, read_shards) as workers:
            yield workers
    elif executor is None:
        yield None
    elif not hasattr(executor, "submit"):
        raise OptionError(f"The executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
    else:
        try:
            yield Workers(executor, read_shards)
        except BrokenExecutor as error:
            raise DeviceError(f"A worker died, and this executor cannot go on without it: {error}") from error


def _connect(scheduler: str, read_shards: bool) -> Any:
    try:
        from quantkit.parallel.cluster import connect
    except ImportError as error:
        raise DeviceError("--scheduler needs Dask 2025.4 or newer: pip install 'quantkit[dask]'") from error
    return connect(scheduler, read_shards)
