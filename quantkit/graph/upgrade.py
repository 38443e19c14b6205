"""Raises a model's opset, by respelling the few ops whose definition changed on the way.

ONNX's own converter copies all the weights twice, renames tensors and changes the meaning of an old Resize.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.builder import Builder, Operand
from quantkit.graph.edit import all_nodes, attribute, constant, describe, dims, required_input
from quantkit.graph.registry import Replacement, Rewrite, Rule
from quantkit.graph.rewriter import Rewriter

NEWEST_TARGET = 21


def _typed_like(node: ir.Node, number: float | None) -> Operand:
    return None if number is None else np.array(number, (required_input(node).dtype or ir.DataType.FLOAT).numpy())


def _attributes_to_inputs(*names: str) -> Rewrite:
    def move(node: ir.Node, build: Builder) -> Replacement:
        if not any(name in node.attributes for name in names):
            return None
        moved = [
            np.array(attribute(node, name), np.int64, ndmin=1) if name in node.attributes else None for name in names
        ]
        return build.like(node, *node.inputs, *moved, **dict.fromkeys(names))

    return move


def _without(name: str) -> Rewrite:
    return lambda node, build: build.like(node, *node.inputs, **{name: None}) if name in node.attributes else None


def _clip(node: ir.Node, build: Builder) -> Replacement:
    low, high = (_typed_like(node, attribute(node, name)) for name in ("min", "max"))
    return build.like(node, node.inputs[0], low, high, min=None, max=None)


def _pad(node: ir.Node, build: Builder) -> Replacement:
    fill = _typed_like(node, attribute(node, "value"))
    return build.like(node, node.inputs[0], attribute(node, "pads"), fill, pads=None, value=None)


def _resize(node: ir.Node, build: Builder) -> Replacement:
    scales: Operand = node.inputs[1] if len(node.inputs) > 1 else np.array(attribute(node, "scales"), np.float32)
    factors = constant(scales) if isinstance(scales, ir.Value) else None
    x, mode = node.inputs[0], attribute(node, "mode", "nearest").replace("bilinear", "linear")

    def resize(x: Operand, scales: Operand, rounding: str) -> ir.Value:
        settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return build.op("Resize", x, None, scales, **settings)

    # The old op rounds up on an axis that shrinks and down on one that grows. The new one has one rule for all axes.
    if mode == "nearest" and node.op_type == "Resize" and factors is None:
        return resize(resize(x, build.op("Min", scales, 1.0), "ceil"), build.op("Max", scales, 1.0), "floor")
    if factors is None or factors.min() >= 1:
        return resize(x, scales, "floor")
    if mode == "nearest" and factors.max() > 1:
        return resize(resize(x, np.minimum(factors, 1), "ceil"), np.maximum(factors, 1), "floor")
    return resize(x, scales, "ceil")


def _softmax(node: ir.Node, build: Builder) -> Replacement:
    """The old op ran over all the axes from `axis` on, and the new one runs over one."""
    x, axis = node.inputs[0], attribute(node, "axis", 1)
    if axis == -1:
        return None
    if (shape := dims(x)) is not None:
        long_axes = [index for index in range(axis % len(shape), len(shape)) if shape[index] != 1]
        if len(long_axes) <= 1:
            return build.like(node, x, axis=long_axes[0] if long_axes else axis)
    (rows,) = build.like(node, build.op("Flatten", x, axis=axis), axis=1)
    return build.op("Reshape", rows, build.op("Shape", x), allowzero=1)


def _split_evenly(node: ir.Node, build: Builder) -> Replacement:
    return None if any(node.inputs[1:]) else build.like(node, node.inputs[0], num_outputs=len(node.outputs))


def _grid_sample(node: ir.Node, build: Builder) -> Replacement:
    return build.like(node, *node.inputs, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _dft(node: ir.Node, build: Builder) -> Replacement:
    return build.like(node, *(*node.inputs, None)[:2], np.int64(attribute(node, "axis", 1)), axis=None)


def _cannot(node: ir.Node, build: Builder) -> Replacement:
    raise ModelError(f"{describe(node)} has no equivalent in opset {build.opset}. Export the model with that opset.")


_REDUCTIONS = [
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
]

# The opset that changed some ops, and how to respell them, oldest first.
_CHANGES: list[tuple[int, Sequence[str], Rewrite]] = [
    (9, ["BatchNormalization"], _without("spatial")),
    (9, ["Scan"], _cannot),
    (10, ["Slice"], _attributes_to_inputs("starts", "ends", "axes")),
    (10, ["TopK"], _attributes_to_inputs("k")),
    (11, ["Clip"], _clip),
    (11, ["Pad"], _pad),
    (11, ["Resize"], _resize),
    (11, ["Upsample"], _resize),
    (11, ["Scatter"], lambda node, build: build.op("ScatterElements", *node.inputs, axis=attribute(node, "axis", 0))),
    (12, ["Dropout"], _without("ratio")),
    (13, ["Hardmax", "LogSoftmax", "Softmax"], _softmax),
    (13, ["ReduceSum", "Squeeze", "Unsqueeze"], _attributes_to_inputs("axes")),
    (13, ["Split"], _attributes_to_inputs("split")),
    (
        16,
        ["RoiAlign"],
        lambda node, build: build.like(node, *node.inputs, coordinate_transformation_mode="output_half_pixel"),
    ),
    (18, _REDUCTIONS, _attributes_to_inputs("axes")),
    (18, ["Split"], _split_evenly),
    (20, ["DFT"], _dft),
    (20, ["GridSample"], _grid_sample),
    (21, ["GroupNormalization"], _cannot),
]


def upgrade(model: ir.Model, opset: int, rewriter: Rewriter | None = None) -> None:
    """Raise a loaded model to `opset`, from 14 to 21, in place. A newer model stays as it is."""
    assert 14 <= opset <= NEWEST_TARGET
    if model.opset_imports[""] >= opset:
        return
    rewriter = rewriter or Rewriter(model)
    for version, op_types, rewrite in [change for change in _CHANGES if model.opset_imports[""] < change[0] <= opset]:
        model.opset_imports[""] = max(version, 14)
        for node in all_nodes(model.graph):
            if not node.domain and node.op_type in op_types:
                rewriter.apply(Rule(rewrite, late=False), node)
    model.opset_imports[""] = opset
