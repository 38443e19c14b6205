"""Pairs patches of a layer's quantized input with the float layer's outputs, as rows of a regression."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.layer_targets import LayerTarget
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan

# A layer's stored input for one sample, and its reconstruction target.
Pair = tuple[Array, LayerTarget]


@dataclass(frozen=True)
class Patches:
    """[groups, depth, rows] inputs and the [groups, outputs, rows] that the layer should make of them."""

    inputs: Array
    outputs: Array

    def residual(self, weights: Array) -> Array:
        """What [groups, outputs, depth] weights leave unexplained."""
        return np.asarray(self.outputs - weights @ self.inputs)


class Im2col:
    """Reads rows for one layer. Threads may share it."""

    def __init__(self, layer: Layer, plan: Plan, pairs: Sequence[Pair]) -> None:
        self._layer, self._factors = layer, plan.output_factors(layer)
        affine = plan.source(layer)
        self._scale, self._zero = (affine.scale, affine.zero_point) if affine else (1.0, 0)
        self._windows = {shapes: layer.window(*shapes) for shapes in _by_shape(pairs)}

    def sums(self, pairs: Sequence[Pair]) -> tuple[Array, Array, int]:
        """The sum of all patches and of all outputs, and their number.

        A bias shifts every position at once, so it needs a mean far more exact than a few rows could give.
        """
        patches, outputs, count = [], [], 0
        for shapes, alike in _by_shape(pairs).items():
            total = np.zeros(shapes[0], np.float32 if alike[0][0].dtype.kind == "f" else np.int32)
            for x, target in alike:
                total += x
                outputs.append(target.total)
            centred = total.sum(axis=0, dtype=float) - self._zero * len(alike) * len(total)
            patches.append(self._windows[shapes].sum_by_tap(centred) * self._scale)
            count += len(alike) * shapes[1][0] * math.prod(shapes[1][2:])
        by_group = (self._layer.groups, -1, 1)
        outputs_total = np.sum(outputs, axis=0, dtype=float).reshape(by_group) * self._factors
        return np.sum(patches, axis=0).reshape(by_group), outputs_total, count

    def rows(self, pairs: Sequence[Pair], mean: Patches) -> Patches:
        """The rows at the targets' positions, less their mean."""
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


def _by_shape(pairs: Sequence[Pair]) -> dict[tuple[tuple[int, ...], tuple[int, ...]], list[Pair]]:
    groups = defaultdict(list)
    for x, target in pairs:
        groups[x.shape, target.shape].append((x, target))
    return groups
