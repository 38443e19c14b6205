"""Filters that the NPU takes only when they are made larger, with zeros."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, producer
from quantkit.graph.windows import pads_of
from quantkit.numerics.affine import Array
from quantkit.targets.qnn.respelling.chain import Chain

_SETTLED = ("auto_pad", "dilations", "output_padding", "output_shape")


def convolution(chain: Chain) -> None:
    """It is wrong on groups with wide pads and on 2x2 depthwise filters, and fails on 1x1 ones.

    A stride beside a dilation it refuses in a depthwise filter, and at 16 bits in any.
    """
    node, weights = chain.node, _Weights(chain)
    if weights.array is None or not chain.sizes:
        return
    kernel, is_depthwise = weights.array.shape[2:], weights.array.shape[1] == 1
    strides, dilations = (attribute(node, name, (1,) * len(kernel)) for name in ("strides", "dilations"))
    pads = np.reshape(pads_of(node, kernel, [size for size, _ in chain.sizes[2:]]), (2, -1))
    if not is_depthwise and attribute(node, "group", 1) > 1 and (pads > np.multiply(kernel, dilations) // 2).any():
        weights.ungroup()
    if max(strides) > 1 < max(dilations) and (is_depthwise or (chain.affine and chain.affine.bits == 16)):
        weights.spread(dilations)
    elif is_depthwise and set(kernel) == {1} and len(weights.array) == attribute(node, "group", 1) and pads.min() >= 0:
        weights.widen(np.ones_like(pads), pads + 1)
    elif is_depthwise and set(kernel) == {2} and max(dilations) == 1 and pads.min() >= 0:
        weights.widen(more := np.array([[0], [1]]).repeat(len(kernel), axis=1), pads + more)


def transposed_convolution(chain: Chain) -> None:
    """It has no dilation. Outputs past the last tap's reach come out wrong, as does `output_padding` with groups."""
    node, weights = chain.node, _Weights(chain)
    if weights.array is None or not chain.sizes:
        return
    pads = np.reshape(pads_of(node, weights.array.shape[2:], [size for size, _ in chain.sizes[2:]]), (2, -1))
    margins = np.maximum(-pads, 0)
    extra = np.array(attribute(node, "output_padding", 0))
    margins[1] += extra if attribute(node, "group", 1) > 1 or (extra > pads[1]).any() or margins.any() else 0
    if max(dilations := attribute(node, "dilations", (1,))) > 1:
        weights.spread(dilations)
    weights.widen(margins, np.maximum(pads, 0))


class _Weights:
    """A convolution's constant weights, as levels or in float."""

    def __init__(self, chain: Chain) -> None:
        self._chain, dequantizer = chain, producer(chain.node.inputs[1], "DequantizeLinear")
        self._holder, self._index = (dequantizer, 0) if dequantizer else (chain.node, 1)
        self.array = constant(self._holder.inputs[self._index])

    def spread(self, dilations: Sequence[int]) -> None:
        """Make zero weights of the gaps between the taps."""
        assert self.array is not None
        kernel = [(size - 1) * dilation + 1 for size, dilation in zip(self.array.shape[2:], dilations, strict=True)]
        spread_out = np.full((*self.array.shape[:2], *kernel), self._zero, self.array.dtype)
        spread_out[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = self.array
        self._set(spread_out, "dilations")

    def ungroup(self) -> None:
        """Give each output zero weights for the inputs of the other groups."""
        assert self.array is not None
        groups, (outputs, inputs, *kernel) = attribute(self._chain.node, "group"), self.array.shape
        dense = np.full((groups, outputs // groups, groups, inputs, *kernel), self._zero, self.array.dtype)
        dense[range(groups), :, range(groups)] = self.array.reshape(groups, -1, inputs, *kernel)
        self._set(dense.reshape(outputs, -1, *kernel), "group")

    def widen(self, margins: Array, pads: Array) -> None:
        """Put so many zero weights before and after each axis, and give the node these pads."""
        assert self.array is not None
        if margins.any():
            self._set(np.pad(self.array, [(0, 0), (0, 0), *margins.T], constant_values=self._zero), *_SETTLED)
            self._chain.node.attributes.add(ir.AttrInt64s("pads", pads.ravel().tolist()))

    @property
    def _zero(self) -> int:
        zero_point = constant(self._holder.inputs[2]) if self._index == 0 else None
        return 0 if zero_point is None else int(zero_point.flat[0])

    def _set(self, array: Array, *dropped: str) -> None:
        node, self.array = self._chain.node, array
        self._holder.replace_input_with(self._index, self._chain.constant(array))
        node.attributes.add(ir.AttrInt64s("kernel_shape", array.shape[2:]))
        for name in dropped:
            node.attributes.pop(name, None)
