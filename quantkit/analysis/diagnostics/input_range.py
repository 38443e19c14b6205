"""Notices data that a quantized model was not calibrated for, such as 0..255 pixels for normalized ones."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.graph.edit import is_op, name_of, optional_input, required_input
from quantkit.graph.qdq import LEVEL_TYPES, quantizer_of
from quantkit.graph.session import Session
from quantkit.graph.traits import PREPARING_OPS
from quantkit.numerics.affine import Affine, Array

_FAR_SHARE = 0.05
_SLIVER = 8 / 255


def range_warnings(model: ir.Model, feeds: Sequence[Feed]) -> list[str]:
    """A sentence for each input of a loaded model whose values in these few feeds do not suit its quantizer."""
    warnings = []
    for value in model.graph.inputs:
        node = _first_quantizer(value)
        affine = quantizer_of(node, types=LEVEL_TYPES) if node else None
        if node and affine:
            tensor = name_of(required_input(node))
            session = Session(model, [tensor], optimize=False)
            if problem := _mismatch([session.run(feed)[tensor] for feed in feeds], affine):
                low, high = _extremes([feed[name_of(value)] for feed in feeds])
                bounds = ", {:.3g} to {:.3g}".format(*affine.bounds) if tensor == value.name else ""
                warnings.append(
                    f"Input {value.name!r} runs from {low:.3g} to {high:.3g}, which {problem} the range that the "
                    f"model was calibrated for{bounds}. Check that the data is preprocessed as it was then."
                )
    return warnings


def _first_quantizer(value: ir.Value) -> ir.Node | None:
    while True:
        readers = value.consumers()
        for node in readers:
            if node.op_type == "QuantizeLinear" and optional_input(node, 0) is value:
                return node
        preparing = [node for node in readers if is_op(node, *PREPARING_OPS)]
        if not preparing:
            return None
        value = preparing[0].outputs[0]


def _extremes(tensors: list[Array]) -> tuple[float, float]:
    filled = [tensor for tensor in tensors if tensor.size] or [np.zeros(1)]
    return min(float(tensor.min()) for tensor in filled), max(float(tensor.max()) for tensor in filled)


def _mismatch(tensors: list[Array], affine: Affine) -> str | None:
    low, high = affine.bounds
    margin = (high - low) / 2
    far = sum(np.count_nonzero((tensor < low - margin) | (tensor > high + margin)) for tensor in tensors)
    if far > _FAR_SHARE * sum(tensor.size for tensor in tensors):
        return "is far outside"
    least, greatest = _extremes(tensors)
    return "fills only a sliver of" if 0 < greatest - least < _SLIVER * (high - low) else None
