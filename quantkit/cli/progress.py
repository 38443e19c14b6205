"""Progress on stderr: a bar in a terminal, and a few plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from quantkit.cli.console import plain, warn
from quantkit.data.progress import Progress

SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress() -> Iterator[Progress]:
    """The `progress` argument for a library call. Print results after the block."""
    if sys.stderr.isatty():
        with _bar() as progress:
            yield progress
    else:
        yield _Lines()


def _steps(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done or "")


class _Lines:
    """A line when a stage first appears, then one now and then."""

    def __init__(self) -> None:
        self._stages: set[str] = set()
        self._last_line = time.monotonic()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if stage not in self._stages or time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._stages.add(stage)
            self._last_line = time.monotonic()
            warn(f"{plain(stage)} {_steps(done, total)}".rstrip())


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console
    from rich import progress as rich

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[steps]}"),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False) as bar:

        def update(stage: str, done: int, total: int | None) -> None:
            if [task.description for task in bar.tasks] != [plain(stage)]:
                for task_id in bar.task_ids:
                    bar.remove_task(task_id)
                bar.add_task(plain(stage), total=total, steps="")
            bar.update(bar.task_ids[0], completed=done, total=total, steps=_steps(done, total))

        yield update
