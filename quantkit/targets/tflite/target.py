"""What the three targets that write .tflite files have in common."""

from collections.abc import Collection, Iterator
from typing import ClassVar

import onnx_ir as ir

from quantkit.errors import OptionError
from quantkit.graph.activations import Activation, variables
from quantkit.graph.edit import attribute, dims, is_op
from quantkit.graph.fixing import Shapes, require_shapes, with_fixed_shapes
from quantkit.graph.tflite.flatbuffer import litert
from quantkit.graph.tflite.network import Network
from quantkit.graph.traits import REARRANGING_OPS
from quantkit.options.quantization import IoType, QuantizationOptions
from quantkit.plan.activations import Form, IntegerActivation
from quantkit.plan.placement import Placement, Role
from quantkit.targets.acl.hard_sigmoids import fold_hard_sigmoids
from quantkit.targets.file import File
from quantkit.targets.ort_writer import OrtWriter, is_odd_pool
from quantkit.targets.qdq.writer import QdqWriter
from quantkit.targets.target import Target
from quantkit.targets.tflite.facts import file_of
from quantkit.targets.tflite.rows import activate_rows
from quantkit.targets.tflite.runtimes import DeviceRuntime
from quantkit.targets.tflite.unit_lengths import fuse_unit_lengths
from quantkit.targets.tflite.write import to_network

NORMS = "InstanceNormalization", "LayerNormalization", "LpNormalization", "RMSNormalization"
# An int8 SOFTMAX has steps of 1/256. Over more keys than this, most of the attention would be rounded away.
_MOST_KEYS = 128
# A cost of memory so high that only a budget or a broken result raises the peak.
SCARCE_MEMORY = 1000.0


class Tflite(Target):
    """Activations run in integers too, and every layer has a weight scale for each channel."""

    suffix = ".tflite"
    runtime = "litert"
    writer: ClassVar[type[QdqWriter]] = OrtWriter
    fixes_shapes = True
    all_integer = True
    # The runtimes whose limits the file keeps to.
    runtimes: ClassVar[tuple[DeviceRuntime, ...]]
    usual_io_type: ClassVar[IoType] = "float32"
    # The ops that they compute in integers, beside those that all targets do.
    further_ops: ClassVar[tuple[str, ...]] = ("Expand", "ReduceMax", "ReduceMean", "ReduceMin", "Sub", "Tile")

    def __init__(self, io_type: IoType | None) -> None:
        self.io_type = io_type or self.usual_io_type
        self.ends = "moves" if self.io_type == "float32" else "integer"

    def check(self, options: QuantizationOptions) -> None:
        if options.activations == "uint8":
            raise OptionError("A .tflite file has signed activations. Leave out --activations uint8.")
        if options.weights_only:
            raise OptionError("A .tflite file has int8 activations. Leave out --weights-only, or write an .onnx file.")
        if not options.symmetric_weights:
            raise OptionError("LiteRT takes only symmetric int8 weights. Leave out --no-symmetric-weights.")
        litert("schema_py_generated")

    def role(self, node: ir.Node) -> Role | None:
        if is_odd_pool(node):
            return None
        # A cubic Resize overshoots its input's range, so it gets a scale of its own.
        overshoots = is_op(node, "Resize") and attribute(node, "mode") == "cubic"
        return Role.ARITHMETIC if overshoots or is_op(node, *self.further_ops) else super().role(node)

    def integer_activation(self, node: ir.Node) -> IntegerActivation | None:
        """Attention takes no channel factors, so a depthwise layer that scales it would only add transposes."""
        readers = list(readers_past_moves(node.outputs[0]))
        in_attention = readers and all(is_op(reader, "Softmax") or is_product(reader) for reader in readers)
        found = super().integer_activation(node)
        is_arithmetic = found and found.form is Form.LINEAR and is_op(node, "Add", "Mul")
        return as_it_is(node) if in_attention and is_arithmetic else found

    def rewrite(self, model: ir.Model, excluded: Collection[str]) -> None:
        fold_hard_sigmoids(model, excluded)
        fuse_unit_lengths(model.graph)
        activate_rows(model.graph)

    def check_model(self, model: ir.Model, placement: Placement, shapes: Shapes) -> None:
        to_network(_fixed(model, shapes), runtimes=self.runtimes)

    def file(self, model: ir.Model, shapes: Shapes) -> File:
        return file_of(model, self.network(_fixed(model, shapes)), self.io_type)

    def network(self, model: ir.Model) -> Network:
        """The operators for a quantized model with fixed shapes."""
        return to_network(model, self.io_type, self.runtimes)


def _fixed(model: ir.Model, shapes: Shapes) -> ir.Model:
    require_shapes(model, shapes, "A .tflite file has fixed shapes.")
    return with_fixed_shapes(model, shapes)


def as_it_is(node: ir.Node) -> IntegerActivation:
    """The form of a node that reads one activation, and is written as one operator."""
    return IntegerActivation(Activation(variables(node)[0], (node,), node.outputs[0]), Form.PLAIN)


def is_product(node: ir.Node) -> bool:
    """Whether a node multiplies two computed matrices."""
    return is_op(node, "MatMul") and len(variables(node)) == 2


def readers_past_moves(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that compute on a tensor's values, however those are rearranged first."""
    for node in value.consumers():
        if is_op(node, *REARRANGING_OPS):
            yield from (reader for output in node.outputs for reader in readers_past_moves(output))
        elif not is_op(node, "Shape", "Size"):
            yield node


def attends_to_many(node: ir.Node | None) -> bool:
    """Whether a node is the Softmax of an attention that is too long for the levels of an int8 SOFTMAX."""
    if node is None or not is_op(node, "Softmax"):
        return False
    keys = softmax_length(node)
    return (keys is None or keys > _MOST_KEYS) and any(map(is_product, readers_past_moves(node.outputs[0])))


def softmax_length(node: ir.Node) -> int | None:
    """How many values share each sum, if that is fixed."""
    shape = dims(node.outputs[0])
    length = shape[attribute(node, "axis", -1)] if shape else None
    return length if isinstance(length, int) else None
