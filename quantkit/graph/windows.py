"""The padding of a convolution or pool, and which input position each of its taps reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute
from quantkit.numerics.affine import Array

Region = tuple[slice, ...]


def pads_of(node: ir.Node, kernel: Sequence[int], input_size: Sequence[int]) -> tuple[int, ...]:
    """The pads that ONNX Runtime applies to an input of this spatial size: those before each axis, then those after.

    A negative pad cuts positions off. SAME gives one where the stride is well above the kernel, and so does the
    `output_shape` of a ConvTranspose that asks for more than the taps reach. `pads` itself cannot say that.
    """
    mode = attribute(node, "auto_pad") or "NOTSET"
    if not mode.startswith("SAME") and "output_shape" not in node.attributes:
        return tuple((mode == "NOTSET" and attribute(node, "pads")) or (0,) * 2 * len(kernel))
    pairs = [_computed_pads(node, axis - len(kernel), kernel[axis], size) for axis, size in enumerate(input_size)]
    return tuple(pair[side] for side in (0, 1) for pair in pairs)


def _computed_pads(node: ir.Node, axis: int, taps: int, size: int) -> tuple[int, int]:
    def setting(name: str, default: int) -> int:
        return int(values[axis]) if (values := attribute(node, name)) else default

    stride, dilation, is_pool = setting("strides", 1), setting("dilations", 1), "Pool" in node.op_type
    # ONNX Runtime pads a pool as if it had no dilation.
    extent = taps if is_pool else (taps - 1) * dilation + 1
    larger_first = attribute(node, "auto_pad") != "SAME_UPPER"
    if node.op_type == "ConvTranspose":
        reached = (size - 1) * stride + extent + setting("output_padding", 0)
        total = reached - setting("output_shape", min(reached, size * stride))
        before = max(0, total + larger_first) // 2
        return before, total - before
    total = (size - 1) // stride * stride + extent - size
    # It halves towards zero, and a convolution skips one position fewer than a pool before it does.
    before = int((total + larger_first + (total < 0 and not is_pool)) / 2)
    # What is left over after the last window is less than a stride, so only rounding up or a dilation can reach it.
    reaches_rest = is_pool and (dilation > 1 or attribute(node, "ceil_mode"))
    return before, total - before if reaches_rest else max(0, total - before)


@dataclass(frozen=True)
class Window:
    """For each spatial axis, a [kernel, outputs] table of input positions, with -1 for padding."""

    sources: tuple[Array, ...]
    input_size: tuple[int, ...]

    @classmethod
    def of(cls, node: ir.Node, input_size: Sequence[int], output_size: Sequence[int]) -> "Window":
        """The window of a node between inputs and outputs of these spatial sizes. Gemm has no spatial axes."""
        ones = (1,) * len(input_size)
        kernel = attribute(node, "kernel_shape", input_size)
        strides, dilations = attribute(node, "strides", ones), attribute(node, "dilations", ones)
        pads, sources = pads_of(node, kernel, input_size), []
        for axis, (inputs, outputs) in enumerate(zip(input_size, output_size, strict=True)):
            taps, stride, before = np.arange(kernel[axis])[:, None] * dilations[axis], strides[axis], pads[axis]
            if node.op_type == "ConvTranspose":
                source, between = np.divmod(np.arange(outputs) + before - taps, stride)
                source[between != 0] = -1
            else:
                source = np.arange(outputs) * stride - before + taps
                source[source >= inputs + pads[len(kernel) + axis]] = -1
            sources.append(np.where((source >= 0) & (source < inputs), source, -1))
        return cls(tuple(sources), tuple(input_size))

    def read_by(self, outputs: Array) -> Array:
        """[taps, len(outputs)]: the flat input positions behind these flat output positions, negative for padding."""
        flat = np.zeros((1, len(outputs)), np.int64)
        if self.sources:
            coordinates = np.unravel_index(outputs, [source.shape[1] for source in self.sources])
            for source, size, coordinate in zip(self.sources, self.input_size, coordinates, strict=True):
                along = source[:, coordinate]
                flat = np.where(along < 0, -1, flat[:, None] * size + along).reshape(-1, len(outputs))
        return flat

    def sum_by_tap(self, x: Array) -> Array:
        """[channels, taps]: what each tap reads from one [channels, *input_size] tensor, summed over all outputs."""
        for source, size in zip(self.sources, self.input_size, strict=True):
            reads = np.stack([np.bincount(row[row >= 0], minlength=size) for row in source], axis=1)
            x = np.tensordot(x, reads.astype(x.dtype), axes=(1, 0))
        return x.reshape(len(x), -1)

    def regions(self) -> Iterator[tuple[int, Region, Region]]:
        """Each tap that reads anything: its number, the outputs that it feeds and the inputs that it reads."""
        by_axis = [[_slices(row) for row in source] for source in self.sources]
        for tap, pairs in enumerate(product(*by_axis)):
            found = [pair for pair in pairs if pair]
            if len(found) == len(pairs):
                yield tap, tuple(pair[0] for pair in found), tuple(pair[1] for pair in found)


def _slices(source: Array) -> tuple[slice, slice] | None:
    outputs = np.flatnonzero(source >= 0)
    return (_as_slice(outputs), _as_slice(source[outputs])) if len(outputs) else None


def _as_slice(evenly_spaced: Array) -> slice:
    first, last = int(evenly_spaced[0]), int(evenly_spaced[-1])
    return slice(first, last + 1, int(evenly_spaced[1]) - first if last > first else 1)
