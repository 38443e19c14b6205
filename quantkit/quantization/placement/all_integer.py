"""Extends a placement for a target whose runtime should meet no float between the layers, and few at the ends."""

from collections.abc import Container, Mapping

import onnx_ir as ir

from quantkit.graph.activations import variables
from quantkit.graph.edit import is_float, is_op, required_input, sole_consumer, values_leading_to
from quantkit.graph.traits import REARRANGING_OPS, data_inputs
from quantkit.plan.activations import IntegerActivation
from quantkit.plan.placement import Placement, Role, operands_of
from quantkit.targets.target import Target

Step = IntegerActivation | Role


def extend(
    placement: Placement, graph: ir.Graph, target: Target, roles: Mapping[ir.Node, Role], free: Container[ir.Node]
) -> None:
    """Run in integers each path of float nodes that has integer forms all the way between two quantized tensors.

    `roles` holds the nodes, other than activations, that have such a form. Only `free` nodes may be taken.
    """
    if target.ends != "float":
        _end_matmuls(placement)
    steps = _steps(placement, graph, target, roles, free)
    # ARG_MAX finds its place among levels, and Vela fails on a file in which it reads floats.
    searched = [required_input(node) for node in graph if is_op(node, "ArgMax", "ArgMin")]
    ends = [*graph.outputs, *searched] if target.ends != "float" else []
    wanted = {*placement.tensors, *ends}
    for node in reversed(graph):
        if node in steps and (is_op(node, *target.never_float) or not wanted.isdisjoint(node.outputs)):
            wanted.update(_take(placement, node, steps[node]))
    if target.ends != "float":
        placement.unscaled.update(placement.tensors.keys() & {*graph.inputs, *ends})


def _end_matmuls(placement: Placement) -> None:
    """A MatMul that cannot end in float is rounded after the Add of its bias."""
    for layer in (layer for layer in placement.layers if layer.channels_last and layer.node not in placement.rescaling):
        reader, end = sole_consumer(layer.output), layer.output
        if reader is not None and is_op(reader, "Add") and variables(reader) == [end]:
            bias = next(value for value in data_inputs(reader) if value is not end)
            if bias.shape is not None and bias.shape.numpy() == layer.stored.shape[1:]:
                end = reader.outputs[0]
                placement.float_reasons.pop(reader, None)
        placement.tensors[end] = None
        placement.unscaled.add(end)


def _steps(
    placement: Placement, graph: ir.Graph, target: Target, roles: Mapping[ir.Node, Role], free: Container[ir.Node]
) -> dict[ir.Node, Step]:
    """How each float node would run in integers, if all that it reads can be had as levels."""
    before_layers = values_leading_to(graph, {layer.node for layer in placement.layers})
    inputs = {value for value in graph.inputs if is_float(value) and target.ends != "float"}
    reached, head, computed = {*placement.tensors, *inputs}, inputs - placement.tensors.keys(), set[ir.Value]()
    steps: dict[ir.Node, Step] = {}
    for node in (node for node in graph if node in placement.float_reasons and node in free):
        step, sources = _step(node, target, roles, free)
        if step is None or not reached.issuperset(sources):
            continue
        in_head, in_tail = head.issuperset(sources), before_layers.isdisjoint(node.outputs)
        moves = is_op(node, *REARRANGING_OPS) or (is_op(node, "Concat") and not in_tail)
        if (in_head or in_tail) and not (moves or target.ends == "integer"):
            continue
        # Such a Concat joins boxes and scores, which no one scale could hold.
        if in_tail and is_op(node, "Concat") and not computed.isdisjoint(sources):
            continue
        steps[node] = step
        reached.update(node.outputs)
        head.update(node.outputs if in_head else ())
        computed.update(node.outputs if in_tail and not (moves and computed.isdisjoint(sources)) else ())
    return steps


def _step(
    node: ir.Node, target: Target, roles: Mapping[ir.Node, Role], free: Container[ir.Node]
) -> tuple[Step | None, list[ir.Value]]:
    """The node's integer form, and the tensors that this reads."""
    if node in roles:
        return roles[node], operands_of(node)
    found = target.integer_activation(node) if is_float(node.outputs[0]) else None
    if found and all(each in free for each in found.activation.nodes):
        return found, [found.input]
    joins = is_op(node, "Add", "Mul") and len(variables(node)) == 2 and target.role(node)
    return Role.ARITHMETIC if joins else None, variables(node)


def _take(placement: Placement, node: ir.Node, step: Step) -> list[ir.Value]:
    if isinstance(step, Role):
        nodes, sources = [node], operands_of(node)
        placement.roles[node] = step
        # A square would hold the squares of the factors.
        placement.unscaled.update(sources if is_op(node, "Mul") and sources[0] is sources[1] else ())
    else:
        nodes, sources = list(step.activation.nodes), [step.input]
        placement.integer_activations[step.output] = step
        placement.unscaled.update(step.unscaled)
    for each in nodes:
        placement.float_reasons.pop(each, None)
    placement.tensors.update(dict.fromkeys((*sources, *node.outputs)))
    return sources


def without_form(placement: Placement, graph: ir.Graph, target: Target, roles: Container[ir.Node]) -> list[ir.Node]:
    """The float nodes between integer layers that would have no integer form even among other integer nodes."""
    layers = {layer.node for layer in placement.layers}
    before, after, formed = values_leading_to(graph, layers), set[ir.Value](), set[ir.Node]()
    for node in graph:
        if node in layers or not (after.isdisjoint(node.inputs) or is_op(node, "Shape", "Size")):
            after.update(node.outputs)
        step, _ = _step(node, target, {}, graph) if node in placement.float_reasons else (None, [])
        formed.update(step.activation.nodes if isinstance(step, IntegerActivation) else [node] if step else [])
    inner = before & after
    return [n for n in placement.float_reasons if n not in roles and n not in formed and inner.intersection(n.outputs)]
