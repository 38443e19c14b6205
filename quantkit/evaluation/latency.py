"""How long one call takes, against the float model."""

import math
import sys
import time
from typing import NamedTuple

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from quantkit.data.dataset import Feed
from quantkit.evaluation.runtimes import Runner, Runtime

_MIN_ROUNDS, _MAX_ROUNDS = 3, 50


class Speed(NamedTuple):
    """The best time of a call on one thread, and the share from 0 to 1 of the multiply-adds that run in integers."""

    latency_ms: float
    float_latency_ms: float
    integer_share: float

    @property
    def speedup(self) -> float:
        """Float time over quantized time."""
        return self.float_latency_ms / self.latency_ms


def measure_speed(
    reference: ir.Model,
    model: ir.Model,
    runtime: Runtime,
    feed: Feed,
    seconds: float = 1.0,
    runner: Runner | None = None,
) -> Speed:
    """The models take turns, so that a busy machine slows both alike: for `seconds`, but at least three times.

    `runner` is the model in its runtime, if that is open already.
    """
    runner = runner or runtime.open(model)
    share, runs = runner.integer_share(feed), [runner.run, Runtime().open(reference).run]
    # A thread's own clock stops while others have the CPU, but it misses a GPU, and is coarse on Windows.
    clock = time.perf_counter if runtime.leaves_thread or sys.platform == "win32" else time.thread_time
    best, deadline = [math.inf, math.inf], time.perf_counter() + seconds
    with threadpool_limits(1):  # In low memory mode, BLAS would bring threads of its own.
        for done in range(_MAX_ROUNDS):
            if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for index, run in enumerate(runs):
                start = clock()
                run(feed)
                best[index] = min(best[index], 1000 * (clock() - start))
    return Speed(best[0], best[1], share)
