"""The acl target as a .tflite file, which LiteRT with XNNPACK, Arm NN and Vela all take."""

import onnx_ir as ir

from quantkit.errors import ModelError, OptionError
from quantkit.graph.edit import describe, is_op
from quantkit.graph.fixing import Shapes, require_shapes, with_fixed_shapes
from quantkit.graph.layers import Layer
from quantkit.graph.tflite.flatbuffer import encode, litert
from quantkit.graph.tflite.network import Tensor
from quantkit.options.quantization import IoType, QuantizationOptions
from quantkit.plan.placement import Placement
from quantkit.plan.weights import Encoding
from quantkit.targets.acl.target import Acl
from quantkit.targets.acl.writer import AclWriter
from quantkit.targets.target import ForeignFile, Target
from quantkit.targets.tflite.write import to_network


class _SharedWriter(AclWriter):
    """XNNPACK and Ethos-U multiply without ACL's bias, so a third of it is what errs least over the three."""

    cancelled_share = 1 / 3


class AclTflite(Acl):
    """No layer ends in float, and every layer becomes a convolution with a scale for each channel."""

    writer = _SharedWriter
    suffix = ".tflite"
    folds_weights = False
    floats_layers_unasked = False
    further_ops = ("Expand", "ReduceMax", "ReduceMean", "ReduceMin", "Softmax", "Sub", "Tile")

    def __init__(self, io_type: IoType) -> None:
        self.io_type, self.ends = io_type, "moves" if io_type == "float32" else "integer"

    @property
    def rated_as(self) -> Target:
        return self

    def check(self, options: QuantizationOptions) -> None:
        super().check(options)
        if options.weights_only:
            raise OptionError("A .tflite file has int8 activations. Leave out --weights-only, or write an .onnx file.")
        if not options.symmetric_weights:
            raise OptionError("LiteRT takes only symmetric int8 weights. Leave out --no-symmetric-weights.")
        litert("schema_py_generated")

    def refusal(self, node: ir.Node) -> str | None:
        return "8 bits cannot hold a variance" if is_op(node, "LayerNormalization") else None

    def may_end_in_float(self, layer: Layer) -> bool:
        return False

    def encoding(self, layer: Layer, options: QuantizationOptions, ends_in_float: bool) -> Encoding:
        return Target.encoding(self, layer, options, ends_in_float)

    def check_model(self, model: ir.Model, placement: Placement, shapes: Shapes) -> None:
        require_shapes(model, shapes, "A .tflite file has fixed shapes.")
        to_network(with_fixed_shapes(model, shapes))
        if placement.formless:
            flags = " ".join(f"--exclude-ops {op}" for op in dict.fromkeys(node.op_type for node in placement.formless))
            raise ModelError(
                f"Between the layers, {describe(placement.formless[0])} has no int8 form in a .tflite file. "
                f"Give {flags} to keep such nodes in float, which an NPU leaves to the CPU; or write an .onnx file."
            )

    def file(self, model: ir.Model, shapes: Shapes) -> ForeignFile:
        network = to_network(with_fixed_shapes(model, shapes), self.io_type)
        notes = [f"Input {name!r} is {_described(tensor)}." for name, tensor in network.inputs.items()]
        ends = network.inputs | network.outputs
        if self.io_type != "float32" and (kept := [name for name, t in ends.items() if t.dtype == "float32"]):
            notes.append(f"{', '.join(map(repr, kept))} must stay float32, since float nodes compute there.")
        return ForeignFile(self.suffix, encode(network), tuple(notes))


def _described(tensor: Tensor) -> str:
    affine = tensor.affine
    levels = f", with scale {affine.scale:.6g} and zero point {affine.zero_point}" if affine else ""
    return f"{tensor.dtype} {list(tensor.shape)}{levels}"
