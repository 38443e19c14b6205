"""Factors for the gates of squeeze-and-excitation blocks, most of whose channels stay nearly shut.

A product's factors are those of one operand times those of the other. Equalization chooses only the first, so the
gate's are set beforehand: each channel is stretched until it fills the grid.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op, sole_consumer
from quantkit.graph.rescaling import STEPS_PER_OCTAVE
from quantkit.numerics.affine import Array
from quantkit.plan.placement import Placement, Role
from quantkit.quantization.equalization.channels import upper_bound
from quantkit.quantization.ranges import ClippingRange

_LARGEST = 16


def gate_factors(
    placement: Placement, ranges: Mapping[ir.Value, ClippingRange], factor_numbers: Mapping[ir.Value, Array]
) -> dict[ir.Value, Array]:
    """For each gate that a convolution makes and clips, and for its product if only convolutions read that."""

    def is_convolution(node: ir.Node | None) -> bool:
        return is_op(node, "Conv") and node is not None and placement.roles.get(node) is Role.LAYER

    found = {}
    for gate in placement.tensors:
        reader, extent = sole_consumer(gate), ranges[gate].extent
        if reader is None or not is_op(reader, "Mul") or reader not in placement.roles:
            continue
        (product,) = reader.outputs
        clipped = np.isfinite(upper_bound(placement, gate)) and not extent[0].any() and extent[1].any()
        alone = not factor_numbers[gate].any() and extent.shape == ranges[product].extent.shape and extent.shape[1] > 1
        ends = (placement.before_clamp(gate).producer(), *product.consumers())
        if clipped and alone and all(map(is_convolution, ends)) and not product.is_graph_output():
            room = extent[1].max() / np.maximum(extent[1], extent[1].max() / _LARGEST)
            found[gate] = found[product] = np.exp2(np.floor(np.log2(room) * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE)
    return found


def stretched(own: ClippingRange, factors: Array | float) -> ClippingRange:
    """The range of the tensor times the factors."""
    return ClippingRange(own.extent * factors, own.sensitivity / np.square(factors))
