"""Decides which nodes run in integers."""

from collections.abc import Container, Mapping

import onnx_ir as ir

from quantkit.graph.activations import activation_after, clamp_bounds, pointwise_nodes, variables
from quantkit.graph.edit import (
    bodies,
    is_float,
    is_op,
    name_of,
    sole_consumer,
    values_leading_to,
    values_read,
)
from quantkit.graph.layers import Layer, why_not_a_layer
from quantkit.graph.traits import LAYER_OPS
from quantkit.plan.placement import Placement, Role, operands_of
from quantkit.plan.upgrades import Kind
from quantkit.quantization.placement.all_integer import extend, without_form
from quantkit.targets.target import Target


def place(graph: ir.Graph, target: Target, excluded: Mapping[str, str], scales: Mapping[str, Kind] = {}) -> Placement:
    """Quantize the layers and what lies between them. `excluded` gives, by node name, why a node must stay float.

    The layers named in `scales` read float, scale it at run time, and end in float.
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
        if node in layers and (node.name in scales or not target.activations):
            placement.roles[node] = Role.LAYER
            placement.rescaling.update([node] if target.activations else [])
        elif layer := layers.get(node):
            # A MatMul's bias is a separate float Add, so rounding before that would only add noise.
            to_float = layer.channels_last or target.ends_in_float(layer, layer.output not in before_layers)
            _add(placement, node, Role.LAYER, excluded, to_float)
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
        extend(placement, graph, target, roles, set(free))
        placement.formless = [
            node for node in without_form(placement, graph, target, roles) if node.name not in excluded
        ]
    _scale_at_run_time(placement, target, scales)
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    placement.tensors = dict.fromkeys(value for value in values if value in placement.tensors)
    uses = ((value, use) for value in placement.tensors for use in value.uses() if use.node in placement.roles)
    placement.narrow = {value for value, use in uses if target.narrow_operand(*use)}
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
    if is_op(node, "MatMul") and len(variables(node)) == 2:
        return "products of two computed tensors"
    if is_op(node, *LAYER_OPS):
        return str(why_not_a_layer(node))
    if any(bodies(node)):
        return "the bodies of If, Loop and Scan stay float"
    if not (after and before):
        return "after the last integer layer" if after else "before the first integer layer"
    if node in pointwise:
        return "activations between integer layers"
    return "next to other float nodes" if node in capable else "no integer form"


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
    on_tensors = all(is_float(value) and value.const_value is None for value in operands_of(node))
    return target.role(node) if on_tensors else None


def _scale_at_run_time(placement: Placement, target: Target, scales: Mapping[str, Kind]) -> None:
    """An input that no other node rounds can take factors. Otherwise its static scale is used, where that will do."""
    static = set(placement.tensors)
    for layer in (layer for layer in placement.layers if layer.node in placement.rescaling):
        if layer.input not in static:
            placement.tensors[layer.input], placement.run_time_scales[layer.input] = None, scales[layer.name]
        if layer.input not in static or target.ends_in_float(layer, is_last=False):
            placement.rescaling.remove(layer.node)
