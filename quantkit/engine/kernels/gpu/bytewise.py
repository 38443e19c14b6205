"""Dispatches that compute each output byte on its own: tables, Add, Mul and all movement."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from quantkit.engine.kernels.gpu.dispatch import Dispatch, Image, Shader, ceil_div, stored, strides_of
from quantkit.engine.ops.movement import Concat, GatherChannels, Pad, Transpose
from quantkit.engine.ops.operator import Operator
from quantkit.engine.ops.resize import Resize
from quantkit.engine.ops.table import Table
from quantkit.numerics.affine import Affine, Array

_THREADS = 128


def _each_byte(
    name: str, inputs: Sequence[Image], y: Image, parameters: dict[str, int], pairs: bool = False, **data: Any
) -> Dispatch:
    _, height, width, channels = y.shape
    shader = Shader.of(name, "each_byte", WHOLE_WORDS=channels % 4 == 0, HAS_PAIRS=pairs)
    parameters = {**parameters, "size": prod(y.shape), "height": height, "width": width, "channels": channels}
    workgroups = ceil_div(prod(y.shape), 4 * _THREADS)
    return Dispatch(
        name.replace("_", "-"), shader, workgroups, parameters, tuple(x.slot for x in inputs), y.slot, **data
    )


def _every_level(dtype: str) -> Array:
    return (np.arange(256) + np.iinfo(dtype).min).astype(dtype)


def pair_table(operator: Operator) -> Array:
    """[second, first] -> result. Looking it up is exact on any GPU, whatever its float32 arithmetic does."""
    first, second = map(_every_level, operator.types[:2])
    return stored(operator.reference(first[None, :], second[:, None]))


def look_up(operator: Operator, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    strides = np.array([strides_of(x.shape) for x in (inputs[0], inputs[-1])], np.int32)
    table = stored(operator.entries) if isinstance(operator, Table) else pair_table(operator)
    parameters = {"table_stride": 256 * (table.ndim == 2)}
    return [_each_byte("look_up", inputs, y, parameters, len(inputs) == 2, constants=strides, tables=table)]


def gather(x: Image, y: Image, indices: Sequence[Array], padding: Array | int = 0) -> Dispatch:
    """y[i, j, k, l] = x[indices[0][i], ...], or the stored `padding` of channel l where an index is negative."""
    return _gather_offsets(
        x, y, [np.where(i < 0, -1, i * s) for i, s in zip(indices, strides_of(x.shape), strict=True)], padding
    )


def _gather_offsets(x: Image, y: Image, offsets: Sequence[Array], padding: Array | int = 0) -> Dispatch:
    starts = np.cumsum(y.shape).tolist()
    parameters = dict(zip(("rows", "columns", "channel_offsets", "padding"), starts, strict=True))
    tables = np.concatenate([*offsets, np.broadcast_to(padding, y.shape[3])]).astype(np.int32)
    return _each_byte("gather", [x], y, parameters, tables=tables)


def take_channels(x: Image, y: Image, channels: Array, padding: int = 0) -> Dispatch:
    return gather(x, y, [*map(np.arange, x.shape[:3]), channels], padding)


def gather_channels(operator: GatherChannels, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    return [take_channels(inputs[0], y, np.array(operator.channels))]


def transpose(operator: Transpose, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    (x,) = inputs
    return [_gather_offsets(x, y, [np.arange(x.shape[axis]) * strides_of(x.shape)[axis] for axis in operator.axes])]


def pad(operator: Pad, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    (x,) = inputs
    widths = zip((0, *operator.before), (0, *operator.after), strict=True)
    indices = [np.pad(np.arange(size), width, constant_values=-1) for size, width in zip(x.shape, widths, strict=True)]
    return [gather(x, y, indices, stored(np.array(operator.level, operator.dtype)))]


def _rescaled(x: Image, source: Affine, target: Affine, dispatches: list[Dispatch]) -> Image:
    if source == target:
        return x
    y = Image.new(x.shape)
    dispatches += look_up(Table.rescaling(source, target), [x], y)
    return y


def resize_nearest(operator: Resize, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    dispatches: list[Dispatch] = []
    x = _rescaled(inputs[0], operator.input, operator.output, dispatches)
    samples, height, width, channels = x.shape
    rows, columns = operator.nearest_sources(0, height), operator.nearest_sources(1, width)
    return [*dispatches, gather(x, y, [np.arange(samples), rows, columns, np.arange(channels)])]


def concat(operator: Concat, inputs: Sequence[Image], y: Image) -> list[Dispatch]:
    """Joins two at a time, as a shader may have only a few buffers."""
    dispatches: list[Dispatch] = []
    rows = prod(y.shape[: operator.axis])
    parts = [
        replace(_rescaled(x, affine, operator.output, dispatches), shape=(rows, 1, 1, prod(x.shape) // rows))
        for x, affine in zip(inputs, operator.inputs, strict=True)
    ]
    if len(parts) == 1:
        return [*dispatches, take_channels(parts[0], replace(y, shape=parts[0].shape), np.arange(parts[0].shape[3]))]
    while len(parts) > 1:
        joined = []
        for first, second in zip(parts[::2], parts[1::2], strict=False):
            shape = rows, 1, 1, first.shape[3] + second.shape[3]
            joined.append(Image(y.slot, shape) if len(parts) == 2 else Image.new(shape))
            dispatches.append(_each_byte("join", [first, second], joined[-1], {"first_size": first.shape[3]}))
        parts = joined + parts[len(joined) * 2 :]
    return dispatches
