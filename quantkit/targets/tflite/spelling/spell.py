"""Applies the formulas and the padding to a graph."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, is_op, is_used, name_of, remove_unused, values_read
from quantkit.graph.names import Names
from quantkit.graph.rewriter import Rewriter
from quantkit.graph.shapes import infer_node
from quantkit.graph.tflite.layouts import Layout
from quantkit.graph.traits import POOL_OPS
from quantkit.targets.tflite.emitter import NoForm
from quantkit.targets.tflite.runtimes import ARM_NN, MICRO, DeviceRuntime
from quantkit.targets.tflite.spelling import einsum, functions, recurrent, sampling
from quantkit.targets.tflite.spelling.counts import Counts, Padded
from quantkit.targets.tflite.spelling.padding import FILTERING_OPS, padded_outputs
from quantkit.targets.tflite.spelling.term import Formula, Term, replace

_FORMULAS = einsum.FORMULAS | functions.FORMULAS | recurrent.FORMULAS | sampling.FORMULAS


@dataclass
class Spelled:
    """A copy of a model. `refused` gives the reason for each node that has no form, though all before it have."""

    model: ir.Model
    refused: dict[ir.Node, str] = field(default_factory=dict)
    padded_outputs: dict[str, Layout] = field(default_factory=dict)

    def nodes(self) -> Iterator[ir.Node]:
        """Those that are neither refused nor depend on one that is. Nodes may be added and refused on the way."""
        lost: set[ir.Value] = set()
        for node in self.model.graph:
            reached = lost.isdisjoint(values_read(node))
            if reached and node not in self.refused:
                yield node
            if not reached or node in self.refused:
                lost.update(node.outputs)

    @contextmanager
    def trying(self, node: ir.Node) -> Iterator[None]:
        """Refuses the node if it turns out to have no form."""
        try:
            yield
        except NoForm as reason:
            self.refused[node] = str(reason)


def spell(model: ir.Model, runtimes: Collection[DeviceRuntime]) -> Spelled:
    """For a model with fixed shapes of its inputs."""
    spelled = Spelled(model.clone())
    graph = spelled.model.graph
    names = Names.of_nodes(graph), Names.of_tensors(graph)
    formulas = _FORMULAS | ({"Gelu": functions.gelu} if ARM_NN in runtimes or MICRO in runtimes else {})

    def builder(node: ir.Node) -> Builder:
        return Builder(node, graph.opset_imports, *names)

    _settle_pools(spelled.model)
    _pad(spelled, builder)
    remove_unused(graph)
    _expand(spelled, builder, formulas)
    remove_unused(graph)
    return spelled


def _settle_pools(model: ir.Model) -> None:
    """A pool's size is left open where older opsets and runtimes count its windows differently. Runtimes are right."""
    graph, opsets = model.graph, model.opset_imports
    pools = [node for node in graph if is_op(node, *POOL_OPS) and attribute(node, "ceil_mode")]
    if any(node.outputs[0].shape is None or node.outputs[0].shape.is_dynamic() for node in pools):
        for node in graph:
            infer_node(node, {**opsets, "": onnx.defs.onnx_opset_version()} if node in pools else opsets)
        Rewriter(model).settle(lambda _, rule: rule.name in ("fold_constants", "fold_shapes"))


def _expand(spelled: Spelled, builder: Callable[[ir.Node], Builder], formulas: Mapping[str, Formula]) -> None:
    for node in (node for node in spelled.nodes() if is_op(node, *formulas)):
        with spelled.trying(node):
            build = builder(node)
            found = formulas[node.op_type](node, *(value and Term(build, value) for value in node.inputs))
            for value, result in zip(node.outputs, [found] if isinstance(found, Term) else found or (), strict=False):
                if is_used(value):
                    replace(value, result)


def _pad(spelled: Spelled, builder: Callable[[ir.Node], Builder]) -> None:
    """Every node that depends on a filter is built anew, so that its shapes are inferred again."""
    counts, rebuilt, added = Counts(), dict[ir.Value, Padded](), set[ir.Node]()

    def operand(build: Builder, value: ir.Value) -> Padded:
        known = rebuilt.get(value) or Padded(Term(build, value))
        return Padded(Term(build, value), known.axis, known.count and Term(build, known.count.value))

    for node in spelled.nodes():
        if node not in added and (is_op(node, *FILTERING_OPS) or not rebuilt.keys().isdisjoint(node.inputs)):
            build = builder(node)
            with spelled.trying(node):
                results = padded_outputs(counts, node, [operand(build, value) for value in node.inputs if value])
                for value, result in zip(node.outputs, results, strict=True):
                    term = _as_output(spelled, value, result) if value.is_graph_output() else result.term
                    rebuilt[replace(value, term)] = result
            added.update(build.nodes)


def _as_output(spelled: Spelled, value: ir.Value, x: Padded) -> Term:
    """Its count becomes an output too. Indices are padded with -1, which is none, and other values with 0."""
    if x.count:
        graph, count = spelled.model.graph, x.count.cast(np.int32).value
        count.name = Names.of_tensors(graph).fresh(f"{value.name}_count")
        graph.outputs.append(count)
        spelled.padded_outputs[name_of(value)] = Layout(padded_axis=x.axis, count=count.name)
    return x.filled(-1 if x.term.dtype.kind == "i" else 0)
