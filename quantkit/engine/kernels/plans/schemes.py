"""Convolutions as matrix products over staged input lines. A scheme does not depend on the input's size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

import numpy as np

from quantkit.engine.kernels.code.cpus import Cpu
from quantkit.engine.kernels.code.dots import Dot
from quantkit.engine.kernels.plans.layouts import in_bursts, in_steps
from quantkit.engine.kernels.plans.output import finishes, stored
from quantkit.engine.kernels.plans.panels import Panels, pack
from quantkit.engine.kernels.plans.saturation import fastest_dot
from quantkit.engine.kernels.plans.spans import SHARED, Offsets
from quantkit.engine.kernels.plans.sparsity import density, sparse_cost
from quantkit.engine.ops.conv_transpose import ConvTranspose
from quantkit.engine.ops.convolution import Convolution
from quantkit.engine.ops.window import Window
from quantkit.numerics.affine import Array


@dataclass(frozen=True, eq=False)
class Product:
    """One weight matrix, for the outputs at `first` + period * (i, j), which read from line and column stride * (i, j).

    `taps` has, for each step of the multiply, a (line, column, byte) relative to that place.
    """

    first: tuple[int, int]
    taps: Array
    panels: Sequence[Panels]

    @cached_property
    def pointwise_steps(self) -> Offsets:
        """Where each step reads, if all read one pixel."""
        return Offsets(self.taps[:, 2], SHARED)


@dataclass(frozen=True, eq=False)
class Scheme:
    """Line l interleaves `slots` input rows, from row `top` + l * `spacing` on."""

    name: str
    dot: Dot
    products: Sequence[Product]
    strides: tuple[int, int]
    top: int = 0
    periods: tuple[int, int] = (1, 1)
    slots: int = 1
    spacing: int = 1


def gemm_scheme(layer: Convolution, cpu: Cpu) -> Scheme:
    """Ordinary and grouped convolution."""
    window = layer.window
    rows, columns = tap_offsets(window)
    weights = _merged_groups(layer, cpu)
    # Along a row of the kernel, the taps of an undilated and ungrouped layer are one run of bytes.
    if len(weights) == 1 and window.dilations[1] == 1:
        weights, columns = weights.reshape(*weights.shape[:3], 1, -1), columns[:1]
    name = "1x1 GEMM" if layer.skips_im2col else "stem GEMM" if layer.input_channels <= 4 else "indirect GEMM"
    name = "grouped GEMM" if layer.groups > 1 else name
    # Flipping costs nothing where the input is staged anyway, and staging pays if many panels read it.
    staged = not window.is_pointwise or weights.shape[1] >= cpu.tuning.staged_channels
    dot, share, cost = sparsity(cpu, weights)
    dot = _flipped(dot) if cost < 1 else _dense_dot(cpu, weights, staged)
    product = _product(layer, cpu, dot, weights, (0, 0), rows, columns, sparse=cost < 1)
    name = f"sparse {name} ({share:.0%} of the blocks)" if cost < 1 else name
    return Scheme(name, dot, [product], (window.strides[0], window.strides[1]))


def transposed_scheme(layer: ConvTranspose, cpu: Cpu) -> Scheme:
    """Each phase of a transposed convolution's stride is a small convolution with the taps that reach it."""
    window, weights = layer.window, _merged_groups(layer, cpu)
    dot, products, stride = _dense_dot(cpu, weights), [], window.strides[1]
    # Where each input column makes its own run of output columns, a narrow layer fills one panel with the whole run.
    in_runs = window.kernel[1] == window.span(1) == stride and not any((*window.pads[1::2], layer.output_padding[1]))
    side_by_side = (
        in_runs and layer.groups == 1 and stride * layer.output_channels <= len(cpu.tuning.tile_rows) * cpu.lanes
    )
    for row in range(window.strides[0]):
        of_row, rows = _phase(window, weights, 0, row)
        phases = [_phase(window, of_row, 1, column) for column in range(stride)]
        if side_by_side:
            phases = [(np.concatenate([own for own, _ in phases], 1), phases[0][1])]
        for column, (own, columns) in enumerate(phases):
            products.append(_product(layer, cpu, dot, own, (row, column), rows, columns))
    return Scheme("GEMM by phase", dot, products, (1, 1), periods=(window.strides[0], stride))


