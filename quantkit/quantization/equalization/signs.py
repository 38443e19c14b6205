"""Turns channels upside down, so that the long tails of a tensor's channels all point the same way.

One zero point then suits them all. A factor of -1 passes through sums and averages as any other does, but not through a
clamp or a maximum.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op
from quantkit.numerics.affine import Array
from quantkit.plan.placement import Placement, Role
from quantkit.quantization.equalization.channels import Channels
from quantkit.quantization.ranges import ClippingRange

Ranges = Mapping[ir.Value, ClippingRange]


def upright_signs(channels: Channels, ranges: Ranges, placement: Placement) -> Array:
    """1 or -1 for each factor, whichever puts the longer tail of its channels above zero."""
    lean = np.zeros(channels.count)
    for family in channels.families:
        if all(_is_linear(value, placement) for value in family):
            for value in filter(ranges.__contains__, family):
                below, above = ranges[value].extent
                np.add.at(lean, channels.factor_numbers[value], ranges[value].sensitivity * (above**2 - below**2))
    lean[0] = 0
    return np.where(lean < 0, -1.0, 1.0)


def turned(ranges: Ranges, channels: Channels, signs: Array) -> dict[ir.Value, ClippingRange]:
    """The ranges of the channels once they have their signs."""
    return {
        value: replace(own, extent=np.where(signs[channels.factor_numbers[value]] < 0, own.extent[::-1], own.extent))
        for value, own in ranges.items()
    }


def _is_linear(value: ir.Value, placement: Placement) -> bool:
    """Whether integer nodes that commute with a change of sign make the tensor, and are all that read it."""

    def commutes(node: ir.Node | None) -> bool:
        role = placement.roles.get(node) if node is not None else None
        return role in (Role.LAYER, Role.ARITHMETIC, Role.MOVE) and not is_op(node, "MaxPool", "GlobalMaxPool")

    inner = not value.is_graph_output() and value not in placement.activations
    return inner and placement.comes_as_levels(value) and all(map(commutes, (value.producer(), *value.consumers())))
