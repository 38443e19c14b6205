"""Decides which nodes run in integers."""

from collections.abc import Container, Mapping

import onnx_ir as ir

from quantkit.graph.activations import activation_after, clamp_bounds, pointwise_nodes, variables
from quantkit.graph.edit import (
    attribute,
    bodies,
    constant,
    is_float,
    is_op,
    name_of,
    optional_input,
    rank,
    sole_consumer,
    values_leading_to,
    values_read,
)
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.traits import LAYER_OPS, IntegerForm, traits_of
from quantkit.plan.placement import Placement, Role, operands_of
from quantkit.quantization.placement.all_integer import widen, without_form
from quantkit.targets.target import Target

_ROLES = {IntegerForm.ARITHMETIC: Role.ARITHMETIC, IntegerForm.MOVE: Role.MOVE}


def place(graph: ir.Graph, target: Target, excluded: Mapping[str, str]) -> Placement:
    """Quantize the layers and what lies between them. `excluded` gives, by node name, why a node must stay float.

    Whatever follows the last layers stays float. That is where detectors join boxes and scores, which no one scale
    could hold, and where little time is left to gain.
    """
    placement = Placement()
    pointwise = pointwise_nodes(graph)
    free = [node for node in graph if node.name not in excluded]
    layers = {node: Layer(node) for node in free if is_op(node, *LAYER_OPS) and why_not_a_layer(node) is None}
    roles = {node: role for node in free if node not in pointwise and (role := _role(node, target))}
    before_layers = values_leading_to(graph, layers)
    # Between float nodes, an integer op would add rounding and conversions, and save nothing.
    wanted = values_leading_to(graph, layers, lambda node: node in roles or node in pointwise)
    near_integers: set[ir.Value] = set()
    after_layers: set[ir.Value] = set()
    for node in graph:
        if node in layers and target.activations:
            _add(placement, node, Role.LAYER, excluded, _ends_in_float(layers[node], target, before_layers))
        elif node in layers:
            placement.roles[node] = Role.LAYER
        elif node in roles and _follows_integers(node, near_integers) and not wanted.isdisjoint(node.outputs):
            _add(placement, node, roles[node], excluded)
        elif node not in placement.roles:
            inside = (not after_layers.isdisjoint(values_read(node)), not before_layers.isdisjoint(node.outputs))
            placement.float_reasons[node] = excluded.get(name_of(node)) or _why_float(node, *inside, pointwise, roles)
        if node in layers or not after_layers.isdisjoint(values_read(node)):
            after_layers.update(node.outputs)
        passes_on = node in pointwise and near_integers.issuperset(variables(node))
        near_integers.update(v for v in (*variables(node), *node.outputs) if passes_on or v in placement.tensors)
    placement.layers = list(layers.values())
    if target.all_integer:
        widen(placement, graph, target, roles, set(free))
        placement.formless = [
            node for node in without_form(placement, graph, target, roles) if node.name not in excluded
        ]
    allowed = pointwise.intersection(placement.float_reasons, free)
    found = [activation_after(value, allowed) for value in placement.tensors]
    found += [
        activation_after(each.input, pointwise.intersection(each.activation.nodes))
        for each in placement.integer_activations.values()
    ]
    placement.activations = {activation.input: activation for activation in found if activation}
    return placement


def _follows_integers(node: ir.Node, near_integers: set[ir.Value]) -> bool:
    """A Concat only moves values, so one integer operand is reason enough to round the others there and not later."""
    return (any if is_op(node, "Concat") else all)(value in near_integers for value in operands_of(node))


def _why_float(node: ir.Node, after: bool, before: bool, pointwise: set[ir.Node], capable: Container[ir.Node]) -> str:
    if is_op(node, *LAYER_OPS):
        return str(why_not_a_layer(node))
    if any(bodies(node)):
        return "the bodies of If, Loop and Scan stay float"
    if not (after and before):
        return "after the last integer layer" if after else "before the first integer layer"
    if node in pointwise:
        return "activations between integer layers, which the engine runs as tables"
    return "next to other float nodes" if node in capable else "no integer form"


def _ends_in_float(layer: Layer, target: Target, before_layers: set[ir.Value]) -> bool:
    if layer.channels_last:
        return True  # Its bias is a separate float Add, so rounding here would only add noise.
    on_tokens = layer.is_on_tokens and target.scales_at_run_time
    return (on_tokens or layer.output not in before_layers) and target.may_end_in_float(layer)


def _add(placement: Placement, node: ir.Node, role: Role, excluded: Mapping[str, str], to_float: bool = False) -> None:
    placement.roles[node] = role
    placement.tensors.update(dict.fromkeys(operands_of(node)))
    if to_float:
        return
    clamp = sole_consumer(node.outputs[0])
    merges = role is Role.LAYER or is_op(node, "Add")
    if merges and clamp is not None and clamp_bounds(clamp) and clamp.name not in excluded:
        placement.roles[clamp] = Role.CLAMP
    placement.tensors.update(dict.fromkeys(map(placement.result, node.outputs)))


def _role(node: ir.Node, target: Target) -> Role | None:
    """The role of a node between layers, if it has an integer form."""
    on_tensors = all(is_float(value) and value.const_value is None for value in operands_of(node))
    if not on_tensors or not target.has_kernel(node) or (is_op(node, "MaxPool") and len(node.outputs) > 1):
        return None
    if is_op(node, "Concat") and attribute(node, "axis") not in (1, 1 - (rank(node.outputs[0]) or 0)):
        return Role.ARITHMETIC
    if is_op(node, "Resize") and (attribute(node, "mode") == "cubic" or attribute(node, "extrapolation_value")):
        return None
    if is_op(node, "Pad") and (fill := optional_input(node, 2)) is not None:
        return Role.MOVE if (array := constant(fill)) is not None and not array.any() else None
    return Role.ARITHMETIC if is_op(node, *target.further_ops) else _ROLES.get(traits_of(node).integer_form)