def depthwise_scheme(layer: Convolution, cpu: Cpu) -> Scheme:
    """Lines start at every other row and interleave as many rows as one instruction sums, so a step is a column.

    With an odd stride, every other output row starts one slot into a line and has its weights shifted to match.
    """
    if cpu.dots[0].sums_two_in_int16 and (by_tap := _scheme_by_tap(layer, cpu)):
        return by_tap
    window, weights = layer.window, layer.weights.centred()[:, 0].swapaxes(1, 2)
    stride, forms = window.strides[0], finishes(layer, cpu)
    period = 1 + stride % 2
    # Shifting makes each weight the neighbour of both the one above and the one below.
    dot = _flipped(fastest_dot(cpu.lanewise_dots, np.stack([weights, np.roll(weights, 1, -1)], -1)))
    _, columns = tap_offsets(window)
    origins, products = np.arange(layer.output_channels)[None] * 4, []
    for first in range(period):
        start, shift = divmod(first * stride, 2)
        blocks, slots = np.divmod(shift + np.arange(window.kernel[0]) * window.dilations[0], dot.depth)
        used, index = np.unique(blocks, return_inverse=True)
        slotted = np.zeros((len(weights), len(columns), len(used), dot.depth), np.int16)
        slotted[:, :, index, slots] = weights
        steps = in_steps(slotted.swapaxes(1, 2), dot).reshape(1, len(weights), -1)
        panels = pack(cpu, dot, steps, folded_bias(layer, dot, layer.weight_totals), forms, origins, depthwise=True)
        products.append(Product((first, 0), grid(start + used * dot.depth // 2, columns, np.zeros(1, int)), panels))
    strides = stride * period // 2, window.strides[1]
    return Scheme("depthwise", dot, products, strides, -window.pads[0], (period, 1), dot.depth, spacing=2)


def _scheme_by_tap(layer: Convolution, cpu: Cpu) -> Scheme | None:
    """Without a dot product nothing is interleaved. Taps of zeros make their number odd, and at least 3."""
    weights = layer.weights.centred().reshape(layer.output_channels, -1)
    if not (dot := _flipped(fastest_dot(cpu.dots, weights))).sums_two_in_int16:
        return None
    taps = grid(*tap_offsets(layer.window), np.zeros(1, int))
    taps = np.resize(taps, (max(len(taps) | 1, 3), 3))
    steps = in_steps(np.pad(weights, ((0, 0), (0, len(taps) - weights.shape[1]))), dot)[None]
    bias, origins = folded_bias(layer, dot, layer.weight_totals), np.arange(len(weights))[None]
    panels = pack(cpu, dot, steps, bias, finishes(layer, cpu), origins, depthwise=True, taps=len(taps))
    return Scheme("depthwise", dot, [Product((0, 0), taps, panels)], (layer.window.strides[0], layer.window.strides[1]))


def _dense_dot(cpu: Cpu, weights: Array, staged: bool = True) -> Dot:
    """The fastest instruction for weights [..., run], in the bursts that suit them."""
    dot = fastest_dot(cpu.dots, weights)
    return in_bursts(_flipped(dot) if staged else dot, weights.shape[-1])


def _flipped(dot: Dot) -> Dot:
    return replace(dot, flipped_in_staging=bool(dot.input_offset))


def sparsity(cpu: Cpu, weights: Array) -> tuple[Dot, float, float]:
    """For weights [group, channel, ..., run]: the sparse kernel's instruction, share of blocks and relative cost."""
    dot = fastest_dot(cpu.single_dots, weights)
    steps = in_steps(weights, dot).reshape(*weights.shape[:2], -1)
    share = density(cpu, steps)
    return dot, share, sparse_cost(cpu, share, steps.shape[2])


def folded_bias(layer: Convolution, dot: Dot, totals: Array) -> Array:
    """The bias with the input's offset folded in. It may wrap, as the sums may on their way to a result that fits."""
    zero_point = stored(layer.input.zero_point, layer.input.dtype) + dot.input_offset
    return np.asarray(np.resize(layer.integer_bias, len(totals)) - zero_point * totals).astype(np.int32)


def tap_offsets(window: Window) -> list[Array]:
    """The input rows and columns that the first output reads."""
    return [np.arange(window.kernel[axis]) * window.dilations[axis] - window.pads[axis] for axis in (0, 1)]


def grid(*axes: Array) -> Array:
    """Every combination of one value from each axis, as rows."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def _product(
    layer: Convolution,
    cpu: Cpu,
    dot: Dot,
    weights: Array,
    first: tuple[int, int],
    rows: Array,
    columns: Array,
    sparse: bool = False,
) -> Product:
    """From weights [group, channel, row, column, run] and the input offsets of their rows and columns."""
    groups, channels, *_, run = weights.shape
    steps = in_steps(weights, dot)
    origins = np.broadcast_to(np.arange(groups)[:, None] * run * dot.item_size, (groups, channels))
    totals = weights.sum((2, 3, 4), np.int64).ravel()
    bias = folded_bias(layer, dot, totals)
    panels = pack(cpu, dot, steps.reshape(groups, channels, -1), bias, finishes(layer, cpu), origins, sparse=sparse)
    return Product(first, grid(rows, columns, np.arange(0, steps.shape[-1], dot.burst) * 4), panels)


def _phase(window: Window, weights: Array, axis: int, phase: int) -> tuple[Array, Array]:
    """The taps of a transposed convolution that reach one phase of an axis, and the input offsets that they read."""
    reach = phase + window.pads[axis] - np.arange(window.kernel[axis]) * window.dilations[axis]
    (taps,) = np.nonzero(reach % window.strides[axis] == 0)
    if not len(taps):
        # The phase still needs its bias, so it gets one tap of zeros.
        return weights.take([0], 2 + axis) * 0, np.zeros(1, int)
    return weights.take(taps, 2 + axis), reach[taps] // window.strides[axis]


def _merged_groups(layer: Convolution, cpu: Cpu) -> Array:
    """Weights [group, channel, row, column, input]. Groups too narrow to fill a vector merge, with zeros between."""
    outputs, inputs, *kernel = layer.weights.shape
    outputs //= int(layer.groups)
    together = gcd(layer.groups, 1 << max(0, (cpu.lanes // outputs).bit_length() - 1))
    weights = layer.weights.centred().transpose(0, 2, 3, 1).reshape(-1, together, outputs, *kernel, 1, inputs)
    if together > 1:
        weights = weights * np.eye(together, dtype=np.int16).reshape(together, 1, 1, 1, together, 1)
    return np.ascontiguousarray(weights).reshape(-1, together * outputs, *kernel, together * inputs)
