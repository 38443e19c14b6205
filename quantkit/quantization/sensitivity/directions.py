"""Where a backward pass starts: random directions at the outputs, weighted so that every quantity counts alike."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.evaluation.parts import Part, channel_axis
from quantkit.graph.edit import is_float, is_op, name_of
from quantkit.graph.traits import DECIDING_OPS
from quantkit.numerics.affine import Array
from quantkit.quantization import tuning


def deciding_tensors(graph: ir.Graph) -> list[Part]:
    """The scores and boxes by which classes or rows are chosen. No gradient passes a choice, yet they decide it."""
    read = (value for node in graph if is_op(node, *DECIDING_OPS) for value in node.inputs[:2])
    names = dict.fromkeys(name_of(value) for value in read if value and is_float(value) and value.producer())
    return [Part(name, name) for name in names]


class Directions:
    """Scales each part's noise by its own energy, as measured on some forward passes."""

    def __init__(self, parts: Sequence[Part], passes: Iterable[Mapping[str, Array]]) -> None:
        energies = [[_channel_energies(part, tensors[part.output]) for part in parts] for tensors in passes]
        weights = {part: _weights(own) for part, own in zip(parts, zip(*energies, strict=True), strict=True)}
        self._weights = {part: own for part, own in weights.items() if own is not None}

    def draw(self, tensors: Mapping[str, Array], random: np.random.Generator) -> dict[str, Array]:
        """One direction for each tensor that has parts."""
        directions = {part.output: np.zeros(tensors[part.output].shape, np.float32) for part in self._weights}
        for part, weights in self._weights.items():
            view = part.of(directions[part.output])
            is_finite = np.isfinite(part.of(tensors[part.output]))
            view += random.standard_normal(view.shape, np.float32) * weights * is_finite
        return directions


def _channel_energies(part: Part, tensor: Array) -> Array:
    """Sums of squares, shaped to broadcast over the part. Probabilities share one unit, and so count as one channel."""
    values = np.square(np.nan_to_num(part.of(tensor), posinf=0, neginf=0), dtype=float)
    if values.ndim < 2 or part.is_probability:
        return np.asarray(values.sum())
    channels = channel_axis(values.shape)
    return np.asarray(values.sum(tuple(axis for axis in range(values.ndim) if axis != channels), keepdims=True))


def _weights(passes: Sequence[Array]) -> Array | None:
    steady = len({energies.shape for energies in passes}) == 1
    energies = np.mean(passes, axis=0) if steady else np.mean([energies.sum() for energies in passes])
    if not energies.sum() > 0:
        return None
    # A channel far quieter than the rest is another quantity, such as a score beside pixel positions.
    live = energies > 1e-14 * energies.mean()
    boost = np.where(live, np.maximum(tuning.QUIET * energies.mean() / np.where(live, energies, 1), 1), 1)
    return np.asarray(np.sqrt(boost / energies.sum()), np.float32)
