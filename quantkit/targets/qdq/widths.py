"""Gives each integer op one width, as NPUs need.

An op next to a 16-bit tensor computes in 16 bits. Its other tensors are converted by a QuantizeLinear that reads a
DequantizeLinear, which runtimes turn into one integer op.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op, required_input
from quantkit.graph.editor import Editor
from quantkit.numerics.affine import Affine, steps_of
from quantkit.plan.activations import pinned_affine
from quantkit.targets.qdq.units import units
from quantkit.targets.qdq.weight_nodes import round_trip

_FINER = steps_of("uint16") // steps_of("uint8")


def convert_widths(
    graph: ir.Graph, editor: Editor, stays_narrow: Callable[[ir.Node, int], bool] = lambda node, index: False
) -> None:
    """In place; the graph then needs sorting. `stays_narrow` tells the operands that a wide op takes in 8 bits."""
    copies: dict[ir.Value, ir.Value] = {}
    for unit in units(graph):
        node, operands, results = unit.node, unit.operands, unit.results
        if is_op(node, "Identity") or all(affine.bits == 8 for affine in (*operands.values(), *results.values())):
            continue
        for index, affine in operands.items():
            if affine.bits == 8 and not stays_narrow(node, index):
                if (value := required_input(node, index)) not in copies:
                    copies[value] = round_trip(editor, value, widened(affine), f"{value.name}_wide")[1]
                node.replace_input_with(index, copies[value])
        for value, affine in results.items():
            if affine.bits == 8:
                (quantizer,), wide = value.consumers(), widened(affine)
                _, converted = round_trip(editor, value, pinned_affine(node, wide.dtype) or wide, f"{value.name}_wide")
                quantizer.replace_input_with(0, converted)
                editor.pass_name(value, converted, "wide")


def widened(affine: Affine) -> Affine:
    """The same range in 16 bits. int16 is symmetric, and uint16 has every 8-bit level among its own."""
    if affine.dtype == "int8":
        return Affine.covering(*affine.bounds, "int16", symmetric=True)
    return Affine(float(np.float32(affine.scale / _FINER)), affine.zero_point * _FINER, "uint16")
