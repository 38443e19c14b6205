"""Catches what native libraries print past Python."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from threading import RLock
from typing import IO

STDOUT, STDERR = 1, 2
_ONE_AT_A_TIME = RLock()


@contextmanager
def printed_to(descriptor: int) -> Iterator[IO[bytes]]:
    """A file that gets all that the process writes to this descriptor meanwhile."""
    with _ONE_AT_A_TIME, TemporaryFile() as printed:
        sys.stdout.flush()
        kept = os.dup(descriptor)
        try:
            os.dup2(printed.fileno(), descriptor)
            yield printed
        finally:
            os.dup2(kept, descriptor)
            os.close(kept)
