"""Restates the nodes that ACL refuses as convolutions that it takes."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import (
    attribute,
    constant,
    is_op,
    name_of,
    producer,
    rank,
    required_input,
    sole_consumer,
)
from quantkit.graph.layers import Layer
from quantkit.graph.qdq import is_qdq, quantizer_of
from quantkit.targets.ort_writer import OrtWriter
from quantkit.targets.qdq.weight_nodes import averaging_weights, round_trip

# ACL's Mul rounds to quarter steps and then rounds halves up, which adds this much of a step whatever the scales.
_MUL_BIAS = 1 / 8


class AclWriter(OrtWriter):
    """Until it is finished, the model has the bias of ACL's Mul, so that the layers are fitted to cancel it."""

    cancelled_share = 1.0

    def _adapt(self) -> None:
        super()._adapt()
        for node in self._plan.placement.roles:
            if is_op(node, "AveragePool") and attribute(node, "count_include_pad") and any(attribute(node, "pads", ())):
                self._pool_as_convolution(self._nodes[name_of(node)], self._plan.shapes[required_input(node)][1])
        products = [node for node in self.model.graph if is_op(node, "Mul")]
        self._biases = [bias for node in products if (bias := self._biased(node)) is not None]

    def _biased(self, node: ir.Node) -> ir.Value | None:
        quantizer = sole_consumer(node.outputs[0])
        result = quantizer_of(quantizer) if quantizer is not None and is_qdq(quantizer, "QuantizeLinear") else None
        if quantizer is None or result is None or not all(producer(x, "DequantizeLinear") for x in node.inputs):
            return None
        bias = self._editor.constant(f"{node.name}_bias", np.float32(self.cancelled_share * _MUL_BIAS * result.scale))
        quantizer.replace_input_with(0, self._editor.add("Add", f"{node.name}_biased", [node.outputs[0], bias]))
        return quantizer.inputs[0]

    def _pool_as_convolution(self, node: ir.Node, channels: int) -> None:
        """A pool cannot count its padding, but a depthwise filter does."""
        kernel = attribute(node, "kernel_shape")
        weights = averaging_weights(self._editor, name_of(node), (channels, 1, *kernel), 1 / math.prod(kernel))
        for name in ("ceil_mode", "count_include_pad"):
            node.attributes.pop(name, None)
        node.op_type, node.attributes["group"] = "Conv", ir.AttrInt64("group", channels)
        node.resize_inputs(2)
        node.replace_input_with(1, weights)

    def finished(self) -> ir.Model:
        for biased in self._biases:
            if (add := biased.producer()) is not None:
                biased.replace_all_uses_with(required_input(add))
        for layer, encoding in self._plan.encodings.items():
            if encoding.float_bias and is_op(layer.node, "Gemm", "MatMul") and (rank(layer.input) or 0) in (2, 3, 4):
                self._as_convolution(layer, self._nodes[layer.name])
        self.model.graph.sort()
        return super().finished()

    def _as_convolution(self, layer: Layer, node: ir.Node) -> None:
        """Only a convolution can end in float."""
        editor, name, axes = self._editor, layer.name, rank(layer.input) or 0
        dequantizer = producer(node.inputs[1], "DequantizeLinear")
        assert dequantizer is not None
        levels, kernel = np.asarray(constant(dequantizer.inputs[0])), (1,) * (axes - 2 or 2)
        levels = (levels.T if layer.output_axis else levels).reshape(layer.weights.shape[1:3] + kernel)
        dequantizer.replace_input_with(0, editor.constant(f"{name}_kernel_quantized", levels))
        if axes == 2:
            x = editor.add(
                "Unsqueeze",
                f"{name}_image",
                [node.inputs[0], editor.constant(f"{name}_axes", np.array([2, 3], np.int64))],
            )
        else:
            x = editor.add("Transpose", f"{name}_image", node.inputs[:1], {"perm": [0, axes - 1, *range(1, axes - 1)]})
        node.op_type = "Conv"
        node.attributes.clear()
        node.replace_input_with(0, round_trip(editor, x, self._plan.affines[layer.input], name_of(x))[1])
        (image,), uses = node.outputs, list(node.outputs[0].uses())
        op_type, attributes = ("Flatten", {}) if axes == 2 else ("Transpose", {"perm": [0, *range(2, axes), 1]})
        result = editor.add(op_type, f"{name}_result", [image], attributes)
        for reader, index in uses:
            reader.replace_input_with(index, result)
        editor.pass_name(image, result, "image")
        image.shape = None
