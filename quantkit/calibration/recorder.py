"""Keeps what the later steps need of the calibration pass, which spares them passes of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from threading import Lock

import numpy as np

from quantkit.calibration.layer_targets import TargetSampler
from quantkit.calibration.probe import Observation
from quantkit.calibration.samples import Reservoir, Samples
from quantkit.calibration.summary import HIGH, LOW
from quantkit.data.dataset import Batch
from quantkit.evaluation.parts import Part
from quantkit.numerics.affine import Array

# Scores mark the samples that hold objects, so they get more than other parts do.
_PEAKS_OF_SCORES, _PEAKS_OF_VALUES, _MOST_PEAKS = 12, 2, 16
_MOST_PARTS = 6
_SIGNS = np.array([[-1.0], [1.0]])


class Recorder:
    """Keeps some samples, notes which have the largest outputs, and takes the targets for fitting from them."""

    def __init__(self, limit: int, parts: Sequence[Part], sampler: TargetSampler) -> None:
        self.samples, self._sampler = Samples.split([]), sampler
        self.tensors: Sequence[str] = [*(part.output for part in parts), *sampler.tensors]
        self._reservoir, self._lock = Reservoir(limit), Lock()
        self._is_tested: dict[int, bool] = {}
        ranked = sorted(parts, key=lambda part: not part.is_probability)
        self._peaks: dict[Part, list[tuple[float, Batch]]] = {part: [] for part in ranked[:_MOST_PARTS]}
        # How far each tensor's channels went below and above zero, in the test samples and in the other kept ones.
        self._extents: dict[bool, dict[str, Array]] = {True: {}, False: {}}

    def stream(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """All batches. The kept ones come last, once they are known."""
        yield from self._reservoir.overflow(batches)
        self.samples = Samples.split(self._reservoir.batches)
        self._is_tested = {id(batch): False for batch in self.samples.used}
        self._is_tested |= {id(batch): True for batch in self.samples.test}
        self._sampler.expect(self.samples.used)
        yield from self._reservoir.batches

    def see(self, batch: Batch, values: Mapping[str, Array], observed: Mapping[str, Observation]) -> None:
        """Take note of one batch."""
        self._sampler.see(batch, values)
        is_tested = self._is_tested.get(id(batch))
        with self._lock:
            if not is_tested:
                self._rank(batch, values)
            if is_tested is not None:
                _widen(self._extents[is_tested], observed)

    @property
    def peaks(self) -> list[Batch]:
        """The samples with the largest outputs."""
        ranked = (peaks[rank][1] for rank in range(_PEAKS_OF_SCORES) for peaks in self._peaks.values() if peaks[rank:])
        return list({id(batch): batch for batch in ranked}.values())[:_MOST_PEAKS]

    @property
    def extents(self) -> dict[str, tuple[Array, Array]]:
        """[2, channels]: how far the test samples went below and above zero, and how far the other kept ones did."""
        pairs = {name: (own, self._extents[False].get(name, own)) for name, own in self._extents[True].items()}
        return {name: pair for name, pair in pairs.items() if pair[0].shape == pair[1].shape}

    def _rank(self, batch: Batch, values: Mapping[str, Array]) -> None:
        for part, peaks in self._peaks.items():
            height = float(np.nan_to_num(np.abs(part.of(values[part.output]).astype(np.float32)).max(initial=0)))
            peaks.append((height, batch))
            peaks[:] = sorted(peaks, key=lambda peak: (-peak[0], peak[1].names))[
                : _PEAKS_OF_SCORES if part.is_probability else _PEAKS_OF_VALUES
            ]


def _widen(extents: dict[str, Array], observed: Mapping[str, Observation]) -> None:
    for name, (_, figures, *_) in observed.items():
        extent = (figures[..., [LOW, HIGH]].swapaxes(1, 2) * _SIGNS).max(axis=0, initial=0)
        known = extents.get(name, extent)
        if known.shape != extent.shape:
            known, extent = (side.max(axis=1, keepdims=True, initial=0) for side in (known, extent))
        extents[name] = np.maximum(known, extent)
