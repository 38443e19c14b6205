"""The error for nodes that have no form, which names the tensors at which to cut the model."""

import re
from collections.abc import Mapping
from shlex import quote

import onnx_ir as ir

from quantkit.errors import ModelError
from quantkit.graph.edit import describe, is_op, name_of, nodes_behind, values_read
from quantkit.graph.traits import LAYER_OPS


def refusal(graph: ir.Graph, refused: Mapping[ir.Node, str], kept: set[ir.Node]) -> ModelError:
    """`kept` are the nodes that have a form and depend on none without."""
    (first, reason), *others = ((node, refused[node]) for node in graph if node in refused)
    text = f"A .tflite file cannot hold {describe(first)}: {reason}."
    if kinds := list(dict.fromkeys(node.op_type for node, _ in others if node.op_type != first.op_type)):
        text += f" Nor can it hold the model's {', '.join(kinds)}."
    wanted = [*graph.outputs, *(value for node in graph if node not in kept for value in values_read(node))]
    ends = _named_by_the_user([value for value in wanted if value.producer() in kept])
    layers = {node for node in graph if is_op(node, *LAYER_OPS)}
    if not (before := layers & nodes_behind(ends)):
        return ModelError(f"{text} No layer comes before it, so export the model without it, or write an .onnx file.")
    names = quote(",".join(name_of(value).replace(",", r"\,") for value in ends))
    lost = f", which has {len(layers - before)} of the {len(layers)} layers," if layers - before else ""
    return ModelError(f"{text} Give --outputs {names} and do the rest{lost} in your program, or write an .onnx file.")


def _named_by_the_user(values: list[ir.Value]) -> list[ir.Value]:
    """The computed ones, each replaced by what it is made from if a rewrite has added it."""
    found, seen = [], set[ir.Value]()
    for value in values:
        if value not in seen and (node := value.producer()) is not None:
            seen.add(value)
            if re.search(rf"/{node.op_type}(_\d+)?$", name_of(value)):
                values += values_read(node)
            else:
                found.append(value)
    return found
