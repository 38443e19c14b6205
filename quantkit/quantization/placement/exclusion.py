"""Turns the options that exclude nodes into names of the normalized model's nodes."""

import onnx
import onnx_ir as ir

from quantkit.errors import OptionError, suggestion
from quantkit.graph.edit import all_nodes, name_of, values_by_name
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.upgrades import Kind
from quantkit.quantization.placement.fragile import fragile_layers
from quantkit.targets.target import Target


def excluded_nodes(
    original: ir.Model, normalized: ir.Model, options: QuantizationOptions, target: Target
) -> dict[str, str]:
    """The reason for each excluded node. Users may name nodes and op types of either model."""
    nodes = [*all_nodes(original.graph), *normalized.graph]
    names, op_types = {name_of(node) for node in nodes}, {node.op_type for node in nodes}
    for name in options.exclude:
        if name not in names:
            by_type = f" For all nodes of a type, use --exclude-ops {name}."
            hint = by_type if name in op_types else suggestion(name, sorted(names))
            raise OptionError(f"The model has no node {name!r} to exclude.{hint}")
    for op_type in options.exclude_ops:
        # A recipe for several models may exclude a standard op that this one lacks.
        if op_type not in op_types and not onnx.defs.has(op_type):
            raise OptionError(f"There is no op {op_type!r} to exclude.{suggestion(op_type, sorted(op_types))}")
    remaining, tensors = {node.name for node in normalized.graph}, values_by_name(normalized.graph)
    chosen = [name_of(node) for node in nodes if node.name in options.exclude or node.op_type in options.exclude_ops]
    for node in nodes:
        if node.name in options.exclude and node.name not in remaining:
            chosen += _merged_into(node, tensors)
    refused = {name_of(node): reason for node in normalized.graph if (reason := target.refusal(node))}
    fragile = fragile_layers(normalized.graph) if target.activations and target.fragile is Kind.FLOAT else {}
    return fragile | refused | dict.fromkeys(chosen, "excluded")


def _merged_into(node: ir.Node, tensors: dict[str, ir.Value]) -> list[str]:
    """The nodes that took over from one that normalizing removed, such as the Conv of a BatchNormalization."""
    if node.op_type in ("Identity", "Dropout"):
        return []
    pending, seen, names = list(node.outputs), set(), []
    while pending:
        value = pending.pop()
        if value.name in tensors:
            names += [name_of(source)] if (source := tensors[value.name].producer()) else []
        elif value not in seen:
            seen.add(value)
            pending += [output for reader in value.consumers() for output in reader.outputs]
    return names
