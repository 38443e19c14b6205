"""Pools over a window."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, is_op, is_used
from quantkit.graph.tflite.network import CHANNELS_LAST, SAME, VALID, Quantization, Tensor
from quantkit.numerics.affine import Affine, Array
from quantkit.targets.tflite.conversion import Conversion, Ending, Rule, shape_of
from quantkit.targets.tflite.elementwise import combined
from quantkit.targets.tflite.emitter import Held, require
from quantkit.targets.tflite.layers import Kernel, convolve, two_axes, window_pads, windowed
from quantkit.targets.tflite.movement import edge_padded, padded

# The largest window that XNNPACK filters fast.
_FEW_TAPS = 25


@dataclass(frozen=True)
class _Window:
    """`pads` are those that the windows reach. With `ceil_mode`, that is past the `stated` ones."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    stated: tuple[int, ...]
    pads: tuple[int, ...]
    sizes: tuple[int, ...]
    same: bool

    @classmethod
    def of(cls, node: ir.Node, x: Held, image: Tensor) -> "_Window":
        rank, sizes = len(x.shape), (1, *shape_of(node.outputs[0])[2:])[-2:]
        kernel, strides, gaps = (two_axes(node, name, rank) for name in ("kernel_shape", "strides", "dilations"))
        require(gaps == (1, 1) and not any(map(is_used, node.outputs[1:])), "it is dilated, or gives indices")
        kernel = image.shape[1:3] if is_op(node, "GlobalMaxPool") else kernel
        stated = window_pads(node, kernel[4 - rank :], x)
        after = np.maximum((np.array(sizes) - 1) * strides + kernel - image.shape[1:3] - stated[:2], 0)
        pads = (*stated[:2], *after.tolist())
        return cls(kernel, strides, stated, pads, sizes, windowed(image, kernel, strides, pads)[1])

    def pooled(self, state: Conversion, kind: str, image: Tensor) -> Tensor:
        options = dict(
            zip(("filterHeight", "filterWidth", "strideH", "strideW"), self.kernel + self.strides, strict=True)
        )
        shape = image.shape[0], *self.sizes, image.shape[3]
        return state.move(kind, image, [], shape, padding=SAME if self.same else VALID, **options)

    def counted(self, image: Tensor, with_padding: bool) -> Array:
        """[1, height, width, 1]: how many values each mean is over."""
        counts = []
        for axis, size in enumerate(image.shape[1:3]):
            starts = np.arange(self.sizes[axis]) * self.strides[axis] - self.pads[axis]
            low, high = (-self.stated[axis], size + self.stated[axis + 2]) if with_padding else (0, size)
            counts.append(np.minimum(starts + self.kernel[axis], high) - np.maximum(starts, low))
        return np.outer(*counts)[None, :, :, None]


def max_pool(state: Conversion, node: ir.Node) -> None:
    """A copy of the edge is as good as minus infinity, and so is a zero point that is the lowest level."""
    x = state.operand(node.inputs[0])
    image = state.image(x)
    window, lowest = _Window.of(node, x, image), x.affine and x.affine.zero_point == x.affine.levels[0]
    if not window.same:
        widths = [(0, 0), *zip(window.pads[:2], window.pads[2:], strict=True), (0, 0)]
        image = (padded if lowest else edge_padded)(state, image, widths)
    state.define(node.outputs[0], state.from_image(window.pooled(state, "MAX_POOL_2D", image), len(x.shape)))


def average_pool(state: Conversion, node: ir.Node) -> None:
    """AVERAGE_POOL_2D pads only as SAME does, never counts its padding, and in int8 is not XNNPACK's."""
    x, ending = state.begin(node)
    image = state.image(x)
    window = _Window.of(node, x, image)
    taps, counts = math.prod(window.kernel), window.counted(image, attribute(node, "count_include_pad"))
    fits = window.same and (counts == window.counted(image, False)).all()
    if fits or not (any(window.pads) or (ending.affine and taps <= _FEW_TAPS)):
        result = state.converted(window.pooled(state, "AVERAGE_POOL_2D", image), ending.affine)
    else:
        most = counts.max()
        kernel = Kernel.fixed(np.full((image.shape[3], *window.kernel, 1), 1 / most), image, image.shape[3])
        result = convolve(state, image, kernel, ending.affine, strides=window.strides, pads=window.pads)
        result = result if (counts == most).all() else _times(state, result, most / counts, ending)
    state.define(node.outputs[0], state.from_image(result, len(x.shape)))


def _times(state: Conversion, image: Tensor, factors: Array, ending: Ending) -> Tensor:
    """Most of the factors are 1, which is kept exact."""
    affine = Affine(float(np.float32(1 / max(255 // factors.max(), 1))), -128, "int8")
    stored = state.constant(affine.quantize(factors), Quantization.of(affine))
    operand = Held(stored if ending.affine else state.constant(factors.astype(np.float32)), CHANNELS_LAST)
    return combined(state, "MUL", Held(image, CHANNELS_LAST), operand, ending).tensor


RULES: dict[str, Rule] = {"AveragePool": average_pool, "GlobalMaxPool": max_pool, "MaxPool": max_pool}
