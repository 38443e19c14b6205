"""Ranks what to give more precision, by the noise that this removes for its cost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from quantkit.numerics.metrics import decibels

T = TypeVar("T")

CANDIDATES = 6
_FREE = 1e-9


@dataclass(frozen=True)
class Promotion(Generic[T]):
    """What gets more precision, and how much that is estimated to lower the noise."""

    chosen: tuple[T, ...]
    gain_db: float


def promotions(
    steps: Callable[[tuple[T, ...]], list[tuple[T, ...]]],
    noise: Callable[[tuple[T, ...]], float],
    cost: Callable[[tuple[T, ...]], float],
    allowance: float,
) -> Iterator[Promotion[T]]:
    """Ever larger choices. `steps` gives what may be added to a choice, the most promising first."""
    chosen, total = tuple[T, ...](), noise(())
    left, spent = total, cost(())
    while True:
        affordable = (trial for step in steps(chosen) if cost(trial := chosen + step) <= allowance)
        trials = [(trial, noise(trial), cost(trial)) for trial in islice(affordable, CANDIDATES)]
        if not trials:
            return
        rates = [(left - after) / max(price - spent, _FREE) for _, after, price in trials]
        chosen, left, spent = trials[rates.index(max(rates))]
        yield Promotion(chosen, decibels(total, left))
