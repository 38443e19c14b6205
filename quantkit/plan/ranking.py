"""Ranks upgrades by the noise that they remove for their cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantkit.plan.upgrades import Upgrade, Upgrades


class Expense(NamedTuple):
    """What an upgrade adds to the model's time and to its size, and what its new peak of memory counts as."""

    time: float
    size: float = 0.0
    memory: float = 0.0


class Remedy(NamedTuple):
    """With all that it `needs`, only this share of each source's noise is `left`."""

    needs: Upgrades
    left: Mapping[Any, float]


@dataclass(frozen=True)
class Offers:
    """The noise of each source, such as a tensor or a layer's weights, and what can be done about it."""

    noise: Mapping[Any, float]
    remedies: Sequence[Remedy]
    expenses: Mapping[Upgrade, Expense]

    def cost(self, upgrades: Iterable[Upgrade]) -> float:
        """As a share of the model's time. Doubling its size counts as much as doubling that."""
        expenses = [self.expenses[upgrade] for upgrade in upgrades]
        return math.fsum(e.time + e.size for e in expenses) + max((e.memory for e in expenses), default=0)


class Choice(NamedTuple):
    """Some upgrades, the noise that is estimated to be left with them, and their cost."""

    upgrades: Upgrades
    noise: float
    cost: float


def ranked(
    offers: Offers, given: Upgrades = frozenset(), allows: Callable[[Upgrades], bool] = bool
) -> Iterator[Choice]:
    """Ever larger choices from the `given` one on, each grown by the remedy that removes most noise for its cost.

    A remedy is passed over if it would lead to a choice that `allows` does not.
    """
    helping, treating = defaultdict[Upgrade, list[Remedy]](list), defaultdict[Any, list[Remedy]](list)
    for remedy in offers.remedies:
        for upgrade in remedy.needs:
            helping[upgrade].append(remedy)
        for source in remedy.left:
            treating[source].append(remedy)
    chosen, noise = frozenset[Upgrade](), dict(offers.noise)

    def lowered(extra: Upgrades) -> dict[Any, float]:
        after: dict[Any, float] = {}
        for remedy in (each for upgrade in extra for each in helping[upgrade] if each.needs - extra <= chosen):
            for source, share in remedy.left.items():
                after[source] = min(after.get(source, noise[source]), share * offers.noise[source])
        return after

    def rate(extra: Upgrades) -> float:
        return math.fsum(noise[source] - left for source, left in lowered(extra).items()) / (offers.cost(extra) + 1e-12)

    rates, extra = {remedy.needs: rate(remedy.needs) for remedy in offers.remedies}, given
    while True:
        noise |= lowered(extra)
        chosen |= extra
        yield Choice(chosen, math.fsum(noise.values()), offers.cost(chosen))
        # Only the rates of remedies that share an upgrade with one for the same sources have changed.
        near = [remedy for upgrade in extra for remedy in helping[upgrade]]
        near += [other for source in {source for each in near for source in each.left} for other in treating[source]]
        for needs in {each.needs for upgrade in {u for r in near for u in r.needs} for each in helping[upgrade]}:
            if needs in rates:
                rates[needs] = rate(needs - chosen)
        extra = frozenset()
        while not (extra and allows(chosen | extra)):
            if not rates:
                return
            del rates[best := max(rates, key=rates.__getitem__)]
            extra = best - chosen
