"""Operators that move values to places which are known ahead."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.tflite.network import Operator, Tensor
from quantkit.graph.tflite.reading import Reading, Rule, Unreadable, data, held_axis, held_order, operand


def _transpose(state: Reading, operator: Operator) -> ir.Value:
    order = data(operator.inputs[1]).tolist()
    held = held_order([held_axis(axis, len(order)) for axis in order])
    return state.op("Transpose", state.value(operator.inputs[0]), perm=held.tolist())


def _sliced(state: Reading, x: Tensor, ranges: Sequence[range]) -> ir.Value:
    starts, ends, steps = (held_order(each) for each in zip(*((r.start, r.stop, r.step) for r in ranges), strict=True))
    ends = np.where(ends < 0, np.iinfo(np.int64).min, ends)
    return state.op("Slice", state.value(x), starts, ends, range(len(ranges)), steps)


def _slice(state: Reading, operator: Operator) -> ir.Value:
    starts, _ = map(data, operator.inputs[1:])
    spans = zip(starts.tolist(), operator.outputs[0].shape, strict=True)
    return _sliced(state, operand(operator), [range(start, start + size) for start, size in spans])


def _strided_slice(state: Reading, operator: Operator) -> ir.Value:
    x, (output,), options = operand(operator), operator.outputs, operator.options
    if options.get("offset"):
        raise Unreadable("its ends are offsets")
    cuts: list[slice] = []
    gap = None
    for at, (start, end, step) in enumerate(zip(*(data(t).tolist() for t in operator.inputs[1:]), strict=True)):
        masks = ("begin", "end", "shrinkAxis", "ellipsis", "newAxis")
        from_edge, to_edge, single, ellipsis, new = (options.get(f"{mask}Mask", 0) >> at & 1 for mask in masks)
        if ellipsis:
            gap = len(cuts)
        elif single and not new:
            cuts.append(slice(1) if from_edge else slice(start, start + 1 or None))
        elif not new:
            cuts.append(slice(None if from_edge else start, None if to_edge else end, step))
    gap = len(cuts) if gap is None else gap
    cuts[gap:gap] = [slice(None)] * (len(x.shape) - len(cuts))
    ranges = [range(size)[cut] for size, cut in zip(x.shape, cuts, strict=True)]
    result = _sliced(state, x, ranges)
    return (
        result
        if tuple(map(len, ranges)) == output.shape
        else state.shaped(state.as_native(result, len(x.shape)), output)
    )


def _reverse(state: Reading, operator: Operator) -> ir.Value:
    x = operand(operator)
    axes = data(operator.inputs[1]) % len(x.shape)
    return _sliced(state, x, [range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(x.shape)])


def _split(state: Reading, operator: Operator) -> list[ir.Value]:
    """SPLIT, SPLIT_V or UNPACK."""
    x, unpacks = operand(operator, int(operator.kind == "SPLIT")), operator.kind == "UNPACK"
    axis = operator.options["axis"] if unpacks else data(operator.inputs[0 if operator.kind == "SPLIT" else 2]).item()
    ranges, parts, start = [range(size) for size in x.shape], [], 0
    for output in operator.outputs:
        ranges[axis] = range(start, start := start + (1 if unpacks else output.shape[axis]))
        parts.append(state.without_axes(_sliced(state, x, ranges), x, output))
    return parts


def _concatenation(state: Reading, operator: Operator) -> ir.Value:
    axis = held_axis(operator.options["axis"], len(operator.outputs[0].shape))
    return state.op("Concat", *map(state.value, operator.inputs), axis=axis)


def _pack(state: Reading, operator: Operator) -> ir.Value:
    axis = operator.options["axis"]
    parts = (state.op("Unsqueeze", state.native(tensor), [axis]) for tensor in operator.inputs)
    return state.as_held(state.op("Concat", *parts, axis=axis), len(operator.outputs[0].shape))


def _pad(state: Reading, operator: Operator) -> ir.Value:
    widths, mirrors = held_order(data(operator.inputs[1])).T.ravel(), operator.kind == "MIRROR_PAD"
    symmetric = mirrors and operator.options.get("mode")
    if symmetric and widths.max() > 1:
        raise Unreadable("it mirrors more than one position symmetrically")
    fill = [np.reshape(t.affine.dequantize(data(t)) if t.affine else data(t), ()) for t in operator.inputs[2:] if t]
    mode = "edge" if symmetric else "reflect" if mirrors else "constant"
    return state.op("Pad", state.value(operator.inputs[0]), widths, *fill, mode=mode)


def _resize(state: Reading, operator: Operator) -> ir.Value:
    corners, centres = operator.options.get("alignCorners"), operator.options.get("halfPixelCenters")
    return state.op(
        "Resize",
        *(state.value(operator.inputs[0]), None, None, held_order(operator.outputs[0].shape)),
        mode="linear" if operator.kind == "RESIZE_BILINEAR" else "nearest",
        coordinate_transformation_mode="align_corners" if corners else "half_pixel" if centres else "asymmetric",
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )


def _expand(state: Reading, operator: Operator) -> ir.Value:
    """BROADCAST_TO, or FILL, whose value follows its shape."""
    x, shape = operator.inputs[operator.kind == "FILL"], operator.outputs[0].shape
    return state.op("Expand", state.value(x, len(shape)), held_order(shape))


def _tile(state: Reading, operator: Operator) -> ir.Value:
    x = operand(operator)
    return state.op("Tile", state.value(x), held_order(np.floor_divide(operator.outputs[0].shape, x.shape)))


def _blocks(op_type: str) -> Rule:
    return lambda s, o: s.op(op_type, s.value(o.inputs[0]), blocksize=o.options["blockSize"])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("EXPAND_DIMS", "RESHAPE", "SQUEEZE"), lambda s, o: s.shaped(s.native(o.inputs[0]), o.outputs[0])),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _split),
    **dict.fromkeys(("MIRROR_PAD", "PAD", "PADV2"), _pad),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(("BROADCAST_TO", "FILL"), _expand),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": _blocks("DepthToSpace"),
    "PACK": _pack,
    "REVERSE_V2": _reverse,
    "SHAPE": lambda s, o: s.constant(np.array(operand(o).shape, o.outputs[0].dtype)),
    "SLICE": _slice,
    "SPACE_TO_DEPTH": _blocks("SpaceToDepth"),
    "STRIDED_SLICE": _strided_slice,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
}
