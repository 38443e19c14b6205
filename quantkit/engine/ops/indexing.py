"""Operators that find indices, or follow those that are computed at run time."""

from dataclasses import dataclass
from math import prod

import numpy as np

from quantkit.engine.ops.operator import Shape, image_shape, require, with_constants
from quantkit.numerics.affine import Array


@dataclass(frozen=True, eq=False)
class Take:
    """output[0, outer, row, inner] = data[0, outer, position, inner], for indices [outer, row, inner, coordinate].

    The indices broadcast along `outer` and `inner`. Their coordinates count through axes of these `sizes`, from the
    end if negative. One that lies outside its axis is taken as the nearest end, since a kernel cannot fail.
    `constants` has the data and the indices, each None if it is an input.
    """

    sizes: Shape
    constants: tuple[Array | None, ...]
    types: tuple[str, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        given = [None if own is None else own.shape for own in self.constants]
        (first, outer, positions, inner), indices = map(image_shape, with_constants(given, shapes))
        fits = indices[0] in (1, outer) and indices[2] in (1, inner) and indices[3] == len(self.sizes)
        require(fits and first == 1 and positions == prod(self.sizes) > 0, "The indices do not fit the data.")
        return 1, outer, indices[1], inner

    def reference(self, *inputs: Array) -> Array:
        data, indices = with_constants(self.constants, inputs)
        coordinates = np.moveaxis(indices + (indices < 0) * self.sizes, 3, 0)
        return np.take_along_axis(data, np.ravel_multi_index(tuple(coordinates), self.sizes, "clip")[None], 2)


@dataclass(frozen=True)
class TopK:
    """The positions along axis 2 of the `count` largest or least values, best first.

    Of equal values the first comes first, unless `prefers_last`. A NaN ranks beyond the infinity of its sign.
    """

    count: int
    largest: bool = True
    prefers_last: bool = False
    types = ("float32", "int64")

    def output_shape(self, *shapes: Shape) -> Shape:
        first, outer, size, inner = image_shape(*shapes)
        require(first == 1 and 0 < self.count <= size, f"There are no {self.count} values among {size}.")
        return 1, outer, self.count, inner

    def reference(self, *inputs: Array) -> Array:
        bits = inputs[0].view(np.int32)
        ranks = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * (-1 if self.largest else 1)
        order = np.argsort(ranks[:, :, ::-1] if self.prefers_last else ranks, 2, "stable")[:, :, : self.count]
        return np.asarray(ranks.shape[2] - 1 - order if self.prefers_last else order, np.int64)
