"""A convolution states its kernel, strides, dilations, group and pads, and a pool its pads.

SAME pads by (ceil(size / stride) - 1) * stride + extent - size in all, where extent = (kernel - 1) * dilation + 1.
A ConvTranspose pads by (size - 1) * stride + output_padding + extent - output size.
"""

import math
from typing import Any

import onnx_ir as ir

from quantkit.graph.builder import Builder
from quantkit.graph.edit import (
    attribute,
    dims,
)
from quantkit.graph.registry import Replacement, rewrite_rule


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
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    # Runtimes disagree on what auto_pad means beside a pool's ceil_mode or dilations.
    disputed = is_pool and (attribute(node, "ceil_mode") or dilations != ones) and _mode(node) != "NOTSET"
    if not disputed and (pads := _pads(node, extents, wanted["strides"])) is not None:
        wanted |= {"pads": pads, "auto_pad": None, "output_shape": None}
    if all(attribute(node, name) == value for name, value in wanted.items()):
        return None
    return build.like(node, *node.inputs, **wanted)


def _mode(node: ir.Node) -> str:
    return str(attribute(node, "auto_pad") or "NOTSET")


def _pads(node: ir.Node, extents: list[int], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """None where the pads depend on a free size."""
    mode, count = _mode(node), len(extents)
    if not mode.startswith("SAME") and "output_shape" not in node.attributes:
        return tuple((mode == "NOTSET" and attribute(node, "pads")) or (0,) * 2 * count)
    sizes = (dims(node.inputs[0]) or ("?",) * count)[-count:]
    if node.op_type == "ConvTranspose":
        extras, outputs = (
            attribute(node, "output_padding", (0,) * count),
            attribute(node, "output_shape", (None,) * count),
        )
        totals = list(map(_transposed_total, sizes, extents, strides, extras, outputs[-count:]))
    else:
        totals = list(map(_same_total, sizes, extents, strides))
    known = [total for total in totals if total is not None and total >= 0]
    if len(known) != count:
        return None
    smaller, larger = [total // 2 for total in known], [total - total // 2 for total in known]
    return (*smaller, *larger) if mode == "SAME_UPPER" else (*larger, *smaller)


def _same_total(size: int | str, extent: int, stride: int) -> int | None:
    if isinstance(size, str):
        return extent - 1 if stride == 1 or extent == 1 else None
    return max(0, (math.ceil(size / stride) - 1) * stride + extent - size)


def _transposed_total(size: int | str, extent: int, stride: int, extra: int, output: int | None) -> int | None:
    if output is None:
        return extra + extent - stride
    return None if isinstance(size, str) else (size - 1) * stride + extra + extent - output
