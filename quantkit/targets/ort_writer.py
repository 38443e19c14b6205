"""What any QDQ file needs, if ONNX Runtime is to compute what the file says."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.activations import clamp_bounds
from quantkit.graph.edit import attribute, is_op, name_of, required_input
from quantkit.numerics.affine import Affine
from quantkit.targets.qdq.storage import store_folded
from quantkit.targets.qdq.writer import QdqWriter


def is_odd_pool(node: ir.Node) -> bool:
    """ONNX Runtime's integer pool has no dilation, and miscounts a window that hangs over the padding."""
    overhangs = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool(overhangs or set(attribute(node, "dilations", (1,))) != {1})


def is_implied(clamp: ir.Node, affine: Affine) -> bool:
    """Whether the quantizer saturates within the bounds of the Relu or Clip before it."""
    bounds, (low, high) = clamp_bounds(clamp), np.array(affine.bounds, np.float32)
    return not bounds or bool(bounds[0] <= low and high <= bounds[1])


class OrtWriter(QdqWriter):
    """ONNX Runtime would quantize a float layer that lies between quantizers by itself, to weights that saturate."""

    def _adapt(self) -> None:
        for node in self._plan.placement.float_reasons:
            if is_op(node, "Conv", "ConvTranspose", "Gemm") or is_odd_pool(node):
                self._keep_apart(node)

    def _store(self, node: ir.Node, bits: int) -> None:
        store_folded(self._editor, node, bits)

    def _keep_apart(self, original: ir.Node) -> None:
        """Put a Sum of one input before the node: the one identity that ONNX Runtime does not look through."""
        node = self._nodes[name_of(original)]
        if self._levels and not required_input(node).is_graph_input():
            apart = self._editor.add("Sum", f"{node.name}_float_input", node.inputs[:1])
            apart.type = required_input(node).type
            node.replace_input_with(0, apart)
