"""Opens the workers that a caller asked for: an executor, a Dask cluster, or none."""

import os
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager

from quantkit.errors import DeviceError, OptionError
from quantkit.parallel.workers import Workers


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
        try:
            from quantkit.parallel.cluster import connect
        except ImportError as error:
            raise DeviceError("--scheduler needs Dask 2025.4 or newer: `pip install -U distributed`.") from error
        with connect(scheduler, read_shards) as workers:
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
