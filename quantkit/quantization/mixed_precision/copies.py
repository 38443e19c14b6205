"""More precision without leaving int8: the noisiest channels are computed several times, and then averaged.

Each of k copies is offset by another k-th of a step before it is rounded, so their mean has steps k times finer. The
copies pass through all that treats each channel alone, and the next dense layer averages them in its weights.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.activations import variables
from quantkit.graph.edit import constant, dims, is_op, name_of, remove_unused, values_by_name
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.traits import traits_of
from quantkit.numerics.affine import Array
from quantkit.plan.plan import Plan
from quantkit.quantization import tuning
from quantkit.quantization.equalization.channels import partition
from quantkit.quantization.ranges.clipping import Seen
from quantkit.quantization.sensitivity.measure import Sensitivities

_POOLS = ("AveragePool", "GlobalAveragePool", "MaxPool")
# Kernels take channels in blocks, so a smaller step would cost as much.
_BLOCK = 8
_MOST_COPIES = 8


@dataclass(frozen=True)
class Copied:
    """A float model that computes what the original does, its table, and each layer's offsets in output steps."""

    model: ir.Model
    table: CalibrationTable
    sensitivities: Sensitivities
    dither: dict[str, Array]


def with_copies(
    model: ir.Model,
    plan: Plan,
    table: CalibrationTable,
    sensitivities: Sensitivities,
    work: Mapping[Layer, float],
    speed_price: float,
) -> Copied | None:
    """None if no copy is worth its time. A copy keeps its channel's sensitivity, or it would get coarser steps."""
    counted = ((bundle, _counts(bundle, plan, table, work, speed_price)) for bundle in _bundles(plan))
    chosen = [(bundle, counts) for bundle, counts in counted if counts.max() > 1]
    if not chosen:
        return None
    wide, entries, sensitivities, dither = model.clone(), dict(table.tensors), dict(sensitivities), {}
    editor, values = Editor(wide), values_by_name(wide.graph)
    for bundle, counts in chosen:
        tensors, sources = [values[name_of(value)] for value in bundle], np.arange(len(counts)).repeat(counts)
        for node in _widen(editor, tensors, sources, counts[sources]):
            dither[name_of(node)] = np.concatenate([(np.arange(count) + 0.5) / count - 0.5 for count in counts])
        for value, name in zip(tensors, map(name_of, bundle), strict=True):
            editor.rename(value, "copies")
            entries |= {name_of(value): entries[name].of_channels(sources)} if name in entries else {}
            sensitivities |= {name_of(value): sensitivities[name][sources]} if name in sensitivities else {}
    remove_unused(wide.graph)
    infer_shapes(wide)
    return Copied(wide, replace(table, tensors=entries), sensitivities, dither)


def _is_dense(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Conv") and Layer(node).groups == 1


def _bundles(plan: Plan) -> Iterator[list[ir.Value]]:
    """The sets of images that have the same channels, from the dense layers that make them to those that mix them."""
    placement = plan.placement
    integer = [*placement.roles, *(node for each in plan.activations.values() for node in each.activation.nodes)]
    dense = set(filter(_is_dense, placement.roles))
    alone = {
        node
        for node in integer
        if traits_of(node).elementwise or is_op(node, *_POOLS) or (is_op(node, "Conv") and Layer(node).is_depthwise)
    }
    values = dict.fromkeys(value for node in integer for value in (*variables(node), *node.outputs))
    for bundle in partition(values, ([*variables(node), *node.outputs] for node in alone)):
        nodes = {node for value in bundle for node in (value.producer(), *value.consumers())}
        shapes = {(len(own), own[1]) if len(own := dims(value) or ()) > 2 else None for value in bundle}
        closed = nodes <= alone | dense and not any(value.is_graph_output() for value in bundle)
        if closed and len(shapes) == 1 and (shape := shapes.pop()) and isinstance(shape[1], int):
            yield bundle


def _counts(
    bundle: list[ir.Value], plan: Plan, table: CalibrationTable, work: Mapping[Layer, float], speed_price: float
) -> Array:
    """How often to compute each channel. Time is taken to go half to multiplying and half to writing tensors."""
    channels = int((dims(bundle[0]) or ())[1])
    rounded = (value for value in bundle if value in plan.channel_noise)
    varying = (plan.channel_noise[value] * _varies(value, plan, table) for value in rounded)
    noise = sum(varying, np.zeros(channels)) / (plan.noise + 1e-300)
    sizes = {value: math.prod(shape) for value, shape in plan.shapes.items()}
    multiplying = sum(share for layer, share in work.items() if layer.input in bundle or layer.output in bundle)
    time = (multiplying + sum(sizes.get(value, 0) for value in bundle) / sum(sizes.values())) / 2 / channels
    # The k-th copy takes a channel's noise from 1 / (k - 1) of what it was to 1 / k.
    copies = np.arange(2, _MOST_COPIES + 1)
    gains = (noise[:, None] / (copies * (copies - 1))).ravel()
    best = np.argsort(-gains, kind="stable")[: len(gains) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    price = speed_price * max(tuning.NOISE_FOR_COPIES * time * _BLOCK, tuning.WORTH_COPIES)
    return 1 + np.bincount(best[gains[best].sum(axis=1) > price].ravel() // len(copies), minlength=channels)


def _varies(value: ir.Value, plan: Plan, table: CalibrationTable) -> Array:
    """The copies of a channel that stays within a step would all be rounded alike."""
    deviation = np.sqrt(Seen.of(table.tensors[name_of(value)]).variance)
    return np.asarray(deviation * plan.factors.get(value, 1) > plan.affines[value].scale)


def _widen(editor: Editor, tensors: list[ir.Value], sources: Array, counts: Array) -> list[ir.Node]:
    """Give the tensors these channels, in place. Returns the layers that compute them."""

    def change(node: ir.Node, index: int, array: Array) -> None:
        node.replace_input_with(index, editor.constant(f"{node.name}_copies", array))

    makers = [node for value in tensors if (node := value.producer()) is not None]
    for node in makers:
        for index, array in enumerate(map(constant, node.inputs)):
            axis = 0 if is_op(node, "Conv") or array is None else array.ndim + 1 - len(dims(node.outputs[0]) or ())
            if array is not None and axis >= 0 and array.shape[axis] == sources[-1] + 1:
                change(node, index, array.take(sources, axis))
        if is_op(node, "Conv") and not _is_dense(node):
            node.attributes["group"] = ir.AttrInt64("group", len(sources))
    for node in dict.fromkeys(node for value in tensors for node in value.consumers() if _is_dense(node)):
        weights = Layer(node).stored.take(sources, 1)
        change(node, 1, weights / counts.astype(np.float32).reshape(-1, *(1,) * (weights.ndim - 2)))
    return [node for node in makers if is_op(node, "Conv")]
