"""Quantized activations: int8, read as they were written, and rounded where they are computed."""

from functools import partial
from typing import cast

import numpy as np
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.activations import clamp_bounds, variables
from quantkit.graph.builder import Builder
from quantkit.graph.edit import (
    attribute,
    constant,
    describe,
    is_op,
    name_of,
    optional_input,
    producer,
    rank,
    required_input,
    scalar,
)
from quantkit.graph.editor import Editor
from quantkit.graph.imported.qoperators import dequantized, quantized
from quantkit.graph.levels import level_tensors, signed
from quantkit.graph.qdq import affine_at, is_qdq, quantizer_of, spread
from quantkit.graph.registry import Replacement
from quantkit.graph.traits import LAYER_OPS, MOVING_OPS
from quantkit.numerics.affine import Affine, LevelType


def make_inputs_real(model: ir.Model) -> None:
    """An input that takes levels takes the values that they stand for. `--io-type` then decides, as for any model."""
    editor, levels = Editor(model), level_tensors(model.graph)
    for value in (value for value in model.graph.inputs if value in levels):
        uses, pair = list(value.uses()), _pair(editor, value, levels[value])
        rounded = editor.add("QuantizeLinear", f"{value.name}_levels", [value, *pair], before=model.graph[0])
        rounded.type, value.type = value.type, ir.TensorType(ir.DataType.FLOAT)
        for reader, index in uses:
            reader.replace_input_with(index, rounded)


def make_outputs_real(model: ir.Model) -> None:
    """The same for an output."""
    editor = Editor(model)
    for value in list(model.graph.outputs):
        if (source := value.producer()) is not None and is_qdq(source, "QuantizeLinear"):
            real = editor.add("DequantizeLinear", name_of(value), [value, *source.inputs[1:]])
            editor.pass_name(value, real, "levels")


def _pair(editor: Editor, value: ir.Value, affine: Affine) -> list[ir.Value]:
    numbers = {"scale": np.array(affine.scale, np.float32), "zero_point": np.array(affine.zero_point, affine.dtype)}
    return [editor.constant(f"{value.name}_{name}", number) for name, number in numbers.items()]


def unify_channel_scales(node: ir.Node, build: Builder) -> Replacement:
    """NNCF gives each channel before a depthwise layer a scale of its own. Gains around one scale do the same."""
    source = producer(node.inputs[0], "QuantizeLinear") if is_op(node, "DequantizeLinear") else None
    scales, zero_points = (constant(optional_input(node, index)) for index in (1, 2))
    if source is None or scales is None or zero_points is None or scales.size == 1 or scales.ndim > 1:
        return None
    x, affine = required_input(source), Affine(scales.max(), zero_points[0], cast(LevelType, zero_points.dtype.name))
    by_channel = partial(spread, shape=(1,) * (rank(x) or 0), axis=attribute(node, "axis", 1))
    gains, shifts = by_channel(affine.scale / scales), by_channel(zero_points) - affine.zero_point
    # A clamp that the quantizer does anyway would keep the gains from going into the layer before it.
    bounds, ends = clamp_bounds(x.producer()), scales * (np.c_[list(affine.levels)] - zero_points)
    if bounds and (np.abs(np.clip(ends, *bounds) - ends) < scales / 2).all():
        x = required_input(cast(ir.Node, x.producer()))
    x = build.op("Mul", x, gains)
    x = build.op("Add", x, shifts * affine.scale) if shifts.any() else x
    x = dequantized(build, quantized(build, x, affine), affine)
    x = build.op("Add", x, -shifts * affine.scale) if shifts.any() else x
    return build.op("Mul", x, 1 / gains)


def sign_activation(node: ir.Node, build: Builder) -> Replacement:
    """A QuantizeLinear and the DequantizeLinear after it, in int8."""
    x = required_input(node) if is_qdq(node, "DequantizeLinear") else None
    if x is None or x.const_value is not None:
        return None
    source = x.producer()
    written = quantizer_of(source) if source is not None and is_qdq(source, "QuantizeLinear") else None
    if source is None or written is None:
        raise ModelError(
            f"A .tflite file keeps activations of 8 bits under constant scales, and {describe(node)} reads others. "
            "Quantize the float model instead."
        )
    if affine_at(node, 1, written.dtype) != written:
        raise ModelError(f"{describe(node)} reads levels by another scale than they have. Quantize the float model.")
    return dequantized(build, quantized(build, source.inputs[0], signed(written)), signed(written))


def round_early(model: ir.Model) -> None:
    """Some tools round only what a layer reads. A layer computes in integers only if its own result is rounded.

    Rounding gives the same before an op that only moves or clamps values, so each quantizer is repeated there.
    """
    editor = Editor(model)
    for node in reversed(model.graph):
        affines = {_rounding(value) for value in node.outputs}
        if len(affines) != 1 or (affine := affines.pop()) is None or not _commutes(node):
            continue
        for x in dict.fromkeys(variables(node)):
            if set(x.consumers()) == {node} and not x.is_graph_output() and not producer(x, "DequantizeLinear"):
                pair, uses = _pair(editor, x, affine), list(x.uses())
                levels = editor.add("QuantizeLinear", f"{x.name}_levels", [x, *pair], before=node)
                rounded = editor.add("DequantizeLinear", f"{x.name}_rounded", [levels, *pair], before=node)
                for reader, index in uses:
                    reader.replace_input_with(index, rounded)


def _rounding(value: ir.Value) -> Affine | None:
    """The quantizer through which all readers see a tensor, if there is one."""
    affines = {quantizer_of(node) if is_op(node, "QuantizeLinear") else None for node in value.consumers()}
    return affines.pop() if len(affines) == 1 and not value.is_graph_output() else None


def _commutes(node: ir.Node) -> bool:
    if clamp_bounds(node):
        return not producer(node.inputs[0], *LAYER_OPS, "Add")  # These clamp their own results.
    if is_op(node, "Pad"):
        return (fill := optional_input(node, 2)) is None or scalar(fill) == 0
    return is_op(node, *MOVING_OPS) and attribute(node, "mode") not in ("linear", "cubic")


def merge_quantizers(model: ir.Model) -> None:
    """Some tools give each reader of a tensor its own copy of the quantizer."""
    first: dict[tuple[ir.Value | None, Affine | None], ir.Value] = {}
    for node in (node for node in model.graph if is_op(node, "QuantizeLinear")):
        if (kept := first.setdefault((node.inputs[0], quantizer_of(node)), node.outputs[0])) is not node.outputs[0]:
            node.outputs[0].replace_all_uses_with(kept)
