"""Finds samples that are nearly the same, such as copies and neighbouring video frames."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantkit.data.dataset import Batch
from quantkit.numerics.affine import Array

_SIGNATURE_LENGTH = 1024
# Samples are alike if their difference has at most this share of the energy of either one's pattern.
_ALIKE = 0.01


def near_duplicates(batches: Sequence[Batch]) -> tuple[Array, list[int]]:
    """Which batches share a sample, as a square matrix, and how many samples of each are like no earlier one."""
    rows = [(index, row) for index, batch in enumerate(batches) for row in _rows(batch)]
    by_shape, same = defaultdict(list), np.eye(len(rows), dtype=bool)
    for number, (_, row) in enumerate(rows):
        by_shape[row.shape].append(number)
    for numbers in by_shape.values():
        same[np.ix_(numbers, numbers)] |= _alike([rows[number][1] for number in numbers])
    alike, counts, counted = np.eye(len(batches), dtype=bool), [0] * len(batches), list[int]()
    owners = np.array([index for index, _ in rows], int)
    for number, owner in enumerate(owners):
        alike[owner, owners[same[number]]] = True
        if not same[number, counted].any():
            counted.append(number)
            counts[owner] += 1
    return alike, counts


def _rows(batch: Batch) -> list[Array]:
    """Each sample's largest input."""
    largest = max(batch.feed.values(), key=np.size)
    return list(batch.real(largest)) if largest.shape[:1] == (batch.count + batch.filler,) else [largest]


def _alike(samples: list[Array]) -> Array:
    signatures, patterns = np.array([_signatures(sample) for sample in samples]).swapaxes(0, 1)
    signatures -= signatures.mean(axis=0)
    lengths, energies = np.square(signatures).sum(axis=1), np.square(patterns).sum(axis=1)
    distances = lengths[:, None] + lengths - 2 * signatures @ signatures.T
    return np.asarray(distances <= _ALIKE * np.minimum.outer(energies, energies) + 1e-12 * lengths)


def _signatures(sample: Array) -> tuple[Array, Array]:
    """Means over runs of values, which noise and small shifts barely move; and the same less each channel's mean."""
    channels = sample.reshape(len(sample) if sample.ndim > 1 and sample.size else 1, -1)
    if not channels.size:
        return np.zeros(0), np.zeros(0)
    run = -(-channels.shape[1] // max(_SIGNATURE_LENGTH // len(channels), 4))
    means = channels[:, : channels.shape[1] // run * run].reshape(len(channels), -1, run).mean(axis=2, dtype=float)
    return means.ravel(), (means - means.mean(axis=1, keepdims=True)).ravel()
