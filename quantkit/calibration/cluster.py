"""Workers on a Dask cluster. Dask itself runs a dead worker's tasks again, and each result is merged once."""

import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import distributed
from distributed.comm.core import CommClosedError

from quantkit.calibration.workers import Workers
from quantkit.errors import DataError, DeviceError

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
                if self.executor.nthreads():
                    staffed_at = time.monotonic()
            if time.monotonic() - staffed_at > NO_WORKER_SECONDS:
                raise DeviceError(f"The scheduler has had no worker for {NO_WORKER_SECONDS:g} s. Start some.")
        try:
            return future.result()
        except ImportError as error:
            raise DeviceError(f"The cluster lacks a package ({error}). Install quantkit on each machine.") from error
        except DataError as error:
            raise DataError(f"On a worker, which reads the data at the same path: {error}") from error


@contextmanager
def connect(address: str, read_shards: bool) -> Iterator[Workers]:
    """The workers of the scheduler at `address`, with Dask's errors turned into quantkit's."""
    if not address.strip():
        raise DeviceError("The scheduler's address is empty. Give one such as tcp://host:8786.")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise DeviceError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check that it runs, and that the address has the "
            "form tcp://host:8786."
        ) from error
    try:
        with client:
            yield _Cluster(client, read_shards)
    except distributed.KilledWorker as error:
        raise DeviceError("Several workers died on the same samples. They may need more memory.") from error
    except (CancelledError, CommClosedError) as error:
        raise DeviceError(f"The connection to the scheduler at {address} was lost. Run the command again.") from error
