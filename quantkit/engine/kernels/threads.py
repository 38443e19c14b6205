"""The threads that help with a run, and the turn that planning takes.

Three rules keep the engine whole through interrupts, forks and shutdown:

- Help is optional. A caller can do all of its work alone, so it never waits for a helper that has not begun.
- A job owns all that it touches, so its caller may leave at any moment.
- Only the main thread is interrupted, so it hands over work in single C calls and holds no lock that others need.
  `threading.Thread` and `concurrent.futures` take such locks in Python, and refuse work once the main thread has ended.
"""

import _thread
import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar
from weakref import WeakSet

from quantkit.parallel.workers import available_cores

T = TypeVar("T")
Job = Callable[[], object]


class _Pool:
    """What belongs to one process. A forked child has none of the threads, so it starts with a new one."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self.helpers = 0
        self.planning = threading.RLock()


_pool = _Pool()
# Objects with threads of their own, which they wait for when they are freed. A forked child would wait for ever.
never_freed_in_a_child: WeakSet[object] = WeakSet()


def offer(*jobs: Job) -> None:
    """Have helpers run the jobs, now, later or never."""
    pool = _pool
    # Jobs that still wait mean that other callers have the helpers busy.
    wanted = len(jobs) if pool.jobs.empty() else max(len(jobs), min(pool.helpers + 1, available_cores()))
    while pool.helpers < wanted and _start(lambda: _serve(pool.jobs)):
        pool.helpers += 1
    for job in jobs[: pool.helpers]:
        pool.jobs.put(job)


def share(work: Job, threads: int) -> None:
    """Call `work` on this thread and on others at once. It must leave nothing undone when it returns."""
    errors: list[BaseException] = []
    # Whoever takes a claim first has it: a helper to do the work, or this thread to call it off.
    claims = [threading.Lock() for _ in range(threads - 1)]

    def helping(claim: threading.Lock) -> Job:
        def job() -> None:
            if claim.acquire(blocking=False):
                _attempt(work, errors.append)
                claim.release()

        return job

    try:
        offer(*map(helping, claims))
        work()
    finally:
        for claim in claims:
            claim.acquire()
    if errors:
        raise errors.pop()


def exclusively(work: Callable[[], T]) -> T:
    """Call `work` in its turn, where no interrupt can reach it. If its caller is interrupted, it still finishes."""

    def in_turn() -> T:
        with _pool.planning:
            return work()

    if threading.get_ident() != threading.main_thread().ident:
        return in_turn()
    results: list[T] = []
    ended: SimpleQueue[BaseException | None] = SimpleQueue()

    def job() -> None:
        _attempt(lambda: results.append(in_turn()), ended.put)
        ended.put(None)

    if not _start(job):
        return in_turn()
    if (error := ended.get()) is not None:
        raise error
    return results[0]


def _attempt(work: Job, report: Callable[[BaseException], None]) -> None:
    try:
        work()
    except BaseException as error:
        report(error)


def _start(job: Job) -> bool:
    try:
        _thread.start_new_thread(job, ())
    except RuntimeError:  # The system has no more threads, or Python is shutting down.
        return False
    return True


def _serve(jobs: SimpleQueue[Job]) -> None:
    while True:
        jobs.get()()


def _start_afresh() -> None:
    global _pool
    _pool = _Pool()
    for inherited in never_freed_in_a_child:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _await_planning() -> None:
    """Python must not end while a thread is inside LLVM or ONNX Runtime."""
    with _pool.planning:
        pass


atexit.register(_await_planning)
if sys.platform != "win32":
    # A child must not inherit a plan, or LLVM's state, half made.
    os.register_at_fork(
        before=lambda: _pool.planning.acquire(),
        after_in_parent=lambda: _pool.planning.release(),
        after_in_child=_start_afresh,
    )
