"""Filters that the NPU takes only when they are made larger, with zeros."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, constant, optional_input, producer, required_input
from quantkit.graph.windows import pads_of
from quantkit.numerics.affine import Array
from quantkit.targets.qnn.respelling.chain import Chain


def convolution(chain: Chain) -> None:
    if (taps := _Filter.of(chain)) is None or taps.pads.min() < 0:
        return
    node, is_depthwise, axes = chain.node, taps.array.shape[1] == 1, len(taps.kernel)
    is_strided, is_wide = max(attribute(node, "strides", (1,))) > 1, chain.affine and chain.affine.bits == 16
    if is_strided and (is_depthwise or is_wide):
        taps.spread()  # Such a filter is refused if it has a dilation too.
    if is_depthwise and set(taps.kernel) == {1} and len(taps.array) == attribute(node, "group", 1):
        taps.widen(np.ones((2, axes), int))  # It fails on these,
    elif is_depthwise and set(taps.kernel) == {2} and max(taps.dilations) == 1:
        taps.widen(np.repeat([[0], [1]], axes, axis=1))  # and newer chips get these wrong.
    if axes == 2 and (short := taps.pads[0, 0] - (taps.kernel[0] - 1) * taps.dilations[0]) > 0:
        taps.widen(np.array([[0, 0], [short, 0]]))  # A first window that lies wholly in the padding crashes it.
    if axes == 2 and len(taps.array) == 1 and chain.sizes[3] == (1, 1) and taps.pads[:, 0].any():
        taps.read_column_twice()  # With one output channel, it misreads the padding of a single column.


def transposed_convolution(chain: Chain) -> None:
    """It has no dilation. Outputs past the last tap's reach come out wrong, as does `output_padding` with groups."""
    if (taps := _Filter.of(chain)) is None:
        return
    margins, extra = np.maximum(-taps.pads, 0), np.array(attribute(chain.node, "output_padding", 0))
    if attribute(chain.node, "group", 1) > 1 or (extra > taps.pads[1]).any() or margins.any():
        margins[1] += extra
    taps.spread()
    taps.widen(margins, np.maximum(taps.pads, 0))


class _Filter:
    """A convolution's constant weights, as levels or in float, and its pads as [2, axes]."""

    def __init__(self, chain: Chain, holder: ir.Node, array: Array) -> None:
        self._chain, self._holder, self.array = chain, holder, array
        zero_point = None if holder is chain.node else constant(optional_input(holder, 2))
        self._zero = 0 if zero_point is None else zero_point.flat[0]
        self.pads = np.reshape(pads_of(chain.node, self.kernel, [size for size, _ in chain.sizes[2:]]), (2, -1))

    @classmethod
    def of(cls, chain: Chain) -> "_Filter | None":
        dequantizer = producer(chain.node.inputs[1], "DequantizeLinear")
        array = constant(dequantizer.inputs[0] if dequantizer else chain.node.inputs[1])
        return cls(chain, dequantizer or chain.node, array) if array is not None and chain.sizes else None

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.array.shape[2:]

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(attribute(self._chain.node, "dilations", (1,) * len(self.kernel)))

    def spread(self) -> None:
        """Make zero weights of the gaps between the taps."""
        if max(self.dilations) > 1:
            kernel = (np.array(self.kernel) - 1) * self.dilations + 1
            spread_out = np.full((*self.array.shape[:2], *kernel), self._zero, self.array.dtype)
            spread_out[tuple(slice(None, None, step) for step in (1, 1, *self.dilations))] = self.array
            self._set(spread_out, "dilations")

    def widen(self, margins: Array, pads: Array | None = None) -> None:
        """Put so many zero weights before and after each axis. Unless `pads` are given, they grow by as much."""
        if margins.any():
            self.spread()
            wider = np.pad(self.array, [(0, 0), (0, 0), *margins.T], constant_values=self._zero)
            self._set(wider, "auto_pad", "output_padding", "output_shape")
            self.pads = self.pads + margins if pads is None else pads
            self._chain.node.attributes.add(ir.AttrInt64s("pads", self.pads.ravel().tolist()))

    def read_column_twice(self) -> None:
        """On a map one pixel wide, only one column of taps meets it. That gets a second one, of zeros, for a copy."""
        self.spread()
        chain, column = self._chain, self.array[..., self.pads[0, 1] :][..., :1]
        self._set(np.pad(column, [(0, 0)] * 3 + [(0, 2 - column.shape[3])], constant_values=self._zero))
        window = {"strides": attribute(chain.node, "strides", (1, 1)), "pads": (self.pads * [1, 0]).ravel().tolist()}
        chain.join(required_input(chain.node), 3, False).then("Conv", *chain.node.inputs[1:], **window).finish()

    def _set(self, array: Array, *dropped: str) -> None:
        node, self.array = self._chain.node, array
        self._holder.replace_input_with(int(self._holder is node), self._chain.constant(array))
        if self._holder is not node:
            self._holder.outputs[0].shape = None
        node.attributes.add(ir.AttrInt64s("kernel_shape", self.kernel))
        for name in dropped:
            node.attributes.pop(name, None)
