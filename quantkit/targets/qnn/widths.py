"""Gives each integer op one width, as the NPU needs.

An op next to a 16-bit tensor computes in 16 bits. Its other tensors are converted by a QuantizeLinear that reads a
DequantizeLinear, which the provider turns into the NPU's Convert.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import is_op, name_of, required_input
from quantkit.graph.editor import Editor
from quantkit.numerics.affine import Affine, steps_of
from quantkit.plan.activations import pinned_affine
from quantkit.targets.qdq.weight_nodes import round_trip
from quantkit.targets.qnn.units import units

_FINER = steps_of("uint16") // steps_of("uint8")


def convert_widths(graph: ir.Graph, editor: Editor) -> None:
    """In place. The graph then needs sorting."""
    copies: dict[ir.Value, ir.Value] = {}
    for unit in units(graph):
        node, operands, results = unit.node, unit.operands, unit.results
        if is_op(node, "Identity") or all(
            affine.dtype == "uint8" for affine in (*operands.values(), *results.values())
        ):
            continue
        for index, affine in operands.items():
            # The NPU multiplies 16 bits by 8.
            if affine.dtype == "uint8" and not (is_op(node, "MatMul") and index == 1):
                if (value := required_input(node, index)) not in copies:
                    copies[value] = round_trip(editor, value, _widened(affine), f"{value.name}_wide")[1]
                node.replace_input_with(index, copies[value])
        for value, affine in results.items():
            if affine.dtype == "uint8":
                (quantizer,), wide = value.consumers(), pinned_affine(node, "uint16") or _widened(affine)
                _, converted = round_trip(editor, value, wide, f"{name_of(value)}_wide")
                quantizer.replace_input_with(0, converted)
                editor.pass_name(value, converted, "wide")


def _widened(affine: Affine) -> Affine:
    """The same range, with every 8-bit level among the new ones."""
    return Affine(float(np.float32(affine.scale / _FINER)), affine.zero_point * _FINER, "uint16")
