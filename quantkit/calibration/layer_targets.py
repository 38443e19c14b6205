"""Reconstruction targets: what the float layers compute, at a few positions of each sample."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.calibration.large_inputs import in_groups
from quantkit.data.dataset import Batch
from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array

# Layers with this many inputs to fit get all the rows, and shallower ones fewer.
_DEEP = 256


class LayerTarget(NamedTuple):
    """[rows, channels] values of an output of `shape`, their flat places in it, and each channel's sum everywhere."""

    shape: tuple[int, ...]
    places: Array
    values: Array
    total: Array

    def copied(self, counts: Array | None) -> "LayerTarget":
        """For a layer that computes each channel so many times."""
        if counts is None:
            return self
        shape = (self.shape[0], int(counts.sum()), *self.shape[2:])
        return LayerTarget(shape, self.places, self.values.repeat(counts, axis=1), self.total.repeat(counts))


# By layer name, for each sample.
LayerTargets = dict[str, list[LayerTarget]]


class TargetSampler:
    """Samples each layer's output for each of some batches, from whichever pass runs them first."""

    def __init__(self, layers: Sequence[Layer], most_rows: int) -> None:
        self.tensors: Sequence[str] = [name_of(layer.output) for layer in layers]
        self.layers = list(layers)
        self._rows = np.clip([layer.weights[0, 0].size / _DEEP for layer in layers], 1 / 4, 1) * most_rows
        self._batches: Sequence[Batch] = ()
        self._numbers: dict[int, int] = {}
        self._taken: dict[int, dict[str, LayerTarget]] = {}

    def expect(self, batches: Sequence[Batch]) -> None:
        """Name the batches. Their number sets how many rows each gives, so targets for others are dropped."""
        numbers = {id(batch): number for number, batch in enumerate(batches)}
        if numbers != self._numbers:
            self._batches, self._numbers, self._taken = batches, numbers, {}

    def see(self, batch: Batch, values: Mapping[str, Array]) -> None:
        """Take the batch's targets, if it is an expected one."""
        if id(batch) not in self._numbers or not self.layers:
            return
        number, rows = self._numbers[id(batch)], np.ceil(self._rows / len(self._batches)).astype(int)
        spread = np.arange(rows.max(initial=0)) + np.random.default_rng(number).random(rows.max(initial=0))
        self._taken.setdefault(number, {}).update(
            (name, _sampled(layer.channel_first(values[name]), spread[:count]))
            for layer, name, count in zip(self.layers, self.tensors, rows, strict=True)
            if name in values
        )

    def finish(self, model: ir.Model, shapes: Mapping[str, Sequence[int]], pool: Executor) -> LayerTargets:
        """The targets, after running the batches that no pass has shown."""
        unseen = [batch for number, batch in enumerate(self._batches) if number not in self._taken and self.layers]
        for names in in_groups(self.tensors, shapes) if unseen else ():
            list(pool.map(partial(self._run, Session(model, names)), unseen))
        by_batch = [self._taken.get(number, {}) for number in range(len(self._batches))]
        return {
            layer.name: [taken[name] for taken in by_batch]
            for layer, name in zip(self.layers, self.tensors, strict=True)
        }

    def _run(self, session: Session, batch: Batch) -> None:
        self.see(batch, session.run(batch.feed))


def _sampled(output: Array, spread: Array) -> LayerTarget:
    flat = output.reshape(*output.shape[:2], -1 if output.size else 0)
    available = len(flat) * flat.shape[2]
    places = np.arange(available) if available <= len(spread) else (spread * (available / len(spread))).astype(int)
    images, positions = np.divmod(places, max(flat.shape[2], 1))
    return LayerTarget(output.shape, places, flat[images, :, positions], np.einsum("rcp->c", flat))
