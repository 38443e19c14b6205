"""Lowers a model's opset to the newest in which ONNX Runtime can run its ops and their quantizers.

onnx stamps a model with its newest opset before any runtime has it, and ONNX Runtime skips versions of some ops.
From opset 21 on, a new version of an op adds types or attributes and otherwise keeps its meaning, but for those here.
"""

from typing import Any

import onnx
import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import all_nodes, attribute, describe, required_input
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.session import can_run
from quantkit.graph.shapes import schema_of, type_proto

_OLDEST_TARGET = 21
# ONNX Runtime runs these as functions, which it fails to expand in a later opset.
_LAST_OPSET = {"Bernoulli": 21, "Swish": 24}
_EXPANDED = "quantkit.expanded"
# What ONNX gives no function for. Doubles keep the digits that Log1p and Expm1 are there to keep.
_IN_DOUBLE = "(x) => (y) { one = Constant<value = double {1}>() d = Cast<to = 11>(x) %s y = CastLike(r, x) }"
_FUNCTIONS = {
    "Expm1": _IN_DOUBLE % "e = Exp(d) r = Sub(e, one)",
    "Log1p": _IN_DOUBLE % "s = Add(d, one) r = Log(s)",
    "Mod": "(a, b) => (y) { q = Div(a, b) whole = Floor(q) part = Mul(whole, b) y = Sub(a, part) }",
    "GatherND": "<batch_dims> (x, i) => (y) { j = Cast<to = 7>(i) y = GatherND<batch_dims: int = @batch_dims>(x, j) }",
    "ScatterND": """<reduction> (x, i, new) => (y) {
        j = Cast<to = 7>(i) y = ScatterND<reduction: string = @reduction>(x, j, new)
    }""",
}


def downgrade(model: ir.Model) -> None:
    """Lower the opset of a model whose types are inferred, in place.

    Nodes that the lower opset lacks become calls of `model.functions` instead. Inline those, and call this again.
    """
    opset = model.opset_imports[""]
    if opset <= _OLDEST_TARGET:
        return
    nodes = [node for node in all_nodes(model.graph) if not node.domain]
    op_types = {*QDQ_OPS, *(node.op_type for node in nodes)}
    newest = min(onnx.defs.onnx_opset_version(), *(_LAST_OPSET.get(op_type, opset) for op_type in op_types))
    candidates = range(newest, _OLDEST_TARGET, -1)
    target = next((version for version in candidates if _all_run(op_types, version)), _OLDEST_TARGET)
    for node in nodes:
        new, old = (schema_of("", node.op_type, version) for version in (opset, target))
        if new is None or (old is not None and old.since_version == new.since_version):
            continue
        if old is not None and _means_the_same(node, new, old):
            for name in set(node.attributes) - set(old.attributes):
                del node.attributes[name]
        elif function := _function_for(node, new):
            function.domain, function.name = node.domain, node.op_type = _EXPANDED, f"F{len(model.functions)}"
            model.functions[function.identifier()] = function
        elif old is not None:  # An op that is missing altogether is left to the user's rules.
            raise ModelError(f"ONNX Runtime cannot run {describe(node)} of opset {opset}. Export with opset {target}.")
    if not model.functions:
        model.opset_imports[""] = target


def _all_run(op_types: set[str], opset: int) -> bool:
    schemas = (schema_of("", op_type, opset) for op_type in op_types)
    return all(schema is None or can_run(schema.name, schema.since_version) for schema in schemas)


def _defaults(schema: onnx.defs.OpSchema) -> dict[str, ir.Attr]:
    given = (entry.default_value for entry in schema.attributes.values())
    return {default.name: ir.serde.deserialize_attribute(default) for default in given if default.type}


def _means_the_same(node: ir.Node, new: onnx.defs.OpSchema, old: onnx.defs.OpSchema) -> bool:
    if node.op_type == "HammingWindow":  # Its default coefficients changed.
        return False
    if node.op_type == "Mod":
        return (
            bool(attribute(node, "fmod")) or not (required_input(node).dtype or ir.DataType.INT64).is_floating_point()
        )
    if node.op_type in ("GatherND", "ScatterND"):
        return required_input(node, 1).dtype != ir.DataType.INT32
    defaults, added = _defaults(new), set(node.attributes) - set(old.attributes)
    return all(name in defaults and node.attributes[name].value == defaults[name].value for name in added)


def _function_for(node: ir.Node, schema: Any) -> ir.Function | None:
    node.attributes.update(_defaults(schema) | dict(node.attributes))
    if node.op_type in _FUNCTIONS:
        proto = onnx.parser.parse_function(f'<domain: "", opset_import: ["": 21]> F {_FUNCTIONS[node.op_type]}')
    elif schema.has_context_dependent_function:
        types = [(type_proto(value) if value else onnx.TypeProto()).SerializeToString() for value in node.inputs]
        version, call = max(schema.context_dependent_function_opset_versions), ir.serde.serialize_node(node)
        body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        proto = onnx.FunctionProto.FromString(body)
    elif schema.has_function:
        proto = schema.function_body
    else:
        return None
    return ir.serde.deserialize_function(proto) if proto.node else None
