"""Workers on a Dask cluster. Dask itself runs a dead worker's tasks again, and each result is merged once."""

import asyncio
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import distributed
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError
from distributed.utils import silence_logging_cmgr

from quantkit.errors import DataError, DeviceError
from quantkit.parallel.workers import Workers

CONNECT_SECONDS = 4.0
NO_WORKER_SECONDS = 60.0
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _Cluster(Workers):
    executor: Any

    def share(self, payload: bytes) -> Any:
        # Scattered data would be lost with its worker; a task's result is made again.
        return self.submit(bytes, payload)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.executor.submit(function, *arguments, pure=False)

    def result(self, future: Any) -> Any:
        staffed_at = time.monotonic()
        while not future.done():
            try:
                future.exception(timeout=_POLL_SECONDS)
            except TimeoutError:
                if self._has_workers():
                    staffed_at = time.monotonic()
            if time.monotonic() - staffed_at > NO_WORKER_SECONDS:
                raise DeviceError(f"The scheduler has had no worker for {NO_WORKER_SECONDS:g} s. Start some.")
        try:
            return future.result()
        except ImportError as error:
            raise DeviceError(f"The cluster lacks a package ({error}). Install quantkit on each machine.") from error
        except DataError as error:
            raise DataError(f"On a worker, which reads the data at the same path: {error}") from error

    def _has_workers(self) -> bool:
        try:
            return self.executor.status == "running" and bool(self.executor.nthreads())
        except OSError:
            return False  # The client cancels every task once it gives the scheduler up.


async def _identity(address: str) -> Any:
    security = distributed.Security().get_connection_args("client")  # type: ignore[no-untyped-call]
    peer = distributed.rpc(address, connection_args=security)  # type: ignore[no-untyped-call]
    async with asyncio.timeout(CONNECT_SECONDS), peer:
        return await peer.identity()


def _check_answers(address: str) -> None:
    """A client would wait for ever on a port that accepts it and says nothing."""
    try:
        # The caller's thread may have an event loop already, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            kind = thread.submit(asyncio.run, _identity(address)).result()["type"]
        problem = "" if "Scheduler" in kind else f"it is the address of a {kind}"
    except TimeoutError:
        problem = f"no answer in {CONNECT_SECONDS:g} s"
    except (OSError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        problem = str(error) or type(error).__name__
    if problem:
        raise DeviceError(
            f"Cannot reach a Dask scheduler at {address}: {problem}. Check that it runs, and that the address has the "
            "form tcp://host:8786."
        )


@contextmanager
def connect(address: str, read_shards: bool) -> Iterator[Workers]:
    """The workers of the scheduler at `address`. Dask's errors become quantkit's, and are not logged as well."""
    _check_answers(address)
    try:
        with (
            silence_logging_cmgr(logging.CRITICAL),
            distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False) as client,  # type: ignore[no-untyped-call]
        ):
            yield _Cluster(client, read_shards)
    except distributed.KilledWorker as error:
        raise DeviceError("Several workers died on the same samples. They may need more memory.") from error
    except (CancelledError, CommClosedError, ClosedClientError) as error:
        raise DeviceError(f"The connection to the scheduler at {address} was lost. Run the command again.") from error
