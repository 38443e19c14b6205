"""What each op does to padded tensors, and to their counts."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantkit.graph.edit import attribute, bodies, constant, is_op, optional_input
from quantkit.graph.patterns import integers, permutation
from quantkit.graph.qdq import QDQ_OPS
from quantkit.graph.traits import ELEMENTWISE_OPS, POOL_OPS, REDUCING_OPS, RESHAPING_OPS
from quantkit.targets.tflite.conversion import known
from quantkit.targets.tflite.emitter import require
from quantkit.targets.tflite.logic import LOGICAL_OPS
from quantkit.targets.tflite.sorting import SUPPRESSION, TRUE_POSITIONS
from quantkit.targets.tflite.spelling.counts import Counts, Padded
from quantkit.targets.tflite.spelling.term import Term, concatenated

# The ops with which sizes begin to depend on the data.
FILTERING_OPS = ("Compress", "NonMaxSuppression", "NonZero")
_BROADCASTING_OPS = (*ELEMENTWISE_OPS, *LOGICAL_OPS, *QDQ_OPS, "Cast", "Concat", "Expand", "Identity", "Mod", "Where")
_BATCH_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", *POOL_OPS)
_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0, "TopK": -1}
_NO_FORM = "it works along an axis whose size depends on the data"


def _limits(x: Padded) -> tuple[float, float]:
    """The lowest and highest value that the file's type for this tensor holds."""
    limits = np.finfo(np.float32) if x.term.dtype.kind == "f" else np.iinfo(np.int32)
    return float(limits.min), float(limits.max)


def _true_positions(counts: Counts, mask: Term) -> Padded:
    flat = mask.reshaped(-1).cast(bool)
    return counts.selected(TRUE_POSITIONS, [flat], flat.shape[0])


def _non_zero(counts: Counts, node: ir.Node, x: Padded) -> Padded:
    found = _true_positions(counts, x.filled(0))
    rest, rows = found.term, list[Term]()
    for size in x.term.shape[:0:-1]:
        above = rest / size
        rest, rows = above, [rest - above * size, *rows]
    return Padded(concatenated([row.reshaped(1, -1) for row in (rest, *rows)], 0), 1, found.count)


def _compress(counts: Counts, node: ir.Node, x: Padded, mask: Padded) -> Padded:
    axis, found = attribute(node, "axis"), _true_positions(counts, mask.filled(0))
    require(x.axis is None or x.is_along(axis or 0), _NO_FORM)
    rows, axis = (x.term.reshaped(-1), 0) if axis is None else (x.term, axis % len(x.term.shape))
    return Padded(rows.op("Gather", found.term, axis=axis), axis, found.count)


def _suppression(counts: Counts, node: ir.Node, boxes: Padded, scores: Padded, *_: Padded) -> Padded:
    """One operator for each image and class."""
    lowest, (images, classes, length) = _limits(scores)[0], scores.term.shape
    most, overlap, least = (
        default if (value := optional_input(node, place)) is None else known(value).item()
        for place, default in ((2, 0), (3, 0.0), (4, lowest))
    )
    require(most > 0, "its result is always empty")
    require(scores.axis in (None, 2), _NO_FORM)
    corners, chances, found = boxes.term, scores.filled(lowest), []
    if attribute(node, "center_point_box"):
        centres, halves = corners.part(2, 0, 2), corners.part(2, 2, 4) * 0.5
        corners = concatenated([centres - halves, centres + halves], 2)
    for image in range(images):
        own, rows = corners.part(0, image, image + 1).reshaped(-1, 4), chances.part(0, image, image + 1)
        for kind in range(classes):
            operands = own, rows.part(1, kind, kind + 1).reshaped(-1)
            kept = counts.selected(SUPPRESSION, operands, min(int(most), length), overlap=overlap, least=least)
            found.append(Padded(kept.term.reshaped(-1, 1) * [0, 0, 1] + np.array([image, kind, 0]), 0, kept.count))
    return _joined(counts, found, 0)


def _joined(counts: Counts, parts: Sequence[Padded], axis: int) -> Padded:
    """Along the padded axis. The real positions move to the front."""
    if len(parts) == 1:
        return parts[0]
    require(all(x.axis in (axis, None) for x in parts), _NO_FORM)
    real = concatenated([x.size(axis) > np.arange(x.term.shape[axis]) for x in parts], 0)
    whole = concatenated([x.term for x in parts], axis).op("Gather", _true_positions(counts, real).term, axis=axis)
    return Padded(whole, axis, reduce(Term.__add__, (x.size(axis) for x in parts)))


