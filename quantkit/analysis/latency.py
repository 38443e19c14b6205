"""How long one call takes."""

import math
import sys
import time
from collections.abc import Sequence

from quantkit.analysis.runtimes import Run
from quantkit.data.dataset import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 50
_ENOUGH_SECONDS = 0.5


def latencies_ms(runs: Sequence[Run], feed: Feed, on_gpu: bool) -> list[float]:
    """The best time of each. They take turns, so that a busy machine slows all alike, and first calls do not count."""
    # A thread's own clock stops while others have the CPU, but it misses a GPU, and is coarse on Windows.
    clock = time.perf_counter if on_gpu or sys.platform == "win32" else time.thread_time
    for run in runs:
        run(feed)
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + _ENOUGH_SECONDS * len(runs)
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for index, run in enumerate(runs):
            start = clock()
            run(feed)
            best[index] = min(best[index], 1000 * (clock() - start))
    return best
