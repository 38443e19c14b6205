"""More precision without leaving int8: the noisiest channels are computed several times, and then averaged.

Each of k copies is offset by another k-th of a step before it is rounded, so their mean has steps k times finer. The
copies pass through all that treats each channel alone, and the next dense layer averages them in its weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.table import CalibrationTable
from quantkit.graph.activations import variables
from quantkit.graph.edit import constant, dims, is_op, name_of, remove_unused, values_by_name
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.traits import POOL_OPS, traits_of
from quantkit.numerics.affine import Array
from quantkit.numerics.components import partition
from quantkit.plan.plan import Plan
from quantkit.plan.upgrades import Kind, Upgrades
from quantkit.quantization import tuning
from quantkit.quantization.ranges import Seen
from quantkit.quantization.sensitivity.measure import Sensitivities

# Kernels take channels in blocks, so a smaller step would cost as much.
_BLOCK = 8


@dataclass(frozen=True)
class SameChannels:
    """Images that have the same channels, from the dense layers that make them to those that mix them."""

    tensors: list[ir.Value]
    nodes: list[ir.Node]
    maker: ir.Node
    channels: int


def blocks_of_copies(
    plan: Plan, table: CalibrationTable
) -> Iterator[tuple[SameChannels, list[tuple[tuple[int, ...], dict[ir.Value, float]]]]]:
    """The blocks of channels that are best copied, in turn, each with the share of each tensor's noise then left."""
    for group in _same_channels(plan):
        rounded = [value for value in group.tensors if plan.tensor_noise.get(value)]
        varying = {value: plan.channel_noise[value] * _varies(value, plan, table) for value in rounded}
        # The k-th copy takes a channel's noise from 1 / (k - 1) of what it was to 1 / k.
        copies, counts, blocks = np.arange(2, tuning.MOST_COPIES + 1), np.ones(group.channels), []
        gains = (sum(varying.values(), np.zeros(group.channels))[:, None] / (copies * (copies - 1))).ravel()
        best = np.argsort(-gains, kind="stable")[: min(len(gains) // _BLOCK, tuning.MOST_BLOCKS) * _BLOCK] // len(
            copies
        )
        for block in best.reshape(-1, _BLOCK):
            counts += np.bincount(block, minlength=group.channels)
            left = {v: 1 - float(noise @ (1 - 1 / counts)) / plan.tensor_noise[v] for v, noise in varying.items()}
            blocks.append((tuple(block.tolist()), left))
        yield group, blocks


def with_copies(
    plan: Plan, upgrades: Upgrades, table: CalibrationTable, sensitivities: Sensitivities
) -> tuple[ir.Model, CalibrationTable, Sensitivities, dict[str, Array]]:
    """A float model that computes what the plan's does, its table and sensitivities, and its layers' copies.

    A copy keeps its channel's sensitivity, or it would get coarser steps.
    """
    model, entries, sensitivities = plan.model.clone(), dict(table.tensors), dict(sensitivities)
    editor, values, copies = Editor(model), values_by_name(model.graph), dict[str, Array]()
    for group in _same_channels(plan):
        blocks = [each.channels for each in upgrades if each.kind is Kind.COPIES and each.node == group.maker.name]
        if not blocks:
            continue
        counts = 1 + np.bincount(np.concatenate(blocks), minlength=group.channels)
        tensors, sources = [values[name_of(value)] for value in group.tensors], np.arange(len(counts)).repeat(counts)
        copies |= dict.fromkeys(map(name_of, _widen(editor, tensors, sources, counts[sources])), counts)
        for value, name in zip(tensors, map(name_of, group.tensors), strict=True):
            editor.rename(value, "copies")
            entries |= {name_of(value): entries[name].of_channels(sources)} if name in entries else {}
            sensitivities |= {name_of(value): sensitivities[name][sources]} if name in sensitivities else {}
    remove_unused(model.graph)
    infer_shapes(model)
    return model, replace(table, tensors=entries), sensitivities, copies


def _is_dense(node: ir.Node | None) -> bool:
    return node is not None and is_op(node, "Conv") and Layer(node).groups == 1


def _same_channels(plan: Plan) -> Iterator[SameChannels]:
    placement = plan.placement
    integer = [*placement.roles, *(node for each in plan.activations.values() for node in each.activation.nodes)]
    dense = set(filter(_is_dense, placement.roles))
    alone = {
        node
        for node in integer
        if traits_of(node).elementwise or is_op(node, *POOL_OPS) or (is_op(node, "Conv") and Layer(node).is_depthwise)
    }
    values = dict.fromkeys(value for node in integer for value in (*variables(node), *node.outputs))
    for tensors in partition(values, ([*variables(node), *node.outputs] for node in alone)):
        nodes = dict.fromkeys(node for value in tensors for node in (value.producer(), *value.consumers()))
        shapes = {(len(own), own[1]) if len(own := dims(value) or ()) > 2 else None for value in tensors}
        closed = nodes.keys() <= alone | dense and not any(value.is_graph_output() for value in tensors)
        if closed and len(shapes) == 1 and (shape := shapes.pop()) and isinstance(shape[1], int):
            inner = [node for node in nodes if node is not None]
            yield SameChannels(tensors, inner, inner[0], shape[1])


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
