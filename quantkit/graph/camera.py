"""Gives a float model inputs that stand for the camera's bytes, and folds their preprocessing into its first layers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.data.dataset import Feed
from quantkit.data.pixels import Pixels, channel_axis
from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, constant, dims, is_op, name_of, rank, required_input
from quantkit.graph.editor import Editor
from quantkit.graph.normalize import normalize
from quantkit.graph.patterns import layer_constants, per_channel, permutation, with_constant
from quantkit.graph.pixels import record_pixels
from quantkit.graph.registry import Replacement, Rule
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.numerics.affine import Affine, Array

_HALF_A_LEVEL = 0.501


def casts_bytes(value: ir.Value) -> bool:
    """Whether this is a uint8 image that the model only moves, until it turns it into floats."""

    def is_cast(node: ir.Node) -> bool:
        if is_op(node, *REARRANGING_OPS):
            return all(not y.is_graph_output() and all(map(is_cast, y.consumers())) for y in node.outputs)
        return is_op(node, "Shape") or (is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT)

    return value.dtype == ir.DataType.UINT8 and (rank(value) or 0) > 2 and all(map(is_cast, value.consumers()))


def with_camera_inputs(model: ir.Model, inputs: Mapping[str, Pixels], sample: Feed) -> ir.Model:
    """A copy in normal form. Each of these inputs takes `Pixels.as_real` of what it took, such as the sample."""
    model, feed = model.clone(), dict(sample)
    values = {value: inputs[name_of(value)] for value in model.graph.inputs if value.name in inputs}
    for value, pixels in values.items():
        value.type = ir.TensorType(ir.DataType.FLOAT)
        feed[name_of(value)] = pixels.as_real(sample[name_of(value)])
        if not pixels.is_plain:
            _preprocess(model, value, pixels, feed[name_of(value)].shape)
    infer_shapes(model)
    model = normalize(model, feed)
    record_pixels(model, inputs)
    rewriter = Rewriter(model)
    for value in (value for value in model.graph.inputs if value.name in inputs):
        stems = _stems(value)
        fold = Rule(partial(_fold_into_conv, value, inputs[name_of(value)].affine, stems), late=False)
        for node in dict.fromkeys(node for x in stems for node in x.consumers() if is_op(node, "Conv")):
            rewriter.apply(fold, node)
    return model


def _preprocess(model: ir.Model, value: ir.Value, pixels: Pixels, shape: tuple[int, ...]) -> None:
    """Put the inverse of `Pixels.as_real` between an input and its readers."""
    editor, uses, first, axis = Editor(model), list(value.uses()), model.graph[0], channel_axis(shape)
    gains, offsets = (numbers.reshape(-1, *(1,) * (len(shape) - 1 - axis)) for numbers in pixels.to_real)
    steps = [("Gather", np.array([2, 1, 0], np.int64))] * pixels.bgr + [("Mul", 1 / gains), ("Add", -offsets / gains)]
    x = value
    for op_type, operand in steps:
        name, settings = f"{value.name}/{op_type}", {"axis": axis} if op_type == "Gather" else {}
        x = editor.add(op_type, name, [x, editor.constant(f"{name}_operand", operand)], settings, first)
    for reader, index in uses:
        reader.replace_input_with(index, x)


@dataclass(frozen=True)
class _Stem:
    """A tensor that is the input with its axes in the order `axes`, and then mixed along `axis`.

    Channel c is `gains[c]` times the input's channel `sources[c]`, plus `offsets[c]`.
    """

    axes: tuple[int, ...]
    axis: int
    sources: Array
    gains: Array
    offsets: Array


def _stems(image: ir.Value) -> dict[ir.Value, _Stem]:
    """The tensors that transposes, channel swaps and arithmetic with one constant a channel make of an input."""
    shape = dims(image) or ()
    if len(shape) != 4 or not isinstance(count := shape[axis := 3 if shape[3] in (1, 3, 4) else 1], int):
        return {}
    stems = {image: _Stem((0, 1, 2, 3), axis, np.arange(count), np.ones(count), np.zeros(count))}
    for node in image.graph or ():
        x = next((value for value in node.inputs if value in stems), None)
        if x is not None and (stem := _after(node, stems[x])):
            stems[node.outputs[0]] = stem
    return stems


def _after(node: ir.Node, stem: _Stem) -> _Stem | None:
    if is_op(node, "Transpose") and (order := permutation(node)):
        return replace(stem, axes=tuple(stem.axes[axis] for axis in order), axis=order.index(stem.axis))
    if is_op(node, "Gather") and attribute(node, "axis", 0) % 4 == stem.axis:
        at = constant(node.inputs[1])
        if at is not None and at.ndim == 1 and sorted(at) == sorted(stem.sources):
            return replace(stem, sources=stem.sources[at], gains=stem.gains[at], offsets=stem.offsets[at])
    if is_op(node, "Add", "Mul") and (operands := with_constant(node)) and operands[1].ndim <= 4:
        array = np.moveaxis(np.array(operands[1], ndmin=4), stem.axis, 1)
        if (vector := per_channel(array, 4, len(stem.sources))) is not None and is_op(node, "Add"):
            return replace(stem, offsets=stem.offsets + vector)
        if vector is not None and vector.all():
            return replace(stem, gains=stem.gains * vector, offsets=stem.offsets * vector)
    return None


def _fold_into_conv(
    image: ir.Value, affine: Affine, stems: Mapping[ir.Value, _Stem], conv: ir.Node, build: Builder
) -> Replacement:
    """W (g x + c) + b = (W g) x + (b + W c), where x is padded with the byte nearest to -c / g, and not with zero."""
    stem, constants = stems[required_input(conv)], layer_constants(conv)
    if constants is None or stem.axis != 1 or attribute(conv, "group", 1) != 1 or "auto_pad" in conv.attributes:
        return None
    (weights, bias), back, pads = constants, np.argsort(stem.sources), attribute(conv, "pads")
    wanted = (-stem.offsets / stem.gains)[back]
    # Within half a level, the convolution's own padding is as near as any.
    own_pads = not any(pads) or np.abs(wanted).max() < _HALF_A_LEVEL * affine.scale
    x = image if stem.axes == (0, 1, 2, 3) else build.op("Transpose", image, perm=stem.axes)
    if not own_pads:
        fill, shape = affine.dequantize(affine.quantize(wanted)), x.shape
        if np.abs(fill - wanted).max() > _HALF_A_LEVEL * affine.scale or shape is None or not shape.is_static():
            return None
        for axis in (2, 3):
            x = _bordered(build, x, fill, axis, pads[axis - 2 :: 2])
    shifted = bias + np.einsum("oihw,i->o", weights, stem.offsets)
    folded = (weights * stem.gains[:, None, None])[:, back]
    return build.like(
        conv, x, *(each.astype(np.float32) for each in (folded, shifted)), pads=pads if own_pads else [0] * 4
    )


def _bordered(build: Builder, x: ir.Value, fill: Array, axis: int, widths: tuple[int, ...]) -> ir.Value:
    """Pad has one value for all channels, so the borders are constants that are joined on."""
    shape = [int(size) for size in dims(x) or ()]
    before, after = (
        [np.broadcast_to(fill[:, None, None], [*shape[:axis], width, *shape[axis + 1 :]])] if width else []
        for width in widths
    )
    return build.op("Concat", *before, x, *after, axis=axis) if any(widths) else x
