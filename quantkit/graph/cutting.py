"""Cuts a model short, at tensors that then become its outputs."""

import json
from collections.abc import Collection, Sequence

import onnx_ir as ir

from quantkit.errors import OptionError, suggestion
from quantkit.graph.edit import is_used, name_of, remove_unused, values_by_name

_CUT_KEY = "quantkit.cut_at.v1"


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy of the model whose outputs are these tensors, and whose inputs are those that they need."""
    model = model.clone()
    values = values_by_name(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    remove_unused(model.graph)
    for value in [value for value in model.graph.inputs if not is_used(value)]:
        model.graph.inputs.remove(value)
    return model


def cut(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """`with_outputs` for names that a user gives. The copy records them, for `compare` to cut the float model alike."""
    graph = model.graph
    computed = {name_of(value) for value in (*graph.outputs, *(v for node in graph for v in node.outputs))} - {""}
    for node in (node for node in graph if node.name in names and node.name not in computed):
        raise OptionError(f"--outputs takes tensors, and {node.name!r} is a node. Give {node.outputs[0].name!r}.")
    check_names(names, computed, given=values_by_name(graph))
    model = with_outputs(model, names)
    model.metadata_props[_CUT_KEY] = json.dumps(list(names))
    return model


def check_names(names: Sequence[str], computed: Collection[str], given: Collection[str]) -> None:
    """Each name must be that of a computed tensor. `given` holds at least the inputs and the constants."""
    for name in (name for name in names if name not in computed):
        if name in given:
            raise OptionError(
                f"--outputs takes tensors that the model computes, and {name!r} is an input or a constant."
            )
        way_out = suggestion(name, computed) or " A viewer such as Netron shows their names."
        raise OptionError(f"--outputs: the model has no tensor {name!r}.{way_out}")


def recorded_cut(model: ir.Model) -> list[str]:
    """Where the float model was cut before it was quantized. Empty if it was not."""
    return list(json.loads(model.metadata_props.get(_CUT_KEY, "[]")))
