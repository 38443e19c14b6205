"""What is summed up for one layer while the samples pass."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.analysis.layerwise.matching import Checkpoint
from quantkit.analysis.layerwise.range_usage import RangeUsage
from quantkit.data.dataset import Batch
from quantkit.numerics.affine import Array
from quantkit.numerics.metrics import ErrorEnergy, decibels


class LayerStatistics:
    """A layer's own and built-up error, and the range usage of each of its quantized tensors."""

    def __init__(self, checkpoint: Checkpoint, floats: Mapping[str, ir.Value]) -> None:
        self.result = checkpoint.result
        self.ranges = [RangeUsage(tensor, floats[tensor.name]) for tensor in checkpoint.tensors if tensor.affine]
        self.own, self.accumulated = ErrorEnergy(), ErrorEnergy()
        self._channel_sums: list[Array] = []

    def add(
        self,
        batch: Batch,
        truth: Mapping[str, Array],
        stored: Mapping[str, Array],
        isolated: Mapping[str, tuple[Array, Array]],
    ) -> None:
        """Count one batch: the float model's tensors, the file's, and the layers' results in isolation."""
        expected, actual = (
            batch.real(truth[self.result.name]),
            batch.real(self.result.decode(stored[self.result.stored])),
        )
        self.accumulated.add(expected, actual)
        self.own.add(*map(batch.real, isolated[self.result.name]))
        for usage in self.ranges:
            usage.add(batch.real(truth[usage.counterpart.name]))
        if expected.ndim >= 2 and expected.size:
            rows = [side.reshape(*side.shape[:2], -1) for side in (expected, actual)]
            self._channel_sums.append(np.stack([np.einsum("rcp,rcp->c", rows[0], side) for side in rows]))

    @property
    def own_sqnr_db(self) -> float:
        """Against the true signal, too: a layer whose input was erased has none of its own, but is not at fault."""
        if self.own.is_ruined:
            return self.own.sqnr_db
        return decibels(float(max(self.accumulated.signal, self.own.signal)), float(self.own.noise))

    def channel_gains(self) -> tuple[Array, float] | None:
        """The factor by which each channel best matches the file's, and the share of the error that these explain."""
        if len({sums.shape for sums in self._channel_sums}) != 1 or not self.accumulated.noise:
            return None
        signal, product = np.array(self._channel_sums, np.float64).sum(axis=0)
        is_live = (signal > 0) & (product > 0) & np.isfinite(signal + product)
        gains = np.divide(product, signal, out=np.ones_like(signal), where=is_live)
        explained = np.sum((gains[is_live] - 1) ** 2 * signal[is_live])
        return gains.astype(np.float32), float(explained / float(self.accumulated.noise))
