"""Keeps an attention mask, such as one of -1e9, from swamping the range of the scores that it is added to.

To a Softmax, all values that lie far enough below the scores mean the same.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.activations import variables
from quantkit.graph.edit import (
    attribute,
    is_op,
    name_of,
    private_producer,
    remove_unused,
    required_input,
    sole_consumer,
)
from quantkit.graph.editor import Editor
from quantkit.graph.patterns import with_constant
from quantkit.graph.traits import RESHAPING_OPS

# All the masked positions of a row together get less than this share of what the lowest score gets.
_LEAK = 1 / 256
# No scores come near this, and no exporter's mask is above it.
_MASKED = -1000
_REASON = "the range of a mask that is computed at run time would swamp the scores"


def bound_masks(model: ir.Model, table: CalibrationTable) -> tuple[CalibrationTable, dict[str, str]]:
    """Raise constant masks to the depth that is needed, in place.

    Returns the table for that model, and by name the nodes that must stay float, with the reason.
    """
    editor, tensors, in_float = Editor(model), dict(table.tensors), dict[str, str]()
    for add, logits, softmax in _sums_before_softmax(model.graph):
        entries = [tensors.get(name_of(value)) for value in variables(add)]
        scores = max(filter(None, entries), key=lambda entry: entry.low, default=None)
        if scores is None:
            continue
        shape = entry.shape if (entry := tensors.get(name_of(logits[0]))) else scores.shape
        floor = scores.low - math.log(shape[attribute(softmax, "axis", -1)] / _LEAK)
        if (operands := with_constant(add)) is None:
            if any(entry is None or entry.low < _MASKED for entry in entries):
                in_float |= {name_of(node): _REASON for node in (add, *(sole_consumer(v) for v in logits)) if node}
            continue
        # A bias for each position may have been merged into the mask.
        masked = operands[1] < floor - scores.high
        bias = operands[1][~masked]
        if masked.any() and bias.size and operands[1][masked].max() < floor + bias.min() - scores.high:
            low = floor + float(bias.min())
            raised = np.where(masked, low - scores.high, operands[1]).astype(np.float32)
            add.replace_input_with(1, editor.constant(f"{add.name}_mask", raised))
            for name in map(name_of, logits):
                shape = tensors[name].shape if name in tensors else scores.shape
                tensors[name] = TensorRange(low, scores.high + float(bias.max()), shape)
    remove_unused(model.graph)
    return replace(table, tensors=tensors), in_float


def _sums_before_softmax(graph: ir.Graph) -> Iterator[tuple[ir.Node, list[ir.Value], ir.Node]]:
    """Each Add that only a Softmax reads, with its result in every shape that it takes on the way, last first."""
    for softmax in [node for node in graph if is_op(node, "Softmax")]:
        logits = [required_input(softmax)]
        while (reshape := private_producer(logits[-1], *RESHAPING_OPS)) is not None:
            logits.append(required_input(reshape))
        if (add := private_producer(logits[-1], "Add")) is not None:
            yield add, logits, softmax
