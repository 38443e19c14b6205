"""Unpacks the sparse constants of a .tflite file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantkit.numerics.affine import Array


def densified(values: Array, shape: Sequence[int], sparsity: Any) -> Array:
    """The whole tensor, from its stored values and the schema's SparsityParametersT.

    The axes, followed by those within a block, are walked in the traversal order. Each is dense, or else lists the
    indices that are present under each position of the axes before it.
    """
    places = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.arraySegments is None:
            if len(places) * level.denseSize > np.prod(shape):
                raise ValueError(level.denseSize)
            counts, indices = level.denseSize, np.tile(np.arange(level.denseSize), len(places))
        else:
            counts, indices = np.diff(np.asarray(level.arraySegments.values, np.int64)), level.arrayIndices.values
            if np.sum(counts) != len(indices):
                raise ValueError(counts)
        places = np.column_stack([places.repeat(counts, axis=0), np.asarray(indices, np.int64)])
    levels = np.argsort(sparsity.traversalOrder)
    coordinates = places.T[levels[: len(shape)]]
    for axis, level in zip(() if sparsity.blockMap is None else sparsity.blockMap, levels[len(shape) :], strict=True):
        coordinates[axis] = coordinates[axis] * sparsity.dimMetadata[level].denseSize + places[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates)] = values
    return dense
