"""How the float values of a tensor lie in the range that its quantizer covers."""

import numpy as np
import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Counterpart, live_range
from quantkit.analysis.results import QuantizedTensor
from quantkit.calibration.histogram import Histogram
from quantkit.numerics.affine import Array

_PLOTTED_BINS = 96


class RangeUsage:
    """Gathers a `QuantizedTensor`. Values are counted as the quantizer meets them, with equalization applied."""

    def __init__(self, counterpart: Counterpart, value: ir.Value) -> None:
        assert counterpart.affine is not None
        self.counterpart, self._affine, self._live = counterpart, counterpart.affine, live_range(value)
        self._histogram = Histogram.of(np.zeros(0), 0)
        self._low = self._high = 0.0
        self._clipped = self._seen = 0

    def add(self, real: Array) -> None:
        """Count the float tensor of one batch."""
        values = self.counterpart.rescaled(real)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not np.isfinite([low, high]).all():
            return
        self._histogram.merge(Histogram.of(values, max(-low, high)))
        self._low, self._high, self._seen = min(self._low, low), max(self._high, high), self._seen + values.size
        bottom, top = self._affine.bounds
        if low < bottom or high > top:
            live, slack = self.counterpart.rescaled(np.clip(real, *self._live)), self._affine.scale
            self._clipped += int(np.count_nonzero((live < bottom - slack) | (live > top + slack)))

    def result(self) -> QuantizedTensor:
        """The histogram spans both the values and the quantizer's range."""
        counts, edges = self._histogram.bins(self._low, self._high)
        bottom, top = self._affine.bounds
        plotted = np.linspace(min(self._low, bottom), max(self._high, top), _PLOTTED_BINS + 1)
        below = np.interp(plotted[1:-1], edges, np.concatenate([[0], np.cumsum(counts)]))
        used = 100 * (min(self._high, top) - max(self._low, bottom)) / (top - bottom)
        clipped = 100 * self._clipped / max(self._seen, 1)
        counts = np.diff(below, prepend=0, append=counts.sum())
        return QuantizedTensor(self.counterpart.name, bottom, top, clipped, used, counts, plotted, self._affine.bits)
