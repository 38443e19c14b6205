"""A smooth model of the output noise that rounding causes, as a function of the channel factors.

(1) Rounding to a step s adds noise of variance s^2 / 12.
(2) A channel with sensitivity g and factor f, in a tensor with step s, therefore adds g (s / f)^2 / 12 at the outputs.
(3) s is the largest of f * range over the channels that share it, divided by the number of steps.
For the gradient, the largest in (3) is replaced by a high power mean, which is smooth.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.plan.weights import Encoding
from quantkit.quantization import tuning
from quantkit.quantization.equalization.channels import Channels
from quantkit.quantization.ranges import ClippingRange

RANGE_POWER = 16
_TINY = 1e-300


@dataclass
class GradientTerms:
    """For each factor, the noise that a larger factor would raise, and the noise that it would lower."""

    raised: Array
    lowered: Array

    def add(self, numbers: Array, raised: Array, lowered: Array) -> None:
        """Count the shares of one source of noise."""
        np.add.at(self.raised, numbers, raised.ravel())
        np.add.at(self.lowered, numbers, lowered.ravel())


class ActivationNoise:
    """The noise of all activations, with their channels side by side in flat arrays."""

    def __init__(
        self, channels: Channels, ranges: Mapping[ir.Value, ClippingRange], steps: Array, symmetric: bool
    ) -> None:
        """`steps` holds the number of steps of each grid."""
        members = [[value for value in grid if value in ranges] for grid in channels.grids]
        values = [value for grid in members for value in grid]
        self._values, self._steps = values, steps
        self._tensor_starts = np.cumsum([0, *(len(ranges[value].sensitivity) for value in values[:-1])])
        self.numbers = np.concatenate([channels.factor_numbers[value] for value in values])
        sizes = [sum(len(ranges[value].sensitivity) for value in grid) for grid in members]
        self.grid_numbers = np.repeat(np.arange(len(sizes)), sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._sensitivity = np.concatenate([ranges[value].sensitivity for value in values])
        self.extent = np.concatenate([ranges[value].extent for value in values], axis=1)
        if symmetric:
            self.extent[:] = self.extent.max(axis=0)

    def ends(self, factors: Array) -> Array:
        """[2, grids]: how far each grid must reach below and above zero."""
        return np.asarray(np.maximum.reduceat(self.extent * factors[self.numbers], self._starts, axis=1))

    def by_channel(self, factors: Array) -> Array:
        """The output noise that each channel's rounding causes."""
        step = (self.ends(factors).sum(axis=0) / self._steps)[self.grid_numbers] / factors[self.numbers]
        return np.asarray(self._sensitivity * np.square(step) / 12)

    def by_tensor(self, factors: Array) -> dict[ir.Value, Array]:
        """The same, cut by tensor."""
        return dict(zip(self._values, np.split(self.by_channel(factors), self._tensor_starts[1:]), strict=True))

    def add_gradient(self, factors: Array, terms: GradientTerms, power: float) -> None:
        """A larger factor makes its own channel's step finer, and every channel's coarser if it stretches the grid."""
        ends, noise = self.ends(factors), self.by_channel(factors)
        weight = (self.extent * factors[self.numbers] / (ends + _TINY)[:, self.grid_numbers]) ** power
        blame = ends / (ends.sum(axis=0) + _TINY) * np.add.reduceat(noise, self._starts)
        blame /= np.add.reduceat(weight, self._starts, axis=1) + _TINY
        terms.add(self.numbers, (weight * blame[:, self.grid_numbers]).sum(axis=0), noise)


class WeightNoise:
    """The noise of one layer's weights, which are divided by its input's factors and multiplied by its output's."""

    def __init__(
        self,
        layer: Layer,
        encoding: Encoding,
        numbers: Sequence[Array],
        variance: Array,
        sensitivity: Array,
        start: Array,
    ) -> None:
        """The `numbers` of the input's and output's factors, `variance` and `sensitivity` are by group."""
        taps = layer.weights.shape[3]
        self._per_channel = encoding.per_channel
        self._inputs, self._outputs = self.numbers = numbers
        self._variance = variance * taps
        self._sensitivity = sensitivity * tuning.LEFT_BY_ERROR_FEEDBACK / (12 * encoding.levels.limit**2)
        # Powers are taken once, of the weights under the starting factors, where float32 can hold them.
        self._start = start[self._inputs]
        sizes = np.abs(layer.weights[..., 0])
        for tap in range(1, taps):
            np.maximum(sizes, np.abs(layer.weights[..., tap]), out=sizes)
        sizes /= self._start[:, None].astype(np.float32)
        self._largest = sizes.max(axis=2).astype(float) + 1e-30
        sizes /= self._largest[..., None].astype(np.float32)
        np.maximum(sizes, 1e-3, out=sizes)
        for _ in range(3):
            sizes *= sizes
        self._eighth_powers = sizes
        self._start_sums = sizes.sum(axis=2)

    def _figures(self, factors: Array) -> tuple[Array, Array, Array, Array]:
        stretch = (np.clip(self._start / factors[self._inputs], 1 / 16, 16) ** 8).astype(np.float32)
        sums = (self._eighth_powers @ stretch[..., None])[..., 0].astype(float)
        largest = self._largest * (sums / self._start_sums) ** (1 / 8) * factors[self._outputs]
        energy = self._variance * np.square(factors[self._inputs])
        step = (largest if self._per_channel else largest.max()) / factors[self._outputs]
        noise = self._sensitivity * np.square(step) * energy.sum(axis=1, keepdims=True)
        return noise, stretch, sums, largest

    def total(self, factors: Array) -> float:
        """The output noise that the layer's rounding causes."""
        return float(self._figures(factors)[0].sum())

    def add_gradient(self, factors: Array, terms: GradientTerms) -> None:
        """A larger input factor shrinks its weights, which helps if they set the step, but makes their errors count."""
        noise, stretch, sums, largest = self._figures(factors)
        blame = noise
        if not self._per_channel:
            weight = (largest / largest.max()) ** RANGE_POWER
            blame = weight * (noise.sum() / weight.sum())
            terms.add(self._outputs.ravel(), blame, noise)
        per_power = blame / sums
        unit = per_power.max() + _TINY
        lowered = ((per_power / unit + 1e-12).astype(np.float32)[:, None] @ self._eighth_powers)[:, 0]
        lowered = lowered * (stretch.astype(float) * unit)
        energy = self._variance * np.square(factors[self._inputs])
        raised = energy / (energy.sum(axis=1, keepdims=True) + _TINY) * noise.sum(axis=1, keepdims=True)
        terms.add(self._inputs.ravel(), raised, lowered)
