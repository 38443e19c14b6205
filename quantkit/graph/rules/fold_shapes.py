"""Shape(x)[i] = n wherever the model fixes that size, even if other sizes of x are free."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import rank
from quantkit.graph.registry import Replacement, rewrite_rule
from quantkit.graph.shapes import shape_values


@rewrite_rule("Gather", "Shape", "Slice")
def fold_shapes(node: ir.Node, build: Builder) -> Replacement:
    (output,) = node.outputs
    sizes = shape_values(output)
    if sizes is None or output.dtype is None or rank(output) is None or any(isinstance(n, str) for n in sizes):
        return None
    array = np.array(sizes, output.dtype.numpy())
    return build.constant(array if rank(output) else array.reshape(()))
