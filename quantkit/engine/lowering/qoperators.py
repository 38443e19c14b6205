"""Spells the QOperator format as QDQ, so that one set of rules lowers both."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from quantkit.graph.edit import attribute, name_of, rank, values_by_name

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
        self._domain = "" if opset >= 13 else _MICROSOFT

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
        return self.add("DequantizeLinear", [levels, self.scale(scale), zero_point], self._domain, axis=axis)

    def bias(self, index: int) -> list[ir.Value]:
        if self.inputs[index] is None:
            return []
        scale = self.add("Mul", [self.scale(self.inputs[1]), self.scale(self.inputs[4])])
        return [self.add("DequantizeLinear", [self.inputs[index], scale], self._domain, axis=-1)]

    def finish(self, op_type: str, operands: _Inputs, output: int, without: Sequence[str] = ()) -> None:
        """The float op under the node's name, then the quantizer whose scale is input `output`."""
        result = self.add(op_type, operands)
        self.nodes[-1].name = self.node.name
        self.nodes[-1].attributes.update({k: v for k, v in self.node.attributes.items() if k not in without})
        scale, zero_point = self.inputs[output : output + 2]
        if scale is not None:
            self.add("QuantizeLinear", [result, self.scale(scale), zero_point], self._domain)


def _conv(s: _Spelling) -> None:
    s.finish("Conv", [s.real(0), s.real(3, axis=0), *s.bias(8)], 6)


def _gemm(s: _Spelling) -> None:
    if attribute(s.node, "alpha", 1.0) == 1.0 and (s.inputs[6] is not None or s.opset >= 11):
        s.finish("Gemm", [s.real(0), s.real(3, axis=1 - attribute(s.node, "transB", 0)), *s.bias(6)], 7)


def _matmul(s: _Spelling) -> None:
    if rank(s.inputs[1]) in (0, 1) and rank(s.inputs[4]) in (0, 1):
        s.finish("MatMul", [s.real(0, axis=-2), s.real(3, axis=-1)], 6)


def _binary(s: _Spelling) -> None:
    # Without its zero point, the output has the inputs' type, which QuantizeLinear would not know.
    if s.inputs[7] is not None:
        s.finish(s.node.op_type.removeprefix("QLinear"), [s.real(0), s.real(3)], 6)


def _unary(s: _Spelling) -> None:
    same_softmax = (attribute(s.node, "opset", s.opset) >= 13) == (s.opset >= 13)
    if s.inputs[4] is not None and same_softmax and not attribute(s.node, "channels_last", 0):
        s.finish(s.node.op_type.removeprefix("QLinear"), [s.real(0)], 3, without=("channels_last", "opset"))


def _concat(s: _Spelling) -> None:
    s.finish("Concat", [s.real(first) for first in range(2, len(s.node.inputs), 3)], 0)


_SPELLINGS: dict[tuple[str, str], Callable[[_Spelling], None]] = {
    ("", "QLinearConv"): _conv,
    ("", "QLinearMatMul"): _matmul,
    (_MICROSOFT, "QGemm"): _gemm,
    (_MICROSOFT, "QLinearAdd"): _binary,
    (_MICROSOFT, "QLinearMul"): _binary,
    (_MICROSOFT, "QLinearAveragePool"): _unary,
    (_MICROSOFT, "QLinearGlobalAveragePool"): _unary,
    (_MICROSOFT, "QLinearLeakyRelu"): _unary,
    (_MICROSOFT, "QLinearSigmoid"): _unary,
    (_MICROSOFT, "QLinearSoftmax"): _unary,
    (_MICROSOFT, "QLinearConcat"): _concat,
}


def spell_as_qdq(model: ir.Model) -> None:
    """Replace each QOperator node that has a QDQ spelling. Its output keeps its name."""
    graph = model.graph
    taken = set(values_by_name(graph))
    for node in list(graph):
        if (spell := _SPELLINGS.get((node.domain, node.op_type))) is None:
            continue
        spelling = _Spelling(node, model.opset_imports[""], taken)
        spell(spelling)
        if spelling.nodes:
            model.opset_imports.setdefault(_MICROSOFT, 1)
            result = spelling.nodes[-1].outputs
            ir.convenience.replace_nodes_and_values(graph, node, [node], spelling.nodes, node.outputs, result)