def _concat(counts: Counts, node: ir.Node, *parts: Padded) -> Padded | None:
    axis = attribute(node, "axis") % len(parts[0].term.shape)
    return _joined(counts, parts, axis) if any(x.axis == axis for x in parts) else None


def _shape(counts: Counts, node: ir.Node, x: Padded) -> Padded:
    sizes = [x.size(axis) for axis in range(len(x.term.shape))]
    if is_op(node, "Size"):
        return Padded(reduce(Term.__mul__, sizes).reshaped())
    return Padded(concatenated(sizes[attribute(node, "start", 0) : attribute(node, "end")], 0))


def _expand(counts: Counts, node: ir.Node, x: Padded, shape: Padded) -> Padded:
    varying = np.flatnonzero(np.subtract(*counts.extremes(shape.term))).tolist()
    result = x.term.op("Expand", counts.largest(shape.term))
    # By their place from the end, as broadcasting counts axes.
    sizes = {at - shape.term.shape[0]: shape.term.part(0, at, at + 1) for at in varying}
    sizes |= {x.axis - len(x.term.shape): x.count} if x.axis is not None and x.count else {}
    require(len(sizes) < 2, "more than one size of its result depends on the data")
    return next((Padded(result, at + len(result.shape), size) for at, size in sizes.items()), Padded(result))


def _constant_of_shape(counts: Counts, node: ir.Node, shape: Padded) -> Padded:
    fill = attribute(node, "value")
    number = shape.term.constant(np.zeros((), np.float32) if fill is None else fill.numpy().reshape(()))
    return _expand(counts, node, Padded(number), shape)


def _range(counts: Counts, node: ir.Node, start: Padded, limit: Padded, step: Padded) -> Padded:
    require(known(step.term.value) == 1 and limit.term.dtype.kind == "i", _NO_FORM)
    count = (limit.term - start.term).cast(np.int64).reshaped(1)
    return Padded(start.term + np.arange(counts.largest(count).item()), 0, count)


def _reshape(counts: Counts, node: ir.Node, x: Padded, *rest: Padded) -> Padded:
    """The padded axis may join those after it, or be cut into several, since the padding then stays at its end."""
    (result,) = _redone(node, x.term, *(x.term.constant(counts.largest(each.term)) for each in rest))
    old, new = x.term.shape, result.shape
    if x.axis is None or x.count is None:
        return Padded(result)
    fitting = [at for at in range(len(new)) if math.prod(new[:at]) == math.prod(old[: x.axis])]
    require(fitting and math.prod(new) == math.prod(old), _NO_FORM)
    if same := [at for at in fitting if new[at] == old[x.axis]]:
        return Padded(result, same[0], x.count)
    return Padded(result, fitting[-1], x.count * math.prod(old[x.axis + 1 :]) / math.prod(new[fitting[-1] + 1 :]))


def _slice(counts: Counts, node: ir.Node, x: Padded, starts: Padded, ends: Padded, *_: Padded) -> Padded | None:
    """Along the padded axis, or up to a count, it must begin at the start."""
    axes = integers(node, 3) or range(starts.term.shape[0])
    if constant(ends.term.value) is not None and not any(map(x.is_along, axes)):
        return None
    require(len(axes) == 1 and (x.axis is None or x.is_along(axes[0])) and integers(node, 4) in ((), (1,)), _NO_FORM)
    require(not np.any(counts.extremes(starts.term)) and np.min(counts.extremes(ends.term)) >= 0, _NO_FORM)
    return Padded(x.term, axes[0] % len(x.term.shape), x.size(axes[0]).at_most(ends.term.cast(np.int64)))


def _top_k(counts: Counts, node: ir.Node, x: Padded, k: Padded) -> list[Padded] | None:
    axis = attribute(node, "axis", -1) % len(x.term.shape)
    if constant(k.term.value) is not None and x.axis != axis:
        return None
    require(x.axis in (None, axis), _NO_FORM)
    scores = x.filled(_limits(x)[not attribute(node, "largest", 1)])
    return [Padded(each, axis, k.term) for each in _redone(node, scores, scores.constant(counts.largest(k.term)))]


