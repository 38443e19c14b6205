"""How long one call takes."""

import math
import time
from collections.abc import Sequence

from quantkit.analysis.runtimes import Run
from quantkit.data.dataset import Feed

_MIN_ROUNDS, _MAX_ROUNDS = 3, 50
_ENOUGH_SECONDS = 0.5


def latencies_ms(runs: Sequence[Run], feed: Feed) -> list[float]:
    """The best time of each. They take turns, so that a busy machine slows all alike, and first calls do not count."""
    for run in runs:
        run(feed)
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + _ENOUGH_SECONDS * len(runs)
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run(feed)
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best
