"""What a Resize computes along one axis, as a matrix."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, new_constant, optional_input, rank
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array

_OPSET = 19


def resize_matrix(node: ir.Node, axis: int, size: int, count: int, by_sizes: bool = False) -> Array:
    """[count, size]: what each output position takes of each input position. ONNX Runtime is asked.

    With `by_sizes`, the scale is count / size, whichever the node states.
    """
    given, axes_count = constant(optional_input(node, 2)), rank(node.outputs[0]) or 0
    axes = [own % axes_count for own in attribute(node, "axes") or range(axes_count)]
    target = [None, new_constant("sizes", np.array([1, size, count, 1]))]
    if given is not None and given.size and not by_sizes:
        scale = given[axes.index(axis)] if axis in axes else 1
        target = [new_constant("scales", np.array([1, 1, scale, 1], np.float32))]
    x = new_constant("x", np.eye(size, dtype=np.float32)[None, :, :, None])
    settings = {
        name: entry for name, entry in node.attributes.items() if name not in ("axes", "keep_aspect_ratio_policy")
    }
    probe = ir.node("Resize", [x, None, *target], settings, outputs=[ir.Value(name="y")], name="probe")
    ir.Graph([], [], nodes=[probe], opset_imports={"": _OPSET})
    return Session.of_nodes([probe], ["y"], optimize=False).run({})["y"][0, :, :, 0].T
