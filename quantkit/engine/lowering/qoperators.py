"""Spells the QOperator format as QDQ, so that one set of rules lowers both."""

from collections.abc import Sequence
from itertools import repeat

import onnx_ir as ir

from quantkit.graph.edit import attribute, name_of, rank, values_by_name
from quantkit.graph.layers import output_axis
from quantkit.graph.qdq import QOperator, qoperator_of

_MICROSOFT = "com.microsoft"
_Inputs = Sequence[ir.Value | None]


class _Spelling:
    """The nodes that replace one node."""

    def __init__(self, node: ir.Node, opset: int, taken: set[str]) -> None:
        self.node, self.opset = node, opset
        self.inputs: _Inputs = [*node.inputs, *[None] * 9]
        self.nodes: list[ir.Node] = []
        self._taken = taken
        # The standard ops took an axis only from opset 13 on.
        self.domain = "" if opset >= 13 else _MICROSOFT

    def add(self, op_type: str, inputs: _Inputs, domain: str = "", **attributes: int) -> ir.Value:
        name = f"{name_of(self.node.outputs[0])}/{op_type}"
        while name in self._taken:
            name += f"_{len(self.nodes)}"
        self._taken.add(name)
        self.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=[ir.Value(name=name)], name=name))
        return self.nodes[-1].outputs[0]

    def scale(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or value.dtype in (None, ir.DataType.FLOAT):
            return value
        return self.add("Cast", [value], to=ir.DataType.FLOAT.value)

    def real(self, first: int, axis: int = 1) -> ir.Value:
        """The operand whose levels, scale and zero point are the inputs from `first` on."""
        levels, scale, zero_point = self.inputs[first : first + 3]
        return self.add("DequantizeLinear", [levels, self.scale(scale), zero_point], self.domain, axis=axis)

    def bias(self, index: int) -> list[ir.Value]:
        if self.inputs[index] is None:
            return []
        scale = self.add("Mul", [self.scale(self.inputs[1]), self.scale(self.inputs[4])])
        return [self.add("DequantizeLinear", [self.inputs[index], scale], self.domain, axis=-1)]


def _has_spelling(s: _Spelling, form: QOperator) -> bool:
    if form.op_type == "Gemm":
        return attribute(s.node, "alpha", 1.0) == 1.0 and (s.inputs[6] is not None or s.opset >= 11)
    if form.op_type == "MatMul":
        return rank(s.inputs[1]) in (0, 1) and rank(s.inputs[4]) in (0, 1)
    same_softmax = (attribute(s.node, "opset", s.opset) >= 13) == (s.opset >= 13)
    plain = same_softmax and not attribute(s.node, "channels_last", 0) and form.op_type not in ("ReduceMean", "Where")
    # Without its zero point, the output has the inputs' type, which QuantizeLinear would not know.
    return plain and s.inputs[form.output_scale + 1] is not None


def _spell(s: _Spelling, form: QOperator) -> None:
    """The float op under the node's name, between its quantizers."""
    axes = {"Conv": (1, 0), "Gemm": (1, output_axis(s.node)), "MatMul": (-2, -1)}.get(form.op_type, repeat(1))
    operands = [s.real(first, axis) for first, axis in zip(form.operands, axes, strict=False)]
    result = s.add(form.op_type, [*operands, *(s.bias(form.bias) if form.bias else ())])
    s.nodes[-1].name = s.node.name
    s.nodes[-1].attributes.update({k: v for k, v in s.node.attributes.items() if k not in ("channels_last", "opset")})
    scale, zero_point = s.inputs[form.output_scale : form.output_scale + 2]
    if scale is not None:
        s.add("QuantizeLinear", [result, s.scale(scale), zero_point], s.domain)


def spell_as_qdq(model: ir.Model) -> None:
    """Replace each QOperator node that has a QDQ spelling. Its output keeps its name."""
    graph = model.graph
    taken = set(values_by_name(graph))
    for node in list(graph):
        form, spelling = qoperator_of(node), _Spelling(node, model.opset_imports.get("", 1), taken)
        if form is not None and _has_spelling(spelling, form):
            _spell(spelling, form)
            model.opset_imports.setdefault(_MICROSOFT, 1)
            result = spelling.nodes[-1].outputs
            ir.convenience.replace_nodes_and_values(graph, node, [node], spelling.nodes, node.outputs, result)
