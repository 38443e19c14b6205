"""Tensors whose size depends on the data, as after NonZero and NonMaxSuppression, held at a fixed size.

Such a tensor is padded along one axis to the largest size that it can have, and another tensor counts how much of it is
real. Delegates and Android's buffers need fixed sizes, and LiteRT's Python API fails on an output without elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import constant, name_of, nodes_behind
from quantkit.graph.session import Session
from quantkit.numerics.affine import Array
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.spelling.term import Term


@dataclass(frozen=True)
class Padded:
    """Of `axis`, the first `count` positions are real. That is an int64 tensor of shape [1]. Without it, all are."""

    term: Term
    axis: int | None = None
    count: Term | None = None

    def is_along(self, axis: int) -> bool:
        return self.axis == axis % len(self.term.shape)

    def size(self, axis: int) -> Term:
        """The real size of an axis."""
        if self.count and self.is_along(axis):
            return self.count
        return self.term.constant(np.array([self.term.shape[axis]], np.int64))

    def filled(self, fill: float) -> Term:
        """With this value in the padding."""
        if self.axis is None or self.count is None:
            return self.term
        return self.term.where(self.term.positions(self.axis) < self.count, fill)


class Counts:
    """Knows each count, and all arithmetic on counts, for when everything is selected and for when nothing is."""

    def __init__(self) -> None:
        self._extremes: dict[ir.Value, tuple[Array, ...]] = {}

    def selected(self, op_type: str, inputs: Sequence[Term], most: int, **attributes: float) -> Padded:
        """The positions that one of the writer's own ops selects. Zeros follow them, which are valid indices."""
        build = inputs[0].build
        positions, count = build.node(op_type, [x.value for x in inputs], attributes, outputs=2).outputs
        for value, size in ((positions, most), (count, 1)):
            value.dtype, value.shape = ir.DataType.INT64, ir.Shape([size])
        self._extremes[count] = np.array([most], np.int64), np.array([0], np.int64)
        return Padded(Term(build, positions), 0, Term(build, count))

    def extremes(self, x: Term) -> tuple[Array, ...]:
        """Of a tensor that is computed from counts and constants alone."""
        value, name = x.value, name_of(x.value)
        if (array := constant(value)) is not None:
            return array, array
        if value not in self._extremes:
            behind = nodes_behind([value], set(filter(None, map(ir.Value.producer, self._extremes))))
            nodes = [node for node in value.graph or () if node in behind]
            given = {name_of(each): both for each, both in self._extremes.items()}
            require(nodes, "a size of its result is computed from the data")
            session = Session.of_nodes(nodes, [name], optimize=False)
            require(given.keys() >= set(session.inputs), "a size of its result is computed from the data")
            feeds = ({each: both[end] for each, both in given.items()} for end in (0, 1))
            self._extremes[value] = tuple(session.run(feed)[name] for feed in feeds)
        return self._extremes[value]

    def largest(self, x: Term) -> Array:
        return np.asarray(np.maximum(*self.extremes(x)))

    def trimmed(self, x: Padded) -> Padded:
        """No longer than its count can be, and without the count if that never changes."""
        if x.axis is None or x.count is None:
            return x
        sizes = {int(each.item()) for each in self.extremes(x.count)}
        require(max(sizes) > 0, "its result is always empty")
        term = x.term.part(x.axis, 0, max(sizes)) if max(sizes) < x.term.shape[x.axis] else x.term
        return Padded(term, x.axis, x.count) if len(sizes) > 1 else Padded(term)
