"""Gives a table the entries of tensors that are only reshapes of those that it has.

The normal form runs linear layers on rows of tokens. A table from a release that did not has only the tokens.
"""

import math
from dataclasses import replace

import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.edit import dims, is_op, name_of, required_input


def with_reshaped_rows(table: CalibrationTable, graph: ir.Graph) -> CalibrationTable:
    """The table with a range, but no figures by channel, for each such input and output of a Gemm."""
    tensors = dict(table.tensors)
    for node in (node for node in graph if is_op(node, "Flatten", "Reshape")):
        ends = required_input(node), node.outputs[0]
        for known, rows in (ends, ends[::-1]):
            entry, width = tensors.get(name_of(known)), (dims(rows) or ())[1:]
            is_new = rows.name not in tensors and any(is_op(n, "Gemm") for n in (rows.producer(), *rows.consumers()))
            if entry and is_new and len(width) == 1 and isinstance(width[0], int) and width[0]:
                tensors[name_of(rows)] = TensorRange(
                    entry.low, entry.high, (math.prod(entry.shape) // width[0], width[0])
                )
    return replace(table, tensors=tensors)
