"""What Qualcomm's NPU takes through ONNX Runtime's QNN provider."""

from collections.abc import Collection
from types import MappingProxyType

import onnx_ir as ir

from quantkit.errors import OptionError
from quantkit.graph.activations import Activation, variables
from quantkit.graph.edit import constant, is_op, name_of, required_input
from quantkit.graph.editor import Editor
from quantkit.graph.fixing import Shapes, require_shapes, with_fixed_shapes
from quantkit.options.quantization import QuantizationOptions
from quantkit.plan.activations import Form, IntegerActivation
from quantkit.plan.placement import Placement, Role
from quantkit.plan.upgrades import Cost, Kind
from quantkit.targets.acl.hard_sigmoids import fold_hard_sigmoids
from quantkit.targets.file import File
from quantkit.targets.ort_writer import is_odd_pool
from quantkit.targets.qnn.respelling import respell
from quantkit.targets.qnn.unit_vectors import fuse_unit_vectors
from quantkit.targets.qnn.writer import QnnWriter
from quantkit.targets.target import ChannelGroup, Target

# The functions of one tensor that the NPU computes by a table, beside those that every integer target has.
_TABLES = ("Abs", "Elu", "Exp", "Gelu", "Neg", "Sqrt")
_ARITHMETIC = (
    "Identity",
    "InstanceNormalization",
    "LayerNormalization",
    "LpNormalization",
    "MatMul",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "Softmax",
    "Sub",
)


class Qnn(Target):
    name = "qnn"
    writer = QnnWriter
    activations = "uint8"
    wide_activations = "uint16"
    opset = 21
    all_integer = True
    runtime = "qnn"
    fixes_shapes = True
    never_float = ("Elu", "Gelu", "HardSigmoid")
    ends = "integer"
    costs = MappingProxyType({Kind.WIDE: Cost(0.5, 12)})

    def check(self, options: QuantizationOptions) -> None:
        if options.activations == "int8":
            raise OptionError("--target qnn takes uint8 and uint16 activations. Leave out --activations int8.")
        if options.weights_only:
            raise OptionError("The NPU needs integer activations. Leave out --weights-only, or --target qnn.")

    def check_model(self, model: ir.Model, placement: Placement, shapes: Shapes) -> None:
        require_shapes(model, shapes, "The NPU needs fixed shapes.")

    def file(self, model: ir.Model, shapes: Shapes) -> File:
        respell(fixed := with_fixed_shapes(model, shapes))
        return File.of(fixed)

    def role(self, node: ir.Node) -> Role | None:
        return Role.ARITHMETIC if is_op(node, *_ARITHMETIC) else None if is_odd_pool(node) else super().role(node)

    def narrow_operand(self, node: ir.Node, index: int) -> bool:
        return is_op(node, "MatMul") and index == 1

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        if is_op(node, *_TABLES) or (is_op(node, "Concat", "Div", "Sub") and _has_constants(node)):
            return IntegerActivation(Activation(variables(node)[0], (node,), node.outputs[0]), Form.PLAIN)
        return super().integer_activation(node)

    def rewrite(self, model: ir.Model, excluded: Collection[str]) -> None:
        fold_hard_sigmoids(model, excluded)
        fuse_unit_vectors(model, excluded)

    def prepare(self, model: ir.Model, excluded: Collection[str]) -> dict[str, ChannelGroup]:
        """The second operand of attention's products must have 8 bits. A copy of it can, whatever its source has."""
        editor = Editor(model)
        copies = {}
        for node in [node for node in model.graph if is_op(node, "MatMul") and node.name not in excluded]:
            if (source := required_input(node, 1)) in variables(node):
                copy = editor.add("Identity", f"{source.name}_narrow", [source], before=node)
                copy.type, copy.shape = source.type, source.shape
                node.replace_input_with(1, copy)
                copies[name_of(copy)] = ChannelGroup(name_of(source), 0, 1)
        return copies


def _has_constants(node: ir.Node) -> bool:
    """Whether the node reads one activation, and constants beside it."""
    return len(variables(node)) == 1 and any(constant(value) is not None for value in node.inputs)
