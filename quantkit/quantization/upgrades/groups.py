"""Finds the tensors that can only get more precision together, and the nodes that this takes."""

from collections import defaultdict
from collections.abc import Container, Iterator

import onnx_ir as ir

from quantkit.numerics.components import partition
from quantkit.plan.activations import Form
from quantkit.plan.placement import Placement, Role


def rounded_together(placement: Placement, through_activations: bool) -> Iterator[tuple[list[ir.Value], list[ir.Node]]]:
    """Tensors that share a scale, or are the two ends of an activation, and the integer nodes that touch them."""
    touching, tied = defaultdict[ir.Value, list[ir.Node]](list), []
    for node, role in placement.roles.items():
        results = (placement.result(value) for value in node.outputs if placement.comes_as_levels(value))
        ends = [value for value in (*placement.operands(node), *results) if value in placement.tensors]
        for value in () if role is Role.CLAMP else ends:
            touching[value].append(node)
        tied += [ends] * (role is Role.MOVE)
    for step in placement.integer_activations.values():
        for value in (step.input, step.output):
            touching[value] += step.activation.nodes
        tied += [[step.input, step.output]] * (through_activations and step.form is not Form.NORM)
    for tensors in partition(placement.tensors, tied):
        yield tensors, list(dict.fromkeys(node for value in tensors for node in touching[value]))


def wide_tensors(placement: Placement, wide_nodes: Container[str | None]) -> set[ir.Value]:
    """The tensors that only nodes of these names touch."""
    groups = (group for group in rounded_together(placement, True) if placement.narrow.isdisjoint(group[0]))
    return {v for tensors, nodes in groups if nodes and all(n.name in wide_nodes for n in nodes) for v in tensors}
