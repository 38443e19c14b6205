"""The plans that an engine keeps, within a budget of memory."""

import random
from collections.abc import Hashable

from quantkit.engine.runtime.runners import Runner

BUDGET_BYTES = 256 * 2**20


class PlanCache:
    """Any thread may read it, and one at a time may add to it.

    The plan to forget is drawn at random. Forgetting the oldest would miss on every call of a cycle that is one shape
    too long; this way the share of misses grows from zero with the excess.
    """

    def __init__(self) -> None:
        self._runners: dict[Hashable, Runner] = {}
        self._sizes: dict[Hashable, int] = {}
        self._random = random.Random(0)
        self.get = self._runners.get
        self.nbytes = 0

    def add(self, key: Hashable, runner: Runner, nbytes: int) -> None:
        """Keep this plan, even if it is over the budget by itself."""
        while self._sizes and self.nbytes + nbytes > BUDGET_BYTES:
            forgotten = self._random.choice(list(self._sizes))
            self.nbytes -= self._sizes.pop(forgotten)
            del self._runners[forgotten]
        self._runners[key], self._sizes[key] = runner, nbytes
        self.nbytes += nbytes
