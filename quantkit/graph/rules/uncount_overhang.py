"""An AveragePool with ceil_mode need not count its pads: they become a Pad before it.

AveragePool(x, pads, count_include_pad=1) = AveragePool(Pad(x, pads), count_include_pad=0)

Neither counts the part of a window that ceil_mode lets hang over the end. ONNX Runtime's integer kernel for the left
side does, and so gives wrong values.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute
from quantkit.graph.registry import Refusal, Replacement, rewrite_rule


@rewrite_rule("AveragePool")
def uncount_overhang(node: ir.Node, build: Builder) -> Replacement:
    pads = attribute(node, "pads")
    if not attribute(node, "ceil_mode") or not attribute(node, "count_include_pad") or pads is None:
        return None
    if not any(pads):
        return build.like(node, node.inputs[0], count_include_pad=None)
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    # A pool drops a window that starts in its end pad, but would not know one that starts in the Pad's.
    if (np.add(after, attribute(node, "strides", 1)) > attribute(node, "kernel_shape")).any():
        raise Refusal("a window could start in the padding")
    padded = build.op("Pad", node.inputs[0], [0, 0, *before, 0, 0, *after])
    return build.like(node, padded, pads=[0] * len(pads), count_include_pad=None)
