"""Terminal output. Results go to stdout and all else to stderr, and names from models and files stay text."""

import io
import json
import logging
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from quantkit.strict_json import strict


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextmanager
def terminal() -> Iterator[None]:
    """For the time of a command, show the library's log on stderr."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A name that the terminal's encoding lacks must not fail a finished job.
            stream.reconfigure(errors="backslashreplace")
    log, notes = logging.getLogger("quantkit"), _Notes()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        with warnings.catch_warnings():
            # Pillow warns of odd metadata and of sizes within our own limit. Neither changes the pixels.
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        log.removeHandler(notes)
        log.setLevel(level)


def plain(value: object) -> str:
    """One line of text in which escape sequences, line breaks and direction marks are spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def say(text: str = "") -> None:
    """Write a result to stdout."""
    print(*map(plain, text.split("\n")), sep="\n", flush=True)


def warn(text: str) -> None:
    """Write a note or an error to stderr."""
    print(*map(plain, text.split("\n")), sep="\n", file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    """Write strict JSON to stdout."""
    print(json.dumps(strict(value), indent=2), flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> None:
    """Write columns to stdout, never cutting a name. `align` has a '<' (the default) or '>' for each column."""
    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = map(_padded, line, widths, align.ljust(len(widths), "<"))
        say("  ".join(cells).rstrip())


def _padded(text: str, width: int, side: str) -> str:
    padding = " " * (width - _width(text))
    return padding + text if side == ">" else text + padding


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text)
