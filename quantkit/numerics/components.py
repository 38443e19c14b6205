"""The connected components of an undirected graph."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

import numpy as np

from quantkit.numerics.affine import Array

T = TypeVar("T", bound=Hashable)


def partition(items: Iterable[T], groups: Iterable[list[T]]) -> list[list[T]]:
    """The smallest parts that keep each group together, in the order of the items."""
    index = {item: number for number, item in enumerate(items)}
    numbered = [np.array([index[item] for item in group]) for group in groups]
    parts: dict[int, list[T]] = {}
    for item, label in zip(index, connected_labels(len(index), [(g[1:], g[:-1]) for g in numbered]), strict=True):
        parts.setdefault(int(label), []).append(item)
    return list(parts.values())


def connected_labels(count: int, edges: list[tuple[Array, Array]]) -> Array:
    """For each of `count` numbers, the lowest that the edges connect it with."""
    labels = np.arange(count)
    first, second = (np.concatenate([labels[:0], *(edge[side] for edge in edges)]) for side in (0, 1))
    while not np.array_equal(a := labels[first], b := labels[second]):
        np.minimum.at(labels, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(jumped := labels[labels], labels):
            labels = jumped
    return labels
