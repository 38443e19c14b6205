"""Pairs patches of a layer's quantized input with the float layer's outputs, as rows of a regression."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.weights.layer_targets import LayerTarget, block_members

# A layer's stored input for one sample, and its reconstruction target.
Pair = tuple[Array, LayerTarget]


class Patches(NamedTuple):
    """[groups, depth, rows] inputs and the [groups, outputs, rows] that the layer should make of them."""

    inputs: Array
    outputs: Array

    def residual(self, weights: Array) -> Array:
        """What [groups, outputs, depth] weights leave unexplained."""
        return np.asarray(self.outputs - weights @ self.inputs)


class BlockMeans(NamedTuple):
    """The mean patch and output in each block of each sample, and how many positions each block has."""

    means: Patches
    counts: Array


def overall_mean(parts: Sequence[BlockMeans]) -> Patches:
    """A bias shifts every position at once, so it needs a mean far more exact than a few rows could give."""
    total = sum(float(part.counts.sum()) for part in parts)
    sums = ([side @ (part.counts / np.float32(total))[:, None] for side in part.means] for part in parts)
    return Patches(*(np.sum(sides, axis=0) for sides in zip(*sums, strict=True)))


class Im2col:
    """Reads rows for one layer. Threads may share it."""

    def __init__(self, layer: Layer, plan: Plan, pairs: Sequence[Pair]) -> None:
        self._layer, self._factors = layer, plan.output_factors(layer)
        affine = plan.source(layer)
        self._scale, self._zero = (affine.scale, affine.zero_point) if affine else (1.0, 0)
        self._windows = {shapes: layer.window(*shapes) for shapes in _by_shape(pairs)}

    def block_means(self, pairs: Sequence[Pair]) -> BlockMeans:
        """Over all positions of the samples."""
        patches, outputs, counts = [], [], []
        for shapes, alike in _by_shape(pairs).items():
            members = [block_members(size) for size in shapes[1][2:]]
            sizes = reduce(np.multiply.outer, [each.sum(axis=0) for each in members], np.float32(shapes[1][0])).ravel()
            readers = self._windows[shapes].readers(members)
            for x, target in alike:
                patches.append(_sum_by_tap(np.subtract(x, self._zero, dtype=np.float32), readers))
                outputs.append(target.block_sums)
                counts.append(sizes)
        count, by_group = np.concatenate(counts), (self._layer.groups, -1, sum(map(len, counts)))
        inputs = np.concatenate(patches, axis=1).reshape(by_group) * (np.float32(self._scale) / count)
        return BlockMeans(Patches(inputs, np.concatenate(outputs).T.reshape(by_group) * self._factors / count), count)

    def rows(self, pairs: Sequence[Pair], blocks: BlockMeans, mean: Patches) -> Patches:
        """The rows to fit on, less their mean: single positions, and the blocks, weighted."""
        single = self._positions(pairs, mean)
        if self._layer.stored.ndim == 2 or blocks.counts.max() < 2:
            return single
        weight = np.sqrt(tuning.SMOOTH_WEIGHT * single.inputs.shape[2] * blocks.counts / blocks.counts.sum())
        smooth = [(side - centre) * weight for side, centre in zip(blocks.means, mean, strict=True)]
        return Patches(*(np.concatenate(sides, axis=2) for sides in zip(single, smooth, strict=True)))

    def _positions(self, pairs: Sequence[Pair], mean: Patches) -> Patches:
        patches, values = [], []
        for shapes, alike in _by_shape(pairs).items():
            images, positions = np.divmod(np.concatenate([e.places for _, e in alike]), math.prod(shapes[1][2:]))
            sources = self._windows[shapes].read_by(positions)
            flat = np.maximum(sources, 0) + images * math.prod(shapes[0][2:])
            by_sample = np.split(flat, np.cumsum([len(target.places) for _, target in alike])[:-1], axis=1)
            taken = [
                x.swapaxes(0, 1).reshape(x.shape[1], -1).take(at, 1)
                for (x, _), at in zip(alike, by_sample, strict=True)
            ]
            patches.append(np.concatenate(taken, axis=2))
            if sources.min(initial=0) < 0:
                np.copyto(patches[-1], self._zero, casting="unsafe", where=sources < 0)
            values += [target.values for _, target in alike]
        inputs = np.concatenate(patches, axis=2, dtype=np.float32).reshape(*mean.inputs.shape[:2], -1)
        inputs *= self._scale
        inputs -= mean.inputs + np.float32(self._zero * self._scale)
        outputs = np.concatenate(values).T.reshape(*mean.outputs.shape[:2], -1)
        return Patches(inputs, outputs * self._factors - mean.outputs)


def _sum_by_tap(x: Array, readers: Sequence[Array]) -> Array:
    """[channels * taps, blocks], given each axis's [inputs, taps, blocks] counts of reads."""
    sums = x.sum(axis=0) if len(x) != 1 else x[0]
    for reads in readers[::-1]:
        summed = sums.reshape(-1, len(reads)) @ reads.reshape(len(reads), -1)
        sums = np.moveaxis(summed.reshape(*sums.shape[:-1], *reads.shape[1:]), (-2, -1), (0, 1))
    axes = 2 * len(readers)
    by_tap = sums.transpose(axes, *range(0, axes, 2), *range(1, axes, 2))
    return np.asarray(by_tap.reshape(-1, math.prod(reads.shape[2] for reads in readers)))


def _by_shape(pairs: Sequence[Pair]) -> dict[tuple[tuple[int, ...], tuple[int, ...]], list[Pair]]:
    groups = defaultdict(list)
    for x, target in pairs:
        groups[x.shape, target.shape].append((x, target))
    return groups
