"""Finds the channels that must be rescaled together, and the tensors that must share one scale."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.tensor_range import TensorRange
from quantkit.graph.activations import clamp_bounds, variables
from quantkit.graph.edit import is_op, name_of
from quantkit.graph.session import Session
from quantkit.graph.traits import Factors, traits_of
from quantkit.numerics.affine import Array
from quantkit.numerics.components import connected_labels, partition
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.placement import Placement, Role

Ranges = Mapping[str, TensorRange]


@dataclass(frozen=True)
class Channels:
    """Each channel of each quantized tensor has the number of a factor. Factor 0 is always 1."""

    factor_numbers: dict[ir.Value, Array]
    count: int
    # Tensors that share one scale and zero point.
    grids: list[list[ir.Value]]
    # Tensors that are rescaled together or not at all.
    families: list[list[ir.Value]]

    def without(self, families: Iterable[list[ir.Value]]) -> "Channels":
        """The same, but with these families left as they are."""
        fixed = {value: np.zeros_like(self.factor_numbers[value]) for family in families for value in family}
        return replace(self, factor_numbers=self.factor_numbers | fixed)


def trace_channels(placement: Placement, ranges: Ranges, activations: Collection[IntegerActivation]) -> Channels:
    """Follow channels through the integer nodes between layers, and through the activations that run in integers."""
    gates = [activation for activation in activations if activation.keeps_factors]
    numbers, count = {}, 1
    for value in placement.tensors:
        lows = ranges[name_of(value)].channel_low
        numbers[value] = np.arange(count, count + (1 if lows is None else len(lows)))
        count += len(numbers[value])
    fixed = placement.unscaled | {value for value in placement.tensors if ranges[name_of(value)].channel_low is None}
    same = [(numbers[gate.input], numbers[gate.output]) for gate in gates]
    related, shared = [[gate.input, gate.output] for gate in gates], []
    for node, role in placement.roles.items():
        operands, results = placement.operands(node), [placement.result(value) for value in node.outputs]
        if role is Role.MOVE:
            shared.append(operands + results)
        if role is Role.CLAMP or node.op_type == "MatMul":
            bounds = clamp_bounds(node)
            fixed.update(() if bounds and bounds[0] == 0 else operands + results)
        elif role is not Role.LAYER:
            carried = _carried(node, operands, ranges)
            fixed.update(value for value in operands if value not in carried)
            pairs = None if fixed.intersection(carried + results) else _pairs(node, carried, results, numbers, ranges)
            fixed.update(() if pairs else carried + results)
            same += pairs or []
            related.append(carried + results)

    labels = connected_labels(count, same)
    numbers = {value: labels[own] for value, own in numbers.items()}
    channels = Channels(numbers, count, partition(placement.tensors, shared), partition(placement.tensors, related))
    return channels.without(
        family
        for family in channels.families
        if fixed.intersection(family) or _has_rival_clips(placement, family, numbers)
    )


def upper_bound(placement: Placement, value: ir.Value) -> float:
    """The top of the clamp that is merged into the tensor's producer; infinite where there is none."""
    bounds = clamp_bounds(value.producer()) if placement.before_clamp(value) is not value else None
    return bounds[1] if bounds else float("inf")


def _carried(node: ir.Node, operands: list[ir.Value], ranges: Ranges) -> list[ir.Value]:
    """The operands whose factors pass to the result. Of a product's two, one is a gate and keeps its values."""
    if not is_op(node, "Mul"):
        return operands
    entries = {value: ranges[name_of(value)] for value in operands}
    return [max(entries, key=lambda value: (np.prod(entries[value].shape), entries[value].high - entries[value].low))]


def _pairs(
    node: ir.Node, operands: list[ir.Value], results: list[ir.Value], numbers: Mapping[ir.Value, Array], ranges: Ranges
) -> list[tuple[Array, Array]] | None:
    """The factor numbers that must be equal across the node; None if it mixes channels with other axes."""
    shapes = {value: ranges[name_of(value)].shape for value in operands + results}
    if is_op(node, "Concat") and sum(len(numbers[value]) for value in operands) == len(numbers[results[0]]):
        return [(np.concatenate([numbers[value] for value in operands]), numbers[results[0]])]
    if traits_of(node).factors is Factors.SAME_CHANNEL:
        alike = len({(len(shape), shape[1]) for shape in shapes.values()}) == 1
        return [(numbers[value], numbers[results[0]]) for value in operands] if alike else None
    if traits_of(node).factors is Factors.BLOCKED or len(variables(node)) > 1:
        return None
    # A rearrangement is asked directly: it is run on a tensor that holds each element's channel.
    (source,), shape = operands, shapes[operands[0]]
    marked = np.empty(shape, np.float32)
    np.moveaxis(marked, 1, -1)[:] = np.arange(shape[1])
    moved = Session.of_nodes([node], list(map(name_of, results)), optimize=False).run({name_of(source): marked})
    pairs = []
    for value in results:
        by_channel = np.moveaxis(moved[name_of(value)], 1, 0).reshape(len(numbers[value]), -1)
        if by_channel.size == 0 or (by_channel != by_channel[:, :1]).any():
            return None
        pairs.append((numbers[source][by_channel[:, 0].astype(np.int64)], numbers[value]))
    return pairs


def _has_rival_clips(placement: Placement, family: list[ir.Value], numbers: Mapping[ir.Value, Array]) -> bool:
    """A rescaled Clip relies on its quantizer to saturate at the bound, and one factor cannot arrange that twice."""
    clipped = [value for value in family if np.isfinite(upper_bound(placement, value))]
    uses = Counter(number for value in clipped for number in set(numbers[value].tolist()))
    return max(uses.values(), default=0) > 1