def _pad(counts: Counts, node: ir.Node, x: Padded, amounts: Padded, *rest: Padded) -> Padded | None:
    """Only after the end of the padded axis."""
    if x.axis is None or x.count is None:
        return None
    place, most = len(x.term.shape) + x.axis, counts.largest(amounts.term)
    plain = attribute(node, "mode", "constant") == "constant" and optional_input(node, 3) is None
    require(plain and not np.delete(most, place).any(), _NO_FORM)
    fill = known(rest[0].term.value).item() if rest else 0
    result = x.filled(fill).op("Pad", np.maximum(most, 0), x.term.like(fill))
    return Padded(result, x.axis, x.count + amounts.term.part(0, place, place + 1))


def _reduce(counts: Counts, node: ir.Node, x: Padded, *axes: Padded) -> Padded | None:
    """Over the padded axis, with a padding that changes nothing."""
    if not any(map(x.is_along, integers(node, 1, "axes") or range(len(x.term.shape)))):
        return None
    neutral = 0 if is_op(node, "ReduceSum") else _limits(x)[is_op(node, "ReduceMin")]
    return Padded(_redone(node, x.filled(neutral), *(each.term for each in axes))[0])


def _gather(counts: Counts, node: ir.Node, x: Padded, indices: Padded) -> Padded:
    """Real indices never point into the padding, unless they count from the end."""
    (result,), rank = _redone(node, x.term, indices.term), len(x.term.shape)
    if is_op(node, "GatherND"):
        first, shift = attribute(node, "batch_dims", 0), 0
        indexed = range(first, first + indices.term.shape[-1])
    else:
        first = attribute(node, "axis", 0) % rank
        indexed, shift = (range(first, first + 1), first) if is_op(node, "Gather") else (range(rank), 0)
    if x.axis is None or x.axis in indexed:
        given = constant(indices.term.value)
        require(x.axis is None or given is None or given.min() >= 0, _NO_FORM)
        return Padded(result, None if indices.axis is None else indices.axis + shift, indices.count)
    require(indices.axis is None, _NO_FORM)
    return Padded(result, x.axis if x.axis < first else x.axis + len(result.shape) - rank, x.count)


def _redone(node: ir.Node, x: Term, *rest: Term) -> list[Term]:
    return [Term(x.build, value) for value in x.build.like(node, x.value, *(each.value for each in rest))]


def _axis_after(node: ir.Node, operands: Sequence[Padded], rank: int) -> int:
    """Where the padded axis is in the result of an op that treats its positions alike and apart."""
    from_the_end = {x.axis - len(x.term.shape) for x in operands if x.axis is not None}
    if is_op(node, *_BROADCASTING_OPS):
        require(len(from_the_end) == 1, _NO_FORM)
        return from_the_end.pop() + rank
    axis, before = operands[0].axis, len(operands[0].term.shape)
    require(all(x.axis is None for x in operands[1:]) and not attribute(node, "transA"), _NO_FORM)
    assert axis is not None
    if is_op(node, "Transpose"):
        return (permutation(node) or ()).index(axis)
    if is_op(node, "Slice") or (is_op(node, *_BATCH_OPS) and axis == 0 and rank == before > 1):
        return axis
    require(is_op(node, *REDUCING_OPS, *_DEFAULT_AXES), _NO_FORM)
    own = [attribute(node, "axis", _DEFAULT_AXES[node.op_type])] if node.op_type in _DEFAULT_AXES else None
    axes = [each % before for each in own or integers(node, 1, "axes") or range(before)]
    require(axis not in axes, _NO_FORM)
    return axis - sum(each < axis for each in axes if rank < before)


# Each gives None where the op only passes the padding on.
_RULES: dict[str, Callable[..., Padded | list[Padded] | None]] = {
    **dict.fromkeys(RESHAPING_OPS, _reshape),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceSum"), _reduce),
    **dict.fromkeys(("Shape", "Size"), _shape),
    "Compress": _compress,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "Slice": _slice,
    "TopK": _top_k,
}


def padded_outputs(counts: Counts, node: ir.Node, operands: Sequence[Padded]) -> list[Padded]:
    """The outputs of a node, computed anew from the inputs that it has."""
    require(not node.domain and operands and not any(bodies(node)), "no builtin operator computes it")
    if node.op_type in _RULES and (found := _RULES[node.op_type](counts, node, *operands)):
        return list(map(counts.trimmed, found if isinstance(found, list) else [found]))
    build, count = operands[0].term.build, next((x.count for x in operands if x.count), None)
    results = [Term(build, value) for value in build.like(node, *node.inputs)]
    return [Padded(x, _axis_after(node, operands, len(x.shape)), count) if count else Padded(x) for x in results]
