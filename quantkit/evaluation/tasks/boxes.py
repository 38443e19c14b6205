"""Boxes as rows of (left, top, right, bottom, score, class): overlap, suppression and matching."""

import numpy as np

from quantkit.numerics.affine import Array

SCORE, CLASS = 4, 5
NO_BOXES: Array = np.zeros((0, 6))

_SUPPRESSING_OVERLAP, _MATCHING_OVERLAP = 0.45, 0.5
_MOST_CANDIDATES = 1000


def best_first(boxes: Array, least_score: float) -> Array:
    """The finite boxes that score above `least_score`."""
    boxes = boxes[(boxes[:, SCORE] > least_score) & np.isfinite(boxes).all(axis=1)]
    return boxes[np.argsort(-boxes[:, SCORE], kind="stable")[:_MOST_CANDIDATES]]


def _overlaps(box: Array, others: Array) -> Array:
    """The intersection over union with each of the others, and 0 for those of another class."""
    shared = (np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
    union = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(axis=1) - shared
    # A box without area still overlaps itself.
    overlaps = np.divide(shared, union, out=(others[:, :4] == box[:4]).all(axis=1).astype(float), where=union > 0)
    return np.where(others[:, CLASS] == box[CLASS], overlaps, 0)


def suppressed(boxes: Array) -> Array:
    """Non-maximum suppression within each class, of boxes that come best first."""
    keep = np.ones(len(boxes), bool)
    for index, box in enumerate(boxes):
        if keep[index]:
            keep[index + 1 :] &= _overlaps(box, boxes[index + 1 :]) < _SUPPRESSING_OVERLAP
    return boxes[keep]


def matches(wanted: Array, found: Array) -> int:
    """How many of `wanted` have a box of their own among `found`."""
    free = np.ones(len(found), bool)
    for box in wanted if len(found) else ():
        overlaps = _overlaps(box, found) * free
        if overlaps.max() >= _MATCHING_OVERLAP:
            free[overlaps.argmax()] = False
    return int((~free).sum())
