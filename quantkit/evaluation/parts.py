"""Splits outputs into their unlike quantities, such as the boxes and the scores behind a detector's last Concat."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.evaluation.origins import RANKING, is_selected, last_ops, origin
from quantkit.graph.edit import attribute, dims, is_op, name_of, required_input
from quantkit.graph.traits import INDEXING_OPS, RESHAPING_OPS
from quantkit.numerics.affine import Array

Shape = tuple[int | None, ...]

_INDEX_OPS = (*INDEXING_OPS, "Shape", RANKING)
# A longer tail than this is no detector's head, and would exhaust the stack.
_DEEPEST = 32


@dataclass(frozen=True)
class Part:
    """One quantity in an output: all of it, or `start:stop` along `axis`.

    `origin` is the op that computed it. `selected` says that a threshold or a ranking chose its rows.
    """

    name: str
    output: str
    axis: int | None = None
    start: int = 0
    stop: int | None = None
    origin: str = ""
    selected: bool = False

    @property
    def is_probability(self) -> bool:
        """Whether its values lie between 0 and 1 by construction."""
        return self.origin in ("Sigmoid", "Softmax")

    def of(self, array: Array) -> Array:
        """A view of this part of the output."""
        return array if self.axis is None else array[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


class _Cuts(NamedTuple):
    """The sizes of the pieces along an axis, and the op that computed each."""

    axis: int
    sizes: tuple[int, ...]
    origins: tuple[str, ...]


def output_parts(model: ir.Model, example: Mapping[str, Array]) -> list[Part]:
    """The quantities in the outputs, given the float outputs of one batch. Class numbers and indices are none."""
    values = [value for value in dict.fromkeys(model.graph.outputs) if is_numeric(example.get(name_of(value)))]
    has_floats = any(example[name_of(value)].dtype.kind == "f" for value in values)
    parts = []
    for value in values:
        array = example[name_of(value)]
        # Beside floats, wide integers are indices or counts. Alone, they are more likely pixels.
        if not (has_floats and array.dtype.kind in "iu" and array.itemsize > 2):
            parts += _parts_of(value, array.shape, is_selected(model.graph, value))
    return [part for part in parts if part.origin not in _INDEX_OPS]


def is_numeric(output: object) -> bool:
    """Text, sequences and maps have no error to measure."""
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


def channel_axis(shape: Sequence[int]) -> int:
    """Whether an output with these sizes has its channels first or last. A square map may have more than it is wide."""
    first, last = shape[1], shape[-1]
    is_last = last < min(first, shape[2]) or first == shape[2] != last if len(shape) > 3 else last < first
    return len(shape) - 1 if is_last else 1


def _parts_of(value: ir.Value, shape: tuple[int, ...], selected: bool) -> list[Part]:
    name, cuts = name_of(value), _cuts(value, shape, _DEEPEST)
    if cuts is None or sum(cuts.sizes) != shape[cuts.axis]:
        return [Part(name, name, origin=origin(value), selected=selected)]
    parts, start = [], 0
    for size, op_type in zip(cuts.sizes, cuts.origins, strict=True):
        label = f"{name}[{':, ' * cuts.axis}{start}:{start + size}]"
        parts += [Part(label, name, cuts.axis, start, start + size, op_type, selected)] * (size > 0)
        start += size
    return parts


def _shape(value: ir.Value, hint: Shape | None = None) -> Shape:
    """The sizes that the graph fixes, and for the others what the example implies."""
    fixed = tuple(size if isinstance(size, int) else None for size in dims(value) or ())
    if hint is None or len(hint) != len(fixed):
        return fixed if hint is None else hint
    return tuple(own if given is None else given for own, given in zip(fixed, hint, strict=True))


def _cuts(value: ir.Value, shape: Shape, depth: int) -> _Cuts | None:
    node = value.producer()
    if node is None or not shape or not depth:
        return None
    if is_op(node, "Concat"):
        return _joined(node, shape, depth - 1)
    if is_op(node, "Cast", "Identity", "Sigmoid"):
        cuts = _cuts(required_input(node), shape, depth - 1)
        return cuts._replace(origins=("Sigmoid",) * len(cuts.sizes)) if cuts and is_op(node, "Sigmoid") else cuts
    if is_op(node, "Transpose"):
        perm = list(attribute(node, "perm", range(len(shape))[::-1]))
        cuts = _cuts(required_input(node), tuple(shape[perm.index(axis)] for axis in range(len(shape))), depth - 1)
        return cuts and cuts._replace(axis=perm.index(cuts.axis))
    if is_op(node, *RESHAPING_OPS):
        before = _shape(required_input(node))
        cuts = _cuts(required_input(node), before, depth - 1)
        return cuts and _reshaped(cuts, before, shape)
    return None


def _reshaped(cuts: _Cuts, before: Shape, after: Shape) -> _Cuts | None:
    """The cuts survive if one axis has their length, and as many values follow it as before."""

    def stride(shape: Shape, axis: int) -> int | None:
        return None if None in shape[axis + 1 :] else math.prod(size or 0 for size in shape[axis + 1 :])

    old = stride(before, cuts.axis)
    alike = (axis for axis, size in enumerate(after) if size == sum(cuts.sizes))
    axes = [axis for axis in alike if old is None or stride(after, axis) in (old, None)]
    return cuts._replace(axis=axes[0]) if len(axes) == 1 else None


def _joined(node: ir.Node, shape: Shape, depth: int) -> _Cuts | None:
    axis, pieces = attribute(node, "axis") % len(shape), [value for value in node.inputs if value is not None]
    shapes = [_shape(piece, (*shape[:axis], None, *shape[axis + 1 :])) for piece in pieces]
    inner = [_cuts(piece, own, depth) for piece, own in zip(pieces, shapes, strict=True)]
    if inner[0] and inner[0].axis != axis and all(cuts == inner[0] for cuts in inner):
        return inner[0]
    sizes = _sizes([own[axis] for own in shapes], shape[axis])
    if sizes is None or axis == 0 or _are_levels(pieces, shape, axis):
        return None
    flat = [
        cuts if cuts and cuts.axis == axis else _Cuts(axis, (size,), (origin(piece),))
        for piece, size, cuts in zip(pieces, sizes, inner, strict=True)
    ]
    return _Cuts(axis, sum((cuts.sizes for cuts in flat), ()), sum((cuts.origins for cuts in flat), ()))


def _sizes(sizes: Sequence[int | None], total: int | None) -> list[int] | None:
    known = [size for size in sizes if size is not None]
    if total is None or len(known) != len(sizes) - 1:
        return known if len(known) == len(sizes) else None
    return [total - sum(known) if size is None else size for size in sizes]


def _are_levels(pieces: Sequence[ir.Value], shape: Shape, axis: int) -> bool:
    """The levels of a pyramid are made alike, flattened, and joined along the longest axis."""
    first, *others = map(last_ops, pieces)
    longest = shape[axis] is None or shape[axis] == max(size or 0 for size in shape)
    return longest and all(ops == first for ops in others) and not set(first).isdisjoint(RESHAPING_OPS)
