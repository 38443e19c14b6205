"""Measures how much of a tensor's rounding noise is left under a scale that is computed at run time.

In a transformer a few tokens of a few samples hold values many times larger than the rest. A static scale has to cover
those, while one for each call or for each token covers only what is there.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.edit import name_of
from quantkit.graph.layers import Layer
from quantkit.numerics.affine import Array
from quantkit.plan.upgrades import RUN_TIME_SCALES, Kind
from quantkit.quantization.ranges import Seen


class RunTimeRanges:
    """Watches the inputs of some layers in the backward passes."""

    def __init__(self, layers: Iterable[Layer], table: CalibrationTable) -> None:
        self._readers, self._table = {layer.input: layer for layer in layers}, table
        self._noise: dict[ir.Value, list[list[float]]] = defaultdict(list)

    def see(self, value: ir.Value, gradient: Array, rows: Array) -> None:
        """Count one pass. Equalization will even out the channels, about by the square root of their ranges."""
        if (layer := self._readers.get(value)) is None or not rows.size:
            return
        by_channel = map(layer.channel_first, (gradient, rows))
        gradient, rows = (np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in by_channel)
        extent = Seen.of(self._table.tensors[name_of(value)]).extent
        extent = extent.max(axis=1, keepdims=True) if layer.channels_last else extent
        size = np.sqrt(extent.sum(axis=0) + 1e-3 * extent.max() + 1e-30).astype(np.float32)
        weights, even = np.square(gradient * size).sum(axis=1, dtype=float), rows / size
        ends = np.maximum([-even.min(axis=1), even.max(axis=1)], 0).astype(float)
        largest = ends.max(axis=0) + 1e-30
        spans = (extent / size).max(axis=1).sum(), ends.max(axis=1).sum(), largest * (ends / largest).max(axis=1).sum()
        self._noise[value].append([float(np.sum(weights * span**2)) for span in spans])

    def shares(self) -> dict[tuple[str, Kind], float]:
        """By tensor and kind of scale, the share of the noise under a static scale that remains."""
        shares = {}
        for value, passes in self._noise.items():
            static, *others = map(math.fsum, zip(*passes, strict=True))
            for kind, noise in zip(RUN_TIME_SCALES, others, strict=True):
                shares[name_of(value), kind] = noise / static if 0 < noise < static < math.inf else 1.0
        return shares
