"""Which input position each tap of a convolution or pool reads, for each output position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute
from quantkit.numerics.affine import Array

Region = tuple[slice, ...]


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
        transposed = node.op_type == "ConvTranspose"
        sources = []
        for axis, (inputs, outputs) in enumerate(zip(input_size, output_size, strict=True)):
            taps, stride = np.arange(kernel[axis])[:, None] * dilations[axis], strides[axis]
            coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)
            before = _padding_before(node, axis, (coarse - 1) * stride + int(taps[-1, 0]) + 1 - fine)
            if transposed:
                source, between = np.divmod(np.arange(outputs) + before - taps, stride)
                source[between != 0] = -1
            else:
                source = np.arange(outputs) * stride - before + taps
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


def _padding_before(node: ir.Node, axis: int, excess: int) -> int:
    mode = attribute(node, "auto_pad", "NOTSET")
    if mode.startswith("SAME") or "output_shape" in node.attributes:
        total = max(0, excess + (attribute(node, "output_padding") or (0,) * (axis + 1))[axis])
        return total // 2 if mode == "SAME_UPPER" else total - total // 2
    return int((attribute(node, "pads") or (0,) * (axis + 1))[axis])


def _slices(source: Array) -> tuple[slice, slice] | None:
    outputs = np.flatnonzero(source >= 0)
    return (_as_slice(outputs), _as_slice(source[outputs])) if len(outputs) else None


def _as_slice(evenly_spaced: Array) -> slice:
    first, last = int(evenly_spaced[0]), int(evenly_spaced[-1])
    return slice(first, last + 1, int(evenly_spaced[1]) - first if last > first else 1)
