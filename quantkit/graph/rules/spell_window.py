"""A convolution states its kernel, strides, dilations, group and pads, and a pool its pads."""

from typing import Any

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import attribute, dims
from quantkit.graph.registry import Replacement, rewrite_rule
from quantkit.graph.windows import pads_of


@rewrite_rule("AveragePool", "Conv", "ConvTranspose", "MaxPool")
def spell_window(node: ir.Node, build: Builder) -> Replacement:
    is_pool = node.op_type.endswith("Pool")
    kernel: Any = attribute(node, "kernel_shape") or (dims(node.inputs[1]) or ())[2:]
    if not kernel or any(isinstance(size, str) for size in kernel):
        return None
    ones = (1,) * len(kernel)
    wanted = {"kernel_shape": kernel, "strides": attribute(node, "strides") or ones}
    dilations = attribute(node, "dilations") or ones
    if not is_pool:
        wanted |= {"dilations": dilations, "group": attribute(node, "group", 1)}
    # Runtimes disagree on what auto_pad means beside a pool's ceil_mode or dilations.
    automatic = (attribute(node, "auto_pad") or "NOTSET") != "NOTSET"
    disputed = is_pool and automatic and (attribute(node, "ceil_mode") or dilations != ones)
    if not disputed and (pads := _pads(node, kernel, wanted["strides"])) is not None:
        wanted |= {"pads": pads, "auto_pad": None, "output_shape": None}
    if all(attribute(node, name) == value for name, value in wanted.items()):
        return None
    return build.like(node, *node.inputs, **wanted)


def _pads(node: ir.Node, kernel: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """None where the pads depend on a free size, or are negative."""
    sizes = (dims(node.inputs[0]) or ("?",) * len(kernel))[-len(kernel) :]
    # A convolution's pads repeat with its stride, and those that give an `output_shape` differ for any two sizes.
    trials = ([free if isinstance(size, str) else size for size in sizes] for free in range(1, max(strides) + 2))
    pads, *others = {pads_of(node, kernel, trial) for trial in trials}
    return None if others or min(pads) < 0 else pads
